//! Services and EndpointSlices, as `explain` and `demo` read them.
//!
//! Each type holds the slim `api` object that the proxy's router takes, and the fields that only the control plane
//! reads. An object from a file is validated as an API server would validate it.

mod convert;
mod read;
mod service;
mod slice;
mod validate;

pub use convert::to_api;
pub use read::{read_services, read_slices, read_templates};
pub use service::{Service, container_ports, protocol_of, target_port, target_port_number};
pub use slice::{Backend, Slice};
