//! The engine's loop, which does the I/O.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use dataplane::{Dataplane, OnRefusal, Suspects, Written, sets};
use host::sysctls;
use netfilter::nft::{Connection, Mute};
use netfilter::{Errno, Family};
use routing::ServiceName;

use super::pacing::{self, Pacer};
use super::schedule::{self, Schedule};
use super::state::{Event, State};
use super::{Effects, Reader, View};
use crate::cleaner::Work;
use crate::health::Health;
use crate::input::{Input, NodeSettings};
use crate::metrics::Metrics;
use crate::takeover::{Edit, Signal, Takeover};
use crate::{Error, thread};

/// What the engine works with.
pub struct Parts {
    pub view: View,
    pub connection: Connection,
    pub mute: Mute,
    pub reader: Reader,
    pub families: Vec<Family>,
    pub effects: Effects,
    pub takeover: Takeover,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub node_settings: tokio::sync::watch::Sender<NodeSettings>,
}

struct Engine {
    parts: Parts,
    state: State,
    schedule: Schedule,
    pacer: Pacer,
    /// The Services whose rules the kernel refused in the last full sync.
    set_aside: BTreeSet<ServiceName>,
    /// What the next partial sync must check, and the first cause.
    suspects: Option<(String, Suspects)>,
    /// The earliest time for a sync that only checks suspects.
    next_repair: Instant,
}

/// Starts the engine's thread.
pub fn start(mut parts: Parts, inputs: mpsc::Receiver<Input>) -> std::io::Result<()> {
    parts.health.set_awaited(parts.view.awaited.clone());
    let now = Instant::now();
    let (schedule, pacer) = (Schedule { partial: now, full: now, retry: None }, Pacer::new(now, &peers()));
    thread::spawn("engine", move || {
        // If this read fails, the first sync repeats it and reports the error.
        let tables = dataplane::read_tables(&mut parts.connection, &parts.families).ok();
        let state = State::Starting { tables, failures: 0 };
        Engine {
            parts,
            state,
            schedule,
            pacer,
            set_aside: BTreeSet::new(),
            suspects: None,
            next_repair: now,
        }
        .run(&inputs);
    })
}

impl Engine {
    fn run(&mut self, inputs: &mpsc::Receiver<Input>) {
        while let Some(waiting) = thread::receive_all(inputs, self.next_sync()) {
            for input in waiting {
                self.parts.health.note_input_taken();
                self.handle(input);
            }
            let Parts { view, health, metrics, .. } = &self.parts;
            health.set_timeout(view.config.sync_period().saturating_mul(2));
            if view.awaited.is_empty() && (view.has_changes() || self.state.needs_full_sync()) {
                health.note_pending();
                metrics.note_queued();
            }
            if self.next_sync().is_some_and(|due| due <= Instant::now()) {
                self.sync();
            }
        }
    }

    /// Nothing is due until every first list has arrived.
    fn next_sync(&self) -> Option<Instant> {
        let view = &self.parts.view;
        let repair =
            self.suspects.as_ref().map(|_| self.next_repair).filter(|_| self.state.allows_partial_sync());
        let sync = self.schedule.next_sync(&self.state, view.has_changes());
        sync.into_iter().chain(repair).min().filter(|_| view.awaited.is_empty())
    }

    fn handle(&mut self, input: Input) {
        let Parts { view, metrics, health, effects, .. } = &mut self.parts;
        let is_about_the_node = !matches!(input, Input::Services(_) | Input::Slices(_));
        match input {
            Input::Services(event) => metrics.services.note(view.update_services(event)),
            Input::Slices(event) => {
                let trigger =
                    if let client::Event::Changed(_, Some(slice)) = &event { slice.trigger() } else { None };
                let changes = view.update_slices(event);
                metrics.endpoints.note(changes);
                effects.triggers.extend(trigger.filter(|_| changes > 0 && self.state.allows_partial_sync()));
            }
            Input::Node(node) => view.update_node(node),
            Input::ServiceCidrs(event) => view.update_service_cidrs(event),
            Input::ApiServers(addresses) => view.api_servers = addresses,
            Input::Connected(is_connected) => view.is_connected = is_connected,
            Input::Config(config) => view.config = config,
            Input::HostState(host_state) => view.host_state = host_state,
            // A pending layout makes the next sync recheck all UDP flows.
            Input::SharedRulesChanged => view.is_layout_pending = true,
            Input::Edited(cause, suspects) => return self.note_suspects(cause, suspects),
            Input::EventsLost(cause) => return self.note_lost_events(cause),
            Input::TablesRead(cause, tables) => {
                metrics.comparisons.inc();
                return match (self.state.dataplane(), tables) {
                    (Some(dataplane), Ok(tables)) => {
                        let suspects = dataplane.compare(tables);
                        self.note_suspects(cause, suspects)
                    }
                    _ => self.note_drift(cause),
                };
            }
        }
        if self.state.is_starting() {
            health.set_awaited(view.awaited.clone());
        }
        if is_about_the_node {
            view.refresh();
            if self.state.is_starting() && !view.is_connected {
                self.unblock_old_tables();
            }
        }
    }

