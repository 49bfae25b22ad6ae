//! Helpers for the failover tests.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde_json::json;
use testbed::{
    ApiServer, Cluster, Daemon, Family, Host, Node, Program, Proxy, eventually, eventually_eq, kubeconfig,
    scratch_file,
};

pub const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");
pub const FAILOVERS: &str = "nodegate_api_failovers_total";
pub const DATA_AGE: &str = "nodegate_api_data_age_seconds";
/// The port of load balancers and front proxies.
pub const FRONT_PORT: u16 = 8443;
/// A name in every API server's certificate.
pub const SERVER_NAME: &str = "kubernetes.default.svc";

/// A proxy with kubeadm's files, which name only the first server.
pub fn proxy_on(cluster: &Cluster, node: &Node) -> Proxy {
    cluster.proxy(node, Program::Nodegate(NODEGATE.into()))
}

pub fn worker(cluster: &Cluster, name: &str) -> Proxy {
    proxy_on(cluster, &cluster.add_node(name))
}

/// Sets the kubeconfig's `server` and `tls-server-name`.
pub fn point_at(proxy: &mut Proxy, url: &str, server_name: Option<&str>) {
    let directory = "/var/run/secrets/kubernetes.io/serviceaccount";
    let authority = format!("{directory}/ca.crt");
    let cluster = json!({"server": url, "tls-server-name": server_name, "certificate-authority": authority});
    proxy
        .config_map()
        .write("kubeconfig.conf", &kubeconfig(cluster, json!({"tokenFile": format!("{directory}/token")})));
}

#[track_caller]
pub fn wait_until_on(proxy: &Proxy, url: &str) {
    let expectation = format!("{} is on its server", proxy.node().name());
    eventually_eq(&expectation, Some(url.to_owned()), || proxy.metrics().api_server());
}

#[track_caller]
pub fn wait_for_discovery(daemon: &Daemon, servers: &[ApiServer]) {
    let addresses: Vec<_> = servers.iter().map(|server| server.address().to_string()).collect();
    daemon.wait_for_log(&format!("API servers are {}", addresses.join(", ")));
}

pub fn state_file(node: &Node) -> PathBuf {
    node.var_lib().join("nodegate/api-servers.json")
}

#[track_caller]
pub fn wait_until_remembered(node: &Node, address: SocketAddr) {
    eventually("the state file lists a server", || match std::fs::read_to_string(state_file(node)) {
        Ok(text) if text.contains(&address.to_string()) => Ok(()),
        other => Err(other),
    });
}

/// Waits for `count` more readiness probes. The proxy may change servers at each.
#[track_caller]
pub fn wait_for_probes(proxy: &mut Proxy, count: usize) {
    let probes = |proxy: &mut Proxy| proxy.daemon().lines_with("path=\"/readyz\"").len();
    let enough = probes(proxy) + count;
    eventually("it probes, and -v=2 logs that", || (probes(proxy) >= enough).then_some(()).ok_or(()));
}

pub fn front_url(host: &Host) -> String {
    format!("https://{}:{FRONT_PORT}", host.ip(Family::V4))
}

/// Starts haproxy on `host`. It terminates TLS with a certificate for `name` from the cluster's CA, applies
/// `rules`, and forwards to the first API server. It logs each request's time and path, and whether it had a token.
pub fn front_proxy(cluster: &Cluster, host: &Host, name: &str, protocols: &str, rules: &str) -> Daemon {
    let pair = cluster.authority().issue(host, "/O=system:nodes/CN=system:node:front", &[name]);
    host.haproxy(&format!(
        "listen front
           mode http
           bind :{FRONT_PORT} ssl crt {} alpn {protocols}
           option logasap
           option http-no-delay
           http-request set-var(txn.at) date(0,ms)
           http-request set-var(txn.path) path
           http-request set-var(txn.tokens) req.hdr_cnt(authorization)
           log-format \"%[var(txn.at)] %ci %[var(txn.path)] %ST %HV tokens=%[var(txn.tokens)]\"
           error-log-format \"%ci broke off the handshake\"
           {rules}
           server api {} ssl verify none",
        scratch_file(&(pair.certificate + &pair.key)).display(),
        cluster.servers()[0].address(),
    ))
}
