//! The roles that a namespace allows.

use std::sync::OnceLock;

use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::PERMITTED_KEY;
use crate::arn::{Base, is_absolute};

const MAX_PATTERNS: usize = 1000;
/// The size limit of a compiled regular expression, in bytes. It also bounds the time that a match takes.
const MAX_REGEXP_SIZE: usize = 64 << 10;

/// How allowed roles are written. In each format a pattern must match the whole name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatternFormat {
    /// Only `*` is special.
    Glob,
    /// Regular expressions. Under this name kube2iam lets them match anywhere in the ARN; nodegate anchors them.
    Regexp,
    /// Regular expressions, under a name that kube2iam does not know.
    AnchoredRegexp,
}

impl PatternFormat {
    /// The format that `--namespace-restriction-format` names.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "glob" => Some(Self::Glob),
            "regexp" => Some(Self::Regexp),
            "regexp-anchored" => Some(Self::AnchoredRegexp),
            _ => None,
        }
    }

    /// A pattern that matches this role alone, if there is one.
    pub fn pattern_for(self, role: &str) -> Option<String> {
        match self {
            Self::Glob => (!role.contains('*')).then(|| role.to_owned()),
            // Hyphens stay unescaped for readability: most roles have one, and it is special only between brackets.
            _ => Some(Vec::from_iter(role.split('-').map(regex_lite::escape)).join("-")),
        }
    }
}

/// The text of a namespace's two annotations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceAnnotations {
    /// kube2iam's annotation: a JSON array of patterns.
    pub allowed_roles: Option<String>,
    /// kiam's annotation: one regular expression.
    pub permitted: Option<String>,
}

/// Why a namespace does not allow a role. It displays as the end of a sentence that starts with the annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Objection {
    #[error("is missing")]
    Missing,
    #[error("is not a JSON array of strings")]
    Malformed,
    #[error("has more than {MAX_PATTERNS} patterns")]
    TooManyPatterns,
    #[error("does not match it")]
    NoMatch,
    #[error("does not match it, and holds a regular expression that is invalid or too large")]
    InvalidPattern,
    #[error("does not match it")]
    PermittedNoMatch,
    #[error("is not a regular expression, or is too large")]
    PermittedInvalid,
}

impl Objection {
    /// The key of the annotation that refused the role, given the value of `--namespace-key`.
    pub fn annotation(self, namespace_key: &str) -> &str {
        if matches!(self, Self::PermittedNoMatch | Self::PermittedInvalid) {
            PERMITTED_KEY
        } else {
            namespace_key
        }
    }
}

/// The roles that one namespace allows. The namespace must have at least one of the two annotations, and a role must
/// match each one that is present.
#[derive(Debug)]
pub struct AllowedRoles {
    /// The namespace's annotations.
    pub annotations: NamespaceAnnotations,
    /// Patterns are compiled on first use, since most namespaces have no pod on this node.
    matchers: OnceLock<Result<Vec<Option<Matcher>>, Objection>>,
    permitted: OnceLock<Option<Regex>>,
}

impl From<NamespaceAnnotations> for AllowedRoles {
    fn from(annotations: NamespaceAnnotations) -> Self {
        Self { annotations, matchers: OnceLock::new(), permitted: OnceLock::new() }
    }
}

impl AllowedRoles {
    /// The patterns in kube2iam's annotation, or what is wrong with it.
    pub fn patterns(&self) -> Result<Vec<String>, Objection> {
        match self.annotations.allowed_roles.as_deref().map(serde_json::from_str::<Vec<String>>) {
            None => Err(Objection::Missing),
            Some(Err(_)) => Err(Objection::Malformed),
            Some(Ok(patterns)) if patterns.len() > MAX_PATTERNS => Err(Objection::TooManyPatterns),
            Some(Ok(patterns)) => Ok(patterns),
        }
    }

