//! The thread that turns the kernel's counters into each Service's counts of connections.
//!
//! Rules count by frontend. `ledger` credits the rises to Services, and `series` chooses those that `/metrics` names.
//! `worker` reads the kernel and renders the pages, so that a scrape only copies text.

mod ledger;
mod series;
mod worker;

pub use ledger::EndpointFailure;
pub use worker::{Counter, Pages, Parts};
