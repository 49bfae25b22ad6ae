//! Keeps one connection to the best API server that is well.
//!
//! The next server is connected before the current one is dropped, so a false alarm costs nothing.

mod directory;
mod probe;
mod ranking;
mod search;
mod state_file;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::backoff::{Backoff, Repeats, between};
use crate::client::Doubt;
use crate::race::race;
use crate::transport::{Health, Target};
use crate::{Client, Connection, Failure};
use directory::Directory;
use probe::Prober;
use ranking::{Candidate, Role};

/// An idle node makes one request in this time. With its watches' renewals that stays under one in 5 s.
const PROBE_INTERVAL: Duration = Duration::from_millis(5500);
/// How long a server is avoided that passed its probes and yet was of no use.
const PENALTY: Duration = Duration::from_secs(120);
/// Workers go back to their share of a server at a random moment in this span, never all at once.
const REBALANCE_SPAN: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(600));
/// How long the relay's clients may stay on a server that is well, once a better one is in use.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);
/// Connections that keep ending sooner than this are replaced more and more slowly.
const SHORT_LIFE: Duration = Duration::from_secs(1);

pub(crate) fn start(client: &Client) {
    let directory = Directory::open(client);
    let pool = Pool {
        client: client.clone(),
        directory,
        prober: Arc::new(Prober::new(client)),
        rebalance_at: later(),
        avoided: None,
        repeats: Repeats::default(),
        doubt: None,
    };
    tokio::spawn(pool.run());
}

fn later() -> Instant {
    Instant::now() + between(REBALANCE_SPAN.0, REBALANCE_SPAN.1)
}

struct Pool {
    client: Client,
    directory: Directory,
    prober: Arc<Prober>,
    rebalance_at: Instant,
    avoided: Option<(Target, Instant)>,
    repeats: Repeats,
    /// Held from when a server fails until one is well.
    doubt: Option<Doubt>,
}

