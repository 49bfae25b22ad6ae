//! kube-proxy's flags and `KubeProxyConfiguration` file, read, checked and resolved.
//!
//! [`Invocation::parse`] reads the command line, and [`Invocation::load`] combines it with the file
//! into a [`Config`] whose accessors have the proxy mode already taken into account.
//!
//! ```
//! use proxy_config::{Invocation, Mode};
//!
//! let loaded = Invocation::parse(["--proxy_mode", "nftables", "--masquerade-all", "-v=2"])?.load()?;
//! assert_eq!(loaded.config.mode(), Mode::Nftables);
//! assert!(loaded.config.masquerade_all() && loaded.warnings.is_empty());
//! # Ok::<(), proxy_config::Error>(())
//! ```

mod address;
mod collections;
mod config;
mod configz;
mod draft;
mod fields;
mod file;
mod flags;
mod gates;
mod help;
mod invocation;
mod listing;
mod locate;
mod media_type;
mod output;
mod precedence;
mod report;
mod standalone;
mod suggest;
mod unhonoured;
mod validate;
mod value;

use std::path::Path;

pub use config::{Config, Conntrack, LocalDetector, Mode, NodePortAddresses};
pub use help::help;
pub use invocation::{Action, DEFAULT_STATE_DIR, Invocation, flag_name};
pub use listing::{ListedFlag, listed_flags};
pub use report::{Error, Loaded, Warning, WarningKind};
pub use standalone::standalone;

use draft::Draft;

/// Loads a file with no flags, as `nodegate config check` does.
pub fn check(path: &Path) -> Result<Loaded, Error> {
    Draft::from_file(path)?.finish(&[])
}

/// Like [`check`], for a file that is already in memory. Messages call it `name`.
pub fn check_bytes(bytes: &[u8], name: &str) -> Result<Loaded, Error> {
    Draft::from_documents(&yaml::parse(bytes, name)?, name)?.finish(&[])
}
