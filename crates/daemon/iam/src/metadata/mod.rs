//! The EC2 metadata protocol: paths, IMDSv2 tokens, and a client of the real service.

mod route;
mod token;
mod upstream;

pub use route::Route;
pub use token::{MAX_TOKEN_SECONDS, TOKEN_HEADER, TOKEN_TTL_HEADER, Tokens};
pub use upstream::{Upstream, UpstreamError};
