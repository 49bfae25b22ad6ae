//! The mode that a proxy runs in. `None` stands for one that the API does not show.

use ops::Api;
use ops::daemons::Daemon;
use proxy_config::Mode;
use serde_json::Value;

use crate::{Result, objects};

/// `config` is the text of its configuration file, which overrides its flags.
pub fn of(daemon: &Daemon<'_>, config: Option<&str>) -> Option<Mode> {
    if !daemon.program.is_proxy() {
        return None;
    }
    if daemon.flag("config").is_some_and(|path| !path.is_empty()) {
        return Some(proxy_config::check_bytes(config?.as_bytes(), "").ok()?.config.mode());
    }
    let name = daemon.flag("proxy-mode").filter(|name| !name.is_empty());
    let modes = [Mode::Iptables, Mode::Ipvs, Mode::Nftables];
    name.map_or(Some(Mode::Iptables), |name| modes.into_iter().find(|mode| mode.name() == name))
}

/// Of a DaemonSet whose ConfigMap, if it has one, is among `companions`.
pub fn among(daemon_set: &Value, companions: &[Value]) -> Option<Mode> {
    let daemon = Daemon::any(daemon_set);
    let config = config_place(&daemon).and_then(|(reference, key)| {
        companions.iter().find(|it| objects::path(it) == objects::path(&reference))?["data"][&key].as_str()
    });
    of(&daemon, config)
}

/// Of a DaemonSet that is in the cluster.
pub fn live(api: &Api, daemon_set: &Value) -> Result<Option<Mode>> {
    let Some((reference, _)) = config_place(&Daemon::any(daemon_set)) else {
        return Ok(among(daemon_set, &[]));
    };
    Ok(among(daemon_set, api.get(&objects::path(&reference))?.as_slice()))
}

fn config_place(daemon: &Daemon<'_>) -> Option<(Value, String)> {
    objects::mounted_at(daemon, daemon.flag("config")?)
}
