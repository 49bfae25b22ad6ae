//! The engine: the thread that owns the router and nodegate's tables.
//!
//! It takes all waiting [inputs](crate::input::Input) and then syncs. A partial sync writes only the routes that
//! changed, and the parts of the tables that another program touched. A full sync reads the tables, compares them with
//! all routes and writes the difference; it is for starting, for a table that was replaced, and for recovering from an
//! error. `state` says which kind is needed, and `schedule` when. `preload` begins the first one early.

mod effects;
mod pacing;
mod preload;
mod reader;
mod schedule;
mod state;
mod sync;
mod view;
mod worker;

pub use effects::Effects;
pub use reader::Reader;
pub use view::View;
pub use worker::{Parts, start};
