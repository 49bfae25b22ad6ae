//! `missing-permission`: a daemon that lacks a token, its ServiceAccount, or a permission that it needs.

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use model::{Api, Error, Permission};

use crate::prelude::*;
use crate::shared::identity::is_borrowed;
use crate::shared::rbac;

/// One verb of a permission.
type Verb = (Permission, &'static str);

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    match daemon.program {
        Program::Other => return out.skip("what it needs is not known"),
        Program::Kiam => return,
        _ => {}
    }
    if daemon.resolved.identity == Ok(Identity::None) {
        let found = "No kubeconfig gives it a cluster, and no ServiceAccount token is mounted.";
        let mount = daemon.patch_pod_spec(json!({"automountServiceAccountToken": true}));
        let fix = daemon.fix("Give it an identity.", [mount]);
        out.add(Critical, found, "It cannot start.", fix).unless(daemon.hidden_settings());
        return;
    }
    let Some(api) = out.require(cluster.source.api().ok_or(rbac::NEEDS_API_SERVER)) else { return };
    let Some(identity) = out.require(daemon.resolved.identity.as_ref()) else { return };
    let is_borrowed = is_borrowed(cluster, daemon);
    if let (Identity::ServiceAccount { namespace, name }, false) = (identity, is_borrowed)
        && let Some(None::<Value>) = out.require(api.get(&ObjectRef::of::<ServiceAccount>(namespace, name)))
    {
        let create = cluster.commands.kubectl(namespace, "create serviceaccount").arg(name);
        let fix = Fix::new("Create it.", [create]);
        let impact = "No new pod is created, and the tokens of those that run are refused.";
        out.add(Critical, format!("Its ServiceAccount {name} does not exist."), impact, fix);
    }
    if let Some(denied) = out.require(denied(api, daemon, identity)).filter(|denied| !denied.is_empty()) {
        report_denied(daemon, identity, is_borrowed, &denied, out);
    }
}

/// Each verb that the daemon needs and may not use.
fn denied(api: &Api, daemon: &NodeDaemon, identity: &Identity) -> Result<Vec<Verb>, Error> {
    let needed = rbac::needed(daemon).into_iter().filter(|it| is_applicable(api, it));
    let verbs = Vec::from_iter(needed.flat_map(|it| it.verbs.iter().map(move |verb| (it, *verb))));
    let request = |(it, verb): &Verb| ResourceAttributes {
        name: it.name.map(str::to_owned),
        ..rbac::request(verb, it.group, it.resource)
    };
    let answers = rbac::review(api, identity, &Vec::from_iter(verbs.iter().map(request)))?;
    Ok(verbs.into_iter().zip(answers).filter(|(_, answer)| answer.is_none()).map(|(verb, _)| verb).collect())
}

/// False for an optional permission on a resource that an older cluster lacks, as its built-in roles then do.
fn is_applicable(api: &Api, permission: &Permission) -> bool {
    let has_it = |list: APIResourceList| list.resources.iter().any(|it| it.name == permission.resource);
    let path = format!("/apis/{}/v1", permission.group);
    permission.optional_for.is_none()
        || permission.group.is_empty()
        || api.get_path(&path).map_or(true, |list| list.is_some_and(has_it))
}

fn report_denied(daemon: &NodeDaemon, who: &Identity, borrowed: bool, denied: &[Verb], out: &mut Findings) {
    let (mut actions, mut lost_features, mut is_required) = (Vec::new(), Vec::new(), false);
    for group in denied.chunk_by(|a, b| a.0 == b.0) {
        let (permission, verbs) = (group[0].0, Vec::from_iter(group.iter().map(|(_, verb)| *verb)));
        actions.push(format!("{} {}", verbs.join(" or "), permission.resource));
        lost_features.extend(permission.optional_for);
        is_required |= permission.optional_for.is_none();
    }
    let (severity, impact) = match (is_required, daemon.program.is_proxy()) {
        (false, _) => (Note, &*format!("It works, but without {}.", lost_features.join(" or "))),
        (true, true) => (Critical, "It cannot watch the cluster, so Services go stale or never work."),
        (true, false) => (Critical, "It cannot start its work, so pods get no credentials."),
    };
    let fix = if borrowed {
        Fix::advice("Do not widen a borrowed identity. The fix for borrowed-identity grants these.")
    } else if *who == Identity::Anonymous {
        daemon.fix_by_editing("Give it a kubeconfig with credentials, or drop --master.")
    } else {
        Fix::new("Grant what it needs.", rbac::grant(daemon, who))
    };
    let found = format!("{} may not {}.", who.user().unwrap_or_default().0, actions.join("; "));
    // A hidden --kubeconfig would give it another identity.
    out.add(severity, found, impact, fix).unless(daemon.hidden_flags());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, cluster, daemon_set, pod_of};

    const ID: &str = "missing-permission";
    const PROXY: &str = "command: [kube-proxy]";
    const NO_TOKEN: &str = "automountServiceAccountToken: false";

    fn severity_without(resource: &str, container: &str) -> Severity {
        let (cluster, mut out) = (cluster(&[&daemon_set("proxy", container, "")]), Findings::default());
        let daemon = &cluster.daemons[0];
        let permission = rbac::needed(daemon).into_iter().find(|it| it.resource == resource).unwrap();
        report_denied(
            daemon,
            daemon.resolved.identity.as_ref().unwrap(),
            false,
            &[(permission, "list")],
            &mut out,
        );
        out.all[0].severity
    }

    #[test]
    fn a_pod_without_a_token_is_critical() {
        let outcome = check(ID, &[&daemon_set("proxy", PROXY, NO_TOKEN), &pod_of("proxy", PROXY, NO_TOKEN)]);
        outcome.assert_finds(Critical, "no ServiceAccount token");
    }

    #[test]
    fn a_bare_manifest_without_a_token_is_a_warning() {
        check(ID, &[&daemon_set("proxy", PROXY, NO_TOKEN)]).assert_finds(Warning, "a webhook may add");
    }

    #[test]
    fn files_cannot_show_that_permissions_are_enough() {
        check(ID, &[&daemon_set("proxy", PROXY, "")]).assert_no_finding().assert_skips("only an API server");
    }

    #[test]
    fn kiams_agent_needs_no_permission() {
        check(ID, &[&daemon_set("agent", "command: [kiam, agent]", NO_TOKEN)]).assert_passes();
    }

    #[test]
    fn a_required_permission_is_critical() {
        assert_eq!(severity_without("services", PROXY), Critical);
    }

    #[test]
    fn an_optional_permission_is_a_note() {
        assert_eq!(severity_without("events", PROXY), Note);
    }

    #[test]
    fn an_entry_point_may_bring_another_identity() {
        assert_eq!(severity_without("services", "image: kube-proxy"), Warning);
    }
}
