//! `nodegate on-node traffic` and `trace`: the halves of `top` and `trace` that run in the proxy's pod.

mod counts;
mod frontends;
mod output;
mod pending;
mod tracer;

pub use counts::{TrafficArguments, traffic};
pub use tracer::{TraceArguments, trace};
