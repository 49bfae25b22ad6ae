//! The result of `--guard-boot`.

use serde::{Deserialize, Serialize};

/// What `--guard-boot` writes as its container's termination message, for `nodegate doctor` to read.
#[derive(Debug, Serialize, Deserialize)]
pub struct BootReport {
    /// The format version, which is 1.
    pub version: u64,
    /// Why pods can reach the metadata service after a reboot. `None` if the boot guard is installed.
    pub open: Option<String>,
}
