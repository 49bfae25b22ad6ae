//! What the checks look at: a [`Cluster`], read from an API server or from files, or the [`Host`] that doctor runs on.

mod cluster;
mod control_plane;
mod daemon;
mod host;
mod pods;
mod reader;
mod summary;
mod workloads;

pub use cluster::Cluster;
pub use daemon::NodeDaemon;
pub use host::Host;
pub use pods::{BootGuard, DaemonPod};
pub use reader::Input;
pub use summary::{WorkloadSummary, is_same_namespace};
