//! Whether Cilium sends its pods' packets through netfilter. The node does not show that, so the agent watches
//! Cilium's ConfigMap.

use std::collections::BTreeMap;

use client::{Client, Event, Query};
use tokio::sync::watch;

use iam_config::{CILIUM_CONFIG, CLUSTER_ROLE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Pods' packets go straight to the uplink, and bypass both nftables and the routing rules.
    has_bpf_host_routing: bool,
    /// A CiliumLocalRedirectPolicy may redirect pods' requests in eBPF.
    has_local_redirects: bool,
}

impl Config {
    /// Cilium falls back from eBPF host routing unless it replaces kube-proxy and needs no iptables masquerading.
    fn parse(data: &BTreeMap<String, String>) -> Self {
        let is_on = |key: &str, default| data.get(key).map_or(default, |it| it == "true" || it == "strict");
        let masquerades = (is_on("enable-ipv4", true) && is_on("enable-ipv4-masquerade", true))
            || (is_on("enable-ipv6", true) && is_on("enable-ipv6-masquerade", true));
        Self {
            has_bpf_host_routing: !is_on("enable-host-legacy-routing", false)
                && is_on("kube-proxy-replacement", false)
                && (!masquerades || is_on("enable-bpf-masquerade", false)),
            has_local_redirects: is_on("enable-local-redirect-policy", false),
        }
    }
}

/// What is known of Cilium's settings.
#[derive(Debug, Default)]
pub enum Cilium {
    #[default]
    Unread,
    Forbidden,
    /// Every ConfigMap named `cilium-config`, by namespace.
    Read(BTreeMap<String, Config>),
}

/// The path that a Cilium pod's request takes.
pub enum Path {
    Netfilter,
    LocalRedirect,
    /// The request may reach the real metadata service. The text gives the cause and the fix.
    Unguarded(String),
}

impl Cilium {
    pub fn watch(client: Client) -> watch::Receiver<Self> {
        let (sender, receiver) = watch::channel(Self::Unread);
        let query =
            Query { optional_for: Some("checking Cilium's host routing"), ..Query::named(CILIUM_CONFIG) };
        let reduce = |map: &api::ConfigMap| Some((map.metadata.namespace.clone(), Config::parse(&map.data)));
        tokio::spawn(client.watch(query, reduce, move |event| sender.send_modify(|it| it.apply(event))));
        receiver
    }

    fn apply(&mut self, event: Event<(String, Config)>) {
        match (event, self) {
            (Event::Listed(all, _), this) => *this = Self::Read(all.into_iter().collect()),
            (Event::Unavailable { .. }, this) => *this = Self::Forbidden,
            (Event::Changed(metadata, new), Self::Read(all)) => {
                all.remove(&metadata.namespace);
                all.extend(new);
            }
            (Event::Changed(..), _) => {}
        }
    }

    /// `installs_dnat` is false if another program, which may be Cilium, is meant to redirect pods.
    pub fn path(&self, installs_dnat: bool) -> Path {
        let configs = match self {
            Self::Unread => return Path::Unguarded(format!("{CILIUM_CONFIG} has not been read yet")),
            Self::Forbidden => {
                return Path::Unguarded(format!(
                    "its host routing cannot be checked; let the ClusterRole {CLUSTER_ROLE} list and watch the \
                     ConfigMaps named {CILIUM_CONFIG}"
                ));
            }
            // Any tenant can create a ConfigMap of that name, so the one in kube-system overrides all others.
            Self::Read(all) => all.get("kube-system").map_or_else(|| all.values().collect(), |it| vec![it]),
        };
        if !installs_dnat && !configs.is_empty() && configs.iter().all(|it| it.has_local_redirects) {
            Path::LocalRedirect
        } else if configs.iter().any(|it| it.has_bpf_host_routing) {
            Path::Unguarded(
                "its eBPF host routing skips the node's rules, so the pod can reach the node's role; set Cilium's \
                 bpf.hostLegacyRouting=true and restart its agents"
                    .to_owned(),
            )
        } else {
            Path::Netfilter
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_routing_is_in_ebpf_only_where_cilium_would_not_fall_back() {
        for (settings, expected) in [
            ("", false),
            ("kube-proxy-replacement=true", false),
            ("enable-bpf-masquerade=true", false),
            ("kube-proxy-replacement=true enable-bpf-masquerade=true", true),
            ("kube-proxy-replacement=strict enable-ipv4-masquerade=false enable-ipv6=false", true),
            ("kube-proxy-replacement=true enable-ipv4-masquerade=false enable-ipv6=true", false),
            ("kube-proxy-replacement=true enable-bpf-masquerade=true enable-host-legacy-routing=true", false),
        ] {
            let pairs = settings.split(' ').filter_map(|it| it.split_once('='));
            let data = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            assert_eq!(Config::parse(&data).has_bpf_host_routing, expected, "{settings}");
        }
    }
}
