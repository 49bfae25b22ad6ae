//! `excess-privilege`: a privileged container, or dangerous permissions that a daemon does not need.

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::rbac::v1::{self, ClusterRole, ClusterRoleBinding, PolicyRule, RoleBinding, Subject};
use model::{Api, Error, Query, Source};

use crate::commands::remove_item;
use crate::prelude::*;
use crate::shared::identity::is_borrowed;
use crate::shared::rbac;

/// A verb, an API group and a resource.
type Action = (&'static str, &'static str, &'static str);
/// The allowed actions, by the binding that allows them. The key is `None` for an authorizer other than RBAC.
type Grants = BTreeMap<Option<ObjectRef>, Vec<Action>>;

const EVERYTHING: Action = ("*", "*", "*");
/// API groups, resources and verbs that give access to other identities, other nodes, or others' traffic or roles.
const DANGEROUS: [(&str, &str, &[&str]); 16] = [
    ("*", "*", &["*"]),
    ("", "secrets", &["get", "list"]),
    ("", "serviceaccounts/token", &["create"]),
    ("", "users", &["impersonate"]),
    ("", "serviceaccounts", &["impersonate"]),
    ("rbac.authorization.k8s.io", "clusterroles", &["escalate", "bind"]),
    ("", "pods", &["create", "patch", "delete"]),
    ("", "pods/exec", &["create"]),
    ("apps", "daemonsets", &["patch"]),
    ("apps", "deployments", &["patch"]),
    ("", "configmaps", &["patch"]),
    ("", "namespaces", &["patch"]),
    ("", "nodes", &["patch", "delete"]),
    ("", "nodes/proxy", &["get"]),
    ("", "services", &["patch"]),
    ("discovery.k8s.io", "endpointslices", &["patch"]),
];
const CLUSTER_SCOPED: [&str; 6] = ["*", "users", "clusterroles", "namespaces", "nodes", "nodes/proxy"];

/// The fields that a RoleBinding and a ClusterRoleBinding share.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Binding {
    subjects: Vec<Subject>,
    role_ref: v1::RoleRef,
}

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    check_container(daemon, out);
    let Some(identity) = out.require(daemon.resolved.identity.as_ref()) else { return };
    let Some((user, _)) = identity.user() else { return };
    let (needed, mut actions) = (rbac::needed(daemon), Vec::new());
    for (group, resource, verbs) in DANGEROUS {
        let is_needed = |verb| needed.iter().any(|it| it.resource == resource && it.verbs.contains(verb));
        actions.extend(verbs.iter().filter(|verb| !is_needed(verb)).map(|verb| (*verb, group, resource)));
    }
    let mut grants = match out.require(cluster.source.api().ok_or(rbac::NEEDS_API_SERVER)) {
        Some(api) => out.require(review(api, daemon, identity, &actions)).unwrap_or_default(),
        None => grants_in_files(&cluster.source, identity, actions),
    };
    let is_admin = grants.values().any(|actions| actions.contains(&EVERYTHING));
    grants.retain(|_, actions| !is_admin || actions.contains(&EVERYTHING));
    let need = match daemon.program {
        Program::Other => "Few node daemons need that".to_owned(),
        program => format!("{} does not need that", program.name()),
    };
    let impact = format!("{need}, and its credentials are on every node: one broken node gives them away.");
    for (binding, actions) in grants {
        let list = Vec::from_iter(actions.iter().map(|(verb, _, resource)| format!("{verb} {resource}")));
        let (severity, list) =
            if is_admin { (Critical, "do anything") } else { (Warning, &*list.join(", ")) };
        let through = binding.as_ref().map(|it| format!(", through the {} {}", it.kind, it.name()));
        let fix = revoke(cluster, daemon, identity, binding.as_ref());
        out.add(severity, format!("{user} may {list}{}.", through.unwrap_or_default()), &impact, fix);
    }
}

