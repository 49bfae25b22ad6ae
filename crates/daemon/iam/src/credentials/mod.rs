//! Gets credentials from an issuer, once for all pods that need the same, and refreshes them while any pod does.

mod cache;
mod entry;
mod http;
mod issuer;
mod sts;
#[cfg(test)]
mod tests;
mod types;

pub use cache::Cache;
pub use issuer::{Issuer, Limits};
pub use sts::Sts;
pub use types::{Credentials, Request, StsError, StsErrorKind, StsResult, Urgency};
