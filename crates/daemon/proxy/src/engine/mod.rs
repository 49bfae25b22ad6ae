//! The engine: the thread that owns the router and nodegate's tables.
//!
//! It takes all waiting [inputs](crate::input::Input) and then syncs. A partial sync writes only the routes that
//! changed. A full sync reads the tables, compares them with all routes and writes the difference; starting, repairing
//! and recovering from an error are all full syncs. `state` says which kind is needed, and `schedule` when.

mod effects;
mod pacing;
mod schedule;
mod state;
mod view;
mod worker;

pub use effects::Effects;
pub use view::View;
pub use worker::{Parts, start};
