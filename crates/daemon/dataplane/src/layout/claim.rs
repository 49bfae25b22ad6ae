//! The claim: a value in `ct mark` by which nodegate's tables and its rules in shared tables agree on who
//! translates a connection.
//!
//! nodegate's first chain claims each new connection to a Service. The claim is unconfirmed until one of nodegate's
//! rules in kube-proxy's own chains confirms it, and only a confirmed connection is translated. A kube-proxy that
//! starts later overwrites those chains when it syncs. From then on nodegate's tables do nothing, whether or not
//! its daemon runs.
//!
//! The claim takes four bits of the connection mark, where it cannot affect routing. The packet mark has no free
//! bit: old kubelets drop packets with 0x8000, and WireGuard sets that bit. Each value has at least two bits set,
//! so that another program's single bit is never mistaken for a claim.

use netfilter::iptables::{BackEnd, Match, Target};
use netfilter::nft::Statement;

const BITS: u32 = 0xf000;

/// The claim on a connection. Unless a rule clears it, it lasts as long as the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// nodegate may translate or refuse the connection.
    Confirmed,
    /// nodegate must leave the connection alone. Each iptables back end has its own value, so that a rule in one
    /// cannot confirm a claim that the other left unconfirmed.
    Unconfirmed(BackEnd),
    /// nodegate's rule in iptables' `filter` table is to reject the connection.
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

    pub(super) const IS_UNCONFIRMED: Statement = Statement::CtMark { value: 0xa000, mask: 0xe000 };
    pub(super) const IS_CONFIRMED_OR_REFUSED: Statement = Statement::CtMark { value: 0x9000, mask: 0xb000 };
    /// The statement that removes any claim.
    pub const CLEAR: Statement = Statement::CtMarkSet { value: 0, mask: BITS };

    /// The nftables match for this claim.
    pub fn test(self) -> Statement {
        Statement::CtMark { value: self.value(), mask: BITS }
    }

    /// The nftables statement that sets this claim.
    pub fn set(self) -> Statement {
        Statement::CtMarkSet { value: self.value(), mask: BITS }
    }

    /// The iptables match for this claim.
    pub fn test_in_iptables(self) -> Match {
        Match::ConnectionMark { value: self.value(), mask: BITS }
    }

    /// The iptables target that sets this claim.
    pub fn set_in_iptables(self) -> Target {
        Target::SetConnectionMark { value: self.value(), mask: BITS }
    }
}
