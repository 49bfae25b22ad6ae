//! The thread that owns the rules: it takes in changes and writes what differs.

mod effects;
mod pacing;
mod view;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use client::Event;
use ipnet::IpNet;
use netfilter::nft::{Connection, Mute};
use proxy_config::Config;
use routing::{Node, Service, ServiceName, Slice};

pub use effects::{Effects, Unserved};
pub use view::View;

use crate::Error;
use crate::health::Health;
use crate::janitor::Work;
use crate::metrics::Metrics;
use crate::takeover::{Conditions, Edit, Takeover};
use dataplane::{self, Dataplane, Layout, OnRefusal, TableSnapshot, Written};
use host::features::Features;
use host::shared;
use host::sysctls;
use pacing::Pacer;

/// The least pause between two comparisons with the kernel, so that fighting a rival cannot take a whole core.
const COMPARISON_GAP: Duration = Duration::from_millis(100);
const FIRST_RETRY: Duration = Duration::from_millis(50);

/// Something that the engine needs to know.
pub enum Input {
    Services(Event<Service>),
    Slices(Event<Slice>),
    Node(Option<Node>),
    Networks(Event<(String, Vec<IpNet>)>),
    ApiServers(BTreeSet<SocketAddr>),
    /// Whether there is a connection to one of them.
    Connected(bool),
    Config(Arc<Config>),
    Conditions(Conditions),
    /// Ours have replaced other rules, or none, which may have pinned UDP flows to the wrong place.
    SharedRulesChanged,
    /// Our tables may have been changed, for this reason.
    Drift(String),
}

/// What the engine tells others of the node.
#[derive(Clone, Default, PartialEq)]
pub struct Published {
    pub node_addresses: Vec<IpAddr>,
    pub layout: Layout,
}

/// What the engine works with.
pub struct Parts {
    pub view: View,
    pub connection: Connection,
    pub mute: Mute,
    pub features: Features,
    pub effects: Effects,
    pub takeover: Takeover,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub published: tokio::sync::watch::Sender<Published>,
}

pub struct Engine {
    parts: Parts,
    layout: Layout,
    /// Absent before the first sync and after a failure, when only a comparison can tell what the kernel holds.
    dataplane: Option<Dataplane>,
    /// The tables as they were read while the first lists were awaited. Drift outdates them.
    found: Option<Vec<TableSnapshot>>,
    has_synced: bool,
    is_layout_pending: bool,
    drift: Option<String>,
    failures: u32,
    set_aside: BTreeSet<ServiceName>,
    /// The earliest times for the next change and the next comparison, and the time to retry what was set aside.
    next_change: Instant,
    next_comparison: Instant,
    next_retry: Option<Instant>,
    pacer: Pacer,
    /// What the takeover thread was last told.
    shared: Option<shared::Settings>,
    /// When the changes that led to pending slices happened, and whether each is of IPv6.
    triggers: Vec<(jiff::Timestamp, bool)>,
}

impl Engine {
    pub fn start(parts: Parts, inputs: mpsc::Receiver<Input>) -> std::io::Result<()> {
        parts.health.set_awaited(parts.view.awaited.clone());
        let mut engine = Self {
            layout: parts.view.layout(parts.features.can_reject),
            parts,
            dataplane: None,
            found: None,
            has_synced: false,
            is_layout_pending: true,
            drift: None,
            failures: 0,
            set_aside: BTreeSet::new(),
            next_change: Instant::now(),
            next_comparison: Instant::now(),
            next_retry: None,
            pacer: Pacer::new(Instant::now(), &peers()),
            shared: None,
            triggers: Vec::new(),
        };
        crate::spawn_thread("engine", move || engine.run(&inputs))
    }

