//! `excess-privilege`: dangerous rights that a daemon does not need, and privileged containers.

use ops::daemons::Program;
use ops::json::{items, text};
use serde_json::{Value, json};

use super::rights;
use crate::inventory::{Inventory, Kind, same_namespace};
use crate::mend::{Mend, removal};
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::subject::identity::Identity;
use crate::{Report, Scene};

const ID: Id = Id::ExcessPrivilege;
const RBAC: &str = "rbac.authorization.k8s.io";

/// A verb, a group and a resource.
type Request = (&'static str, &'static str, &'static str);

const EVERYTHING: Request = ("*", "*", "*");
/// Each leads to other identities, to other nodes, or to other tenants' traffic or roles.
const DANGEROUS: [Request; 21] = [
    EVERYTHING,
    ("get", "", "secrets"),
    ("list", "", "secrets"),
    ("create", "", "serviceaccounts/token"),
    ("impersonate", "", "users"),
    ("impersonate", "", "serviceaccounts"),
    ("escalate", RBAC, "clusterroles"),
    ("bind", RBAC, "clusterroles"),
    ("create", "", "pods"),
    ("patch", "", "pods"),
    ("delete", "", "pods"),
    ("create", "", "pods/exec"),
    ("patch", "apps", "daemonsets"),
    ("patch", "apps", "deployments"),
    ("patch", "", "configmaps"),
    ("patch", "", "namespaces"),
    ("patch", "", "nodes"),
    ("delete", "", "nodes"),
    ("get", "", "nodes/proxy"),
    ("patch", "", "services"),
    ("patch", "discovery.k8s.io", "endpointslices"),
];

/// What allows a request.
#[derive(Clone, PartialEq, PartialOrd, Eq, Ord)]
struct Binding {
    /// Empty for a ClusterRoleBinding.
    namespace: String,
    name: String,
}

impl Binding {
    fn kind(&self) -> Kind {
        if self.namespace.is_empty() { Kind::CLUSTER_ROLE_BINDING } else { Kind::ROLE_BINDING }
    }

    /// From `RBAC: allowed by RoleBinding "NAME/NAMESPACE" of ...`. Other authorisers name none.
    fn in_reason(reason: &str) -> Option<Self> {
        let quoted = reason.split_once("RoleBinding \"")?.1.split('"').next()?;
        let (name, namespace) = quoted.split_once('/').unwrap_or((quoted, ""));
        Some(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }
}

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, is_borrowed: bool, report: &mut Report) {
    check_container(scene, subject, report);
    let (label, identity) = (&subject.label, &subject.access.identity);
    if *identity == Identity::None {
        return;
    }
    let Some((user, _)) = report.need(&[ID], label, identity.user()) else { return };
    let needs = rights::needs(subject);
    let is_needed = |(verb, _, resource): &Request| {
        needs.iter().any(|it| it.resource == *resource && it.verbs.contains(verb))
    };
    let requests: Vec<_> = DANGEROUS.into_iter().filter(|request| !is_needed(request)).collect();
    let answers: Vec<Option<Option<Binding>>> = match &scene.inventory.api {
        Some(api) => {
            let attributes = |request @ (verb, group, resource): &Request| {
                let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                let is_global = *request == EVERYTHING
                    || ["users", "clusterroles", "namespaces", "nodes"].contains(&resource);
                // Asking in a namespace covers bindings there and everywhere.
                let namespace = if is_global { "" } else { subject.daemon.namespace() };
                json!({
                    "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                    "namespace": namespace,
                })
            };
            let answers = rights::review(api, identity, &Vec::from_iter(requests.iter().map(attributes)));
            let Some(answers) = report.need(&[ID], label, answers) else { return };
            answers.iter().map(|answer| answer.as_deref().map(Binding::in_reason)).collect()
        }
        None => {
            report.skip(&[ID], label, rights::OFFLINE);
            requests.iter().map(|request| in_files(scene.inventory, identity, *request).map(Some)).collect()
        }
    };
    let mut allowed: Vec<_> =
        requests.iter().zip(answers).filter_map(|(it, answer)| Some((answer?, *it))).collect();
    if allowed.first().is_some_and(|(_, request)| *request == EVERYTHING) {
        allowed.truncate(1);
    }
    allowed.sort();
    for group in allowed.chunk_by(|one, other| one.0 == other.0) {
        let (binding, is_everything) = (group[0].0.as_ref(), group[0].1 == EVERYTHING);
        let list = Vec::from_iter(group.iter().map(|(_, (verb, _, resource))| format!("{verb} {resource}")))
            .join(", ");
        let through =
            binding.map(|it| format!(", through the {} {}", it.kind().name, it.name)).unwrap_or_default();
        let evidence = format!("{user} may {}{through}.", if is_everything { "do anything" } else { &list });
        let severity = if is_everything { Severity::Critical } else { Severity::Warning };
        let need = match subject.daemon.program {
            Program::Other => "Few node daemons need that".to_owned(),
            program => format!("{} does not need that", program.name()),
        };
        let consequence = format!(
            "{need}, and its credentials lie on every node: one broken node gives those rights away."
        );
        let mend = match is_borrowed {
            true => Mend::advice("Give it an identity of its own, as the mend of borrowed-identity says."),
            false => unbind(scene, subject, binding),
        };
        report.add(label.finding(ID, severity, evidence).so(consequence, mend));
    }
}

fn names(entry: &Value, identity: &Identity) -> bool {
    match identity {
        Identity::Account { namespace, name } if entry["kind"] == "ServiceAccount" => {
            entry["name"] == **name && same_namespace(text(&entry["namespace"]), namespace)
        }
        _ => entry["kind"] == "User" && identity.user().is_ok_and(|(user, _)| entry["name"] == user),
    }
}

/// The ClusterRoleBinding among the files that allows a request.
fn in_files(inventory: &Inventory, identity: &Identity, (verb, group, resource): Request) -> Option<Binding> {
    let groups = identity.user().ok()?.1;
    let applies = |it: &Value| {
        names(it, identity) || it["kind"] == "Group" && groups.iter().any(|group| it["name"] == **group)
    };
    let allows = |rule: &Value| {
        let has = |list: &str, wanted: &str| items(&rule[list]).iter().any(|it| it == wanted || it == "*");
        has("verbs", verb)
            && has("apiGroups", group)
            && has("resources", resource)
            && rule["resourceNames"][0].is_null()
    };
    let bindings = inventory.entries.iter().filter(|it| it.kind() == Kind::CLUSTER_ROLE_BINDING.name);
    let binding = bindings.filter(|it| items(&it.value["subjects"]).iter().any(applies)).find(|binding| {
        let role = text(&binding.value["roleRef"]["name"]);
        let rules = inventory.get(Kind::CLUSTER_ROLE, "", role).ok().flatten();
        role == "cluster-admin" || rules.is_some_and(|role| items(&role["rules"]).iter().any(allows))
    })?;
    Some(Binding { namespace: String::new(), name: binding.name().to_owned() })
}

fn unbind(scene: &Scene<'_>, subject: &Subject<'_>, binding: Option<&Binding>) -> Mend {
    let (mender, identity) = (&scene.mender, &subject.access.identity);
    let Some(binding) = binding else {
        let user = identity.user().unwrap_or_default().0;
        let list = mender.kubectl("", "auth can-i --list").word(format!("--as={user}"));
        return Mend::new("RBAC does not grant that, so narrow the API server's other authoriser.", [list]);
    };
    let on_binding = |verb| mender.on(verb, binding.kind().name, &binding.namespace, &binding.name);
    let object = scene
        .inventory
        .get(binding.kind(), &binding.namespace, &binding.name)
        .ok()
        .flatten()
        .unwrap_or_default();
    let role = text(&object["roleRef"]["name"]);
    let position = items(&object["subjects"]).iter().position(|entry| names(entry, identity));
    // Granting what is needed would bind these very roles again.
    let is_needed_role = role == manifests::Component::Proxy.cluster_role() || role.starts_with("nodegate:");
    match position {
        _ if is_needed_role => {
            Mend::new("Take those rules out of the role.", [mender.on("edit", "clusterrole", "", role)])
        }
        Some(index) if subject.daemon.program != Program::Other => {
            let mut commands = rights::grant(scene, subject, identity);
            let patch = removal(&format!("/subjects/{index}"), &object["subjects"][index]);
            commands.push(on_binding("patch").then("--type=json -p").json(&json!(patch)));
            Mend::new("Grant only what it needs, and then take it out of that binding.", commands)
        }
        _ => Mend::new(
            "Bind it to a role with only what it needs, and take it out of that binding.",
            [on_binding("edit")],
        ),
    }
}

fn check_container(scene: &Scene<'_>, subject: &Subject<'_>, report: &mut Report) {
    let (container, mender) = (subject.daemon.container, &scene.mender);
    if container["securityContext"]["privileged"] != true {
        return;
    }
    let with_only = |capabilities: &[&str]| {
        let mut added = items(&container["securityContext"]["capabilities"]["add"]).to_vec();
        added.extend(
            capabilities.iter().map(|it| json!(it)).filter(|it| !added.contains(it)).collect::<Vec<_>>(),
        );
        // Under SELinux a privileged container has this type, without which no netfilter module is loaded for it.
        let se_linux = json!({"type": "spc_t", "level": "s0"});
        let context =
            json!({"privileged": false, "capabilities": {"add": added}, "seLinuxOptions": se_linux});
        let context = json!({"securityContext": context});
        let advice = format!("It needs only {}.", capabilities.join(" and "));
        (Severity::Warning, mender.change(subject, advice, [mender.merge_container(subject, context)]))
    };
    let (severity, mend) = match subject.daemon.program {
        // Every installer runs it so, and it exits if it cannot set its sysctls.
        Program::KubeProxy => {
            let advice = "That is usual for kube-proxy. From 1.29, a privileged init container with \
                          --init-only lets it run with NET_ADMIN. nodegate needs only NET_ADMIN.";
            (Severity::Note, Mend::new(advice, [mender.nodegate("install --help")]))
        }
        Program::NodegateProxy | Program::NodegateIam => with_only(&["NET_ADMIN"]),
        Program::Kube2iam | Program::Kiam => with_only(&["NET_ADMIN", "NET_RAW"]),
        Program::Other => {
            (Severity::Warning, mender.edit(subject, "Add just the capabilities that it needs instead."))
        }
    };
    let evidence = format!("The container {} is privileged.", text(&container["name"]));
    report.add(
        subject.label.finding(ID, severity, evidence).so("Whoever breaks into it is root on the node.", mend),
    );
}
