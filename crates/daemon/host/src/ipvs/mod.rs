//! Removes what kube-proxy's IPVS mode leaves on a node, without breaking a connection that needs it.
//!
//! That is the link `kube-ipvs0` with every Service's address, the virtual servers, the ipsets, and the chain
//! `KUBE-IPVS-FILTER`. The link goes last, so it tells whether anything is left.

mod addresses;
mod drain;
mod ipsets;
mod reliance;
mod sockets;

pub use addresses::{has_link, has_routes, remove_routes};
pub use drain::{Drain, Remainder, Services, remove_at_once};
pub use reliance::Reliance;