fn review(api: &Api, daemon: &NodeDaemon, identity: &Identity, actions: &[Action]) -> Result<Grants, Error> {
    // A review in a namespace covers the RoleBindings there, and the ClusterRoleBindings too.
    let request = |(verb, group, resource): &Action| ResourceAttributes {
        namespace: (!CLUSTER_SCOPED.contains(resource)).then(|| daemon.workload.namespace().to_owned()),
        ..rbac::request(verb, group, resource)
    };
    let answers = rbac::review(api, identity, &Vec::from_iter(actions.iter().map(request)))?;
    let mut grants = Grants::new();
    for (action, reason) in actions.iter().zip(answers) {
        reason.inspect(|reason| grants.entry(binding_in(reason)).or_default().push(*action));
    }
    Ok(grants)
}

/// The API names the binding only in a review's reason: `RBAC: allowed by RoleBinding "NAME/NAMESPACE" of ...`.
fn binding_in(reason: &str) -> Option<ObjectRef> {
    let quoted = reason.split_once("RoleBinding \"")?.1.split('"').next()?;
    Some(match quoted.split_once('/') {
        Some((name, namespace)) => ObjectRef::of::<RoleBinding>(namespace, name),
        None => ObjectRef::of::<ClusterRoleBinding>("", quoted),
    })
}

/// What the ClusterRoleBindings among the files allow. Each action is put down to the first that allows it.
fn grants_in_files(source: &Source, identity: &Identity, mut actions: Vec<Action>) -> Grants {
    let (groups, mut grants) = (identity.user().unwrap_or_default().1, Grants::new());
    let applies = |it: &Subject| names(it, identity) || it.kind == "Group" && groups.contains(&it.name);
    let query = Query::<ClusterRoleBinding>::all();
    let bindings = source.files().into_iter().flat_map(|it| it.select(&query)).filter_map(|it| it.1.ok());
    for binding in bindings.filter(|binding| binding.subjects.iter().flatten().any(applies)) {
        let name = &binding.role_ref.name;
        let role: ClusterRole = source.require(&ObjectRef::of::<ClusterRole>("", name)).unwrap_or_default();
        let is_allowed =
            |action| name == "cluster-admin" || role.rules.iter().flatten().any(|it| allows(it, action));
        for action in actions.extract_if(.., |action| is_allowed(*action)) {
            grants.entry(Some(ObjectRef::to(&binding))).or_default().push(action);
        }
    }
    grants
}

fn allows(rule: &PolicyRule, (verb, group, resource): Action) -> bool {
    let has =
        |list: Option<&Vec<String>>, wanted| list.into_iter().flatten().any(|it| it == wanted || it == "*");
    has(Some(&rule.verbs), verb)
        && has(rule.api_groups.as_ref(), group)
        && has(rule.resources.as_ref(), resource)
        && rule.resource_names.iter().all(Vec::is_empty)
}

/// Whether a binding's subject names `identity` itself, and not a group of it.
fn names(subject: &Subject, identity: &Identity) -> bool {
    match identity {
        Identity::ServiceAccount { namespace, name } if subject.kind == "ServiceAccount" => {
            subject.name == *name
                && is_same_namespace(subject.namespace.as_deref().unwrap_or_default(), namespace)
        }
        _ => subject.kind == "User" && identity.user().is_some_and(|(user, _)| subject.name == user),
    }
}

fn revoke(cluster: &Cluster, daemon: &NodeDaemon, identity: &Identity, binding: Option<&ObjectRef>) -> Fix {
    let commands = &cluster.commands;
    if is_borrowed(cluster, daemon) {
        return Fix::advice("Give it an identity of its own, as the fix for borrowed-identity says.");
    }
    let Some(binding) = binding else {
        let user = identity.user().unwrap_or_default().0;
        let list = commands.kubectl("", "auth can-i --list").arg(format!("--as={user}"));
        return Fix::new("RBAC does not grant that, so narrow the API server's other authorizer.", [list]);
    };
    let Binding { subjects, role_ref: role } = cluster.source.require(binding).unwrap_or_default();
    // Granting what the daemon needs would bind these same roles again.
    if role.name == Component::Proxy.cluster_role() || role.name.starts_with(rbac::GRANT_PREFIX) {
        let edit = commands.on("edit", &ObjectRef::of::<ClusterRole>("", &role.name));
        return Fix::new("Take those rules out of the role.", [edit]);
    }
    let index = subjects.iter().position(|subject| names(subject, identity));
    let Some(index) = index.filter(|_| daemon.program != Program::Other) else {
        let advice = "Bind it to a role with only what it needs, and take it out of that binding.";
        return Fix::new(advice, [commands.on("edit", binding)]);
    };
    let unbind = commands.json_patch(binding, &remove_item(&format!("/subjects/{index}"), &subjects[index]));
    let advice = "Grant only what it needs, and then take it out of that binding.";
    Fix::new(advice, rbac::grant(daemon, identity).into_iter().chain([unbind]))
}

