//! Addresses as Kubernetes accepts them, which includes decimal numbers with leading zeros.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;

pub(crate) fn ip(text: &str) -> Option<IpAddr> {
    as_written(text).map(|ip| ip.to_canonical())
}

/// Host bits are allowed, and are cleared: `198.18.3.4/15` is `198.18.0.0/15`.
pub(crate) fn cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    IpNet::new(as_written(address)?, decimal(length)?).ok().map(|network| network.trunc())
}

pub(crate) fn socket(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None if host.contains(':') => return None,
        None => host,
    };
    Some(SocketAddr::new(ip(host)?, decimal(port).filter(|&port| port != 0)?))
}

/// Adds `port` to a bare IP address, keeping its spelling. `None` for any other text.
pub(crate) fn with_port(text: &str, port: i32) -> Option<String> {
    ip(text)?;
    Some(if text.contains(':') { format!("[{text}]:{port}") } else { format!("{text}:{port}") })
}

fn as_written(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| {
        let octets: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
        <[u8; 4]>::try_from(octets).ok().map(IpAddr::from)
    })
}

fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loose_spellings_are_normalised() {
        assert_eq!(ip("203.000.113.010"), "203.0.113.10".parse().ok());
        assert_eq!(ip("::ffff:203.0.113.1"), "203.0.113.1".parse().ok());
        assert_eq!(cidr("198.18.3.4/015"), "198.18.0.0/15".parse().ok());
        assert_eq!(socket("[::0]:080"), "[::]:80".parse().ok());
    }

    #[test]
    fn a_listener_needs_an_ip_address_and_a_port() {
        for text in [":80", "localhost:80", "::1:80", "[::1]", "[::1:80", "0.0.0.0:0", "0.0.0.0:65536"] {
            assert_eq!(socket(text), None, "{text}");
        }
    }
}
