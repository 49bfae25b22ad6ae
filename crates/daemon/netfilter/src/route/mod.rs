//! Links, addresses, routes and routing rules, over rtnetlink.
//!
//! The numbers in these modules are the kernel's: `RTM_*` for messages, and `IFLA_*`, `IFA_*`, `RTA_*` and `FRA_*`
//! for attributes.

mod connection;
mod link;
mod local_addresses;
mod local_route;
mod monitor;
mod rule;

pub use connection::{Route, Routing};
pub use link::{Address, Link, NamespaceId};
pub use local_addresses::LocalAddresses;
pub use local_route::LocalRoutes;
pub use monitor::{Monitor, Topic};
pub use rule::{Action, Rule};
