//! Reads the kernel's counts of refused connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use dataplane::sets::{self, REFUSALS};
use netfilter::nft::{Connection, Counter, Key};
use netfilter::{Family, Protocol};

use super::lead::Path;

/// The most paths that one reading reports, so that a flood cannot keep the engine busy.
const MAX_PATHS: usize = 2000;
/// The pause after a reading is at least this many times as long as the reading, which is slow for a large set.
const PAUSE_FACTOR: u32 = 20;

#[derive(Default)]
pub struct Refusals {
    /// The counters at the last reading that had them, each with the time at which it expires. A listing may miss one.
    counts: HashMap<Path, (Counter, Instant)>,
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
            let _ = connection.counters(&sets::table(family), &REFUSALS, |counter| {
                counts.extend(path(family, &counter.key).map(|path| (path, counter)));
            });
        }
        let rises = counts
            .iter()
            .map(|(path, counter)| (*path, rise(self.counts.get(path).map(|(before, _)| before), counter)));
        new.extend(rises.filter(|(_, rise)| *rise > 0).take(MAX_PATHS));
        self.counts.retain(|_, (_, expiry)| start < *expiry);
        self.counts
            .extend(counts.into_iter().map(|(path, counter)| (path, (counter, start + counter.time_left))));
        self.next_reading = Some(Instant::now() + start.elapsed() * PAUSE_FACTOR);
        new
    }
}

/// The element may have expired and come back. It has then fewer packets, or more time left with no further packet.
fn rise(before: Option<&Counter>, now: &Counter) -> u64 {
    let is_same = |it: &&Counter| {
        it.packets < now.packets || it.packets == now.packets && it.time_left >= now.time_left
    };
    now.packets - before.filter(is_same).map_or(0, |it| it.packets)
}

fn path(family: Family, key: &Key) -> Option<Path> {
    let mut fields = key.read();
    let mut next = || Some(SocketAddr::new(fields.address(family)?, fields.port()?));
    Some(Path { protocol: Protocol::Tcp, destination: next()?, server: next()? })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_refusal_just_after_the_last_one_has_expired_is_counted() {
        let counter = |packets, seconds| Counter {
            key: Key::default(),
            packets,
            time_left: Duration::from_secs(seconds),
        };
        let rises = [counter(2, 0), counter(2, 9), counter(1, 9), counter(3, 9)]
            .map(|now| rise(Some(&counter(2, 1)), &now));
        assert_eq!(rises, [0, 2, 1, 1]);
    }
}
