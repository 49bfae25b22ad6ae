//! Decides where a node sends each Service's traffic.
//!
//! Services, EndpointSlices and the Node go in; routes come out, each with its reason. Nothing here
//! opens a socket, reads a clock or waits.

mod api_servers;
mod claim;
mod node;
mod reasons;
mod route;
mod router;
mod select;
mod service;
mod slice;

pub use node::Node;
pub use reasons::{Exemption, Omission, Reasons, Role};
pub use route::{
    Action, Affinity, Exposure, Forward, Frontend, FrontendAddress, HealthCheck, Notice, Protocol, Route,
};
pub use router::{NodeContext, Router, Update};
pub use select::{Basis, MAX_ENDPOINTS, Selection};
pub use service::{Service, ServiceName};
pub use slice::{Slice, SliceName};

/// Objects with either label belong to another proxy, or to none.
pub const SKIPPED_LABELS: [&str; 2] =
    ["service.kubernetes.io/headless", "service.kubernetes.io/service-proxy-name"];

/// The one of [`SKIPPED_LABELS`] that an object has, if any.
pub fn skipping_label(metadata: &api::ObjectMeta) -> Option<&'static str> {
    SKIPPED_LABELS.into_iter().find(|label| metadata.labels.contains_key(*label))
}
