//! Keeps `kubeadm upgrade` from bringing kube-proxy back.

use k8s_openapi::api::core::v1::ConfigMap;
use model::kubeadm::{ClusterConfiguration, KEY};
use model::{KUBE_SYSTEM, Lossless, ObjectRef};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// How kubeadm is told to leave kube-proxy out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "way")]
pub enum Change {
    /// `proxy.disabled` is set. These are the texts of the ClusterConfiguration.
    Disabled { before: String, after: String },
    /// Before 1.31, kubeadm leaves kube-proxy out only if kube-proxy's ConfigMap is gone.
    ConfigMapDeleted,
}

pub fn proxy_config_map() -> ObjectRef {
    ObjectRef::of::<ConfigMap>(KUBE_SYSTEM, "kube-proxy")
}

/// The change that is still needed, given kubeadm's ConfigMap.
pub fn needed_change(map: &ConfigMap, has_proxy_config_map: bool) -> Result<Option<Change>> {
    let Some(before) = map.data.as_ref().and_then(|data| data.get(KEY)) else { return Ok(None) };
    let Some(config) = parse(before) else {
        return Err(Error::stopped(format_args!(
            "{} holds no {KEY} that can be read, so kubeadm cannot be told to leave kube-proxy out; fix it \
             with `kubeadm init phase upload-config kubeadm`",
            model::kubeadm::config_map()
        )));
    };
    if config.lacks_proxy_switch() {
        return Ok(has_proxy_config_map.then_some(Change::ConfigMapDeleted));
    }
    let after = with_proxy_disabled(before, true).filter(|after| after != before);
    Ok(after.map(|after| Change::Disabled { before: before.clone(), after }))
}

pub fn disable_proxy(map: &mut ConfigMap) {
    rewrite(map, |text| with_proxy_disabled(text, true));
}

/// Puts the old text back. If someone has edited the text since, only `proxy.disabled` is removed.
pub fn restore(map: &mut ConfigMap, before: &str, after: &str) {
    rewrite(
        map,
        |text| if text == after { Some(before.to_owned()) } else { with_proxy_disabled(text, false) },
    );
}

fn rewrite(map: &mut ConfigMap, change: impl FnOnce(&str) -> Option<String>) {
    if let Some(text) = map.data.as_mut().and_then(|data| data.get_mut(KEY))
        && let Some(changed) = change(text)
    {
        *text = changed;
    }
}

fn parse(text: &str) -> Option<Lossless<ClusterConfiguration>> {
    yaml::documents(text.as_bytes(), KEY).ok()?.into_iter().next()
}

fn with_proxy_disabled(text: &str, is_disabled: bool) -> Option<String> {
    let mut config = parse(text)?;
    if config.disables_proxy() == is_disabled {
        return Some(text.to_owned());
    }
    config.edit(|it| it.proxy.get_or_insert_default().disabled = is_disabled.then_some(true));
    // If the text has kubeadm's own layout, changing just these lines keeps its comments.
    let (disabled, enabled) = ("\nproxy:\n  disabled: true\n", "\nproxy: {}\n");
    let in_place =
        if is_disabled { text.replacen(enabled, disabled, 1) } else { text.replacen(disabled, enabled, 1) };
    Some(if parse(&in_place).as_ref() == Some(&config) { in_place } else { yaml::to_yaml(config.json()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config_map(text: &str) -> ConfigMap {
        ConfigMap { data: Some([(KEY.to_owned(), text.to_owned())].into()), ..ConfigMap::default() }
    }

    #[test]
    fn the_switch_is_set_in_any_layout_and_undone_exactly() {
        for before in [
            "# ours\ndns: {}\nproxy: {}\nscheduler: {}\n",
            "dns: {}\r\n",
            r#"{"dns": {}, "proxy": {"disabled": false}}"#,
        ] {
            let mut map = config_map(before);
            disable_proxy(&mut map);
            let after = map.data.as_ref().unwrap()[KEY].clone();
            assert!(parse(&after).unwrap().disables_proxy() && after.contains("dns"), "{after}");
            assert_eq!(after.contains("# ours"), before.contains("# ours"));
            restore(&mut map, before, &after);
            assert_eq!(map, config_map(before));
        }
    }

    #[test]
    fn a_later_edit_survives_the_undoing() {
        let mut map = config_map("kubernetesVersion: v1.35.0\nproxy:\n  disabled: true\n");
        restore(&mut map, "kubernetesVersion: v1.34.3\nproxy: {}\n", "as it was written");
        assert_eq!(map, config_map("kubernetesVersion: v1.35.0\nproxy: {}\n"));
    }
}
