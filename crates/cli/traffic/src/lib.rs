//! Shows the connections to Services as they happen: [`top`] as rates, and [`trace`] one by one.
//!
//! Both choose some nodes' proxy pods (`proxies`), run a command of [`on_node`] in each through `pods/exec`, and read the
//! lines that it prints (`feed`). `wire` has those lines, and `names` the pods behind their addresses.

mod feed;
mod names;
pub mod on_node;
mod proxies;
pub mod top;
pub mod trace;
mod wire;
