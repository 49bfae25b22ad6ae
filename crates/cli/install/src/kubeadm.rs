//! Keeps `kubeadm upgrade` from bringing kube-proxy back.

use ops::Api;
use ops::json::text;
use ops::kubeadm::{CONFIG_MAP, KEY, disables_proxy, lacks_proxy_switch};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, Result, objects};

/// kubeadm's off switch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "way")]
pub enum Change {
    /// `proxy.disabled` is set. These are the texts of the ClusterConfiguration.
    Disabled { before: String, after: String },
    /// Before 1.31, kubeadm leaves kube-proxy alone only if its ConfigMap is gone.
    ConfigMapDeleted,
}

pub fn configuration() -> Value {
    objects::reference("v1", "ConfigMap", "kube-system", CONFIG_MAP)
}

pub fn proxy_config_map() -> Value {
    objects::reference("v1", "ConfigMap", "kube-system", "kube-proxy")
}

/// What is still to be done, if this is kubeadm's cluster.
pub fn needed_change(api: &Api) -> Result<Option<Change>> {
    let map = api.get(&objects::path(&configuration()))?.unwrap_or_default();
    let Some(before) = map["data"][KEY].as_str() else { return Ok(None) };
    let Some(settings) = parse(before) else {
        return Err(Error::Stopped(format!(
            "{} holds no {KEY} that can be read, so kubeadm cannot be told to leave kube-proxy out; mend it \
             with `kubeadm init phase upload-config kubeadm`",
            objects::title(&map)
        )));
    };
    if lacks_proxy_switch(&settings) {
        return Ok(api.get(&objects::path(&proxy_config_map()))?.map(|_| Change::ConfigMapDeleted));
    }
    let after = with_proxy_disabled(before, true).filter(|after| after != before);
    Ok(after.map(|after| Change::Disabled { before: before.to_owned(), after }))
}

pub fn disable(map: &mut Value) {
    if let Some(after) = with_proxy_disabled(text(&map["data"][KEY]), true) {
        map["data"][KEY] = after.into();
    }
}

/// Puts the old text back, or if it has been edited since, only that field.
pub fn restore(map: &mut Value, before: &str, after: &str) {
    let current = text(&map["data"][KEY]);
    let restored =
        if current == after { Some(before.to_owned()) } else { with_proxy_disabled(current, false) };
    if let Some(restored) = restored {
        map["data"][KEY] = restored.into();
    }
}

fn parse(content: &str) -> Option<Value> {
    ops::json::parse(content.as_bytes(), KEY).ok().filter(Value::is_object)
}

fn with_proxy_disabled(content: &str, is_disabled: bool) -> Option<String> {
    let mut settings = parse(content)?;
    if disables_proxy(&settings) == is_disabled {
        return Some(content.to_owned());
    }
    let mut proxy = settings["proxy"].as_object().cloned().unwrap_or_default();
    proxy.shift_remove("disabled");
    proxy.extend(is_disabled.then(|| ("disabled".to_owned(), json!(true))));
    settings["proxy"] = proxy.into();
    // Where it is written as kubeadm writes it, no other line need change.
    let (on, off) = ("\nproxy:\n  disabled: true\n", "\nproxy: {}\n");
    let in_place = if is_disabled { content.replacen(off, on, 1) } else { content.replacen(on, off, 1) };
    Some(if parse(&in_place).as_ref() == Some(&settings) { in_place } else { yaml::to_yaml(&settings) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_switch_is_set_in_any_layout_and_undone_to_the_letter() {
        for before in [
            "# ours\ndns: {}\nproxy: {}\nscheduler: {}\n",
            "dns: {}\r\n",
            "{\"proxy\": {\"disabled\": false}}",
        ] {
            let mut map = json!({"data": {KEY: before}});
            disable(&mut map);
            let after = text(&map["data"][KEY]).to_owned();
            assert_eq!(parse(&after).unwrap()["proxy"], json!({"disabled": true}));
            assert_eq!(after.contains("# ours"), before.contains("# ours"));
            restore(&mut map, before, &after);
            assert_eq!(map["data"][KEY], before);
        }
    }

    #[test]
    fn a_later_edit_survives_the_undoing() {
        let mut map = json!({"data": {KEY: "kubernetesVersion: v1.35.0\nproxy:\n  disabled: true\n"}});
        restore(&mut map, "kubernetesVersion: v1.34.3\nproxy: {}\n", "as it was written");
        assert_eq!(map["data"][KEY], "kubernetesVersion: v1.35.0\nproxy: {}\n");
    }
}
