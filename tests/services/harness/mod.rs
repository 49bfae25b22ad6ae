//! The fixture and the assertions that scenarios use.

mod expect;
mod explain;
mod fixture;
pub mod spread;
mod topology;

pub use expect::Outcome;
pub use explain::AGREEMENTS;
pub use fixture::Fixture;
pub use topology::{
    BALANCER, EXTERNAL_IP, OTHER_PORT, TARGET_PORT, TestNode, Topology, dual_stack, exposed, tcp_and_udp,
};
