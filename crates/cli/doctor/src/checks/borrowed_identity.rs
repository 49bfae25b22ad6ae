//! `borrowed-identity`: a daemon that logs in as somebody else, or can read somebody else's keys.

use k8s_openapi::api::core::v1::VolumeMount;
use model::daemon::Unresolved;

use crate::prelude::*;
use crate::shared::identity::{credentials_at, privileged_login, shared_account};
use crate::shared::{rbac, servers};

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let identity = &daemon.resolved.identity;
    let (mut found, mut mounts) = (Vec::new(), Vec::new());
    for (volume, path) in daemon.host_mounts() {
        let Some(credentials) = credentials_at(&path) else { continue };
        mounts.extend(daemon.container.volume_mounts.iter().flatten().filter(|mount| mount.name == volume));
        if *identity != Err(Unresolved::OnHost(path.clone())) {
            found.push(format!("It mounts the node's {path}, with {credentials}."));
        }
    }
    mounts.dedup();
    if let Some(login) = privileged_login(daemon) {
        found.insert(0, login);
        let impact = "Whoever breaks into it has all the permissions of that identity, the audit log blames the \
                      wrong party, and the daemon's permissions cannot be changed on their own.";
        out.add(Critical, found.join(" "), impact, replace_kubeconfig(cluster, daemon, &mounts));
        return;
    }
    if !mounts.is_empty() {
        let advice = "Drop the mount, or narrow it to the files that the daemon needs.";
        let may_need_them =
            identity.is_err() || daemon.program == Program::Other || mentions(daemon, &mounts);
        let command = if may_need_them { daemon.kubectl("edit") } else { unmount(daemon, &mounts) };
        let impact = "Whoever breaks into it can read them, and act as their owner.";
        out.add(Warning, found.join(" "), impact, daemon.fix(advice, [command]));
    }
    out.require(identity.as_ref());
    let Some((account, others)) = shared_account(cluster, daemon) else { return };
    let note = if account == "default" { ", like every pod that names none" } else { ", which it shares" };
    let found = format!("It runs as the ServiceAccount {account}{note}.");
    let fix = match account == daemon.workload.service_account() {
        true => daemon.fix(own_account_advice(daemon), use_own_account(daemon)),
        false => replace_kubeconfig(cluster, daemon, &[]),
    };
    let impact = "They all have every permission that any one of them needs.";
    out.add(Warning, found, impact, fix).affecting("Other workloads", others);
}

/// Whether the daemon's flags or files mention one of the mounts, as a kubeconfig's `certificate-authority` may.
fn mentions(daemon: &NodeDaemon, mounts: &[&VolumeMount]) -> bool {
    let files = daemon.resolved.kubeconfig.iter().chain(&daemon.resolved.config_file).flatten();
    let mut text = daemon.arguments.join(" ");
    text.extend(files.map(|file| String::from_utf8_lossy(&file.content)));
    // A path in a kubeconfig may be relative, so the last component is enough.
    let mut names = mounts.iter().filter_map(|it| it.mount_path.trim_end_matches('/').rsplit('/').next());
    names.any(|name| text.contains(name))
}

fn unmount(daemon: &NodeDaemon, mounts: &[&VolumeMount]) -> Command {
    let deletions = mounts.iter().map(|mount| json!({"mountPath": mount.mount_path, "$patch": "delete"}));
    daemon.patch_container("volumeMounts", Value::from_iter(deletions))
}

fn own_account_advice(daemon: &NodeDaemon) -> &'static str {
    match daemon.program {
        Program::Other => "Give it a ServiceAccount of its own, with the permissions that it needs.",
        _ => "Give it a ServiceAccount of its own.",
    }
}

/// Creates a ServiceAccount, grants it what the daemon needs, and makes the daemon use it.
fn use_own_account(daemon: &NodeDaemon) -> Vec<Command> {
    let (namespace, name) = (daemon.namespace().to_owned(), daemon.workload.name());
    let name = if name == daemon.workload.service_account() { format!("{name}-daemon") } else { name.into() };
    let create =
        daemon.commands.idempotent(daemon.commands.kubectl(&namespace, "create serviceaccount").arg(&name));
    let switch = daemon.patch_pod_spec(json!({"serviceAccountName": name}));
    [vec![create], rbac::grant(daemon, &Identity::ServiceAccount { namespace, name }), vec![switch]].concat()
}