    /// Whether the record of the tables is exact. It is not for a Service that was set aside.
    fn can_repair_in_place(&self) -> bool {
        !self.state.needs_full_sync() && self.set_aside.is_empty()
    }

    fn note_suspects(&mut self, cause: String, new: Suspects) {
        let (cause, mut suspects) = self.suspects.take().unwrap_or((cause, Suspects::default()));
        suspects.merge(new);
        if suspects.need_reconciliation() || !self.can_repair_in_place() {
            self.note_drift(cause);
        } else if !suspects.is_empty() {
            self.suspects = Some((cause, suspects));
        }
    }

    fn note_lost_events(&mut self, cause: String) {
        if self.can_repair_in_place() { self.parts.reader.request(cause) } else { self.note_drift(cause) }
    }

    /// Asks for a full sync.
    fn note_drift(&mut self, cause: String) {
        // Whatever made the last ones fail may be gone now, so do not back off any longer.
        if self.state.failures() > 1 {
            self.schedule.full = self.schedule.full.min(Instant::now() + Duration::from_secs(1));
        }
        self.state.step(Event::Drift(cause));
    }

    /// Edits an earlier process's tables, in case they are why no API server answers.
    fn unblock_old_tables(&mut self) {
        // The tables that were read ahead are about to be out of date.
        self.state.take_tables();
        let Parts { view, connection, families, .. } = &mut self.parts;
        for family in families {
            if let Err(error) = dataplane::unblock(connection, *family, &view.layout.unreachable_servers) {
                tracing::warn!("No API server answers, and our old rules may be in the way: {error}");
            }
        }
    }

    fn sync(&mut self) {
        let (start, is_first) = (Instant::now(), self.state.is_starting());
        let is_full = self.schedule.is_full_due(&self.state, start);
        if !is_full && self.suspects.is_none() && self.pacer.must_wait(start, peers) {
            self.schedule.partial = start + pacing::RECHECK;
            return;
        }
        let generation = is_full.then(|| self.parts.connection.foreign_generation().ok());
        let outcome = if is_full { self.full_sync() } else { self.partial_sync() };
        let (config, elapsed) = (Arc::clone(&self.parts.view.config), start.elapsed());
        // The cap keeps an absurd period in the configuration from overflowing the clock.
        let after = |pause: Duration| Instant::now() + pause.min(Duration::from_secs(86_400));
        self.schedule.partial = after(config.min_sync_period());
        if is_full {
            self.schedule.full = after(schedule::pause_after_full_sync(elapsed));
            self.schedule.retry =
                (outcome.is_ok() && !self.set_aside.is_empty()).then(|| after(config.sync_period()));
        }
        match outcome {
            Ok(written) => {
                self.finish_sync(&written, is_full, elapsed);
                if is_first {
                    tracing::info!(steps = written.steps, ?elapsed, "The rules are in place");
                } else if written.steps > 0 {
                    tracing::debug!(steps = written.steps, ?elapsed, "Synced");
                }
            }
            Err(error) if generation.is_some_and(|before| self.was_interrupted(&error, before)) => {
                self.state.step(Event::SyncInterrupted);
                self.parts.metrics.note_sync_failure();
                self.schedule.full = after(schedule::REPAIR_GAP);
            }
            Err(error) => {
                self.state.step(Event::SyncFailed(error.clone()));
                self.parts.metrics.note_sync_failure();
                // A first failure nearly always means that someone changed the tables, which the next full sync repairs.
                if self.state.failures() > 1 {
                    tracing::error!("The rules are out of date, will try again: {}", Error::from(error));
                    self.schedule.full =
                        after(schedule::back_off(self.state.failures(), config.sync_period()));
                }
            }
        }
    }

    /// Whether a sync failed because someone deleted a table since the ruleset had this generation.
    fn was_interrupted(&mut self, error: &netfilter::Error, generation: Option<u32>) -> bool {
        let Parts { connection, families, .. } = &mut self.parts;
        error.errno == Errno::NOENT
            && connection.foreign_generation().ok() != generation
            && families.iter().any(|family| connection.has_table(&sets::table(*family)).is_ok_and(|has| !has))
    }

    /// Checks the suspects, and corrects those that are wrong.
    fn repair(&mut self) -> Result<(), netfilter::Error> {
        let Parts { connection, effects, metrics, .. } = &mut self.parts;
        let (Some((cause, suspects)), Some(dataplane)) = (self.suspects.take(), self.state.dataplane())
        else {
            return Ok(());
        };
        let outcome = dataplane.repair(connection, suspects);
        self.next_repair = Instant::now() + schedule::REPAIR_GAP;
        match outcome {
            Ok(Written { steps: 0, .. }) => {}
            Ok(Written { steps, .. }) => {
                effects.recheck_all_flows(dataplane.take_removed_udp());
                tracing::warn!(steps, "Repaired the rules: {cause}");
                metrics.repairs.inc();
            }
            Err(_) => self.state.step(Event::Drift(cause)),
        }
        outcome.map(drop)
    }

