//! The node report: facts about this machine that decide whether the proxy can work on it.
//!
//! Collecting them needs only `CAP_NET_ADMIN`, and changes no rule or setting. Probing an nftables expression makes
//! the kernel load its module. iptables-legacy is never made to load a module or create a table.

mod collect;
mod facts;
mod firewall;

pub use facts::{
    Conntrack, Fact, FamilyReport, Forward, IpvsReliance, NodeReport, Outcome, ParseError, Support, Tables,
};
