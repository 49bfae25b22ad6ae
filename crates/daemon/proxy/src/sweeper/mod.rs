//! The thread that deals with connections that get no answer.
//!
//! A conntrack entry fixes a connection's endpoint at its first packet. A client that retries from the same port, as the
//! kernel itself does, therefore stays on an endpoint that has gone, or stays untranslated if it came before its Service.
//! Once the entry is deleted, the next try is translated afresh. `search` does that.
//!
//! The connections that wait for a current endpoint, and those in `refusals`, go to `endpoint_health`.

mod controls;
mod endpoint_health;
mod lead;
mod probe;
mod refusals;
mod search;
mod suspects;
mod worker;

pub use worker::{Parts, Sweeper};
