//! nftables: rules and sets as values, atomic transactions, and listings of what the kernel holds.
//!
//! Everything except iptables' extensions prints as text that `nft -f` reads, and is encoded as `nft` would encode
//! it, so that the host's `nft list ruleset` shows it correctly. The names follow nft(8).
//!
//! To add a statement, add it to [`Statement`] with its text, and give it its kernel expressions in `compile`.

mod batch;
pub(crate) mod code;
mod compile;
mod connection;
pub(crate) mod element;
mod event_filter;
mod event_memory;
pub(crate) mod expression;
mod field;
pub(crate) mod monitor;
mod rule;
pub(crate) mod set;
mod snapshot;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod touched;
mod transaction;

pub use connection::{Connection, PortId};
pub use element::{Counter, Element, Key, KeyReader, Value};
pub use field::{Field, Side};
pub use monitor::{Change, Monitor, Mute};
pub use rule::{CtState, Interface, Rule, Statement};
pub use set::{Set, SetKind};
pub use snapshot::{ListedChain, ListedRule, Listing, Snapshot, StoredElements};
pub use table::Table;
pub use touched::Touched;
pub use transaction::{Chain, ChainKind, Hook, HookPoint, Operation, Transaction};

pub use crate::verdict::Verdict;