/// Moves the daemon from its kubeconfig to a new ServiceAccount. The kubeconfig is removed last, so that the daemon
/// has a working identity after every step.
fn replace_kubeconfig(cluster: &Cluster, daemon: &NodeDaemon, mounts: &[&VolumeMount]) -> Fix {
    let is_proxy = daemon.program.is_proxy();
    if daemon.workload.is_pod() {
        let advice =
            "Issue it a kubeconfig of its own on a control-plane machine, and use that on each node.";
        let issue = Command::new("kubeadm kubeconfig user --client-name=system:kube-proxy");
        return Fix::new(advice, is_proxy.then_some(issue));
    }
    let mut commands = use_own_account(daemon);
    // Without its kubeconfig, a proxy needs an address other than the ClusterIP.
    let server = cluster.control_plane.best_address().filter(|_| is_proxy);
    commands.extend(server.iter().map(|server| servers::set_variables(daemon, server)));
    let is_named_by_flag = daemon.flag("kubeconfig").is_some() && daemon.resolved.config_file.is_none();
    let last_step = if is_proxy && server.is_none() {
        commands.push(daemon.kubectl("edit"));
        "point KUBERNETES_SERVICE_HOST and _PORT at an API server, and remove the kubeconfig and those mounts"
    } else if !is_named_by_flag || daemon.launch == Launch::Script {
        commands.push(daemon.kubectl("edit"));
        "remove the kubeconfig and those mounts"
    } else {
        commands.push(daemon.patch_flags(&["kubeconfig", "master"], &[]));
        commands.extend((!mounts.is_empty()).then(|| unmount(daemon, mounts)));
        "remove the kubeconfig"
    };
    daemon.fix(format!("{} Then {last_step}.", own_account_advice(daemon)), commands)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    const ID: &str = "borrowed-identity";

    fn check_mount(flags: &str, path: &str) -> Outcome {
        let container = format!("command: [kube-proxy, {flags}], volumeMounts: [{{name: v, mountPath: /m}}]");
        let volumes = format!("volumes: [{{name: v, hostPath: {{path: {path}}}}}]");
        check(ID, &[&daemon_set("proxy", &container, &volumes)])
    }

    #[test]
    fn the_kubelets_kubeconfig_is_critical() {
        let outcome = check_mount("--kubeconfig=/m", "/etc/kubernetes/kubelet.conf");
        outcome.assert_finds(Critical, "logs in with the kubelet's credentials");
    }

    #[test]
    fn an_unknown_kubeconfig_on_the_node_is_not_checked() {
        check_mount("--kubeconfig=/m", "/etc/login").assert_no_finding().assert_skips("a file on the nodes");
    }

    #[test]
    fn a_mounted_pki_folder_is_a_warning() {
        check_mount("", "/etc/kubernetes").assert_finds(Warning, "private keys");
    }

    #[test]
    fn a_mounted_ca_certificate_passes() {
        check_mount("", "/etc/kubernetes/pki/ca.crt").assert_passes();
    }

    #[test]
    fn a_shared_account_is_a_warning() {
        let proxy = daemon_set("proxy", "command: [kube-proxy]", "");
        let outcome = check(ID, &[&proxy, &daemon_set("logs", "image: logs", "serviceAccountName: proxy")]);
        assert_eq!(outcome.assert_finds(Warning, "shares").affected, ["kube-system/daemonset/logs"]);
    }

    #[test]
    fn one_program_in_two_daemon_sets_may_share_an_account() {
        let arm = daemon_set("arm", "command: [kube-proxy]", "serviceAccountName: proxy");
        check(ID, &[&daemon_set("proxy", "command: [kube-proxy]", ""), &arm]).assert_passes();
    }
}
