//! `borrowed-identity`: a daemon that acts as, or can read the keys of, somebody else.

use ops::daemons::{Daemon, Program};
use ops::json::text;
use serde_json::{Value, json};

use super::control_plane::ControlPlane;
use super::{rights, servers};
use crate::inventory::same_namespace;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::shell::Command;
use crate::subject::Subject;
use crate::subject::identity::Identity;
use crate::workloads::Workload;
use crate::{Report, Scene};

const ID: Id = Id::BorrowedIdentity;
const KUBELET: &str = "the kubelet's credentials";
const ADMIN: &str = "an administrator's credentials";
const KEYS: &str = "the cluster's certificates and private keys";

/// By the end of their paths.
const FILES: [(&str, &str); 14] = [
    ("/kubelet.conf", KUBELET),
    ("/bootstrap-kubelet.conf", KUBELET),
    ("/kubelet.kubeconfig", KUBELET),
    ("/kubelet/kubeconfig", KUBELET),
    ("/kubeconfig-kubelet", KUBELET),
    ("/worker-kubeconfig.yaml", KUBELET),
    ("/admin.conf", ADMIN),
    ("/super-admin.conf", ADMIN),
    ("/admin.kubeconfig", ADMIN),
    ("/.kube/config", ADMIN),
    ("/.kube", ADMIN),
    ("/k3s.yaml", ADMIN),
    ("/controller-manager.conf", "the controller manager's credentials"),
    ("/scheduler.conf", "the scheduler's credentials"),
];
const FOLDERS: [(&str, &str); 3] =
    [("/etc/kubernetes/pki", KEYS), ("/etc/kubernetes/ssl", KEYS), ("/var/lib/kubelet/pki", KUBELET)];

/// What a path on the node is, or holds.
fn secret_at(path: &str) -> Option<&'static str> {
    let within = |inner: &str, outer: &str| std::path::Path::new(inner).starts_with(outer);
    let name = path.rsplit('/').next().unwrap_or_default();
    // An authority's certificate is public, and a proxy may have a certificate of its own.
    let is_harmless =
        name.ends_with(".crt") || name == "ca.pem" || name.contains("proxy") && !name.contains("front");
    let file = FILES.iter().find(|(end, _)| path.ends_with(end));
    let folder =
        || FOLDERS.iter().find(|(folder, _)| within(folder, path) || within(path, folder) && !is_harmless);
    file.or_else(folder).map(|(_, what)| *what)
}