    /// Checks that the role is allowed. The compiled patterns are cached, so `format` and `base` must never change.
    pub fn check(&self, arn: &str, format: PatternFormat, base: &Base) -> Result<(), Objection> {
        let NamespaceAnnotations { allowed_roles, permitted } = &self.annotations;
        if allowed_roles.is_some() || permitted.is_none() {
            self.check_patterns(arn, format, base)?;
        }
        let Some(permitted) = permitted else { return Ok(()) };
        // Releases of kiam differ in whether they match the ARN or the name.
        match self.permitted.get_or_init(|| whole_match("", permitted)) {
            Some(regexp) if regexp.is_match(arn) || regexp.is_match(base.shorten(arn)) => Ok(()),
            Some(_) => Err(Objection::PermittedNoMatch),
            None => Err(Objection::PermittedInvalid),
        }
    }

    /// Whether kube2iam's restrictions would allow the role. Use it only to find pods that lose a role, never to grant one.
    pub fn passes_kube2iam(&self, arn: &str, format: PatternFormat, base: &Base) -> bool {
        let matches_part =
            |pattern: &String| compile(&base.expand(pattern)).is_some_and(|it| it.is_match(arn));
        match format {
            PatternFormat::Regexp => self.patterns().is_ok_and(|patterns| patterns.iter().any(matches_part)),
            _ => self.check_patterns(arn, format, base).is_ok(),
        }
    }

    /// Whether kiam would allow the role. Use it only to find pods that lose a role, never to grant one.
    pub fn passes_kiam(&self, arn: &str, base: &Base, is_anchored: bool) -> bool {
        let pattern = self.annotations.permitted.as_deref().filter(|it| !it.is_empty());
        let regexp =
            pattern.and_then(|it| if is_anchored { compile(&format!("^{it}$")) } else { compile(it) });
        regexp.is_some_and(|it| it.is_match(arn) || it.is_match(base.shorten(arn)))
    }

    fn check_patterns(&self, arn: &str, format: PatternFormat, base: &Base) -> Result<(), Objection> {
        let compile_all = || Ok(self.patterns()?.iter().map(|it| Matcher::new(it, format, base)).collect());
        let matchers = self.matchers.get_or_init(compile_all).as_ref().map_err(|error| *error)?;
        if matchers.iter().flatten().any(|matcher| matcher.matches(arn)) {
            Ok(())
        } else if matchers.iter().any(Option::is_none) {
            Err(Objection::InvalidPattern)
        } else {
            Err(Objection::NoMatch)
        }
    }
}

fn compile(pattern: &str) -> Option<Regex> {
    RegexBuilder::new(pattern).size_limit(MAX_REGEXP_SIZE).build().ok()
}

/// Matches `prefix` and then `pattern`, with nothing around them.
fn whole_match(prefix: &str, pattern: &str) -> Option<Regex> {
    // Compile the pattern alone first, so that one like `x)|(.*` cannot break out of the anchored group.
    compile(pattern)?;
    compile(&format!(r"\A{}(?:{pattern})\z", regex_lite::escape(prefix)))
}

#[derive(Debug)]
enum Matcher {
    Glob(String),
    Regexp(Regex),
}

impl Matcher {
    fn new(pattern: &str, format: PatternFormat, base: &Base) -> Option<Self> {
        if format == PatternFormat::Glob {
            return Some(Self::Glob(base.expand(pattern)));
        }
        let pattern = pattern.strip_prefix('^').unwrap_or(pattern);
        whole_match(if is_absolute(pattern) { "" } else { base.as_str() }, pattern).map(Self::Regexp)
    }

    fn matches(&self, arn: &str) -> bool {
        match self {
            Self::Glob(pattern) => glob_matches(pattern, arn).is_some(),
            Self::Regexp(regexp) => regexp.is_match(arn),
        }
    }
}

