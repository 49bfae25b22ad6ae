//! The sweeper's loop.
//!
//! A search walks through the whole conntrack table. So one is made only after a frontend was added or a rule has noted
//! a retransmission, and then for a while if some connection to a Service stays unanswered.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dataplane::sets::{self, RETRANSMISSIONS};
use netfilter::nft::Connection;
use netfilter::{Error, Family};
use routing::Suspect;
use tokio::sync::watch;

use super::endpoint_health::EndpointHealth;
use super::refusals::Refusals;
use super::search::{Search, Waiting};
use crate::counter::Counter;
use crate::events::Recorder;
use crate::input::Inputs;
use crate::metrics::Metrics;

const PERIOD: Duration = Duration::from_secs(1);
/// How long searches go on after a retransmission. The endpoint may be removed well before the client's next one.
const ALERT: Duration = Duration::from_secs(16);
/// The pause after a search is at least this many times as long as its walks.
const PAUSE_FACTOR: u32 = 20;

/// What the sweeper works with.
pub struct Parts {
    pub connection: Connection,
    pub families: Vec<Family>,
    pub mode: proxy_config::EndpointHealth,
    pub engine: Inputs,
    pub events: Recorder,
    pub metrics: Arc<Metrics>,
    pub suspects: watch::Sender<Vec<Suspect>>,
    pub counter: Counter,
}

/// The engine's handle on the thread.
#[derive(Clone, Default)]
pub struct Sweeper(Arc<AtomicBool>);

impl Sweeper {
    pub fn start(
        Parts { connection, families, mode, engine, events, metrics, suspects, counter }: Parts,
    ) -> std::io::Result<Self> {
        let (sweeper, ejects) = (Self::default(), mode == proxy_config::EndpointHealth::Eject);
        let health = (mode != proxy_config::EndpointHealth::Off).then(|| {
            EndpointHealth::new(ejects, engine.clone(), events, Arc::clone(&metrics), counter, suspects)
        });
        let mut worker = Worker {
            sweeper: sweeper.clone(),
            connection,
            families,
            engine,
            metrics,
            health,
            refusals: Refusals::default(),
            search: Search::default(),
            next_search: Instant::now(),
            alert_until: Instant::now(),
            has_warned: false,
        };
        crate::thread::spawn("sweeper", move || worker.run())?;
        Ok(sweeper)
    }

    /// Asks for a search within the next period.
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Worker {
    sweeper: Sweeper,
    connection: Connection,
    families: Vec<Family>,
    engine: Inputs,
    metrics: Arc<Metrics>,
    health: Option<EndpointHealth>,
    refusals: Refusals,
    search: Search,
    next_search: Instant,
    alert_until: Instant,
    has_warned: bool,
}

impl Worker {
    fn run(&mut self) {
        // An earlier process has counted these.
        self.refusals.take_new(&mut self.connection, &self.families);
        loop {
            std::thread::sleep(PERIOD);
            let waiting = self.search_if_due();
            if let Some(health) = &mut self.health {
                health.update(&waiting, &self.refusals.take_new(&mut self.connection, &self.families));
                let ejected = HashSet::<_>::from_iter(
                    waiting.iter().filter(|it| health.is_ejected(it)).map(|it| it.flow.id),
                );
                if !ejected.is_empty() {
                    let outcome = self.search.delete(|flow| ejected.contains(&flow.id));
                    outcome.unwrap_or_else(|error| self.warn(&error));
                }
            }
            self.metrics.unanswered_deleted.inc_by(std::mem::take(&mut self.search.deleted));
            let pause = std::mem::take(&mut self.search.busy) * PAUSE_FACTOR;
            self.next_search = self.next_search.max(Instant::now() + pause);
        }
    }

    fn search_if_due(&mut self) -> Vec<Waiting> {
        let now = Instant::now();
        if self.has_retransmissions() {
            self.sweeper.request();
            self.alert_until = now + ALERT;
        }
        if now < self.next_search || !self.sweeper.0.swap(false, Ordering::Relaxed) {
            return Vec::new();
        }
        let waiting = self.search.run(&self.engine).inspect_err(|error| self.warn(error)).unwrap_or_default();
        if !waiting.is_empty() && now < self.alert_until {
            self.sweeper.request();
        }
        waiting
    }

    fn has_retransmissions(&mut self) -> bool {
        let mut has_some = false;
        for family in &self.families {
            // If the set cannot be read, the engine is about to write it again.
            let _ = self.connection.elements(&sets::table(*family), &RETRANSMISSIONS, |_| has_some = true);
        }
        has_some
    }

    fn warn(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "Unanswered connections go unnoticed, and may stay on an endpoint that is gone: {error}. The kernel needs \
                 CONFIG_NF_CT_NETLINK (module nf_conntrack_netlink)"
            );
        }
    }
}
