//! nftables, iptables, conntrack and routing, spoken to directly. This crate knows nothing of Kubernetes.
//!
//! Every call blocks, and acts on the network namespace in which its connection was opened.

pub mod conntrack;
pub mod forward;
pub mod iptables;
pub mod nft;
pub mod peers;
pub mod redirect;
pub mod route;
mod socket;
mod wire;

use std::net::IpAddr;

pub use rustix::io::Errno;

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// IPv4, `ip` to nftables.
    Ipv4,
    /// IPv6, `ip6` to nftables.
    Ipv6,
}

impl Family {
    /// Both versions.
    pub const ALL: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    /// The version of `address`.
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    /// `IPv4` or `IPv6`, as Kubernetes spells it.
    pub fn label(self) -> &'static str {
        self.choose("IPv4", "IPv6")
    }

    /// The bytes in an address.
    pub fn address_len(self) -> usize {
        self.choose(4, 16)
    }

    /// `ipv4` or `ipv6`, whichever applies.
    pub fn choose<T>(self, ipv4: T, ipv6: T) -> T {
        match self {
            Self::Ipv4 => ipv4,
            Self::Ipv6 => ipv6,
        }
    }

    fn number(self) -> u8 {
        self.choose(2, 10)
    }

    fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|family| family.number() == number)
    }
}

impl std::fmt::Display for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.choose("ip", "ip6"))
    }
}

/// A transport protocol that has ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    fn from_number(number: u8) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Sctp].into_iter().find(|protocol| *protocol as u8 == number)
    }
}

impl std::fmt::Display for Protocol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

/// The kernel refused a request, or could not be asked.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {errno}")]
pub struct Error {
    /// What was asked; for a transaction, the step that failed.
    pub action: String,
    /// The kernel's reason.
    pub errno: Errno,
}

impl Error {
    /// What to add to the message when the refusal is about privilege.
    pub fn privilege_hint(&self) -> &'static str {
        match self.errno {
            Errno::PERM | Errno::ACCESS => {
                "; this needs the capability CAP_NET_ADMIN: run it as root, and in a pod add NET_ADMIN to \
                 securityContext.capabilities"
            }
            Errno::PROTONOSUPPORT => "; the kernel lacks CONFIG_NETFILTER_NETLINK (module nfnetlink)",
            _ => "",
        }
    }

    fn during(action: &str) -> impl FnOnce(Errno) -> Self {
        move |errno| Self { action: action.to_owned(), errno }
    }
}

/// Runs every reader of kernel messages over `datagram`, for fuzzing.
#[doc(hidden)]
pub fn read_arbitrary(datagram: &[u8]) {
    iptables::legacy::read_arbitrary(datagram);
    for message in wire::messages(datagram) {
        let _ = message.error();
        let _ = conntrack::Flow::decode(Family::Ipv6, message.attributes());
        nft::read_arbitrary(&message);
        route::read_arbitrary(&message);
    }
}
