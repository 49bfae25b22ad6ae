//! kube-proxy's flags and `KubeProxyConfiguration` file, read, checked and resolved.
//!
//! [`Invocation::parse`] reads the command line, and [`Invocation::load`] combines it with the file
//! into a [`Config`], whose accessors take the proxy mode into account. `load.rs` lists the steps.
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
mod config;
mod configz;
mod draft;
mod edit;
mod fields;
mod file;
mod flags;
mod gates;
mod help;
mod invocation;
mod load;
mod locate;
mod media_type;
mod output;
mod own_flags;
mod precedence;
mod report;
mod standalone;
mod suggest;
mod unhonoured;
mod validate;
mod value;

pub use config::{Config, Conntrack, LocalDetector, Mode, NodePortAddresses};
pub use edit::{Edit, EditError};
pub use help::{ListedFlag, help, listed_flags};
pub use invocation::{Action, DEFAULT_STATE_DIR, Invocation, flag_name};
pub use load::{Loaded, check, check_bytes};
pub use own_flags::EndpointHealth;
pub use report::{Error, Problem, UsageError, Warning, WarningKind};
pub use standalone::standalone;