fn check_container(daemon: &NodeDaemon, out: &mut Findings) {
    let context = daemon.container.security_context.clone().unwrap_or_default();
    if context.privileged != Some(true) {
        return;
    }
    let use_capabilities = |needed: &[&str]| {
        let mut added = context.capabilities.and_then(|it| it.add).unwrap_or_default();
        added.retain(|it| !needed.contains(&&**it));
        added.extend(needed.iter().map(ToString::to_string));
        // Under SELinux a privileged container has this type, without which no netfilter module is loaded for it.
        let se_linux = json!({"type": "spc_t", "level": "s0"});
        let patch = json!({"privileged": false, "capabilities": {"add": added}, "seLinuxOptions": se_linux});
        let advice = format!("It needs only {}.", needed.join(" and "));
        (Warning, daemon.fix(advice, [daemon.patch_container("securityContext", patch)]))
    };
    let (severity, fix) = match daemon.program {
        // Every installer runs kube-proxy so, because it exits if it cannot set its sysctls.
        Program::KubeProxy => {
            let advice = "That is usual for kube-proxy. From 1.29, a privileged init container with --init-only \
                          lets it run with NET_ADMIN. nodegate needs only NET_ADMIN.";
            (Note, Fix::new(advice, [daemon.commands.nodegate("install --help")]))
        }
        Program::NodegateProxy | Program::NodegateIam => use_capabilities(&["NET_ADMIN"]),
        Program::Kube2iam | Program::Kiam => use_capabilities(&["NET_ADMIN", "NET_RAW"]),
        Program::Other => (Warning, daemon.fix_by_editing("Give it just the capabilities that it needs.")),
    };
    let found = format!("The container {} is privileged.", daemon.container.name);
    out.add(severity, found, "Whoever breaks into it is root on the node.", fix);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    const ID: &str = "excess-privilege";

    fn check_bound_to(role: &str, rule: &str) -> Outcome {
        let binding = format!(
            "{{kind: ClusterRoleBinding, metadata: {{name: b}}, roleRef: {{name: {role}}},
              subjects: [{{kind: ServiceAccount, namespace: kube-system, name: agent}}]}}"
        );
        let role =
            format!("{{kind: ClusterRole, metadata: {{name: own}}, rules: [{{apiGroups: [''], {rule}}}]}}");
        check(ID, &[&daemon_set("agent", "command: [kube2iam]", ""), &binding, &role])
    }

    #[test]
    fn cluster_admin_is_critical() {
        check_bound_to("cluster-admin", "")
            .assert_finds(Critical, "do anything, through the ClusterRoleBinding b");
    }

    #[test]
    fn reading_secrets_is_a_warning() {
        let outcome = check_bound_to("own", "resources: [secrets], verbs: ['*']");
        outcome.assert_finds(Warning, "may get secrets, list secrets, through");
    }

    #[test]
    fn one_named_secret_is_no_excess() {
        check_bound_to("own", "resources: [secrets], verbs: [get], resourceNames: [a]").assert_no_finding();
    }

    #[test]
    fn a_privileged_kube_proxy_is_a_note() {
        let proxy = daemon_set("proxy", "command: [kube-proxy], securityContext: {privileged: true}", "");
        check(ID, &[&proxy]).assert_finds(Note, "privileged");
    }

    #[test]
    fn a_privileged_agent_is_a_warning() {
        let agent = daemon_set("agent", "command: [kube2iam], securityContext: {privileged: true}", "");
        check(ID, &[&agent]).assert_finds(Warning, "privileged");
    }

    #[test]
    fn a_reviews_reason_names_the_binding() {
        let reason = r#"RBAC: allowed by RoleBinding "nosy/shop" of ClusterRole "reader" to User "a""#;
        assert_eq!(binding_in(reason), Some(ObjectRef::of::<RoleBinding>("shop", "nosy")));
    }
}
