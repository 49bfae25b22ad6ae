//! The proxy's HTTP ports.

mod health_ports;
mod port;
mod routes;

pub use health_ports::HealthPorts;
pub use port::{ListenError, Port};
pub use routes::Routes;
