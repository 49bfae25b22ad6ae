//! nftables, iptables, conntrack, IPVS and routing, through the kernel's own interfaces. This crate runs no other program
//! and knows nothing of Kubernetes.
//!
//! Every call blocks, and acts on the network namespace in which its connection was opened.

mod bpf;
pub mod conntrack;
pub mod conntrack_events;
mod error;
mod family;
pub mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod ipset;
pub mod iptables;
pub mod ipvs;
pub mod nft;
pub mod redirect;
pub mod route;
mod verdict;
mod xt;

pub use error::Error;
pub use family::{Family, Protocol};
pub use netlink::peers;
pub use rustix::io::Errno;
