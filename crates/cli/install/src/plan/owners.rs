//! Recognises the systems that would undo a takeover, and knows their off switches.

use ops::Api;
use ops::daemons::Daemon;
use ops::json::{items, text};
use ops::terminal::short_list;
use serde_json::Value;

use crate::{Error, Result, objects};

/// Fails if something would bring this DaemonSet back, or revert changes to it.
pub fn check(api: &Api, daemon_set: &Value) -> Result<()> {
    let Some((owner, switch)) = owner(daemon_set, &any_node(api)?, api.version()) else { return Ok(()) };
    Err(Error::Stopped(format!(
        "{} belongs to {owner}, which would undo any change to it. {switch}. Then run this again, with \
         --owner-disabled",
        objects::title(daemon_set)
    )))
}

fn owner(daemon_set: &Value, node: &Value, version: &str) -> Option<(String, String)> {
    let metadata = &daemon_set["metadata"];
    let keys =
        ["labels", "annotations"].into_iter().flat_map(|it| metadata[it].as_object().into_iter().flatten());
    let keys: Vec<_> = keys.map(|(key, _)| key.as_str()).collect();
    let has = |part: &str| keys.iter().any(|key| key.contains(part));
    let is_proxy =
        Daemon::any(daemon_set).program.is_proxy() && !objects::name(daemon_set).starts_with("nodegate-");
    let known = [
        (
            has("k0sproject.io/") || is_proxy && version.contains("+k0s"),
            "k0s",
            "Set spec.network.kubeProxy.disabled: true in k0s.yaml and restart the controllers. k0s then deletes \
             kube-proxy, so save its configuration first, for --config",
        ),
        (
            is_proxy && text(&node["status"]["nodeInfo"]["osImage"]).starts_with("Talos"),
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
        (has("kops.k8s.io/"), "kops", KOPS_SWITCH),
        (
            metadata["labels"]["addonmanager.kubernetes.io/mode"].is_string(),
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
            has("meta.helm.sh/release-name"),
            "a Helm release",
            "For nodegate's own chart, use `helm upgrade` instead. Otherwise do not upgrade that release again, and \
             before you remove it, annotate its Secrets with helm.sh/resource-policy: keep",
        ),
    ];
    let known =
        known.into_iter().find(|(is_it, ..)| *is_it).map(|(_, owner, switch)| (owner.into(), switch.into()));
    known.or_else(|| {
        let owner = items(&metadata["ownerReferences"]).first()?;
        let title = format!("the {} {}", text(&owner["kind"]), text(&owner["name"]));
        Some((title, "Turn it off there, or stop that controller".to_owned()))
    })
}

const KOPS_SWITCH: &str =
    "Set spec.kubeProxy.enabled: false with `kops edit cluster`, then update the cluster and roll its nodes";

/// Fails if a proxy runs that the API cannot stop: in a static pod, or within k3s.
pub fn check_outside_daemon_sets(api: &Api) -> Result<()> {
    if api.version().contains("+k3s") && !is_disabled_in_k3s(api)? {
        return Err(Error::Stopped(
            "k3s runs kube-proxy within itself. Start its servers with --disable-kube-proxy and restart every \
             node's k3s; then run this again"
                .into(),
        ));
    }
    let mut hosts = Vec::new();
    api.list_each("/api/v1/namespaces/kube-system/pods", |pod| {
        if Daemon::recognise(&pod).is_some_and(|it| it.is_static() && it.program.is_proxy()) {
            hosts.push(text(&pod["spec"]["nodeName"]).to_owned());
        }
    })?;
    if hosts.is_empty() {
        return Ok(());
    }
    let switch = if any_node(api)?["metadata"]["labels"]["kops.k8s.io/instancegroup"].is_string() {
        KOPS_SWITCH
    } else if api.version().contains("+rke2") {
        "Set disable-kube-proxy: true in /etc/rancher/rke2/config.yaml and restart RKE2"
    } else if api.version().contains("-gke") {
        "GKE has no switch for it, apart from a cluster with Dataplane V2"
    } else {
        "Move its file out of the kubelet's staticPodPath, usually /etc/kubernetes/manifests; its rules stay"
    };
    Err(Error::Stopped(format!(
        "a proxy runs as a static pod, which the API cannot stop, on {}. {switch}. Then run this again, with its \
         configuration as --config",
        short_list(hosts)
    )))
}

fn is_disabled_in_k3s(api: &Api) -> Result<bool> {
    let mut is_disabled = false;
    api.list_each("/api/v1/nodes", |node| {
        is_disabled |=
            text(&node["metadata"]["annotations"]["k3s.io/node-args"]).contains("disable-kube-proxy");
    })?;
    Ok(is_disabled)
}

fn any_node(api: &Api) -> Result<Value> {
    Ok(api.get("/api/v1/nodes?limit=1")?.unwrap_or_default()["items"][0].clone())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A test's API server cannot claim to be these, and has no Talos node.
    #[test]
    fn a_distribution_is_also_known_by_its_version_or_its_nodes() {
        let running = |name, program| json!({"metadata": {"name": name}, "spec": {"template": {"spec": {"containers": [{"command": [program]}]}}}});
        let talos = json!({"status": {"nodeInfo": {"osImage": "Talos (v1.9.1)"}}});
        for (node, version, expected) in [
            (&Value::Null, "v1.34.1-eks-113cf36", Some("EKS")),
            (&Value::Null, "v1.34.1+k0s", Some("k0s")),
            (&talos, "v1.34.1", Some("Talos")),
            (&Value::Null, "v1.34.1", None),
        ] {
            let found = owner(&running("kube-proxy", "kube-proxy"), node, version);
            assert_eq!(found.as_ref().map(|(owner, _)| owner.as_str()), expected);
            assert_eq!(owner(&running("kube2iam", "kube2iam"), node, version), None);
            assert_eq!(owner(&running("nodegate-proxy", "kube-proxy"), node, version), None);
        }
    }
}
