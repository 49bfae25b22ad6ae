//! Running phases of the real `kubeadm init`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::seal::scratch_folder;
use crate::{Family, Host, ranges};

/// Runs `kubeadm init phase` with `arguments` on the control-plane machine `host`.
pub(crate) fn init_phase(host: &Host, certificates: &Path, arguments: &[&str]) {
    let config = format!("--config={}", config(host, certificates, "").display());
    host.exec("kubeadm", &[&["init", "phase"], arguments, &[&config]].concat());
}

/// Writes kubeadm's configuration file. An empty `proxy_mode` is kubeadm's default.
pub(crate) fn config(host: &Host, certificates: &Path, proxy_mode: &str) -> PathBuf {
    let documents = [
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": host.ip(Family::V4)},
            "nodeRegistration": {"name": host.name(), "criSocket": "unix:///run/absent.sock"},
        }),
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            // Without a version, kubeadm would look one up on the internet.
            "kubernetesVersion": "v1.34.3",
            "certificatesDir": certificates,
            // RSA keys take seconds to make.
            "encryptionAlgorithm": "ECDSA-P256",
            "networking": {"podSubnet": ranges::PODS.to_string(), "serviceSubnet": ranges::SERVICES.to_string()},
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": proxy_mode,
            // Any other value would resize the whole machine's conntrack table.
            "conntrack": {"maxPerCore": 0},
        }),
    ];
    let config = scratch_folder("kubeadm").join("kubeadm.yaml");
    fs::write(&config, documents.map(|document| format!("---\n{document}\n")).concat())
        .expect("write a file");
    config
}