/// `Some` if the glob matches. Only `*` is special, and it matches `/` and `:` too.
fn glob_matches(pattern: &str, text: &str) -> Option<()> {
    let mut parts = pattern.split('*');
    let rest = text.strip_prefix(parts.next()?)?;
    let Some(last) = parts.next_back() else { return rest.is_empty().then_some(()) };
    parts.try_fold(rest.strip_suffix(last)?, |rest, part| Some(rest.split_once(part)?.1)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::PatternFormat::{AnchoredRegexp, Glob, Regexp};
    use super::*;

    const FOREIGN: &str = "arn:aws:iam::2:role/db";

    fn passing(
        allowed: Option<&str>,
        permitted: Option<&str>,
        passes: impl Fn(&AllowedRoles, &str, &Base) -> bool,
    ) -> String {
        let base = Base::parse("arn:aws:iam::1:role/").unwrap();
        let annotations = NamespaceAnnotations {
            allowed_roles: allowed.map(Into::into),
            permitted: permitted.map(Into::into),
        };
        let (allowed, roles) =
            (annotations.into(), ["app", "app-admin", "team/app", "db", FOREIGN].into_iter());
        Vec::from_iter(roles.filter(|role| passes(&allowed, &base.expand(role), &base))).join(" ")
    }

    fn allowed_by(format: PatternFormat, annotation: &str) -> String {
        passing(Some(annotation), None, |allowed, arn, base| allowed.check(arn, format, base).is_ok())
    }

    #[test]
    fn a_glob_matches_the_whole_name_within_the_base() {
        assert_eq!(allowed_by(Glob, r#"["app"]"#), "app");
        assert_eq!(allowed_by(Glob, r#"["*"]"#), "app app-admin team/app db");
        assert_eq!(allowed_by(Glob, r#"["*app", "d?"]"#), "app team/app");
        assert_eq!(allowed_by(Glob, r#"["a*p*min", "db*b"]"#), "app-admin");
        assert_eq!(allowed_by(Glob, r#"["arn:*:2:*"]"#), FOREIGN);
    }

    #[test]
    fn a_regexp_matches_the_whole_name_in_every_alternative() {
        for format in [Regexp, AnchoredRegexp] {
            assert_eq!(allowed_by(format, r#"["app"]"#), "app");
            assert_eq!(allowed_by(format, r#"["x|db"]"#), "db");
            assert_eq!(
                allowed_by(format, r#"["^app$", "^arn:aws:iam::2:role/.*"]"#),
                format!("app {FOREIGN}")
            );
        }
    }

    #[test]
    fn kube2iam_matches_a_regexp_anywhere_in_the_arn() {
        let before =
            |it| passing(Some(it), None, |allowed, arn, base| allowed.passes_kube2iam(arn, Regexp, base));
        assert_eq!(
            [before(r#"["app"]"#), before(r#"["x|db"]"#)],
            ["app app-admin".to_owned(), format!("db {FOREIGN}")]
        );
    }

    #[test]
    fn kiams_annotation_is_anchored_and_narrows_kube2iams() {
        for (allowed, permitted, expected) in [
            (None, "app|db", "app db"),
            (None, "arn:aws:iam::2:role/d.", FOREIGN),
            (None, "", ""),
            (None, "x)|(.*", ""),
            (Some(r#"["app*"]"#), "app|db", "app"),
            (Some("broken"), ".*", ""),
        ] {
            let found = passing(allowed, Some(permitted), |allowed, arn, base| {
                allowed.check(arn, Glob, base).is_ok()
            });
            assert_eq!(found, expected, "{permitted}");
        }
    }

    #[test]
    fn the_pattern_for_a_role_matches_no_other() {
        assert_eq!(Glob.pattern_for("*/app"), None);
        for (role, expected) in [("app-admin", "app-admin"), ("a.p", ""), ("x/.*|db", "")] {
            assert_eq!(
                allowed_by(Regexp, &serde_json::json!([Regexp.pattern_for(role)]).to_string()),
                expected
            );
        }
    }

    #[test]
    fn a_malformed_annotation_allows_nothing() {
        assert_eq!(allowed_by(AnchoredRegexp, r#"["x)|(.*", "(a{999}){999}|.*", "db"]"#), "db");
        let too_many = serde_json::to_string(&vec!["*"; MAX_PATTERNS + 1]).unwrap();
        for annotation in ["", "*", r#""*""#, r#"["*", 1]"#, "[]", &too_many] {
            assert_eq!(allowed_by(Glob, annotation), "");
        }
    }
}
