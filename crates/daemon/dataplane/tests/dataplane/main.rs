//! Routing and the data plane together: against a model of the kernel, and against the real one.
#![allow(clippy::unwrap_used)]

mod format;
mod history;
mod incremental;
mod kernel;
mod large;
mod model;
mod objects;
mod traffic;