    fn run(&mut self, inputs: &mpsc::Receiver<Input>) {
        // A failure will come again, and be reported, when the tables are needed.
        self.found = dataplane::read_tables(&mut self.parts.connection, &self.parts.features.families).ok();
        loop {
            let patience =
                self.next_sync().map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match inputs.recv_timeout(patience) {
                Ok(first) => {
                    std::iter::once(first).chain(inputs.try_iter()).for_each(|input| self.absorb(input))
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            if self.parts.view.awaited.is_empty() && (self.has_changes() || self.needs_comparison()) {
                self.parts.health.note_pending(self.parts.view.config.sync_period().saturating_mul(2));
                self.parts.metrics.note_queued();
            }
            if self.next_sync().is_some_and(|due| due <= Instant::now()) {
                self.sync();
            }
        }
    }

    fn unblock_old_tables(&mut self) {
        self.found = None;
        for family in &self.parts.features.families {
            if let Err(error) =
                dataplane::unblock(&mut self.parts.connection, *family, &self.layout.unreachable_servers)
            {
                tracing::warn!("No API server answers, and our old rules may be in the way: {error}");
            }
        }
    }

    fn absorb(&mut self, input: Input) {
        let Parts { view, metrics, health, features, .. } = &mut self.parts;
        let is_about_the_node = !matches!(input, Input::Services(_) | Input::Slices(_));
        match input {
            Input::Services(event) => metrics.services.note(view.take_services(event)),
            Input::Slices(event) => {
                let trigger =
                    if let Event::Changed(_, Some(slice)) = &event { slice.trigger() } else { None };
                let changes = view.take_slices(event);
                metrics.endpoints.note(changes);
                self.triggers.extend(trigger.filter(|_| changes > 0 && self.dataplane.is_some()));
            }
            Input::Node(node) => view.take_node(node),
            Input::Networks(event) => view.take_networks(event),
            Input::ApiServers(addresses) => view.api_servers = addresses,
            Input::Connected(is_connected) => view.is_connected = is_connected,
            Input::Config(config) => view.config = config,
            Input::Conditions(conditions) => view.conditions = conditions,
            Input::SharedRulesChanged => self.is_layout_pending = true,
            Input::Drift(cause) => self.drift = self.drift.take().or(Some(cause)),
        }
        if !self.has_synced {
            health.set_awaited(view.awaited.clone());
        }
        if is_about_the_node {
            view.update_surroundings();
            let layout = view.layout(features.can_reject);
            self.is_layout_pending |= layout != self.layout;
            self.layout = layout;
            if !self.has_synced && !view.is_connected {
                self.unblock_old_tables();
            }
        }
    }

    fn has_changes(&self) -> bool {
        self.is_layout_pending || self.parts.view.router.has_updates()
    }

    fn needs_comparison(&self) -> bool {
        self.dataplane.is_none() || self.drift.is_some()
    }

    fn next_sync(&self) -> Option<Instant> {
        let change = (self.dataplane.is_some() && self.has_changes()).then_some(self.next_change);
        let comparison = if self.needs_comparison() { Some(self.next_comparison) } else { self.next_retry };
        change.into_iter().chain(comparison).min().filter(|_| self.parts.view.awaited.is_empty())
    }

    fn sync(&mut self) {
        let start = Instant::now();
        let is_full = self.needs_comparison() && self.next_comparison <= start
            || self.next_retry.is_some_and(|due| due <= start);
        if !is_full && self.pacer.must_wait(start, peers) {
            self.next_change = start + pacing::RECHECK;
            return;
        }
        let outcome = if is_full { self.reconcile() } else { self.apply_changes() };
        let config = Arc::clone(&self.parts.view.config);
        let after = |pause: Duration| Instant::now() + pause.min(Duration::from_secs(86_400));
        self.next_change = after(config.min_sync_period());
        if is_full {
            self.next_comparison = after(start.elapsed().clamp(COMPARISON_GAP, Duration::from_secs(1)));
            self.next_retry =
                (outcome.is_ok() && !self.set_aside.is_empty()).then(|| after(config.sync_period()));
        }
        match outcome {
            Ok(written) => self.succeed(&written, is_full, start.elapsed()),
            Err(error) => {
                self.dataplane = None;
                self.failures += 1;
                self.parts.metrics.note_sync_failure();
                // The first failure is nearly always a change by someone else, which a comparison mends.
                if self.failures == 1 {
                    self.drift.get_or_insert_with(|| format!("the kernel refused a change ({error})"));
                } else {
                    tracing::error!("The rules are out of date, will try again: {}", Error::from(error));
                    self.next_comparison = after(
                        FIRST_RETRY.saturating_mul(1 << self.failures.min(20)).min(config.sync_period()),
                    );
                }
            }
        }
    }

    fn apply_changes(&mut self) -> Result<Written, netfilter::Error> {
        let Parts { view, connection, effects, takeover, .. } = &mut self.parts;
        let Some(dataplane) = &mut self.dataplane else { return Ok(Written::default()) };
        dataplane.set_layout(connection, &self.layout)?;
        let mut updates = view.router.updates().inspect(|update| effects.note(update));
        let outcome = dataplane.apply(connection, &mut updates);
        // Those after a failure still have effects, and a deleted Service will not come up again.
        updates.for_each(drop);
        // A rival should follow every change, also one that the kernel refused and a repair will write.
        if !outcome.as_ref().is_ok_and(|written| written.steps == 0) {
            takeover.note_change();
        }
        outcome
    }

    fn reconcile(&mut self) -> Result<Written, netfilter::Error> {
        // With pending changes out of the way, whatever the comparison writes is a repair.
        let longest_pending = self.apply_changes().unwrap_or_default().longest;
        let Parts { view, connection, mute, effects, features, takeover, metrics, .. } = &mut self.parts;
        self.dataplane = None;
        let found = match self.found.take().filter(|_| self.drift.is_none()) {
            Some(found) => found,
            None => dataplane::read_tables(connection, &features.families)?,
        };
        let found = dataplane::adopt_copies(connection, found)?;
        let is_from_nothing = found.iter().all(|(_, snapshot)| snapshot.is_none());
        // A flush explains one refusal, and a load that looks for a Service at fault is much slower.
        let on_refusal = if self.failures > u32::from(is_from_nothing) || !self.set_aside.is_empty() {
            OnRefusal::SetAside
        } else {
            OnRefusal::Fail
        };
        view.router.revisit_all();
        let mut updates = view.router.updates().inspect(|update| effects.note(update));
        let write = |connection: &mut Connection| {
            Dataplane::reconcile(connection, found, self.layout.clone(), &mut updates, on_refusal)
        };
        let outcome = if is_from_nothing {
            mute.during(connection, write)
        } else {
            write(connection).map(|it| (it, false))
        };
        updates.for_each(drop);
        let ((mut dataplane, written), has_missed_events) = outcome?;
        effects.doubt_all_flows(dataplane.take_removed_udp());
        self.dataplane = Some(dataplane);
        if let Some(cause) = self.drift.take().filter(|_| self.has_synced && written.steps > 0) {
            tracing::warn!(steps = written.steps, "Repaired the rules: {cause}");
            metrics.repairs.inc();
        }
        if has_missed_events {
            self.drift = Some("someone changed nftables while they were being loaded".to_owned());
            takeover.note_edit(Edit::UNKNOWN);
        }
        for (service, error) in
            written.refused.iter().filter(|(service, _)| !self.set_aside.contains(service))
        {
            let note = format!(
                "it is set aside and keeps its old rules, if any, since the kernel refuses its new ones: {error}"
            );
            effects.warn(&view.router, service, "ServiceSetAside", &note);
        }
        self.set_aside = written.refused.iter().map(|(service, _)| service.clone()).collect();
        metrics.set_aside.set(self.set_aside.len() as i64);
        Ok(Written { longest: written.longest.max(longest_pending), ..written })
    }

    fn succeed(&mut self, written: &Written, is_full: bool, duration: Duration) {
        let Parts { view, effects, takeover, health, metrics, published, .. } = &mut self.parts;
        let Some(dataplane) = &mut self.dataplane else { return };
        let is_new_layout = std::mem::take(&mut self.is_layout_pending);
        if is_new_layout {
            effects.doubt_all_flows(Vec::new());
            if self.layout.localhost_node_ports {
                sysctls::set_route_localnet(true);
            }
            published.send_replace(Published {
                node_addresses: view.node_addresses(),
                layout: self.layout.clone(),
            });
        }
        let (released, only_kept) =
            (dataplane.take_released(), is_full.then(|| dataplane.affinity_endpoints()));
        let work = Work { released, only_kept, layout: Some(self.layout.clone()), ..Work::default() };
        let new_ports = effects.release(&view.router, work);
        if is_new_layout || new_ports {
            let health_ports = Some(effects.health_ports());
            let settings = shared::Settings {
                health_ports,
                ..shared::Settings::new(&view.config, self.layout.can_reject)
            };
            if self.shared.replace(settings.clone()).as_ref() != Some(&settings) {
                takeover.note_settings(settings);
            }
        }
        if written.steps > 0 {
            self.pacer.note_commit(Instant::now());
        }
        metrics.note_sync(
            is_full,
            duration,
            written.longest,
            effects.unserved_total,
            self.triggers.drain(..),
        );
        self.failures = 0;
        health.note_synced();
        if !std::mem::replace(&mut self.has_synced, true) {
            tracing::info!(steps = written.steps, elapsed = ?duration, "The rules are in place");
        } else if written.steps > 0 {
            tracing::debug!(steps = written.steps, elapsed = ?duration, "Synced");
        }
    }
}

/// Without `/proc` nobody is known to be reading.
fn peers() -> Vec<netfilter::peers::Peer> {
    netfilter::peers::list().unwrap_or_default()
}
