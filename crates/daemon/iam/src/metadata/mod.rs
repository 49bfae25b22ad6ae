//! The metadata protocol: paths, IMDSv2 tokens, and the real service behind us.

mod route;
mod token;
mod upstream;

pub use route::Route;
pub use token::{MAX_TOKEN_SECONDS, Tokens};
pub use upstream::Upstream;

use http::HeaderName;

pub const TOKEN_HEADER: HeaderName = HeaderName::from_static("x-aws-ec2-metadata-token");
pub const TOKEN_TTL_HEADER: HeaderName = HeaderName::from_static("x-aws-ec2-metadata-token-ttl-seconds");
