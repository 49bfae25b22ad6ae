//! Decides where a node sends each Service's traffic.
//!
//! Services, EndpointSlices and the Node go in; routes come out, each with its reason. Nothing here
//! opens a socket, reads a clock or waits.

mod address_list;
mod api_servers;
mod claim;
mod desired;
mod ejection;
mod exemption;
mod interner;
mod load;
mod node;
mod notation;
mod owners;
mod protocol;
mod reasons;
mod route;
mod router;
mod scheduler;
mod select;
mod service;
mod slice;
mod suspect;
pub mod traffic;

pub use address_list::AddressList;
pub use ejection::{MAX_EJECTING_CLIENTS, Remainder};
pub use exemption::{Exemption, SKIPPED_LABELS, skipping_label};
pub use load::{Connections, Load};
pub use node::{Node, NodeContext};
pub use protocol::Protocol;
pub use reasons::{Omission, Reasons, Role};
pub use route::{
    Action, Affinity, Ejection, Exposure, Forward, Frontend, FrontendAddress, HealthCheck, Notice, Route,
};
pub use router::{Router, Update};
pub use scheduler::{Schedule, Scheduler};
pub use select::{Basis, MAX_ENDPOINTS, Selection};
pub use service::{Service, ServiceName};
pub use slice::{Slice, SliceName};
pub use suspect::{EjectedFor, Fault, Suspect, Suspects};