    /// Writes the pending layout and the routes that changed.
    fn partial_sync(&mut self) -> Result<Written, netfilter::Error> {
        // A change assumes that the kernel holds what was last written.
        self.repair()?;
        let Parts { view, connection, effects, takeover, .. } = &mut self.parts;
        let Some(dataplane) = self.state.dataplane() else { return Ok(Written::default()) };
        dataplane.set_layout(connection, &view.layout)?;
        dataplane.set_versions(view.versions());
        let mut updates = view.router.updates().inspect(|update| effects.note(update));
        let outcome = dataplane.apply(connection, &mut updates);
        // Note the effects of the updates after a failure too, since a deleted Service is not reported again.
        updates.for_each(drop);
        // A rival is expected to follow every change, even one that the kernel refused and that a repair will write.
        if !outcome.as_ref().is_ok_and(|written| written.steps == 0) {
            takeover.note_change();
        }
        outcome
    }

    /// Reads the tables, and writes whatever differs from the layout and all routes.
    fn full_sync(&mut self) -> Result<Written, netfilter::Error> {
        // Apply the pending changes first, so that anything that still differs afterwards is a repair.
        let longest_pending = self.partial_sync().unwrap_or_default().longest;
        let Parts { view, connection, mute, reader, effects, families, takeover, metrics, .. } =
            &mut self.parts;
        let read_ahead = self.state.take_tables();
        self.state.step(Event::FullSyncStarted);
        let tables = read_ahead.map_or_else(|| dataplane::read_tables(connection, families), Ok)?;
        let tables = dataplane::adopt_copies(connection, tables)?;
        let (has_no_tables, versions) = (dataplane::are_blank(&tables), view.versions());
        // After a failure, look for Services that the kernel refuses. That makes the load much slower, so skip it if
        // there was only one failure and the tables are gone: then the cause was a flush of the ruleset.
        let is_service_suspected =
            self.state.failures() > u32::from(has_no_tables) || !self.set_aside.is_empty();
        let on_refusal = if is_service_suspected { OnRefusal::SetAside } else { OnRefusal::Fail };
        view.router.revisit_all();
        let mut updates = view.router.updates().inspect(|update| effects.note(update));
        let write = |connection: &mut Connection| {
            Dataplane::reconcile(connection, tables, view.layout.clone(), versions, &mut updates, on_refusal)
        };
        let outcome = if has_no_tables {
            mute.during(connection, write)
        } else {
            write(connection).map(|it| (it, false))
        };
        updates.for_each(drop);
        let ((mut dataplane, written), has_missed_events) = outcome?;
        effects.recheck_all_flows(dataplane.take_removed_udp());
        if let Some(cause) = self.state.drift_cause().filter(|_| written.steps > 0) {
            tracing::warn!(steps = written.steps, "Repaired the rules: {cause}");
            metrics.repairs.inc();
        }
        self.state.step(Event::FullSyncSucceeded(dataplane.into()));
        if has_missed_events {
            reader.request("someone changed nftables while they were being loaded".to_owned());
            takeover.send(Signal::Edit(Edit::UNKNOWN));
        }
        for (service, error) in written.refused.iter().filter(|(it, _)| !self.set_aside.contains(it)) {
            let note = format!(
                "it is set aside and keeps its old rules, if any, since the kernel refuses its new ones: {error}"
            );
            effects.warn(&view.router, service, "ServiceSetAside", &note);
        }
        self.set_aside = written.refused.iter().map(|(service, _)| service.clone()).collect();
        metrics.set_aside.set(self.set_aside.len() as i64);
        Ok(Written { longest: written.longest.max(longest_pending), ..written })
    }

    /// Does everything that had to wait until the kernel had the rules.
    fn finish_sync(&mut self, written: &Written, is_full: bool, duration: Duration) {
        let Parts { view, effects, takeover, health, metrics, node_settings, .. } = &mut self.parts;
        let Some(dataplane) = self.state.dataplane() else { return };
        let is_new_layout = std::mem::take(&mut view.is_layout_pending);
        if is_new_layout {
            effects.recheck_all_flows(Vec::new());
            if view.layout.localhost_node_ports {
                sysctls::set_route_localnet(true);
            }
            let node_addresses = view.node_addresses();
            node_settings.send_replace(NodeSettings { node_addresses, layout: view.layout.clone() });
        }
        let (released, known_endpoints) =
            (dataplane.take_released(), is_full.then(|| dataplane.affinity_endpoints()));
        let work = Work { released, known_endpoints, layout: Some(view.layout.clone()), ..Work::default() };
        let has_new_ports = effects.release(&view.router, work);
        if (is_new_layout || has_new_ports)
            && let Some(settings) = effects.new_shared_settings(&view.config, view.layout.can_reject)
        {
            takeover.send(Signal::Settings(settings));
        }
        if written.steps > 0 {
            self.pacer.note_commit(Instant::now());
        }
        metrics.note_sync(
            is_full,
            duration,
            written.longest,
            effects.unserved_total,
            effects.triggers.drain(..),
        );
        health.note_synced();
    }
}

/// The other processes' netfilter sockets. If `/proc` cannot be read, assume that there are none.
fn peers() -> Vec<netfilter::peers::Peer> {
    netfilter::peers::list().unwrap_or_default()
}
