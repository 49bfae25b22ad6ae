//! The node around the proxy: what its kernel can do, its sysctls, and the tables that other programs also write.
//!
//! The proxy changes these. `doctor` and `install` only read them, through a [`report::NodeReport`]. Every call
//! blocks; nothing here is async.

pub mod features;
pub mod ipvs;
pub mod report;
pub mod shared;
pub mod sysctls;
