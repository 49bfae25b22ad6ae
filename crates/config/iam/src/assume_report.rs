//! The result of `on-node assume-roles`.

use serde::{Deserialize, Serialize};

/// Which roles a node's own credentials can assume, for `nodegate doctor` to read. It holds no keys.
#[derive(Debug, Serialize, Deserialize)]
pub struct AssumeReport {
    /// The format version, which is 1.
    pub version: u64,
    /// The ARNs of the roles that STS granted. It denied those that are in neither list.
    pub assumed: Vec<String>,
    /// For each other role on which STS gave no verdict, the reason.
    pub undecided: Vec<String>,
}
