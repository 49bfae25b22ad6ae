//! Each source address's share of the server, so that no caller can crowd out another.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use runtime::server::Connections;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::limit::Allowance;

/// Past each of these, the oldest connection is closed.
const MAX_CONNECTIONS: usize = 512;
const MAX_CONNECTIONS_OF_STRANGERS: usize = 512;
const MAX_CONNECTIONS_OF_ALL: usize = 4096;
const BURST_SECONDS: u32 = 4;
/// The spacing and burst of requests that are passed on, since EC2 throttles the instance as a whole.
const PASSED_ON: (Duration, u32) = (Duration::from_millis(20), 500);
const MAX_PASSED_ON_AT_ONCE: usize = 4;
/// Idle peers are forgotten when there are this many, or twice as many as the last time left.
const FEWEST_TO_SWEEP: usize = 512;

pub struct Peer {
    pub address: IpAddr,
    /// Its share of the requests to the metadata service that may be under way.
    pub passing_on: Semaphore,
    allowances: Mutex<Allowances>,
    connections: Connections,
}

#[derive(Clone)]
struct Allowances {
    requests: Allowance,
    passed_on: Allowance,
}

impl Peer {
    /// Counts a request, unless it is one too many.
    pub fn may_ask(&self, is_passed_on: bool) -> bool {
        let mut allowances = self.allowances.lock();
        allowances.requests.try_take() && (!is_passed_on || allowances.passed_on.try_take())
    }

    fn is_idle(&self) -> bool {
        let allowances = self.allowances.lock();
        self.connections.are_closed() && allowances.requests.is_unused() && allowances.passed_on.is_unused()
    }
}

pub struct Peers {
    by_address: HashMap<IpAddr, Arc<Peer>>,
    /// Those from addresses that no pod had when they connected.
    strangers: Connections,
    all: Connections,
    fresh_allowances: Allowances,
    sweep_at: usize,
}

impl Peers {
    /// `rate` is in requests a second; zero is no limit.
    pub fn new(rate: u32) -> Self {
        let spacing = Duration::from_secs(1).checked_div(rate).unwrap_or_default();
        let requests = Allowance::new(spacing, rate.saturating_mul(BURST_SECONDS));
        let passed_on = Allowance::new(if rate == 0 { Duration::ZERO } else { PASSED_ON.0 }, PASSED_ON.1);
        Self {
            by_address: HashMap::new(),
            strangers: Connections::default(),
            all: Connections::default(),
            fresh_allowances: Allowances { requests, passed_on },
            sweep_at: FEWEST_TO_SWEEP,
        }
    }

    /// Counts the connection that `serve` starts a task for.
    pub fn admit(&mut self, address: IpAddr, is_pod: bool, serve: impl FnOnce(Arc<Peer>) -> AbortHandle) {
        if self.by_address.len() >= self.sweep_at {
            self.by_address.retain(|_, peer| !peer.is_idle());
            self.sweep_at = FEWEST_TO_SWEEP.max(2 * self.by_address.len());
        }
        let peer = self.by_address.entry(address).or_insert_with(|| {
            Arc::new(Peer {
                address,
                passing_on: Semaphore::new(MAX_PASSED_ON_AT_ONCE),
                allowances: Mutex::new(self.fresh_allowances.clone()),
                connections: Connections::default(),
            })
        });
        let task = serve(Arc::clone(peer));
        if !is_pod {
            self.strangers.admit(task.clone(), MAX_CONNECTIONS_OF_STRANGERS);
        }
        peer.connections.admit(task.clone(), MAX_CONNECTIONS);
        self.all.admit(task, MAX_CONNECTIONS_OF_ALL);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_crowd_of_strangers_closes_no_pods_connection_and_is_forgotten() {
        let mut peers = Peers::new(50);
        let mut connect = |number: u16, is_pod| {
            let task = tokio::spawn(std::future::pending::<()>()).abort_handle();
            peers.admit(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number).into(), is_pod, |_| task.clone());
            task
        };
        let (pod, mut strangers) = (connect(0, true), Vec::new());
        for number in 1..3000 {
            strangers.push(connect(number, false));
            tokio::task::yield_now().await;
        }
        assert!(!pod.is_finished());
        assert_eq!(strangers.iter().filter(|it| !it.is_finished()).count(), MAX_CONNECTIONS_OF_STRANGERS);
        assert!(peers.by_address.len() < 1100, "{}", peers.by_address.len());
    }
}
