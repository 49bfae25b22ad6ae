//! Gives the same input to the real kube-proxy and to nodegate.

use serde_json::{Value, json};
use testbed::{Canary, Cluster, Daemon, Host, KeyPair, Node, Program, Proxy, scratch_file};

use crate::harness::NODEGATE;

pub const TOKEN_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

pub struct Peers<'a> {
    cluster: &'a Cluster,
    canary: Canary,
    pub nodes: [Node; 2],
}

impl<'a> Peers<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            canary: Canary::new(cluster),
            nodes: ["go", "nodegate"].map(|name| cluster.add_node(name)),
        }
    }

    /// Asserts that both proxies sync, and then apply a change. Returns kube-proxy and nodegate, still running.
    #[track_caller]
    pub fn serve(&mut self, case: &str, prepare: impl Fn(&mut Proxy)) -> [Proxy; 2] {
        let mut proxies = self.start(case, prepare);
        for proxy in &mut proxies {
            proxy.wait_until_synced();
        }
        self.canary.update(self.cluster.api());
        self.nodes.iter().for_each(|node| self.canary.wait_at(node));
        proxies
    }

    /// Asserts that kube-proxy logs the first reason and nodegate the second, and that nodegate does not sync.
    #[track_caller]
    pub fn refuse(&self, case: &str, reasons: [&str; 2], prepare: impl Fn(&mut Proxy)) -> [Proxy; 2] {
        let mut proxies = self.start(case, prepare);
        for (proxy, reason) in proxies.iter_mut().zip(reasons) {
            proxy.daemon().wait_for_log(reason);
        }
        assert!(!proxies[1].is_synced());
        proxies
    }

    fn start(&self, case: &str, prepare: impl Fn(&mut Proxy)) -> [Proxy; 2] {
        println!("case: {case}");
        let mut go = self.cluster.proxy(&self.nodes[0], Program::KubeProxy);
        let mut nodegate = self.cluster.proxy(&self.nodes[1], Program::Nodegate(NODEGATE.into()));
        // With discovery, nodegate could use another address and hide a failure of the configured one.
        nodegate.flag("--no-api-discovery").flag("-v=9");
        for proxy in [&mut go, &mut nodegate] {
            proxy.set("mode", "nftables").set("nftables.minSyncPeriod", "1ms");
            proxy.config_map().write("ca.crt", &self.cluster.authority().certificate());
            prepare(proxy);
            proxy.start();
        }
        [go, nodegate]
    }
}

/// A kubeconfig's user entry for the pod's ServiceAccount.
pub fn pod_token() -> Value {
    json!({"tokenFile": TOKEN_FILE})
}

/// Starts haproxy on port 443 of `host`, in front of the first API server. It terminates TLS with `pair`. `options`
/// go on its `bind` line, and `rules` into its `listen` section.
pub fn front_proxy(cluster: &Cluster, host: &Host, pair: &KeyPair, options: &str, rules: &str) -> Daemon {
    host.haproxy(&format!(
        "listen front
           mode http
           bind :443 ssl crt {} {options}
           option http-no-delay
           {rules}
           server api {} ssl verify none",
        scratch_file(&format!("{}{}", pair.certificate, pair.key)).display(),
        cluster.servers()[0].address(),
    ))
}
