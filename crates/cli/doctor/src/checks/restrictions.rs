//! `loose-role-restriction`: namespaces whose pods can have more roles than were meant.

use std::collections::BTreeMap;

use ops::daemons::Program;
use ops::json::text;
use ops::roles::{Enforcement, RoleRules};
use serde_json::Value;

use super::restricting;
use crate::inventory::Kind;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::workloads::Workload;
use crate::{Report, Scene};

const ID: Id = Id::LooseRoleRestriction;
const FORMAT: &str = "namespace-restriction-format";
const ANY_ROLE: &str = "Whoever may create a pod there can have any role that the nodes may assume.";

/// Each namespace in sight, with its patterns if it is annotated.
type Patterns = BTreeMap<String, Option<Vec<String>>>;

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, workloads: &[Workload<'_>], report: &mut Report) {
    let (daemon, label) = (&subject.daemon, &subject.label);
    if !daemon.program.is_iam_agent() {
        return;
    }
    let is_kiam = daemon.program == Program::Kiam;
    let key = if is_kiam {
        iam::PERMITTED_KEY
    } else {
        daemon.flag("namespace-key").unwrap_or("iam.amazonaws.com/allowed-roles")
    };
    let patterns = |namespace: &Value| {
        let annotation = namespace["metadata"]["annotations"][key].as_str()?;
        // One that cannot be read allows nothing.
        Some(if is_kiam {
            vec![annotation.to_owned()]
        } else {
            serde_json::from_str(annotation).unwrap_or_default()
        })
    };
    let named = |namespace: &Value| (text(&namespace["metadata"]["name"]).to_owned(), patterns(namespace));
    let namespaces =
        scene.inventory.list(Kind::NAMESPACE).map(|all| Patterns::from_iter(all.iter().map(named)));
    let annotate = |namespace: &str, patterns: Value| {
        scene.mender.on("annotate --overwrite", "namespace", "", namespace).word(format!("{key}={patterns}"))
    };
    let enforcement = RoleRules::of(daemon).enforcement;
    if !is_kiam && enforcement == Enforcement::None {
        let evidence = match daemon.setting("namespace-restrictions") {
            None if daemon.program.is_nodegate() => {
                "It runs without --namespace-restrictions, which its first release needs."
            }
            None => "It runs without --namespace-restrictions.",
            Some(_) => "It runs with --namespace-restrictions=false.",
        };
        let (mend, losses) = restricting::mend(scene, subject, workloads);
        let finding = label
            .finding(ID, Severity::Warning, evidence)
            .affecting("Roles in use that may not be allowed", losses);
        return report.add(finding.so(ANY_ROLE.replace("there", "in any namespace"), mend));
    }
    if daemon.program.is_nodegate() {
        restricting::check(scene, subject, workloads, report);
    }
    let format = if is_kiam {
        "regexp-anchored".to_owned()
    } else {
        daemon.flag(FORMAT).unwrap_or_default().to_lowercase()
    };
    let namespaces = report.need(&[ID], label, namespaces).unwrap_or_default();
    let namespaces: BTreeMap<_, _> =
        namespaces.into_iter().filter_map(|(name, all)| Some((name, all?))).collect();
    let everything: &[&str] = if format.starts_with("regexp") { &[".*", ".+", "^.*$"] } else { &["*"] };
    let open: Vec<_> =
        namespaces.iter().filter(|(_, all)| all.iter().any(|it| everything.contains(&it.as_str()))).collect();
    if let Some((first, _)) = open.first() {
        let finding =
            label.finding(ID, Severity::Note, format!("In some namespaces, {key} allows every role."));
        let mend =
            Mend::new("List the roles that each needs.", [scene.mender.on("edit", "namespace", "", first)]);
        report.add(finding.affecting("Namespaces", open.iter().map(|(name, _)| name)).so(ANY_ROLE, mend));
    }
    if format != "regexp" || enforcement == Enforcement::Strict {
        return;
    }
    let has_base = daemon.flag("base-role-arn").is_some_and(|base| !base.is_empty())
        || daemon.switch("auto-discover-base-arn")
        || daemon.switch("auto-discover-default-role");
    let tightened =
        |patterns: &[String]| Vec::from_iter(patterns.iter().flat_map(|it| anchored(it, has_base)));
    let loose: Vec<_> = namespaces.iter().filter(|(_, patterns)| tightened(patterns) != **patterns).collect();
    let example =
        loose.first().and_then(|(_, all)| all.iter().find(|it| anchored(it, has_base) != [it.as_str()]));
    let (severity, example) = match example {
        Some(pattern) => (Severity::Warning, format!("and some are not anchored, such as {pattern}")),
        None if namespaces.is_empty() => (Severity::Note, "and nothing anchors them".to_owned()),
        None => return,
    };
    let mend = match daemon.program.is_nodegate() {
        true => {
            let flags = scene.mender.flags(subject, &[FORMAT], &[format!("--{FORMAT}=regexp-anchored")]);
            scene.mender.change(
                subject,
                "Match whole names. A pattern that is meant as a prefix needs a final .*",
                [flags],
            )
        }
        false => Mend::new(
            "End each pattern with $, or with .* if it is meant as a prefix.",
            loose.iter().map(|(name, patterns)| annotate(name, tightened(patterns).into())),
        ),
    };
    let evidence = format!("Allowed roles are regular expressions that match anywhere in an ARN, {example}.");
    let finding =
        label.finding(ID, severity, evidence).affecting("Namespaces", loose.iter().map(|(name, _)| name));
    report.add(finding.so("A namespace that allows app also gets app-admin.", mend));
}

/// The pattern's alternatives, each matching whole names only.
fn anchored(pattern: &str, has_base: bool) -> Vec<String> {
    let (mut depth, mut is_escaped) = (0_i32, false);
    let alternatives = pattern.split(|character| {
        let is_plain = !is_escaped;
        is_escaped = is_plain && character == '\\';
        depth +=
            i32::from(is_plain && "([".contains(character)) - i32::from(is_plain && ")]".contains(character));
        is_plain && character == '|' && depth == 0
    });
    let anchor = |part: &str| {
        // A base goes before the pattern, and so anchors it.
        let has_start = has_base || ["arn:", "^", ".*", ".+"].iter().any(|start| part.starts_with(start));
        let has_end = ["$", ".*", ".+"].iter().any(|end| part.ends_with(end));
        let start = if has_start || part.contains("role/") { "" } else { ".*:role/" };
        format!("{start}{part}{}", if has_end { "" } else { "$" })
    };
    alternatives.map(anchor).collect()
}

#[cfg(test)]
mod tests {
    use super::anchored;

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
