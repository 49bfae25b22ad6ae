//! Sending requests, and reporting whether each was answered, refused or dropped.
//!
//! A request is one line. An echo server answers it with one line that holds its host's name, its port,
//! the source address that it saw, and the request.

mod barrier;
mod echo;
mod generator;
mod outcome;
mod probe;
mod target;

pub use echo::Echo;
pub use generator::{Report, Traffic};
pub use outcome::{Answer, Failure};
pub use probe::Flow;
pub use target::{Protocol, Target};
