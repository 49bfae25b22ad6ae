//! The agent's HTTP server: connection limits, routing, and the handlers for pods and for operators.

mod container;
mod dispatch;
mod peers;
mod pods;
mod server;
mod status_pages;

pub use server::serve;
pub use status_pages::serve_metrics;
