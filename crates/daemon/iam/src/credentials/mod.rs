//! Gets credentials from STS, once for all pods that need the same, and refreshes them while any pod does.

mod cache;
mod entry;
mod http;
mod issuer;
mod sts;
#[cfg(test)]
mod tests;
mod types;

pub use cache::Cache;
pub use sts::Sts;
pub use types::RoleRequest;
