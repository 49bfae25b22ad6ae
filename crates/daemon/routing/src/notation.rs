//! A frontend as one word. One release reads what another writes, so this must not change.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::{Frontend, FrontendAddress, Protocol};

impl Frontend {
    /// Its address and port, with the unspecified address for a NodePort. `None` for [`Self::OtherPorts`].
    pub fn socket_address(self) -> Option<SocketAddr> {
        let Self::Port(address, _, port) = self else { return None };
        let ip: IpAddr = match address {
            FrontendAddress::Address(ip) => ip,
            FrontendAddress::NodePort { is_ipv6: false } => Ipv4Addr::UNSPECIFIED.into(),
            FrontendAddress::NodePort { is_ipv6: true } => Ipv6Addr::UNSPECIFIED.into(),
        };
        Some(SocketAddr::new(ip, port))
    }

    /// `IP:PORT/PROTOCOL`, with the unspecified address for a NodePort; or a bare ClusterIP.
    pub fn notation(self) -> String {
        match (self, self.socket_address()) {
            (Self::Port(_, protocol, _), Some(address)) => format!("{address}/{protocol}"),
            _ => self.to_string(),
        }
    }

    /// The inverse of [`Self::notation`].
    pub fn from_notation(text: &str) -> Option<Self> {
        let Some((address, protocol)) = text.split_once('/') else {
            return text.parse().ok().map(Self::OtherPorts);
        };
        let address: SocketAddr = address.parse().ok()?;
        let protocol = Protocol::ALL.into_iter().find(|it| it.to_string() == protocol)?;
        let place = match address.ip() {
            ip if ip.is_unspecified() => FrontendAddress::NodePort { is_ipv6: ip.is_ipv6() },
            ip => FrontendAddress::Address(ip),
        };
        Some(Self::Port(place, protocol, address.port()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notation_keeps_its_format() {
        for text in [
            "198.19.0.1",
            "198.19.0.1:80/TCP",
            "[2001:db8::1]:53/UDP",
            "0.0.0.0:30000/SCTP",
            "[::]:30000/TCP",
        ] {
            assert_eq!(Frontend::from_notation(text).unwrap().notation(), text);
        }
    }
}
