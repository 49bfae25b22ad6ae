//! The proxy's HTTP ports.

mod health_ports;
mod routes;

pub use health_ports::HealthPorts;
pub use routes::{Port, Routes};
