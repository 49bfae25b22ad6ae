//! This machine's own addresses, kept up to date from events.

use std::collections::HashMap;
use std::net::IpAddr;

use netlink::wire::{DUMP, Header, Message};
use netlink::{Socket, errno};

use super::link::{Address, GET_ADDRESS};
use crate::Error;

const NEW_ADDRESS: u16 = 20;
/// `RTNLGRP_IPV4_IFADDR` and `RTNLGRP_IPV6_IFADDR`.
const GROUPS: [u32; 2] = [5, 9];
/// Holds a few thousand events. It takes memory only while they are queued.
const QUEUE_LEN: usize = 2 << 20;
/// A dump may skip an address if another is deleted meanwhile. So one that raced with a change is repeated, up to this
/// many times in all.
const MAX_DUMPS: u8 = 3;

/// The addresses in the network namespace in which this was opened. Links are never listed, since a node may have
/// thousands.
pub struct LocalAddresses {
    requests: Socket,
    events: Socket,
    known: Known,
    /// Whether any known address may be gone.
    has_lost_events: bool,
    dumps_left: u8,
    dumps: u64,
}

#[derive(Default)]
struct Known {
    /// Each link, address and prefix length, with a number that gives the order of their arrival.
    addresses: HashMap<(u32, IpAddr, u8), u64>,
    arrivals: u64,
}

impl Known {
    fn note(&mut self, message: &Message<'_>) {
        let Some(Address { link, ip, prefix_len, .. }) = Address::decode(message) else { return };
        if message.kind == NEW_ADDRESS {
            self.arrivals += 1;
            self.addresses.entry((link, ip, prefix_len)).or_insert(self.arrivals);
        } else {
            self.addresses.remove(&(link, ip, prefix_len));
        }
    }
}

impl LocalAddresses {
    /// Subscribes to changes.
    pub fn open() -> Result<Self, Error> {
        let open = || {
            let events = Socket::route()?;
            events.set_queue_len(QUEUE_LEN)?;
            GROUPS.into_iter().try_for_each(|group| events.inner().add_membership(group).map_err(errno))?;
            Ok(Self {
                requests: Socket::route()?,
                events,
                known: Known::default(),
                has_lost_events: false,
                dumps_left: MAX_DUMPS,
                dumps: 0,
            })
        };
        open().map_err(Error::during("subscribe to changes of addresses"))
    }

    /// The addresses as they are now, in the order of their links.
    pub fn current(&mut self) -> Result<Vec<IpAddr>, Error> {
        self.apply_events();
        if self.dumps_left > 0 {
            if std::mem::take(&mut self.has_lost_events) {
                self.known = Known::default();
            }
            let all_families = Header::new(GET_ADDRESS, DUMP, &[0; 8]);
            let outcome = self.requests.request(all_families, |_| {}, |reply| self.known.note(reply));
            outcome.map_err(Error::during("list this machine's addresses"))?;
            self.dumps_left -= 1;
            self.dumps += 1;
            if !self.apply_events() {
                self.dumps_left = 0;
            }
        }
        let mut all =
            Vec::from_iter(self.known.addresses.iter().map(|((link, ip, _), order)| (*link, *order, *ip)));
        all.sort_unstable();
        Ok(all.into_iter().map(|(.., ip)| ip).collect())
    }

    /// How often all addresses have been listed.
    pub fn dumps(&self) -> u64 {
        self.dumps
    }

    /// Returns whether anything has changed.
    fn apply_events(&mut self) -> bool {
        let mut has_changed = false;
        let outcome = self.events.drain(|event| {
            has_changed = true;
            self.known.note(&event);
        });
        if outcome.is_err() {
            (self.has_lost_events, self.dumps_left) = (true, MAX_DUMPS);
        }
        has_changed || outcome.is_err()
    }
}
