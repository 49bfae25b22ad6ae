//! Parses addresses as leniently as the API server accepts them.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

/// Parses an address. As in Kubernetes, leading zeros are decimal and `::ffff:a.b.c.d` is IPv4.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    parse_as_written(text.trim()).map(|address| address.to_canonical())
}

/// Parses a CIDR, ignoring its host bits.
pub fn parse_network(text: &str) -> Option<IpNet> {
    let (address, prefix_len) = text.trim().split_once('/')?;
    let (address, prefix_len) = (parse_as_written(address)?, prefix_len.parse().ok()?);
    let network = match address.to_canonical() {
        IpAddr::V4(mapped) if address.is_ipv6() && prefix_len >= 96 => {
            Ipv4Net::new(mapped, prefix_len - 96).ok()?.into()
        }
        _ => IpNet::new(address, prefix_len).ok()?,
    };
    Some(network.trunc())
}

/// Parses a port number; zero means that the port is not set.
pub fn parse_port(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|port| *port != 0)
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| {
        if text.contains(':') {
            let unpadded: Vec<_> = text.split_inclusive([':', '.']).map(without_leading_zeros).collect();
            return unpadded.concat().parse().ok();
        }
        let octets: Option<Vec<u8>> = text.split('.').map(|octet| octet.parse().ok()).collect();
        Some(Ipv4Addr::from(<[u8; 4]>::try_from(octets?).ok()?).into())
    })
}

fn without_leading_zeros(mut group: &str) -> &str {
    while let Some(rest) =
        group.strip_prefix('0').filter(|rest| rest.starts_with(|c: char| c.is_ascii_hexdigit()))
    {
        group = rest;
    }
    group
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn legacy_spellings_mean_what_they_do_to_kubernetes() {
        for text in [
            "198.51.100.10",
            "198.051.100.010",
            " 198.51.100.10 ",
            "::ffff:198.51.100.10",
            "::ffff:198.51.100.010",
        ] {
            assert_eq!(parse_address(text), Some([198, 51, 100, 10].into()), "{text}");
        }
        assert_eq!(parse_address("2001:00db8::00001"), "2001:db8::1".parse().ok());
        for text in ["198.51.100.0/24", " 198.51.100.77/024", "::ffff:198.51.100.0/120"] {
            assert_eq!(parse_network(text), "198.51.100.0/24".parse().ok(), "{text}");
        }
    }

    #[test]
    fn anything_else_is_no_address() {
        for text in ["", "None", "1.2.3", "1.2.3.4.5", "1.2.3.256", "pod.example", "fe80::1%eth0"] {
            assert_eq!(parse_address(text), None, "{text}");
        }
        for text in ["198.51.100.0", "198.51.100.0/33", "/8", "2001:db8::/129"] {
            assert_eq!(parse_network(text), None, "{text}");
        }
    }
}
