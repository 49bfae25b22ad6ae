//! How our tables and our rules in shared tables tell each other about a connection.
//!
//! Our first chain claims each new connection to a Service. The claim counts as unconfirmed until one of our rules
//! in kube-proxy's own chains confirms it. A kube-proxy that comes after us overwrites those chains when it syncs,
//! and from then on our tables do nothing, with or without a daemon.
//!
//! The state is in four bits of the connection mark, where it affects no routing. The packet mark has no free bit:
//! old kubelets drop 0x8000, and WireGuard sets it. Each value has two bits or more, so that another program's
//! single bit is never taken for one.

use netfilter::iptables::{BackEnd, Match, Target};
use netfilter::nft::Statement;

const BITS: u32 = 0xf000;

/// A state of a connection. Unless it is cleared, it lasts as long as the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// We may act on it.
    Confirmed,
    /// We must leave it alone. Each back end has its own value, so that one cannot confirm what the other did not.
    Unconfirmed(BackEnd),
    /// Our rule in iptables' filter table is to refuse it.
    Refused,
}

impl Claim {
    fn value(self) -> u32 {
        match self {
            Self::Confirmed => 0x9000,
            Self::Unconfirmed(BackEnd::Nft) => 0xa000,
            Self::Unconfirmed(BackEnd::Legacy) => 0xb000,
            Self::Refused => 0xd000,
        }
    }

    pub const IS_UNCONFIRMED: Statement = Statement::ConnectionMark { value: 0xa000, mask: 0xe000 };
    pub const IS_CONFIRMED_OR_REFUSED: Statement = Statement::ConnectionMark { value: 0x9000, mask: 0xb000 };
    pub const CLEAR: Statement = Statement::SetConnectionMark { value: 0, mask: BITS };

    pub fn test(self) -> Statement {
        Statement::ConnectionMark { value: self.value(), mask: BITS }
    }

    pub fn set(self) -> Statement {
        Statement::SetConnectionMark { value: self.value(), mask: BITS }
    }

    pub fn test_in_iptables(self) -> Match {
        Match::ConnectionMark { value: self.value(), mask: BITS }
    }

    pub fn set_in_iptables(self) -> Target {
        Target::SetConnectionMark { value: self.value(), mask: BITS }
    }
}
