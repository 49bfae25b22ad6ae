//! etcd, the API servers, their certificates, and an administrator's client.

mod api;
mod api_server;
mod authority;
mod controllers;
mod etcd;
pub(crate) mod kubeadm;

pub use api::Api;
pub use api_server::ApiServer;
pub use authority::{Authority, KeyPair};
pub use etcd::{Etcd, Snapshot};

/// The bearer token of a member of `system:masters`. Only API servers of the test bed accept it.
const ADMIN_TOKEN: &str = "testbed-admin";