/// Returns whether the daemon acts as someone whose rights must not be changed for its sake.
pub fn check(
    scene: &Scene<'_>,
    subject: &Subject<'_>,
    workloads: &[Workload<'_>],
    plane: &ControlPlane,
    report: &mut Report,
) -> bool {
    let (daemon, label) = (&subject.daemon, &subject.label);
    let mounts = daemon.host_mounts();
    let exposed: Vec<_> =
        mounts.iter().filter_map(|(volume, path)| Some((*volume, path, secret_at(path)?))).collect();
    let volumes: Vec<_> = exposed.iter().map(|(volume, ..)| *volume).collect();
    let others =
        exposed.iter().filter(|(_, path, _)| subject.access.identity != Identity::OnHost(path.to_string()));
    let mut evidence: Vec<_> =
        others.map(|(_, path, what)| format!("It mounts the node's {path}, with {what}.")).collect();
    let acts_as = match &subject.access.identity {
        Identity::OnHost(path) => {
            secret_at(path).map(|what| format!("It logs in with {what}, from {path} on the node."))
        }
        Identity::User { name, groups } => {
            let is_admin =
                groups.iter().any(|it| ["system:masters", "kubeadm:cluster-admins"].contains(&it.as_str()));
            let what =
                if is_admin { Some(ADMIN) } else { name.starts_with("system:node:").then_some(KUBELET) };
            what.map(|what| format!("It logs in as {name} ({}), with {what}.", groups.join(", ")))
        }
        _ => None,
    };
    if let Some(acts_as) = acts_as {
        evidence.insert(0, acts_as);
        report.add(label.finding(ID, Severity::Critical, evidence.join(" ")).so(
            "Whoever breaks into it has all the rights of that identity, the audit log blames the wrong \
             party, and its own rights cannot be changed alone.",
            leave_kubeconfig(scene, subject, &volumes, plane),
        ));
        return true;
    }
    if !exposed.is_empty() {
        let advice = "Drop the mount, or narrow it to the files that the daemon needs.";
        let holds_own = matches!(subject.access.identity, Identity::OnHost(_) | Identity::Unknown(_));
        let mend = match holds_own || daemon.program == Program::Other || may_read(subject, &volumes) {
            true => scene.mender.edit(subject, advice),
            false => scene.mender.change(
                subject,
                advice,
                [scene.mender.merge(subject, unmounting(daemon, &volumes))],
            ),
        };
        let finding = label.finding(ID, Severity::Warning, evidence.join(" "));
        report.add(finding.so("Whoever breaks into it can read them, and act as their owner.", mend));
    }
    let name = match &subject.access.identity {
        Identity::Account { name, .. } => name,
        Identity::None | Identity::User { .. } => return false,
        unknown => {
            report.need(&[ID], label, unknown.user());
            return false;
        }
    };
    let sharers: Vec<_> =
        workloads.iter().filter(|it| shares(it, subject, name)).map(Workload::name).collect();
    let evidence = match name.as_str() {
        "default" => {
            "It runs as the ServiceAccount default, like every pod of its namespace that names none."
                .to_owned()
        }
        _ if sharers.is_empty() => return false,
        _ => format!("It shares the ServiceAccount {name} with other workloads."),
    };
    let mend = match name == daemon.service_account() {
        true => {
            let (name, mut commands) = own_account(scene, subject);
            commands.push(scene.mender.merge(subject, json!({"serviceAccountName": name})));
            scene.mender.change(subject, account_advice(subject), commands)
        }
        false => leave_kubeconfig(scene, subject, &[], plane),
    };
    let finding = label.finding(ID, Severity::Warning, evidence).affecting("Others on it", sharers);
    report.add(finding.so("They all have each right that any one of them needs.", mend));
    true
}

/// Whether its flags or files mention one of these mounts, as a kubeconfig's `certificate-authority` may.
fn may_read(subject: &Subject<'_>, volumes: &[&str]) -> bool {
    let files = subject.access.kubeconfig.iter().flatten().chain(&subject.settings.file).flatten();
    let mut said = subject.daemon.arguments.join(" ");
    said.extend(files.map(|file| String::from_utf8_lossy(&file.content)));
    // A path in a kubeconfig may be relative, so the last part is enough.
    let is_mentioned =
        |path: &str| said.contains(path.trim_end_matches('/').rsplit('/').next().unwrap_or(path));
    let mut mounts = ops::json::items(&subject.daemon.container["volumeMounts"]).iter();
    mounts.any(|it| volumes.contains(&text(&it["name"])) && is_mentioned(text(&it["mountPath"])))
}

/// The same program for another architecture or system is no stranger.
fn shares(workload: &Workload<'_>, subject: &Subject<'_>, account: &str) -> bool {
    let other = Daemon::any(workload.pod);
    let is_twin = workload.entry.kind() == "DaemonSet"
        && (other.program != Program::Other && other.program == subject.daemon.program
            || workload.entry.name() == format!("{}-windows", subject.daemon.name()));
    !std::ptr::eq(&workload.entry.value, subject.daemon.object)
        && same_namespace(workload.entry.namespace(), subject.daemon.namespace())
        && other.service_account() == account
        && !(is_twin || other.is_static())
}

fn account_advice(subject: &Subject<'_>) -> &'static str {
    match subject.daemon.program {
        Program::Other => "Give it a ServiceAccount of its own, and bind that to the rights that it needs.",
        _ => "Give it a ServiceAccount of its own.",
    }
}

/// A new account's name, and the commands that create it with the rights that the daemon needs.
fn own_account(scene: &Scene<'_>, subject: &Subject<'_>) -> (String, Vec<Command>) {
    let (namespace, name) = (subject.home(), subject.daemon.name());
    let name =
        if name == subject.daemon.service_account() { format!("{name}-daemon") } else { name.to_owned() };
    let mut commands =
        vec![scene.mender.ensure(scene.mender.kubectl(namespace, "create serviceaccount").word(&name))];
    let account = Identity::Account { namespace: namespace.to_owned(), name: name.clone() };
    commands.extend(rights::grant(scene, subject, &account));
    (name, commands)
}

/// A strategic merge patch of the pod's spec.
fn unmounting(daemon: &Daemon<'_>, volumes: &[&str]) -> Value {
    let mounts = ops::json::items(&daemon.container["volumeMounts"]).iter();
    let mounts = mounts.filter(|mount| volumes.contains(&text(&mount["name"])));
    let mounts = Value::from_iter(mounts.map(|it| json!({"mountPath": it["mountPath"], "$patch": "delete"})));
    json!({"containers": [{"name": daemon.container["name"], "volumeMounts": mounts}]})
}

/// The kubeconfig goes last, so that the daemon has a working identity after every step.
fn leave_kubeconfig(
    scene: &Scene<'_>,
    subject: &Subject<'_>,
    volumes: &[&str],
    plane: &ControlPlane,
) -> Mend {
    let (daemon, mender) = (&subject.daemon, &scene.mender);
    if daemon.is_pod() {
        return Mend::new(
            "Issue it a kubeconfig of its own on a control-plane machine, and name that in its file on each \
             node.",
            daemon
                .program
                .is_proxy()
                .then(|| Command::new("kubeadm kubeconfig user --client-name=system:kube-proxy")),
        );
    }
    let (name, mut commands) = own_account(scene, subject);
    commands.push(mender.merge(subject, json!({"serviceAccountName": name})));
    let server = plane.best().filter(|_| daemon.program.is_proxy());
    commands.extend(server.iter().map(|server| servers::set_server(scene, subject, server)));
    let lacks_server = daemon.program.is_proxy() && server.is_none();
    let is_by_flag =
        daemon.flag("kubeconfig").is_some() && subject.settings.file.is_none() && !daemon.is_in_script;
    if lacks_server || !is_by_flag {
        let and_server = if lacks_server {
            " set KUBERNETES_SERVICE_HOST and _PORT to a real API server, and"
        } else {
            ""
        };
        let advice = format!(
            "{} Then{and_server} take the kubeconfig and those mounts away.",
            account_advice(subject)
        );
        commands.push(mender.on_daemon("edit", subject));
        return mender.change(subject, advice, commands);
    }
    commands.push(mender.flags(subject, &["kubeconfig", "master"], &[]));
    commands.extend((!volumes.is_empty()).then(|| mender.merge(subject, unmounting(daemon, volumes))));
    mender.change(subject, format!("{} Then take the kubeconfig away.", account_advice(subject)), commands)
}
