//! The local addresses that the node's own TCP and UDP sockets use.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::IpAddr;

use netfilter::{Errno, Error};

pub fn local_addresses() -> Result<HashSet<IpAddr>, Error> {
    let mut addresses = HashSet::new();
    for table in ["tcp", "udp", "tcp6", "udp6"] {
        let path = format!("/proc/thread-self/net/{table}");
        let read = |file| {
            BufReader::new(file)
                .lines()
                .try_for_each(|line| line.map(|it| addresses.extend(local_address(&it))))
        };
        match std::fs::File::open(&path).and_then(read) {
            // A kernel without IPv6 lacks two of the files.
            Err(error) if error.kind() != ErrorKind::NotFound => {
                let errno = Errno::from_io_error(&error).unwrap_or(Errno::IO);
                return Err(Error { action: format!("read {path}"), errno });
            }
            _ => {}
        }
    }
    Ok(addresses)
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn local_address(line: &str) -> Option<IpAddr> {
    let (hex, _port) = line.split_whitespace().nth(1)?.split_once(':')?;
    let word = |start| Some(u32::from_str_radix(hex.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let words = (0..hex.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?;
    match words[..] {
        [ipv4] => Some(ipv4.into()),
        _ => Some(IpAddr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?).to_canonical()),
    }
}
