//! `will-be-reinstalled`: a kube-proxy that the next `kubeadm upgrade` brings back.

use k8s_openapi::api::core::v1::ConfigMap;
use model::kubeadm::{self, ClusterConfiguration};
use model::{Error, KUBE_SYSTEM};

use crate::prelude::*;

/// The name of the add-on's DaemonSet and ConfigMap.
const ADD_ON: &str = "kube-proxy";

pub fn check(cluster: &Cluster, out: &mut Findings) {
    let is_add_on = |it: &&NodeDaemon| it.program == Program::KubeProxy && it.workload.name() == ADD_ON;
    let proxies = cluster.daemons.iter().filter(|it| it.program.is_proxy());
    let (add_on, others): (Vec<_>, Vec<_>) = proxies.partition(is_add_on);
    // A cluster without the add-on has replaced it by something. Files without it may just be incomplete.
    let has_nodegate = others.iter().any(|it| it.program.is_nodegate());
    if !(has_nodegate || add_on.is_empty() && cluster.is_live()) {
        return;
    }
    out.about(&Target::new(kubeadm::config_map(), None));
    let Some(text) = if_exists(cluster.control_plane.kubeadm.clone(), out) else { return };
    let Some(config) = out.require(ClusterConfiguration::parse(&text)) else { return };
    let (found, fix) = if config.lacks_proxy_switch() {
        let config_map = ObjectRef::of::<ConfigMap>(KUBE_SYSTEM, ADD_ON);
        let Some(ConfigMap { .. }) = if_exists(cluster.source.require(&config_map), out) else { return };
        let fix = match others.iter().chain(&add_on).find(|it| it.config_maps().any(|name| name == ADD_ON)) {
            Some(user) => user.fix_by_editing("Mount a copy of that ConfigMap instead, and then delete it."),
            None => Fix::new("Delete that ConfigMap.", [cluster.commands.on("delete", &config_map)]),
        };
        ("The ConfigMap kube-proxy exists, which tells this kubeadm that the add-on is wanted.", fix)
    } else if !config.disables_proxy() {
        let fix = Fix::new("Turn the add-on off.", [disable_add_on(cluster, &text, &config)]);
        ("Its ClusterConfiguration does not say proxy.disabled: true.", fix)
    } else {
        return;
    };
    let current = match &others[..] {
        [] => "whatever handles Services now".to_owned(),
        _ => format!("the {}", short_list(others.iter().map(|it| &it.target.object))),
    };
    let impact = format!("The next `kubeadm upgrade` installs its kube-proxy, beside or over {current}.");
    out.add(Warning, found, &impact, fix);
}

/// Like `Findings::require`, but an object that a cluster is known to lack is no reason to skip the check.
fn if_exists<T>(object: Result<T, Error>, out: &mut Findings) -> Option<T> {
    if let Err(Error::NotInCluster(_)) = object { None } else { out.require(object) }
}

/// Edits the configuration's `text` if it has one of the forms that kubeadm writes, and otherwise opens an editor.
fn disable_add_on(cluster: &Cluster, text: &str, config: &ClusterConfiguration) -> Command {
    const KIND: &str = "\nkind: ClusterConfiguration\n";
    const DISABLED: &str = "\nproxy: {disabled: true}";
    let replacements: &[_] = match config.proxy.is_none() && !text.contains("\nproxy:") {
        true => &[(KIND, "\nkind: ClusterConfiguration\nproxy: {disabled: true}\n")],
        false => &[("\nproxy: {}", DISABLED), ("\nproxy:\n  disabled: false", DISABLED)],
    };
    match replacements.iter().find(|(old, _)| text.contains(old)) {
        Some((old, new)) => cluster.commands.replace_text(&kubeadm::config_map(), old, new),
        None => cluster.commands.on("edit", &kubeadm::config_map()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    fn check_kubeadm(command: &str, version: &str, fields: &str) -> Outcome {
        let kubeadm = format!(
            "{{kind: ConfigMap, metadata: {{name: kubeadm-config}},
              data: {{ClusterConfiguration: '{{apiVersion: kubeadm.k8s.io/{version}, {fields}}}'}}}}"
        );
        let proxy = daemon_set("kube-proxy", &format!("command: [{command}]"), "");
        check("will-be-reinstalled", &[&proxy, &kubeadm, "{kind: ConfigMap, metadata: {name: kube-proxy}}"])
    }

    #[test]
    fn an_enabled_add_on_beside_nodegate_is_a_warning() {
        check_kubeadm("nodegate, proxy", "v1beta4", "").assert_finds(Warning, "proxy.disabled");
    }

    #[test]
    fn an_old_kubeadm_goes_by_the_config_map() {
        check_kubeadm("nodegate, proxy", "v1beta3", "").assert_finds(Warning, "ConfigMap kube-proxy exists");
    }

    #[test]
    fn a_disabled_add_on_passes() {
        check_kubeadm("nodegate, proxy", "v1beta4", "proxy: {disabled: true}").assert_passes();
    }

    #[test]
    fn a_cluster_that_uses_the_add_on_passes() {
        check_kubeadm("kube-proxy", "v1beta4", "").assert_passes();
    }
}
