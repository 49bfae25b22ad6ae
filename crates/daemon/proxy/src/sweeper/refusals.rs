//! Reads the kernel's counts of refused connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use dataplane::sets::{self, REFUSALS};
use netfilter::nft::{Connection, Key};
use netfilter::{Family, Protocol};

use super::lead::Path;

/// The most paths that one reading reports, so that a flood cannot keep the engine busy.
const MAX_PATHS: usize = 2000;
/// The pause after a reading is at least this many times as long as the reading, which is slow for a large set.
const PAUSE_FACTOR: u32 = 20;

#[derive(Default)]
pub struct Refusals {
    /// The counts at the last reading.
    counts: HashMap<Path, u64>,
    next_reading: Option<Instant>,
}

impl Refusals {
    /// How many connections were refused on each path since the last reading.
    pub fn take_new(&mut self, connection: &mut Connection, families: &[Family]) -> HashMap<Path, u64> {
        let (start, mut new) = (Instant::now(), HashMap::new());
        if self.next_reading.is_some_and(|next| start < next) {
            return new;
        }
        let mut counts = HashMap::new();
        for &family in families {
            // If the set cannot be read, the engine is about to write it again.
            let _ = connection.counters(&sets::table(family), &REFUSALS, |(key, count)| {
                counts.extend(path(family, &key).map(|path| (path, count)));
            });
        }
        // A lower count is that of a new element, after the old one expired.
        let rise = |path, count: u64| {
            count - self.counts.get(path).copied().filter(|before| *before <= count).unwrap_or(0)
        };
        let rises = counts.iter().map(|(path, count)| (*path, rise(path, *count)));
        new.extend(rises.filter(|(_, rise)| *rise > 0).take(MAX_PATHS));
        (self.counts, self.next_reading) = (counts, Some(Instant::now() + start.elapsed() * PAUSE_FACTOR));
        new
    }
}

fn path(family: Family, key: &Key) -> Option<Path> {
    let mut fields = key.read();
    let mut next = || Some(SocketAddr::new(fields.address(family)?, fields.port()?));
    Some(Path { protocol: Protocol::Tcp, destination: next()?, server: next()? })
}
