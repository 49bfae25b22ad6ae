//! The Kubernetes objects that run nodegate's daemons. [`Settings`] go in and objects come out, with no I/O.
//!
//! `charts/nodegate` makes the same objects, so a change here needs the same change there.
//!
//! ```
//! use manifests::Settings;
//! use model::Component;
//!
//! let mut settings = Settings::new(Component::Proxy, "registry.example/nodegate:1");
//! settings.api_servers.push("https://203.0.113.10:6443".to_owned());
//! let kinds: Vec<_> = settings.objects()?.iter().map(|object| object.kind.clone()).collect();
//! assert_eq!(kinds, ["ServiceAccount", "ClusterRoleBinding", "ConfigMap", "DaemonSet"]);
//! # Ok::<(), manifests::Error>(())
//! ```

mod args;
mod check;
mod config_map;
mod daemon;
mod environment;
mod helm;
mod iam_server;
mod json;
mod objects;
mod placement;
mod pod;
mod policy;
mod servers;
mod settings;
mod syntax;
mod words;

pub use args::Args;
pub use check::{is_variable_from_api, is_volume_from_api};
pub use config_map::is_config_map_name;
pub use environment::literal_variable;
pub use iam_server::{is_server_only_flag, server_nodes, server_objects};
pub use placement::tolerate_all;
pub use settings::{Settings, Style, reserved_flags};
pub use words::{flag_groups, name_of_group};

/// The pod template's annotation with the SHA-256 of the ConfigMap's values, so that a change restarts the pods.
pub const CHECKSUM_ANNOTATION: &str = "checksum/config";
/// The name of the IAM agent's init container, and of the volume that holds the node's `/etc` for it.
pub const BOOT_GUARD: &str = "nodegate-boot-guard";
/// Where the proxy's container finds its configuration file, if it has one.
pub const CONFIG_PATH: &str = "/etc/nodegate/config.conf";
/// The lock file of iptables-legacy. It has this path both on the node and in the proxy's container.
pub const XTABLES_LOCK: &str = "/run/xtables.lock";

/// Every reason why the settings would not work. Displays as one line for each, with its fix.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Error(pub Vec<String>);

/// A user's text, made short and safe to print.
fn quoted(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(100)];
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}
