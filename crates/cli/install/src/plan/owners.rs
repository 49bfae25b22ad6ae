//! Recognises the systems that would undo a takeover, and says how to stop each.

use terminal::short_list;

use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::snapshot::Snapshot;

const HELM_ANNOTATION: &str = "meta.helm.sh/release-name";

/// Fails if something would bring this DaemonSet back, or revert changes to it.
pub fn check(snapshot: &Snapshot, daemon_set: &DaemonSet) -> Result<()> {
    let Some((owner, fix)) = owner(snapshot, daemon_set) else { return Ok(()) };
    Err(Error::stopped(format_args!(
        "{} belongs to {owner}, which would undo any change to it. {fix}. Then run this again, with --owner-disabled",
        daemon_set.reference()
    )))
}

/// Whether Helm has made the DaemonSet.
pub fn is_helm_release(daemon_set: &DaemonSet) -> bool {
    daemon_set.workload().metadata.annotations.as_ref().is_some_and(|it| it.contains_key(HELM_ANNOTATION))
}

fn owner(snapshot: &Snapshot, daemon_set: &DaemonSet) -> Option<(String, &'static str)> {
    let (metadata, version) = (&daemon_set.workload().metadata, &snapshot.version);
    let has = |part: &str| {
        metadata.labels.iter().chain(&metadata.annotations).flatten().any(|(key, _)| key.contains(part))
    };
    let is_proxy =
        daemon_set.daemon.program.is_proxy() && !daemon_set.reference().name().starts_with("nodegate-");
    let system = snapshot.sample_node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let known = [
        (
            has("k0sproject.io/") || is_proxy && version.contains("+k0s"),
            "k0s",
            "Set spec.network.kubeProxy.disabled: true in k0s.yaml and restart the controllers. k0s then deletes \
             kube-proxy, so save its configuration first, for --config",
        ),
        (
            is_proxy && system.is_some_and(|it| it.os_image.starts_with("Talos")),
            "Talos",
            "Set cluster.proxy.disabled: true in the machine configuration of each control-plane node",
        ),
        (
            is_proxy && (has("eks.amazonaws.com/") || version.contains("-eks-")),
            "EKS",
            "Run `aws eks delete-addon --cluster-name NAME --addon-name kube-proxy --preserve`, unless it is \
             self-managed already",
        ),
        (
            is_proxy && has("kubernetes.azure.com/"),
            "AKS",
            "Run `az aks update` with a --kube-proxy-config file that says \"enabled\": false",
        ),
        (has("kops.k8s.io/"), "kops", KOPS_FIX),
        (
            has("addonmanager.kubernetes.io/mode"),
            "the addon manager",
            "Remove its manifest from /etc/kubernetes/addons on each control-plane machine, and its label \
             addonmanager.kubernetes.io/mode",
        ),
        (
            has("argocd.argoproj.io/"),
            "Argo CD",
            "Take it out of its Application without pruning it, or commit the output of `nodegate manifests` instead",
        ),
        (
            has("toolkit.fluxcd.io/"),
            "Flux",
            "Annotate it with kustomize.toolkit.fluxcd.io/prune: disabled and take it out of the repository, or \
             commit the output of `nodegate manifests` instead",
        ),
        (
            has(HELM_ANNOTATION),
            "a Helm release",
            "For nodegate's own chart, use `helm upgrade` instead. Otherwise do not upgrade that release again, and \
             before you remove it, annotate its Secrets with helm.sh/resource-policy: keep",
        ),
    ];
    known.into_iter().find_map(|(is_it, owner, fix)| is_it.then(|| (owner.to_owned(), fix))).or_else(|| {
        let owner = metadata.owner_references.as_ref()?.first()?;
        Some((format!("the {} {}", owner.kind, owner.name), "Turn it off there, or stop that controller"))
    })
}

const KOPS_FIX: &str =
    "Set spec.kubeProxy.enabled: false with `kops edit cluster`, then update the cluster and roll its nodes";

/// Fails if a proxy runs that the API cannot stop: in a static pod, or within k3s.
pub fn check_proxies_outside_daemon_sets(snapshot: &Snapshot) -> Result<()> {
    if snapshot.has_k3s_proxy {
        return Err(Error::Stopped(
            "k3s runs kube-proxy within itself. Start its servers with --disable-kube-proxy and restart every \
             node's k3s; then run this again"
                .into(),
        ));
    }
    if snapshot.static_proxy_nodes.is_empty() {
        return Ok(());
    }
    let labels = snapshot.sample_node.metadata.labels.as_ref();
    let fix = if labels.is_some_and(|it| it.contains_key("kops.k8s.io/instancegroup")) {
        KOPS_FIX
    } else if snapshot.version.contains("+rke2") {
        "Set disable-kube-proxy: true in /etc/rancher/rke2/config.yaml and restart RKE2"
    } else if snapshot.version.contains("-gke") {
        "GKE has no switch for it, apart from a cluster with Dataplane V2"
    } else {
        "Move its file out of the kubelet's staticPodPath, usually /etc/kubernetes/manifests; its rules stay"
    };
    Err(Error::Stopped(format!(
        "a proxy runs as a static pod, which the API cannot stop, on {}. {fix}. Then run this again, with its \
         configuration as --config",
        short_list(&snapshot.static_proxy_nodes)
    )))
}
