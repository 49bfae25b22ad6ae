//! Reads kubeconfig files as client-go does. Nothing here reads a key, runs a plugin or uses the network.
//!
//! [`choose`] and [`read`] select the current context of one file, as a daemon does. [`read_merged`] merges
//! several files, as kubectl does with `$KUBECONFIG`. [`PluginPolicy`] says which exec plugins an operator allows.

mod context;
mod error;
mod file;
mod kuberc;
mod url;

pub use context::{Chosen, choose, read, read_merged};
pub use error::{Error, Problem};
pub use file::{AuthProvider, Cluster, EnvVar, Exec, OidcConfig, User};
pub use kuberc::{PluginPolicy, PolicyError};
pub use url::{ServerUrl, UrlError};
