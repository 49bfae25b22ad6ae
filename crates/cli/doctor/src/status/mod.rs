//! `nodegate status`: what runs on each node, and whether it is healthy.

mod gather;
mod report;

pub use gather::{Options, read};
pub use report::{Health, Status};
