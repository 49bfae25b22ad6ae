//! Keeps one connection to the best healthy API server.
//!
//! The next server is connected before the current one is dropped, so a false alarm interrupts nothing.

mod probe;
mod ranking;
mod search;
mod servers;
mod state_file;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::backoff::{Backoff, LogThrottle, between};
use crate::client::StaleGuard;
use crate::race::race;
use crate::transport::{Health, Target};
use crate::{Client, Connection, Failure, Identity, Options};
use probe::Prober;
use ranking::{Candidate, Role};
use servers::ServerList;

/// The time between readiness probes. With the renewals of its watches, an idle node then makes less than one
/// request in 5 s.
const PROBE_INTERVAL: Duration = Duration::from_millis(5500);
/// How long a server is avoided if it passed its probes but watches on it failed.
const AVOID_PERIOD: Duration = Duration::from_secs(120);
/// After a failover, a worker returns to its preferred server after a random delay in this range, so that workers
/// do not all return at once.
const REBALANCE_DELAY: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(600));
/// How long the relay's clients may stay on a healthy server after the pool has moved to a better one.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// If connections keep ending sooner than this, the pool backs off before it replaces them.
const MIN_LIFETIME: Duration = Duration::from_secs(1);

impl Client {
    /// Starts a client, and a task on the current Tokio runtime that keeps it connected to the best server.
    pub fn start(identity: Identity, options: Options) -> Self {
        let client = Self::new(identity, options);
        let pool = Pool {
            client: client.clone(),
            servers: ServerList::open(&client),
            prober: Arc::new(Prober::new(&client)),
            rebalance_at: next_rebalance(),
            avoided: None,
            throttle: LogThrottle::default(),
            stale: None,
        };
        tokio::spawn(pool.run());
        client
    }
}

fn next_rebalance() -> Instant {
    Instant::now() + between(REBALANCE_DELAY.0, REBALANCE_DELAY.1)
}

struct Pool {
    client: Client,
    servers: ServerList,
    prober: Arc<Prober>,
    rebalance_at: Instant,
    /// A server on which watches failed, and until when it is tried last.
    avoided: Option<(Target, Instant)>,
    throttle: LogThrottle,
    /// Held from the failure of a server until a healthy one is in use.
    stale: Option<StaleGuard>,
}

/// Why the current connection should be replaced.
enum SwitchReason {
    /// This connection is to a preferred server, or has renewed credentials.
    Better(Box<Connection>),
    /// The server says that it is not ready.
    Unready(Failure),
    Unhealthy(Health),
}

impl Pool {
    async fn run(mut self) {
        let mut current = Arc::new(self.search(None).await);
        tracing::info!("Connected to the API server {}", current.target);
        let new_backoff = || Backoff::new(Duration::from_millis(20), Duration::from_secs(4));
        let mut reconnect_backoff = new_backoff();
        loop {
            self.servers.start_discovery();
            self.client.0.current.send_replace(Some(Arc::clone(&current)));
            let started = Instant::now();
            current = Arc::new(self.next_connection(&current).await);
            // Without a backoff, a server that passes its probe but resets all other requests would cause a busy
            // loop.
            if started.elapsed() < MIN_LIFETIME {
                sleep(reconnect_backoff.next()).await;
            } else {
                reconnect_backoff = new_backoff();
            }
        }
    }

    /// Monitors `current`, and returns the connection that should replace it.
    async fn next_connection(&mut self, current: &Arc<Connection>) -> Connection {
        loop {
            if current.health.get() == Health::Good {
                self.stale = None;
            }
            let switch = tokio::select! {
                health = current.health.wait_for(|health| *health != Health::Good) => SwitchReason::Unhealthy(health),
                switch = self.monitor(current) => switch,
            };
            let was_unresponsive = matches!(switch, SwitchReason::Unhealthy(Health::Unresponsive));
            let reason = match switch {
                SwitchReason::Better(next) => {
                    tracing::info!("Moving from the API server {} to {}", current.target, next.target);
                    tokio::spawn(drain(Arc::clone(&self.prober), Arc::clone(current)));
                    return *next;
                }
                SwitchReason::Unready(failure) => format!("it is not ready: {failure}"),
                SwitchReason::Unhealthy(Health::Failing(reason)) => {
                    self.avoided = Some((current.target.clone(), Instant::now() + AVOID_PERIOD));
                    reason
                }
                SwitchReason::Unhealthy(Health::Closed(reason) | Health::Unready(reason)) => reason,
                SwitchReason::Unhealthy(_) => "it does not answer pings".to_owned(),
            };
            self.stale.get_or_insert_with(|| self.client.stale_guard());
            tracing::warn!("Looking for an API server in place of {}: {reason}", current.target);
            tokio::select! {
                next = self.search(Some(current)) => {
                    current.close(&reason);
                    self.record_failover(current, &next);
                    return next;
                }
                _ = current.health.wait_for(|health| *health == Health::Good), if was_unresponsive => {
                    tracing::info!("The API server {} answers again", current.target);
                }
            }
        }
    }

