//! Values that exist once for each IP family.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Index;

use ipnet::IpNet;

/// An IP family. It prints as Kubernetes spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// IPv4, then IPv6.
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// The family that `address` belongs to.
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub(crate) fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    pub(crate) fn everywhere(self) -> IpNet {
        IpNet::new_assert(self.unspecified(), 0)
    }
}

impl Display for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// An IPv4 value and its IPv6 counterpart. It prints as `v4,v6`, the form that flags take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DualStack<T> {
    /// The IPv4 value.
    pub v4: T,
    /// The IPv6 value.
    pub v6: T,
}

impl DualStack<IpNet> {
    /// The addresses that lie `offset` after the start of each network.
    #[track_caller]
    pub fn nth(self, offset: u32) -> DualStack<IpAddr> {
        let [v4, v6] = [self.v4, self.v6].map(|network| match network.network() {
            IpAddr::V4(start) => IpAddr::from(Ipv4Addr::from_bits(start.to_bits() + offset)),
            IpAddr::V6(start) => IpAddr::from(Ipv6Addr::from_bits(start.to_bits() + u128::from(offset))),
        });
        assert!(self.v4.contains(&v4) && self.v6.contains(&v6), "{self} has no address number {offset}");
        DualStack { v4, v6 }
    }
}

impl<T> Index<Family> for DualStack<T> {
    type Output = T;

    fn index(&self, family: Family) -> &T {
        match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        }
    }
}

impl<T> IntoIterator for DualStack<T> {
    type Item = T;
    type IntoIter = std::array::IntoIter<T, 2>;

    fn into_iter(self) -> Self::IntoIter {
        [self.v4, self.v6].into_iter()
    }
}

impl<T: Display> Display for DualStack<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{},{}", self.v4, self.v6)
    }
}
