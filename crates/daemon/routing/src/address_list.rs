//! A compact list of addresses. A large cluster has a million endpoints, and an [`IpAddr`] takes 17 bytes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Addresses of one family, each with a value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AddressList<T> {
    V4(Box<[(Ipv4Addr, T)]>),
    V6(Box<[(Ipv6Addr, T)]>),
}

impl<T: Copy> AddressList<T> {
    /// Keeps the entries of the given family, in their order.
    pub fn new(is_ipv6: bool, entries: impl Iterator<Item = (IpAddr, T)>) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for (address, value) in entries {
            match address {
                IpAddr::V4(address) => v4.push((address, value)),
                IpAddr::V6(address) => v6.push((address, value)),
            }
        }
        // A copy has the exact size, while shrinking would leave a gap that is too small to be used again.
        if is_ipv6 { Self::V6(v6[..].into()) } else { Self::V4(v4[..].into()) }
    }

    /// Which family it holds.
    pub fn is_ipv6(&self) -> bool {
        matches!(self, Self::V6(_))
    }

    /// The entries, in their order.
    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, T)> {
        let (v4, v6) = match self {
            Self::V4(entries) => (&entries[..], &[][..]),
            Self::V6(entries) => (&[][..], &entries[..]),
        };
        let v4 = v4.iter().map(|&(address, value)| (address.into(), value));
        v4.chain(v6.iter().map(|&(address, value)| (address.into(), value)))
    }
}