/// Why a connection's time is up.
enum Turn {
    /// This one is better, though nothing is wrong.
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
        let mut flaps = new_backoff();
        loop {
            self.directory.start_discovery();
            self.client.0.current.send_replace(Some(Arc::clone(&current)));
            let adopted = Instant::now();
            current = Arc::new(self.successor(&current).await);
            // A server that passes its probe and breaks off every other request must not make us spin.
            if adopted.elapsed() < SHORT_LIFE {
                sleep(flaps.next()).await;
            } else {
                flaps = new_backoff();
            }
        }
    }

    /// Watches over `current` until there is a connection to use in its place.
    async fn successor(&mut self, current: &Arc<Connection>) -> Connection {
        loop {
            if current.health() == Health::Good {
                self.doubt = None;
            }
            let turn = tokio::select! {
                health = current.health_when(|health| *health != Health::Good) => Turn::Unhealthy(health),
                turn = self.routine(current) => turn,
            };
            let was_silent = matches!(turn, Turn::Unhealthy(Health::Silent));
            let reason = match turn {
                Turn::Better(next) => {
                    tracing::info!("Moving from the API server {} to {}", current.target, next.target);
                    tokio::spawn(retire(Arc::clone(&self.prober), Arc::clone(current)));
                    return *next;
                }
                Turn::Unready(failure) => format!("it is not ready: {failure}"),
                Turn::Unhealthy(Health::Useless(reason)) => {
                    self.avoided = Some((current.target.clone(), Instant::now() + PENALTY));
                    reason
                }
                Turn::Unhealthy(Health::Closed(reason) | Health::Unready(reason)) => reason,
                Turn::Unhealthy(_) => "it does not answer pings".to_owned(),
            };
            self.doubt.get_or_insert_with(|| self.client.doubt());
            tracing::warn!("Looking for an API server in place of {}: {reason}", current.target);
            tokio::select! {
                next = self.search(Some(current)) => {
                    current.close(&reason);
                    self.note_arrival(current, &next);
                    return next;
                }
                _ = current.health_when(|health| *health == Health::Good), if was_silent => {
                    tracing::info!("The API server {} answers again", current.target);
                }
            }
        }
    }

    fn note_arrival(&mut self, left: &Connection, next: &Connection) {
        if next.target.is_same_server(&left.target) {
            return tracing::info!("Connected to the API server {} again", next.target);
        }
        tracing::info!("Failed over to the API server {}", next.target);
        self.client.0.counts.lock().failovers += 1;
        self.rebalance_at = later();
    }

    /// Spends one request each interval: on the current server's readiness or, every other time at most,
    /// on that of a better one.
    async fn routine(&mut self, current: &Connection) -> Turn {
        let mut next_probe = Instant::now() + PROBE_INTERVAL;
        let mut may_try_better = true;
        let mut knows_members = !self.directory.members.borrow().servers.is_empty();
        loop {
            let is_probe_due = tokio::select! {
                () = sleep_until(next_probe) => true,
                Ok(()) = self.directory.members.changed() => false,
            };
            if is_probe_due {
                next_probe = Instant::now() + PROBE_INTERVAL;
            } else {
                self.directory.publish_addresses();
                // Nodes start at different times, so the first choice can be acted on at once.
                let is_first_news = !std::mem::replace(&mut knows_members, true);
                self.rebalance_at = if is_first_news { Instant::now() } else { later() };
                if !is_first_news {
                    continue;
                }
            }
            if std::mem::replace(&mut may_try_better, true)
                && let Some(better) = self.connect_to_better(current).await
            {
                match self.prober.ask(&better).await {
                    Ok(_) => return Turn::Better(Box::new(better)),
                    Err(failure) => tracing::debug!("Not moving to {}: {failure}", better.target),
                }
                may_try_better = false;
            } else if is_probe_due {
                match self.prober.ask(current).await {
                    Ok(pause) => next_probe = next_probe.max(Instant::now() + pause),
                    // Leave only for a server that does accept us: open watches outlive an expired token.
                    Err(failure) if probe::is_rebuff(&failure) => match self.try_all(Some(current)).await {
                        Ok(next) => return Turn::Better(Box::new(next)),
                        Err(_) => self.prober.put_up_with_rebuffs(),
                    },
                    Err(failure) => return Turn::Unready(failure),
                }
            }
        }
    }

    /// Connects to a server that ranks above the current one, or to the same with a renewed certificate.
    /// Nothing is asked of it yet, so one that cannot be reached costs no request.
    async fn connect_to_better(&mut self, current: &Connection) -> Option<Connection> {
        let identity = &self.client.0.identity;
        let keys = identity.keyring.keys().await.ok()?;
        if !keys.has_same_certificate(&current.keys) {
            return Connection::open(identity, &current.target, &keys).await.ok();
        }
        let is_rebalancing = self.rebalance_at <= Instant::now();
        if is_rebalancing {
            self.rebalance_at = later();
        }
        // A balancer that was down may have come back at another address.
        if !current.target.is_seed {
            self.directory.resolve().await;
        }
        let mut better = self.directory.candidates();
        let own = better.iter().find(|candidate| candidate.target.is_same_server(&current.target));
        let (own_role, own_draw) = own.map_or((Role::LastResort, u64::MAX), |candidate| candidate.rank);
        // Leave a working server for a merely remote one only to even out the load, which can wait.
        better.retain(|Candidate { rank: (role, draw), target }| {
            let is_better = match role {
                Role::Local | Role::Balancer => *role < own_role,
                Role::Remote => is_rebalancing && (*role, *draw) < (own_role, own_draw),
                Role::LastResort | Role::Guess => false,
            };
            is_better && !self.is_avoided(target)
        });
        let attempts = better.iter().map(|candidate| Connection::open(identity, &candidate.target, &keys));
        race(attempts.collect()).await.ok()
    }

    fn is_avoided(&self, target: &Target) -> bool {
        self.avoided
            .as_ref()
            .is_some_and(|(avoided, until)| avoided.is_same_server(target) && Instant::now() < *until)
    }
}

/// Watches over a connection that is no longer the current one while anything relies on it, but not for
/// ever: the relay's clients would never follow, and its probes double the load.
async fn retire(prober: Arc<Prober>, connection: Arc<Connection>) {
    let probing = async {
        loop {
            sleep(PROBE_INTERVAL).await;
            if Arc::strong_count(&connection) == 1 || prober.ask(&connection).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = probing => {}
        () = sleep(DRAIN_LIMIT) => {}
        _ = connection.health_when(|health| *health != Health::Good) => {}
    }
    connection.close("its server was left");
}
