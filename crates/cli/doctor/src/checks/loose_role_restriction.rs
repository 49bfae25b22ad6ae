//! `loose-role-restriction`: namespaces whose pods can have more roles than were meant.

use iam_config::PatternFormat;
use k8s_openapi::api::core::v1::Namespace;

use crate::prelude::*;
use crate::shared::restrictions;

const SWITCH: &str = "namespace-restrictions";
const FORMAT: &str = "namespace-restriction-format";

/// The first step towards turning restrictions on.
const LIST_ROLES: &str = "Make each namespace's annotation list the roles that it should have.";

/// The patterns of each annotated namespace, by its name.
type Patterns<'a> = BTreeMap<&'a str, Vec<String>>;

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let (rules, is_kiam) = (RoleRules::of(daemon), daemon.program == Program::Kiam);
    if !daemon.program.is_iam_agent() {
        return;
    } else if !is_kiam && rules.enforcement == Enforcement::None {
        return report_unrestricted(cluster, daemon, &rules, out);
    }
    // kiam always restricts, by one anchored regular expression in an annotation of its own.
    let (key, format) = match is_kiam {
        true => (iam_config::PERMITTED_KEY, PatternFormat::AnchoredRegexp),
        false => (&*rules.namespace_key, rules.format),
    };
    let mut patterns = Patterns::new();
    for Namespace { metadata, .. } in out.require(cluster.namespaces.as_ref()).into_iter().flatten() {
        let Some(value) = metadata.annotations.as_ref().and_then(|it| it.get(key)) else { continue };
        // An annotation that cannot be parsed allows nothing.
        let list =
            if is_kiam { vec![value.clone()] } else { serde_json::from_str(value).unwrap_or_default() };
        patterns.insert(metadata.name.as_deref().unwrap_or_default(), list);
    }
    let wildcards: &[&str] = if format == PatternFormat::Glob { &["*"] } else { &[".*", ".+", "^.*$"] };
    let open = patterns.iter().filter(|(_, list)| list.iter().any(|it| wildcards.contains(&&**it)));
    if let open @ [first, ..] = &Vec::from_iter(open.map(|(name, _)| *name))[..] {
        let edit = cluster.commands.on("edit", &ObjectRef::of::<Namespace>("", first));
        let found = format!("In some namespaces, {key} allows every role.");
        let impact = "Whoever may create a pod there can have any role that the nodes may assume.";
        out.add(Note, found, impact, Fix::new("List the roles that each needs.", [edit]))
            .affecting("Namespaces", open);
    }
    if format == PatternFormat::Regexp && rules.enforcement != Enforcement::Strict {
        check_anchors(daemon, key, patterns, out);
    }
}

/// The fix turns the restrictions on only if every role in use is then sure to be allowed.
fn report_unrestricted(cluster: &Cluster, daemon: &NodeDaemon, rules: &RoleRules, out: &mut Findings) {
    let found = match (daemon.boolean(SWITCH), daemon.program.is_nodegate()) {
        (None, true) => "It runs without --namespace-restrictions, which its first release needs.",
        (None, false) => "It runs without --namespace-restrictions.",
        (Some(_), _) => "It runs with --namespace-restrictions=false.",
    };
    let all_uses = cluster.source.api().and_then(|api| RoleUse::list(api, rules).ok());
    let is_complete = all_uses.is_some();
    let uses = all_uses.unwrap_or_else(|| restrictions::role_uses(cluster, rules));
    let migration = restrictions::migration(cluster, rules, &uses);
    let annotate = restrictions::annotate(cluster, rules, &migration).into_iter();
    let show = cluster.commands.kubectl("", "get namespaces -o yaml");
    let fix = if !migration.losses.is_empty() {
        let next = "Some roles in use may not be listed, so allow those first, then turn restrictions on.";
        Fix::new(format!("{LIST_ROLES} {next}"), annotate.chain([show]))
    } else if !is_complete {
        let next =
            "Some workloads cannot be seen, so audit the whole cluster before turning restrictions on.";
        Fix::new(format!("{LIST_ROLES} {next}"), annotate.chain([show]))
    } else {
        let turn_on = daemon.patch_flags(&[SWITCH], &[format!("--{SWITCH}")]);
        daemon.fix(format!("{LIST_ROLES} Then turn restrictions on."), annotate.chain([turn_on]))
    };
    let impact = "Whoever may create a pod in any namespace can have any role that the nodes may assume.";
    out.add(Warning, found, impact, fix).affecting("Roles in use that may not be allowed", migration.losses);
}

