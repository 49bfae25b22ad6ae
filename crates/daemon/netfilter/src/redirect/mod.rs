//! Finds other programs' rules that redirect incoming traffic for one address to a port.
//!
//! Only rules directly in a prerouting base chain are found. Of their conditions, only the destination address and the
//! input interface are read.

pub(crate) mod legacy;
pub(crate) mod nft;
mod rule;

pub use rule::Redirection;

use crate::nft::Connection;
use crate::{Error, Family};

/// The redirections in both iptables back ends and in nftables, except in the tables named `skipped`.
pub fn find(connection: &mut Connection, family: Family, skipped: &str) -> Result<Vec<Redirection>, Error> {
    Ok([nft::find(connection, family, skipped)?, legacy::find(family)?].concat())
}
