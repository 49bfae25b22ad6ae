//! The engine's syncs, which write to the kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dataplane::{Coverage, Dataplane, OnRefusal, Written, sets};
use host::sysctls;
use netfilter::Errno;
use netfilter::nft::Connection;

use super::preload::{self, Load};
use super::state::Event;
use super::worker::{Engine, Parts};
use super::{pacing, schedule};
use crate::cleaner::Work;
use crate::input::NodeSettings;
use crate::takeover::Signal;

/// After this many refusals with no new edit between them, a repair gives way to a full sync.
const MAX_REPAIR_REFUSALS: u32 = 10;

const OWNED_TABLE_HINT: &str = "; another process has most likely made the table with `flags owner`: `nft list ruleset` names it, so stop it";

impl Engine {
    /// Writes the Services that the first lists have brought so far, if the tables were blank.
    pub(super) fn preload(&mut self) {
        let Parts { view, connection, mute, effects, .. } = &mut self.parts;
        // If IPVS has leftovers, they serve all of a Service's endpoints, and nodegate's first few would replace them.
        if !self.state.allows_preload() || view.layout.has_ipvs_leftovers || view.awaited.is_empty() {
            return view.router.collect_early_updates(false);
        }
        if !view.knows_node() {
            return;
        }
        let layout = preload::layout(view);
        let mut updates = view.router.early_updates().inspect(|update| effects.note(update)).peekable();
        if updates.peek().is_none() {
            return;
        }
        let load = match self.state.take_preload() {
            Some(load) => Ok(load),
            None => {
                Load::begin(connection, mute, self.state.take_tables().unwrap_or_default(), layout.clone())
            }
        };
        match load.and_then(|load| load.extend(connection, mute, &layout, updates)) {
            Ok(load) => self.state.step(Event::Preloaded(load.into())),
            Err(error) => tracing::debug!("The rules will be written once the lists are complete: {error}"),
        }
    }

    pub(super) fn sync(&mut self) {
        let (start, is_first) = (Instant::now(), self.state.is_starting());
        let is_full = self.schedule.is_full_due(&self.state, start);
        if !is_full && self.repair.is_none() && self.must_give_way(start) {
            self.schedule.partial = start + pacing::RECHECK;
            return;
        }
        self.has_new_ejections = false;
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
                self.renew_ejections();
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
                    // The proxy has proved its privileges at start-up.
                    let hint = if error.errno == Errno::PERM { OWNED_TABLE_HINT } else { "" };
                    tracing::error!("The rules are out of date, will try again: {error}{hint}");
                    self.schedule.full =
                        after(schedule::back_off(self.state.failures(), config.sync_period()));
                }
            }
        }
    }

    /// Whether a partial sync should wait for other programs that read nftables.
    fn must_give_way(&mut self, now: Instant) -> bool {
        let has_only_weights = !self.has_changes_for_rival && !self.has_new_ejections;
        self.pacer.must_wait(now, pacing::peers)
            || has_only_weights && self.pacer.must_defer(now, pacing::peers)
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
        let (Some(mut repair), Some(dataplane)) = (self.repair.take(), self.state.dataplane()) else {
            return Ok(());
        };
        let (was_due, outcome) =
            (self.schedule.repair <= Instant::now(), dataplane.repair(connection, &repair.suspects));
        self.schedule.repair = Instant::now() + schedule::REPAIR_GAP;
        match outcome {
            Ok(Some(Written { steps: 0, .. })) => {}
            Ok(Some(Written { steps, .. })) => {
                effects.recheck_all_flows(dataplane.take_removed_udp());
                tracing::warn!(steps, "Repaired the rules: {}", repair.cause);
                metrics.repairs.inc();
            }
            // Most likely it raced with a further edit, whose event is on its way.
            Err(_) if repair.refusals < MAX_REPAIR_REFUSALS => {
                repair.refusals += u32::from(was_due);
                self.repair = Some(repair);
                return Ok(());
            }
            Ok(None) | Err(_) => self.state.step(Event::Drift(repair.cause)),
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
        if std::mem::take(&mut self.has_changes_for_rival) && !outcome.as_ref().is_ok_and(|it| it.steps == 0)
        {
            takeover.note_change();
        }
        outcome
    }

    /// Writes the layout and the routes that a preload has left.
    fn finish_preload(&mut self, mut load: Load) -> Result<Load, netfilter::Error> {
        let Parts { view, connection, mute, effects, .. } = &mut self.parts;
        load.dataplane.set_versions(view.versions());
        let mut updates = view.router.updates().inspect(|update| effects.note(update));
        let outcome = load.extend(connection, mute, &view.layout, &mut updates);
        updates.for_each(drop);
        outcome
    }

    /// Reads the tables, and writes whatever differs from the layout and all routes.
    fn reconcile(&mut self) -> Result<Load, netfilter::Error> {
        let Parts { view, connection, mute, effects, families, .. } = &mut self.parts;
        let read_ahead = self.state.take_tables();
        // A first failure is nearly always a race. A second may come from an element that reading by slots does not find.
        let needs_everything = self.state.failures() > 1 || self.may_have_strays;
        let coverage = if needs_everything { Coverage::Everything } else { Coverage::Slots };
        self.state.step(Event::FullSyncStarted);
        let tables = read_ahead.map_or_else(|| dataplane::read_tables(connection, families, coverage), Ok)?;
        let tables = dataplane::adopt_copies(connection, tables)?;
        let has_no_tables = dataplane::are_blank(&tables);
        self.may_have_strays = dataplane::may_hold_more(&tables);
        // After a failure, look for Services that the kernel refuses. That makes the load much slower, so skip it if
        // one failure has a likelier cause: a flush of the ruleset, or an element that was not read.
        let is_service_suspected = self.state.failures() > u32::from(has_no_tables || self.may_have_strays)
            || !self.set_aside.is_empty();
        let on_refusal = if is_service_suspected { OnRefusal::SetAside } else { OnRefusal::Fail };
        let versions = view.versions();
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
        let ((dataplane, written), has_missed_events) = outcome?;
        Ok(Load { dataplane, written, has_missed_events })
    }

    /// Makes the tables hold the layout, all routes and nothing else.
    fn full_sync(&mut self) -> Result<Written, netfilter::Error> {
        // Apply the pending changes first, so that anything that still differs afterwards is a repair.
        let longest_pending = self.partial_sync().unwrap_or_default().longest;
        let Load { mut dataplane, written, has_missed_events } = match self.state.take_preload() {
            Some(load) => self.finish_preload(load)?,
            None => self.reconcile()?,
        };
        let Parts { view, reader, effects, metrics, .. } = &mut self.parts;
        effects.recheck_all_flows(dataplane.take_removed_udp());
        if let Some(cause) = self.state.drift_cause().filter(|_| written.steps > 0) {
            tracing::warn!(steps = written.steps, "Repaired the rules: {cause}");
            metrics.repairs.inc();
        }
        self.state.step(Event::FullSyncSucceeded(dataplane.into()));
        self.last_full_sync = Instant::now();
        if has_missed_events {
            reader
                .request("someone changed nftables while they were being loaded".to_owned(), Coverage::Slots);
        } else if self.may_have_strays {
            reader.request(
                "a large map had elements that belong to no Service".to_owned(),
                Coverage::Everything,
            );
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
        let Parts { view, effects, takeover, sweeper, counter, health, metrics, node_settings, .. } =
            &mut self.parts;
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
        counter.note_sync(dataplane, is_full);
        if dataplane.take_has_new_frontends() {
            sweeper.request();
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
