//! The ConfigMap with a daemon's files.
//!
//! Its name ends in a hash of its content, and it is immutable. So each revision of the DaemonSet keeps its own
//! settings: `kubectl rollout undo` brings them back, and a pod that restarts during a rollout does not get the new ones.

use aws_lc_rs::digest::{SHA256, digest};
use kubeconfig::ServerUrl;
use model::Component;

const HASH_LEN: usize = 10;

pub(crate) struct ConfigMap {
    pub name: String,
    /// Each file's name and text.
    pub files: Vec<(&'static str, String)>,
    /// The SHA-256 of the texts, in hexadecimal.
    pub checksum: String,
    pub is_immutable: bool,
}

impl ConfigMap {
    /// `None` if there is no file. A daemon that `reloads` its file needs one ConfigMap that can be changed.
    pub fn new(
        component: Component,
        config: Option<String>,
        server: Option<&ServerUrl>,
        reloads: bool,
    ) -> Option<Self> {
        let files = [("config.conf", config), ("kubeconfig.conf", server.map(kubeconfig))];
        let files: Vec<_> = files.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
        let content: String = files.iter().map(|(_, text)| text.as_str()).collect();
        let hash = digest(&SHA256, content.as_bytes());
        let checksum: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let stem = component.object_name();
        let name = if reloads { stem.to_owned() } else { format!("{stem}-{}", &checksum[..HASH_LEN]) };
        (!files.is_empty()).then_some(Self { name, files, checksum, is_immutable: !reloads })
    }
}

/// Whether `name` is that of a ConfigMap with the daemon's files, of any revision or release.
pub fn is_config_map_name(component: Component, name: &str) -> bool {
    let is_hash = |text: &str| text.len() == HASH_LEN && text.bytes().all(|it| it.is_ascii_hexdigit());
    let rest = name.strip_prefix(component.object_name());
    rest.is_some_and(|rest| rest.is_empty() || rest.strip_prefix('-').is_some_and(is_hash))
}

/// A kubeconfig that holds no credential, only the paths of the pod's token and CA.
fn kubeconfig(server: &ServerUrl) -> String {
    format!(
        "apiVersion: v1
kind: Config
clusters:
- name: default
  cluster:
    server: {server}
    certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
users:
- name: default
  user:
    tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
contexts:
- name: default
  context:
    cluster: default
    user: default
current-context: default
"
    )
}
