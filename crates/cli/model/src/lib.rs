//! A typed view of a cluster, for the commands that an operator runs.
//!
//! A [`Source`] answers a [`Query`] with `k8s_openapi` objects, from a live [`Api`] or from files. A [`Workload`] is
//! any object that runs pods. A [`daemon::Daemon`] is a workload that runs a proxy or an IAM agent, and
//! [`daemon::Resolved`] holds its configuration, identity and API servers. An object that is backed up or edited is
//! read as [`Lossless`], which keeps the fields that these types do not know.

mod access;
mod accounts;
mod api;
mod component;
pub mod control_plane;
pub mod daemon;
mod error;
mod file_set;
pub mod iam;
mod image;
pub mod kubeadm;
mod lossless;
mod names;
mod parallel;
mod permissions;
pub mod placement;
mod query;
mod reference;
pub mod revisions;
pub mod roles;
mod source;
pub mod status;
mod typed;
mod workload;

pub use access::{Access, parse_timeout};
pub use api::Api;
pub use client::Execution;
pub use component::Component;
pub use error::Error;
pub use file_set::FileSet;
pub use image::Image;
pub use lossless::{Lossless, Object};
pub use names::is_dns_label;
pub use parallel::{parallel, parallel_up_to};
pub use permissions::{IAM_SERVER_PERMISSIONS, Permission, SERVER_LIST_PERMISSION, STARTUP_TAINT_PERMISSION};
pub use query::Query;
pub use reference::ObjectRef;
pub use source::Source;
pub use typed::Typed;
pub use workload::{Workload, WorkloadKind};

/// The namespace of Kubernetes' own daemons.
pub const KUBE_SYSTEM: &str = "kube-system";
/// Where nodegate's image has its binary.
pub const BINARY: &str = "/usr/local/bin/nodegate";

/// Labels or annotations.
pub type StringMap = std::collections::BTreeMap<String, String>;
