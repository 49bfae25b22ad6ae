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
            nodes: ["go", "ours"].map(|name| cluster.add_node(name)),
        }
    }

    /// Both must start, and then follow a change. Returns kube-proxy and nodegate, still running.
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

    /// Each must give its reason, kube-proxy the first and nodegate the second, and nodegate must not be ready.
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
        let mut ours = self.cluster.proxy(&self.nodes[1], Program::Nodegate(NODEGATE.into()));
        // A discovered server would hide that the named one cannot be used.
        ours.flag("--no-api-discovery").flag("-v=9");
        for proxy in [&mut go, &mut ours] {
            proxy.set("mode", "nftables").set("nftables.minSyncPeriod", "1ms");
            proxy.config_map().write("ca.crt", &self.cluster.authority().certificate());
            prepare(proxy);
            proxy.start();
        }
        [go, ours]
    }
}

/// A kubeconfig's entry for the pod's ServiceAccount.
pub fn own_token() -> Value {
    json!({"tokenFile": TOKEN_FILE})
}

/// haproxy on port 443 of `host`, before the first server. It ends TLS with `pair`, and applies `rules`.
pub fn front(cluster: &Cluster, host: &Host, pair: &KeyPair, options: &str, rules: &str) -> Daemon {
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
