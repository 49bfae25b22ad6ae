//! Limits on connections and requests for each source address, so that no caller can starve another.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use runtime::server::Connections;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::rate_limit::RateLimiter;

// Past each of these three limits, the oldest connection that counts towards it is closed.
const MAX_CONNECTIONS_PER_PEER: usize = 512;
const MAX_NON_POD_CONNECTIONS: usize = 512;
const MAX_CONNECTIONS: usize = 4096;
/// A peer's burst is this many seconds of `--rate-limit`.
const BURST_SECONDS: u32 = 4;
/// The interval and the burst of one peer's forwarded requests. EC2 throttles the instance as a whole.
const FORWARD_RATE: (Duration, u32) = (Duration::from_millis(20), 500);
const MAX_CONCURRENT_FORWARDS: usize = 4;
/// Idle peers are evicted when there are this many peers, or twice as many as the last eviction left.
const MIN_EVICTION_THRESHOLD: usize = 512;

/// One source address.
pub struct Peer {
    pub address: IpAddr,
    /// Limits the peer's concurrent requests to the real metadata service.
    pub forwarding: Semaphore,
    request_rate: Mutex<RateLimiter>,
    forward_rate: Mutex<RateLimiter>,
    connections: Connections,
}

impl Peer {
    /// Counts a request, and returns whether it is within the rate limits.
    pub fn try_request(&self, is_forwarded: bool) -> bool {
        self.request_rate.lock().try_take() && (!is_forwarded || self.forward_rate.lock().try_take())
    }

    fn is_idle(&self) -> bool {
        self.connections.are_closed()
            && self.request_rate.lock().is_full()
            && self.forward_rate.lock().is_full()
    }
}

#[derive(Default)]
pub struct Peers {
    by_address: HashMap<IpAddr, Arc<Peer>>,
    /// The connections from addresses that no pod had when they were accepted.
    non_pod: Connections,
    all: Connections,
    rate: u32,
    peers_after_eviction: usize,
}

impl Peers {
    /// `rate` is in requests a second for each peer. Zero turns off both rate limits.
    pub fn new(rate: u32) -> Self {
        Self { rate, ..Self::default() }
    }

    /// Registers a new connection. `serve` must spawn its task.
    pub fn admit(&mut self, address: IpAddr, is_pod: bool, serve: impl FnOnce(Arc<Peer>) -> AbortHandle) {
        if self.by_address.len() >= MIN_EVICTION_THRESHOLD.max(2 * self.peers_after_eviction) {
            self.by_address.retain(|_, peer| !peer.is_idle());
            self.peers_after_eviction = self.by_address.len();
        }
        let peer = self.by_address.entry(address).or_insert_with(|| {
            let interval = Duration::from_secs(1).checked_div(self.rate).unwrap_or_default();
            let forward_rate = if self.rate == 0 { (Duration::ZERO, 0) } else { FORWARD_RATE };
            Arc::new(Peer {
                address,
                forwarding: Semaphore::new(MAX_CONCURRENT_FORWARDS),
                request_rate: RateLimiter::new((interval, self.rate.saturating_mul(BURST_SECONDS))).into(),
                forward_rate: RateLimiter::new(forward_rate).into(),
                connections: Connections::default(),
            })
        });
        let task = serve(Arc::clone(peer));
        if !is_pod {
            self.non_pod.admit(task.clone(), MAX_NON_POD_CONNECTIONS);
        }
        peer.connections.admit(task.clone(), MAX_CONNECTIONS_PER_PEER);
        self.all.admit(task, MAX_CONNECTIONS);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn many_unknown_addresses_close_no_pods_connection_and_are_evicted() {
        let mut peers = Peers::new(50);
        let mut connect = |number: u16, is_pod| {
            let task = tokio::spawn(std::future::pending::<()>()).abort_handle();
            peers.admit(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number).into(), is_pod, |_| task.clone());
            task
        };
        let (pod, mut others) = (connect(0, true), Vec::new());
        for number in 1..3000 {
            others.push(connect(number, false));
            tokio::task::yield_now().await;
        }
        assert!(!pod.is_finished());
        assert_eq!(others.iter().filter(|it| !it.is_finished()).count(), MAX_NON_POD_CONNECTIONS);
        assert!(peers.by_address.len() < 1100, "{}", peers.by_address.len());
    }
}
