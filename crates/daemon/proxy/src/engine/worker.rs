//! The engine's loop, which takes its inputs.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use dataplane::{Coverage, Suspects};
use netfilter::Family;
use netfilter::nft::{Connection, Mute};
use routing::ServiceName;

use super::pacing::{self, Pacer};
use super::reader::ReadAhead;
use super::schedule::Schedule;
use super::state::{Event, State};
use super::{Effects, Reader, View};
use crate::counter::Counter;
use crate::health::Health;
use crate::input::{Input, Listing, NodeSettings, Routes};
use crate::metrics::Metrics;
use crate::sweeper::Sweeper;
use crate::takeover::Takeover;
use crate::thread;

/// What the engine works with.
pub struct Parts {
    pub view: View,
    pub connection: Connection,
    pub mute: Mute,
    pub reader: Reader,
    pub families: Vec<Family>,
    pub effects: Effects,
    pub takeover: Takeover,
    pub sweeper: Sweeper,
    pub counter: Counter,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub node_settings: tokio::sync::watch::Sender<NodeSettings>,
}

pub(super) struct Engine {
    pub parts: Parts,
    pub state: State,
    pub schedule: Schedule,
    pub pacer: Pacer,
    /// The Services whose rules the kernel refused in the last full sync.
    pub set_aside: BTreeSet<ServiceName>,
    pub repair: Option<PendingRepair>,
    /// When the last full sync ended.
    pub last_full_sync: Instant,
    /// Whether the last full sync may have missed elements, and no listing has cleared them up since.
    pub may_have_strays: bool,
    /// Whether more is pending than new weights and ejections, which another proxy on the node would not write.
    pub has_changes_for_rival: bool,
    pub has_new_ejections: bool,
    /// When the sweeper last said that the ejections still stand.
    pub ejections_heard: Instant,
}

/// What the next partial sync must check.
pub(super) struct PendingRepair {
    /// The first of the edits.
    pub cause: String,
    pub suspects: Suspects,
    /// How often the kernel has refused the repair since the last edit.
    pub refusals: u32,
}

/// Starts the engine's thread.
pub fn start(mut parts: Parts, inputs: mpsc::Receiver<Input>) -> std::io::Result<()> {
    parts.health.set_awaited(parts.view.awaited.clone());
    let now = Instant::now();
    let (schedule, pacer) =
        (Schedule { partial: now, full: now, repair: now, retry: None }, Pacer::new(now, &pacing::peers()));
    let tables = ReadAhead::start(&mut parts.connection, &parts.families);
    thread::spawn("engine", move || {
        let state = State::Starting { tables, failures: 0 };
        Engine {
            parts,
            state,
            schedule,
            pacer,
            set_aside: BTreeSet::new(),
            repair: None,
            last_full_sync: now,
            may_have_strays: false,
            has_changes_for_rival: false,
            has_new_ejections: false,
            ejections_heard: now,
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
            self.preload();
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
            self.repair.as_ref().map(|_| self.schedule.repair).filter(|_| self.state.allows_partial_sync());
        let sync = self.schedule.next_sync(&self.state, view.has_changes());
        sync.into_iter().chain(repair).min().filter(|_| view.awaited.is_empty())
    }

    fn handle(&mut self, input: Input) {
        let Parts { view, metrics, health, effects, .. } = &mut self.parts;
        let is_about_the_node = !matches!(
            input,
            Input::Services(_) | Input::Slices(_) | Input::ServicePart(_) | Input::SlicePart(_)
        );
        match input {
            Input::Services(event) => metrics.services.note(view.update_services(event)),
            Input::Slices(event) => {
                let trigger =
                    if let client::Event::Changed(_, Some(slice)) = &event { slice.trigger() } else { None };
                let changes = view.update_slices(event);
                metrics.endpoints.note(changes);
                effects.triggers.extend(trigger.filter(|_| changes > 0 && self.state.allows_partial_sync()));
            }
            Input::ServicePart(part) => metrics.services.note(view.add_services(part)),
            Input::SlicePart(part) => metrics.endpoints.note(view.add_slices(part)),
            Input::SystemServices(services, slices) => view.add_system_services(services, slices),
            Input::Loads(loads) => return view.router.set_loads(loads),
            Input::Ejections(ejections) => {
                self.has_new_ejections |= view.router.set_ejections(ejections);
                self.ejections_heard = Instant::now();
                return self.renew_ejections();
            }
            Input::Question(question) => {
                let (router, layout) = (&view.router, &view.layout);
                return self
                    .state
                    .dataplane()
                    .map_or((), |dataplane| question(Routes { router, dataplane, layout }));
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
            Input::TablesRead(listing) => return self.compare(listing),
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
        self.has_changes_for_rival |= self.parts.view.has_changes();
    }

    /// Does nothing once the sweeper has fallen silent, since nobody would end the ejections then.
    pub(super) fn renew_ejections(&mut self) {
        if self.ejections_heard.elapsed() > Duration::from_secs(2) {
            return;
        }
        // It fails only if someone has changed the tables, and the repair ends with another try.
        if let Some(Err(error)) =
            self.state.dataplane().map(|it| it.renew_ejections(&mut self.parts.connection))
        {
            tracing::debug!("The ejections were not renewed: {error}");
        }
    }

    fn compare(&mut self, Listing { cause, started, tables }: Listing) {
        self.parts.metrics.comparisons.inc();
        // That sync has read the tables too, and the listing may show them half loaded.
        if started < self.last_full_sync {
            return;
        }
        let (Some(dataplane), Ok(tables)) = (self.state.dataplane(), tables) else {
            return self.note_drift(cause);
        };
        let may_hold_more = dataplane::may_hold_more(&tables);
        let suspects = dataplane.compare(tables);
        // If a full sync is to deal with the suspects, it must find the strays among them.
        self.may_have_strays &=
            may_hold_more || suspects.need_reconciliation() || !self.can_repair_in_place();
        self.note_suspects(cause, suspects);
    }

    /// Whether the record of the tables is exact. It is not for a Service that was set aside.
    fn can_repair_in_place(&self) -> bool {
        !self.state.needs_full_sync() && self.set_aside.is_empty()
    }

    fn note_suspects(&mut self, cause: String, new: Suspects) {
        let (cause, mut suspects) =
            self.repair.take().map_or((cause, Suspects::default()), |it| (it.cause, it.suspects));
        suspects.merge(new);
        if suspects.need_reconciliation() || !self.can_repair_in_place() {
            self.note_drift(cause);
        } else if !suspects.is_empty() {
            self.repair = Some(PendingRepair { cause, suspects, refusals: 0 });
        }
    }

    fn note_lost_events(&mut self, cause: String) {
        if self.can_repair_in_place() {
            self.parts.reader.request(cause, Coverage::Slots)
        } else {
            self.note_drift(cause)
        }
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
        if self.state.has_blank_tables() {
            return;
        }
        // What was read ahead or preloaded is about to be out of date.
        self.state.step(Event::Drift("no API server answers".to_owned()));
        let Parts { view, connection, families, .. } = &mut self.parts;
        for family in families {
            if let Err(error) = dataplane::unblock(connection, *family, &view.layout.unreachable_servers) {
                tracing::warn!("No API server answers, and our old rules may be in the way: {error}");
            }
        }
    }
}