/// Finds regular expressions that kube2iam's rules match anywhere in an ARN.
fn check_anchors(daemon: &NodeDaemon, key: &str, mut patterns: Patterns<'_>, out: &mut Findings) {
    let has_base = daemon.flag("base-role-arn").is_some()
        || daemon.is_on("auto-discover-base-arn")
        || daemon.is_on("auto-discover-default-role");
    let is_unanchored = |pattern: &String| anchored(pattern, has_base) != [pattern.as_str()];
    let (severity, detail) = match patterns.values().flatten().find(|it| is_unanchored(it)) {
        Some(example) => (Warning, format!("some are not anchored, such as {example}")),
        None if patterns.is_empty() => (Note, "nothing anchors them".to_owned()),
        None => return,
    };
    patterns.retain(|_, list| list.iter().any(is_unanchored));
    let annotate = |(name, list): (&&str, &Vec<String>)| {
        let list = json!(Vec::from_iter(list.iter().flat_map(|it| anchored(it, has_base))));
        let command = daemon.commands.on("annotate --overwrite", &ObjectRef::of::<Namespace>("", name));
        command.arg(format!("{key}={list}"))
    };
    let fix = if daemon.program.is_nodegate() {
        let set_format = daemon.patch_flags(&[FORMAT], &[format!("--{FORMAT}=regexp-anchored")]);
        daemon.fix("Match whole names. A pattern that is meant as a prefix needs a final .*", [set_format])
    } else {
        Fix::new("End each pattern with $, or with .* if it is a prefix.", patterns.iter().map(annotate))
    };
    let found = format!("Allowed roles are regular expressions that match anywhere in an ARN, and {detail}.");
    let impact = "A namespace that allows app also gets app-admin.";
    out.add(severity, found, impact, fix).affecting("Namespaces", patterns.keys());
}

/// The pattern's top-level alternatives, each changed to match whole names only.
fn anchored(pattern: &str, has_base: bool) -> Vec<String> {
    let (mut depth, mut is_escaped) = (0_i32, false);
    let alternatives = pattern.split(|character| {
        match character {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = true,
            '(' | '[' => depth += 1,
            ')' | ']' => depth -= 1,
            _ => return character == '|' && depth == 0,
        }
        false
    });
    let anchor = |part: &str| {
        // The base ARN is put before the pattern, which anchors its start.
        let has_start = has_base || ["arn:", "^", ".*", ".+"].iter().any(|start| part.starts_with(start));
        let has_end = ["$", ".*", ".+"].iter().any(|end| part.ends_with(end));
        let start = if has_start || part.contains("role/") { "" } else { ".*:role/" };
        format!("{start}{part}{}", if has_end { "" } else { "$" })
    };
    alternatives.map(anchor).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    const REGEXP: &str =
        "--namespace-restrictions, --namespace-restriction-format=regexp, --auto-discover-base-arn";

    fn check_pattern(flags: &str, pattern: &str) -> Outcome {
        let annotations = format!("{{iam.amazonaws.com/allowed-roles: '[\"{pattern}\"]'}}");
        let namespace = format!("{{kind: Namespace, metadata: {{name: shop, annotations: {annotations}}}}}");
        let agent = daemon_set("agent", &format!("command: [kube2iam, {flags}]"), "");
        check("loose-role-restriction", &[&agent, &namespace])
    }

    #[test]
    fn no_restrictions_are_a_warning() {
        check_pattern("", "app").assert_finds(Warning, "without --namespace-restrictions");
    }

    #[test]
    fn a_wildcard_is_a_note() {
        check_pattern("--namespace-restrictions", "*").assert_finds(Note, "allows every role");
    }

    #[test]
    fn an_unanchored_pattern_is_a_warning() {
        check_pattern(REGEXP, "app").assert_finds(Warning, "such as app");
    }

    #[test]
    fn an_anchored_pattern_passes() {
        check_pattern(REGEXP, "app$").assert_passes();
    }

    #[test]
    fn only_what_matches_too_much_is_changed() {
        for pattern in ["app$", "team-.*", "(a|b)$", r"a\|b$"] {
            assert_eq!(anchored(pattern, true), [pattern]);
        }
        assert_eq!(anchored("a|b$", true), ["a$", "b$"]);
        assert_eq!(anchored("app$", false), [".*:role/app$"]);
        assert_eq!(anchored("arn:aws:iam::1:role/app", false), ["arn:aws:iam::1:role/app$"]);
    }
}
