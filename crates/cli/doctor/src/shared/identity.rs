//! Recognises an identity that is not the daemon's own.

use std::path::Path;

use model::daemon::Unresolved;

use crate::prelude::*;

const KUBELET: &str = "the kubelet's credentials";
const ADMIN: &str = "an administrator's credentials";
const KEYS: &str = "the cluster's certificates and private keys";
const ADMIN_GROUPS: [&str; 2] = ["system:masters", "kubeadm:cluster-admins"];

/// The ends of the paths at which installers leave kubeconfigs.
const KUBECONFIGS: [(&str, &[&str]); 6] = [
    (KUBELET, &["/kubelet.conf", "/bootstrap-kubelet.conf", "/kubelet.kubeconfig", "/kubelet/kubeconfig"]),
    (KUBELET, &["/kubeconfig-kubelet", "/worker-kubeconfig.yaml"]),
    (ADMIN, &["/admin.conf", "/super-admin.conf", "/admin.kubeconfig", "/k3s.yaml"]),
    (ADMIN, &["/.kube/config", "/.kube"]),
    ("the controller manager's credentials", &["/controller-manager.conf"]),
    ("the scheduler's credentials", &["/scheduler.conf"]),
];
const PKI_FOLDERS: [(&str, &str); 3] =
    [("/etc/kubernetes/pki", KEYS), ("/etc/kubernetes/ssl", KEYS), ("/var/lib/kubelet/pki", KUBELET)];

/// Whose credentials are at or below a path on the node, judged by the path alone.
pub fn credentials_at(path: &str) -> Option<&'static str> {
    let name = path.rsplit('/').next().unwrap_or_default();
    // A CA's certificate is public, and a proxy may have a certificate of its own.
    let is_harmless =
        name.ends_with(".crt") || name == "ca.pem" || name.contains("proxy") && !name.contains("front");
    let overlaps =
        |folder| Path::new(folder).starts_with(path) || Path::new(path).starts_with(folder) && !is_harmless;
    let kubeconfig = KUBECONFIGS.iter().find(|(_, ends)| ends.iter().any(|end| path.ends_with(end)));
    let folder = PKI_FOLDERS.iter().find(|(folder, _)| overlaps(folder));
    kubeconfig.map(|(what, _)| *what).or(folder.map(|(_, what)| *what))
}

/// If the daemon logs in as the kubelet, an administrator or a part of the control plane, a sentence that says so.
pub fn privileged_login(daemon: &NodeDaemon) -> Option<String> {
    match &daemon.resolved.identity {
        Err(Unresolved::OnHost(path)) => {
            Some(format!("It logs in with {}, from {path} on the node.", credentials_at(path)?))
        }
        Ok(Identity::User { name, groups }) => {
            let as_admin = groups.iter().any(|group| ADMIN_GROUPS.contains(&&**group)).then_some(ADMIN);
            let what = as_admin.or(name.starts_with("system:node:").then_some(KUBELET))?;
            Some(format!("It logs in as {name} ({}), with {what}.", groups.join(", ")))
        }
        _ => None,
    }
}

/// If the daemon's ServiceAccount is `default` or is shared, its name and the other workloads that use it.
pub fn shared_account<'a>(cluster: &Cluster, daemon: &'a NodeDaemon) -> Option<(&'a str, Vec<String>)> {
    let Ok(Identity::ServiceAccount { name, .. }) = &daemon.resolved.identity else { return None };
    // One daemon may have a DaemonSet for each architecture or operating system.
    let windows_name = format!("{}-windows", daemon.workload.name());
    let is_same_daemon = |other: &WorkloadSummary| {
        let is_same_program = other.program != Program::Other && other.program == daemon.program;
        other.reference == daemon.workload.reference
            || other.reference.kind == "DaemonSet"
                && (is_same_program || other.reference.name() == windows_name)
    };
    let uses_account = |other: &&WorkloadSummary| {
        other.service_account == *name
            && is_same_namespace(other.reference.namespace(), daemon.workload.namespace())
            && !other.is_static_pod
            && !is_same_daemon(other)
    };
    let others = Vec::from_iter(cluster.workloads.iter().filter(uses_account).map(WorkloadSummary::path));
    (name == "default" || !others.is_empty()).then_some((name, others))
}

/// Whether others use the daemon's identity too, so that its permissions must not be changed for the daemon's sake.
pub fn is_borrowed(cluster: &Cluster, daemon: &NodeDaemon) -> bool {
    privileged_login(daemon).is_some() || shared_account(cluster, daemon).is_some()
}
