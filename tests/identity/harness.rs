//! Helpers for the identity tests.

use serde_json::{Value, json};
use testbed::{Cluster, KeyPair, Program, Proxy, kubeconfig};

pub const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");
/// Where a proxy's ConfigMap is mounted.
pub const CONFIG_DIR: &str = "/var/lib/kube-proxy";
/// The identity that kubeadm gives the proxy's pod.
pub const SERVICE_ACCOUNT: &str = "system:serviceaccount:kube-system:kube-proxy";
/// The user that Kubernetes' default RBAC binds to `system:node-proxier`.
pub const USER: &str = "system:kube-proxy";

/// A nodegate proxy on a new node, with kubeadm's files and the most verbose logging.
pub fn new_proxy(cluster: &Cluster, name: &str) -> Proxy {
    let mut proxy = cluster.proxy(&cluster.add_node(name), Program::Nodegate(NODEGATE.into()));
    proxy.flag("-v=9");
    proxy.config_map().write("ca.crt", &cluster.authority().certificate());
    proxy
}

/// A kubeconfig's cluster entry for the first API server. It expects `ca.crt` in the kubeconfig's directory.
pub fn first_server(cluster: &Cluster) -> Value {
    json!({"server": cluster.servers()[0].url(), "certificate-authority": "ca.crt"})
}

pub fn set_kubeconfig(proxy: &mut Proxy, cluster: Value, user: Value) {
    proxy.config_map().write("kubeconfig.conf", &kubeconfig(cluster, user));
}

/// A proxy whose kubeconfig names the files `client.crt` and `client.key`, which hold `pair`.
pub fn proxy_with_certificate(cluster: &Cluster, name: &str, pair: &KeyPair) -> Proxy {
    let mut proxy = new_proxy(cluster, name);
    set_certificate(&mut proxy, pair);
    let user = json!({"client-certificate": "client.crt", "client-key": "client.key"});
    set_kubeconfig(&mut proxy, first_server(cluster), user);
    proxy
}

pub fn set_certificate(proxy: &mut Proxy, pair: &KeyPair) {
    proxy.config_map().write("client.crt", &pair.certificate);
    proxy.config_map().write("client.key", &pair.key);
}

pub fn certificate(cluster: &Cluster, subject: &str) -> KeyPair {
    cluster.authority().issue(cluster.gateway(), subject, &[])
}

#[track_caller]
pub fn wait_until_authenticated_as(proxy: &mut Proxy, user: &str) {
    proxy.daemon().wait_for_log(&format!("Authenticated as {user}"));
}

/// Searches the log for short pieces of each secret, since a leaked secret may be truncated or wrapped.
#[track_caller]
pub fn assert_no_secret_logged(proxy: &mut Proxy, secrets: &[&str]) {
    let log = proxy.daemon().log();
    assert!(log.contains("\"Request\""), "the log is not at its most verbose:\n{log}");
    for line in secrets.iter().flat_map(|secret| secret.lines()).filter(|line| !line.starts_with("-----")) {
        for piece in line.as_bytes().chunks_exact(12).map(String::from_utf8_lossy) {
            assert!(!log.contains(&*piece), "the log holds the secret {piece}:\n{log}");
        }
    }
}
