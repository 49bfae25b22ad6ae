//! `nodegate status`: what runs on each node, and whether it is healthy.

mod gather;
mod report;
mod suspects;

pub use gather::{Options, read};
pub use report::{Health, Status};
