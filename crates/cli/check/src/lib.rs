//! Sends real traffic on each node, and says which path fails and why.
//!
//! Each node gets two pods (`pods`) and a Service of its own (`service`), whose endpoints are its own pod and that of
//! another node (`peers`). `traffic` has the pods try each path, through `pods/exec`; the half that runs in them is
//! [`on_node`]. `cause` explains a failure, and `report` prints the whole. [`RoleCheck`] does the same for AWS roles.
//!
//! `install` runs both checks before and after it changes a node.

mod cause;
mod command;
pub mod on_node;
mod path;
mod peers;
mod pods;
mod report;
mod roles;
mod service;
mod traffic;

pub use command::{Options, run};
pub use path::{Outcome, Path, PathResult};
pub use report::{Report, Verdict};
pub use roles::{RoleCheck, RoleResult};
pub use traffic::{NodeTraffic, Traffic};