    fn record_failover(&mut self, previous: &Connection, next: &Connection) {
        if next.target.is_same_server(&previous.target) {
            return tracing::info!("Connected to the API server {} again", next.target);
        }
        tracing::info!("Failed over to the API server {}", next.target);
        self.client.0.counts.lock().failovers += 1;
        self.rebalance_at = next_rebalance();
    }

    /// Sends one readiness probe each interval. It goes to the current server or, at most every other time, to a
    /// preferred server that can be reached.
    async fn monitor(&mut self, current: &Connection) -> SwitchReason {
        let mut next_probe = Instant::now() + PROBE_INTERVAL;
        let mut may_try_better = true;
        let mut has_discovered = !self.servers.discovered.borrow().servers.is_empty();
        loop {
            let is_probe_due = tokio::select! {
                () = sleep_until(next_probe) => true,
                Ok(()) = self.servers.discovered.changed() => false,
            };
            if is_probe_due {
                next_probe = Instant::now() + PROBE_INTERVAL;
            } else {
                self.servers.publish_addresses();
                // The first discovery needs no random delay before rebalancing, because nodes start at different
                // times.
                let is_first_discovery = !std::mem::replace(&mut has_discovered, true);
                self.rebalance_at = if is_first_discovery { Instant::now() } else { next_rebalance() };
                if !is_first_discovery {
                    continue;
                }
            }
            if std::mem::replace(&mut may_try_better, true)
                && let Some(better) = self.connect_to_better(current).await
            {
                match self.prober.probe(&better).await {
                    Ok(_) => return SwitchReason::Better(Box::new(better)),
                    Err(failure) => tracing::debug!("Not moving to {}: {failure}", better.target),
                }
                may_try_better = false;
            } else if is_probe_due {
                match self.prober.probe(current).await {
                    Ok(delay) => next_probe = next_probe.max(Instant::now() + delay),
                    // Open watches survive an expired token, so stay unless another server accepts the credentials.
                    Err(failure) if probe::is_auth_error(&failure) => match self.try_all(Some(current)).await
                    {
                        Ok(next) => return SwitchReason::Better(Box::new(next)),
                        Err(_) => self.prober.tolerate_auth_errors(),
                    },
                    Err(failure) => return SwitchReason::Unready(failure),
                }
            }
        }
    }

    /// Connects to a server that ranks above the current one, or to the same server if the client certificate was
    /// renewed. No request is sent yet, so an unreachable server does not use up this interval's probe.
    async fn connect_to_better(&mut self, current: &Connection) -> Option<Connection> {
        let identity = &self.client.0.identity;
        // Each probe reads the files again, so these are at most one interval old.
        let credentials = identity.credentials.last_read().await.ok()?;
        if !credentials.has_same_certificate(&current.credentials) {
            return Connection::open(identity, &current.target, &credentials).await.ok();
        }
        let is_rebalancing = self.rebalance_at <= Instant::now();
        if is_rebalancing {
            self.rebalance_at = next_rebalance();
        }
        // A load balancer that was down may have come back at another address, so resolve the seeds' names again.
        if !current.target.is_seed {
            self.servers.resolve().await;
        }
        let mut better = self.servers.candidates();
        let own = better.iter().find(|candidate| candidate.target.is_same_server(&current.target));
        let (own_role, own_hash) = own.map_or((Role::LastResort, u64::MAX), |candidate| candidate.rank);
        // A local server or load balancer is preferred at once. Moving between remote servers only evens out the
        // load, so that waits for `rebalance_at`.
        better.retain(|Candidate { rank: (role, hash), target }| {
            let is_better = match role {
                Role::Local | Role::Balancer => *role < own_role,
                Role::Remote => is_rebalancing && (*role, *hash) < (own_role, own_hash),
                Role::LastResort | Role::Guess => false,
            };
            is_better && !self.is_avoided(target)
        });
        let attempts =
            better.iter().map(|candidate| Connection::open(identity, &candidate.target, &credentials));
        race(attempts.collect()).await.ok()
    }

    fn is_avoided(&self, target: &Target) -> bool {
        self.avoided
            .as_ref()
            .is_some_and(|(avoided, until)| avoided.is_same_server(target) && Instant::now() < *until)
    }
}

/// Keeps a replaced connection open while the relay's clients use it and its server is healthy. [`DRAIN_TIMEOUT`]
/// ends that, because those clients would never move by themselves, and probing two servers doubles the load.
async fn drain(prober: Arc<Prober>, connection: Arc<Connection>) {
    let probing = async {
        loop {
            sleep(PROBE_INTERVAL).await;
            if Arc::strong_count(&connection) == 1 || prober.probe(&connection).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = probing => {}
        () = sleep(DRAIN_TIMEOUT) => {}
        _ = connection.health.wait_for(|health| *health != Health::Good) => {}
    }
    connection.close("the client has moved to another server");
}
