//! The takeover thread's loop, which does the I/O.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use dataplane::layout::priority;
use dataplane::sets;
use host::ipvs;
use host::shared::{self, BackEnds, Repair, Settings};
use netfilter::iptables::{BackEnd, legacy};
use netfilter::nft::{ChainKind, Connection, Hook, HookPoint};
use netfilter::route::Routing;
use netfilter::{Error, Family};
use proxy_config::{Config, Mode};
use tokio::sync::watch;

use super::ipvs::Remover;
use super::rival::Rival;
use super::signals::{Edit, Signal, Takeover};
use super::state::{Event, State};
use crate::events::Recorder;
use crate::health::Health;
use crate::input::{HostState, Input, Inputs, NodeSettings};
use crate::metrics::Metrics;
use crate::thread;
use crate::web::Port;

/// How often iptables-legacy and IPVS are polled, since they send no events.
const POLL: Duration = Duration::from_secs(1);
/// The same, while nodegate has rules in iptables-legacy.
const LEGACY_POLL: Duration = Duration::from_millis(250);
/// How often the legacy tables are read in full, to find edits that did not change their size.
const LEGACY_REREAD: Duration = Duration::from_secs(30);
/// The minimum pause between two comparisons, and the delay before the first retry.
const COMPARISON_GAP: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A failure is reported after this many in a row. Fewer are most likely races with another writer.
const LASTING_FAILURES: u32 = 3;

/// Why the shared rules are to be compared with what they should be.
enum Cause {
    Settings,
    Edit(Edit),
    LegacyChange,
}

/// What the takeover thread works with.
pub struct Parts {
    pub connection: Connection,
    pub routing: Routing,
    pub families: Vec<Family>,
    pub settings: Settings,
    pub engine: Inputs,
    pub events: Recorder,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub node_settings: watch::Receiver<NodeSettings>,
    pub config: watch::Receiver<Arc<Config>>,
}

struct Worker {
    parts: Parts,
    state: State,
    rival: Rival,
    /// Mirrors [`State::BesideRival`] for other threads.
    has_rival: Arc<AtomicBool>,
    /// The status ports on which another process listens.
    taken_ports: Vec<Port>,
    back_ends: BackEnds,
    /// What the engine was last told.
    host_state: HostState,
    comparison: Comparison,
    ipvs: Remover,
    /// Whether an earlier process left routes for IPVS, which `ipvs` has yet to hear of. They may outlast the link.
    has_ipvs_routes: bool,
}

/// The schedule for comparing the shared rules with what they should be.
struct Comparison {
    /// Why one is needed, if it is.
    cause: Option<Cause>,
    not_before: Instant,
    /// How many comparisons or takeovers have failed in a row.
    failures: u32,
    /// The sizes of the legacy tables at the last comparison.
    legacy_sizes: Vec<legacy::TableInfo>,
    next_legacy_read: Instant,
}

/// Starts the thread. Before that, writes the shared rules if kube-proxy has none, since the engine's layout depends
/// on whether they can be written.
pub fn start(mut parts: Parts) -> std::io::Result<(Takeover, HostState)> {
    let ((signals, inbox), now) = (mpsc::channel(), Instant::now());
    let takeover = Takeover { signals, has_rival: Arc::default() };
    let has_ipvs_leftovers = ipvs::has_link(&mut parts.routing).unwrap_or(false);
    let mut worker = Worker {
        ipvs: Remover::new(
            parts.engine.clone(),
            parts.events.clone(),
            parts.node_settings.clone(),
            parts.config.clone(),
        ),
        has_ipvs_routes: ipvs::has_routes(&mut parts.routing).unwrap_or(false),
        parts,
        state: State::WaitingForTables,
        rival: Rival::default(),
        has_rival: Arc::clone(&takeover.has_rival),
        taken_ports: Vec::new(),
        back_ends: BackEnds::default(),
        host_state: HostState { has_ipvs_leftovers, shared_mode: None },
        comparison: Comparison {
            cause: None,
            not_before: now,
            failures: 0,
            legacy_sizes: Vec::new(),
            next_legacy_read: now + LEGACY_REREAD,
        },
    };
    let host_state = worker.prepare();
    thread::spawn("takeover", move || worker.run(&inbox))?;
    Ok((takeover, host_state))
}

impl Worker {
    fn prepare(&mut self) -> HostState {
        self.parts.health.set_sharing_pending(true);
        let outcome = match self.has_first_release_hooks() {
            true => self.take_over(),
            false => self.repair().map(drop),
        };
        // A failure is retried, and reported, once nodegate's tables are complete.
        self.host_state.shared_mode = outcome.is_ok().then_some(self.parts.settings.mode);
        self.host_state
    }

    /// Whether the first release left its DNAT chain hooked before iptables, which it did to override kube-proxy's
    /// leftovers in iptables-legacy. Those must be removed before the engine moves the chain behind them.
    fn has_first_release_hooks(&mut self) -> bool {
        let priority = priority::BEFORE_DESTINATION_NAT;
        let ahead = Some(Hook { kind: ChainKind::Nat, point: HookPoint::Prerouting, priority });
        self.parts.families.iter().any(|family| {
            let chain = self.parts.connection.chain(&sets::table(*family), "nat-prerouting");
            chain.is_ok_and(|chain| chain.is_some_and(|chain| chain.has_hook(ahead)))
        })
    }

    fn run(&mut self, inbox: &mpsc::Receiver<Signal>) {
        let mut next_poll = Instant::now() + POLL;
        loop {
            let comparison = self.comparison.cause.as_ref().map(|_| self.comparison.not_before);
            let times = [Some(next_poll), self.state.takeover_time(), self.rival.deadline, comparison];
            let Some(signals) = thread::receive_all(inbox, times.into_iter().flatten().min()) else { return };
            signals.for_each(|signal| self.handle(signal));
            // A kube-proxy in IPVS mode follows changes without touching iptables, so it may be taken for stopped.
            self.ipvs.allow(self.state == State::Maintaining && self.taken_ports.is_empty());
            if next_poll <= Instant::now() {
                self.poll();
                let has_legacy_rules = self.back_ends.contains(BackEnd::Legacy);
                next_poll = Instant::now() + if has_legacy_rules { LEGACY_POLL } else { POLL };
            }
            self.work();
        }
    }

    /// Advances the state, and starts or stops tracking a rival to match.
    fn step(&mut self, event: Event) {
        let now = Instant::now();
        self.state = self.state.step(event, now);
        let has_rival = self.has_rival();
        match (self.has_rival.swap(has_rival, Ordering::Relaxed), has_rival) {
            (false, true) => {
                self.rival.note_arrival(now, !self.taken_ports.is_empty());
                self.rival.legacy_fingerprint = self.read_rival_fingerprint();
            }
            (true, false) => self.rival.note_departure(now),
            _ => {}
        }
        self.parts.metrics.rival.set(has_rival.into());
    }

    fn handle(&mut self, signal: Signal) {
        match signal {
            Signal::Settings(settings) => {
                let old = std::mem::replace(&mut self.parts.settings, settings);
                if self.state != State::WaitingForTables {
                    if old.mode != self.parts.settings.mode {
                        self.step(Event::ModeChanged);
                    }
                } else if !self.taken_ports.is_empty() && self.has_kube_proxy_rules().unwrap_or(false) {
                    self.note_rival("it holds our ports");
                } else {
                    self.step(Event::TablesComplete);
                }
                self.comparison.cause.get_or_insert(Cause::Settings);
            }
            Signal::PortTaken(port, is_taken) => {
                self.taken_ports.retain(|taken| *taken != port);
                self.taken_ports.extend(is_taken.then_some(port));
                if self.taken_ports.is_empty() {
                    self.step(Event::RivalStopped);
                }
            }
            Signal::RouteChanged if self.has_rival() => {
                // Read iptables-legacy now, so that an earlier write there is not mistaken for following this change.
                if !self.rival.is_behind {
                    self.rival_has_written();
                }
                self.rival.note_change(Instant::now(), !self.taken_ports.is_empty())
            }
            Signal::RouteChanged => {}
            Signal::Edit(edit) => {
                if edit.looks_like_kube_proxy && self.has_rival() {
                    self.rival.note_write(Instant::now());
                }
                self.comparison.cause = Some(Cause::Edit(edit));
            }
        }
    }

    fn poll(&mut self) {
        let has_ipvs_leftovers = ipvs::has_link(&mut self.parts.routing).unwrap_or(false);
        if (has_ipvs_leftovers || self.has_ipvs_routes) && self.ipvs.start() {
            self.has_ipvs_routes = false;
        }
        self.tell_engine(HostState { has_ipvs_leftovers, ..self.host_state });

        let sizes = self.legacy_sizes();
        let is_reread_due = !sizes.is_empty() && self.comparison.next_legacy_read <= Instant::now();
        // Without legacy tables there is only nft, which is chosen already.
        let has_new_back_end = !sizes.is_empty() && self.choose_back_ends().unwrap_or(false);
        if sizes != self.comparison.legacy_sizes || is_reread_due || has_new_back_end {
            self.comparison.next_legacy_read = Instant::now() + LEGACY_REREAD;
            self.comparison.cause.get_or_insert(if has_new_back_end {
                Cause::Settings
            } else {
                Cause::LegacyChange
            });
        }
    }

    fn legacy_sizes(&self) -> Vec<legacy::TableInfo> {
        self.parts
            .families
            .iter()
            .flat_map(|family| legacy::table_infos(*family).unwrap_or_default())
            .collect()
    }

    /// Runs the takeover or the comparison that is due, if any.
    fn work(&mut self) {
        let start = Instant::now();
        if self.rival.deadline.is_some_and(|deadline| deadline <= start) && !self.rival_has_written() {
            self.step(Event::RivalStopped);
        }
        let is_takeover = self.state.takeover_time().is_some_and(|due| due <= Instant::now());
        let due = self.comparison.cause.take_if(|_| self.comparison.not_before <= start);
        let Some(cause) = due.or(is_takeover.then_some(Cause::Settings)) else { return };
        // Record the sizes before reading the rules, so that a change in between is found by the next poll.
        self.comparison.legacy_sizes = self.legacy_sizes();
        let outcome = if is_takeover { self.take_over() } else { self.compare(&cause) };
        let pause = match outcome {
            // Pause in proportion to the work, so that rereading a CNI's large table cannot use much of a core.
            Ok(()) => (start.elapsed() * 4).clamp(COMPARISON_GAP, Duration::from_secs(1)),
            Err(_) => (COMPARISON_GAP * (1 << self.comparison.failures.min(8))).min(LONGEST_RETRY),
        };
        let next = Instant::now() + pause;
        self.comparison.not_before = next;
        if is_takeover {
            self.step(if outcome.is_ok() { Event::TakeoverSucceeded } else { Event::TakeoverFailed(next) });
        }
        if let Err(error) = outcome {
            self.comparison.cause.get_or_insert(cause);
            return self.note_failure(&error);
        }
        self.comparison.failures = 0;
        self.tell_engine(HostState { shared_mode: Some(self.parts.settings.mode), ..self.host_state });
        self.parts.health.set_sharing_pending(self.state == State::WaitingForTables);
    }

    /// Repairs the shared rules or, if kube-proxy has written its own, treats it as a rival.
    fn compare(&mut self, cause: &Cause) -> Result<(), Error> {
        let process = match cause {
            Cause::Edit(Edit { process: Some(process), .. }) => process,
            _ => "something",
        };
        let repair = self.repair()?;
        if repair == Repair::KubeProxyActive {
            match self.state {
                // The takeover that is still to come will replace kube-proxy's rules.
                State::WaitingForTables | State::TakingOver(_) => return Ok(()),
                State::BesideRival => _ = self.rival_has_written(),
                State::Maintaining => self.note_rival(&format!("{process} wrote its rules")),
            }
            let Parts { connection, families, .. } = &mut self.parts;
            return families.iter().try_for_each(|family| shared::yield_to_kube_proxy(connection, *family));
        }
        if repair == Repair::Translation {
            self.parts.engine.send(Input::SharedRulesChanged);
        }
        self.step(Event::NoRivalRules);
        if repair != Repair::Unneeded && !matches!(cause, Cause::Settings) {
            tracing::warn!(
                "Repaired our rules in shared tables: {process} changed them, or what comes before them"
            );
            if !matches!(cause, Cause::Edit(Edit { touches_our_tables: true, .. })) {
                self.parts.metrics.repairs.inc();
            }
        }
        Ok(())
    }

    /// Restores the shared rules, unless kube-proxy has rules in any family.
    fn repair(&mut self) -> Result<Repair, Error> {
        if self.has_kube_proxy_rules()? {
            return Ok(Repair::KubeProxyActive);
        }
        self.choose_back_ends()?;
        let Parts { connection, families, settings, .. } = &mut self.parts;
        families.iter().try_fold(Repair::Unneeded, |worst, family| {
            Ok(worst.max(shared::repair(connection, *family, &self.back_ends, settings)?))
        })
    }

    fn take_over(&mut self) -> Result<(), Error> {
        self.choose_back_ends()?;
        let Parts { connection, families, settings, engine, metrics, .. } = &mut self.parts;
        for family in families {
            let outcome = shared::take_over(connection, *family, &self.back_ends, settings);
            if outcome.inspect_err(|_| metrics.note_cleanup_failure(*family))? {
                engine.send(Input::SharedRulesChanged);
            }
        }
        Ok(())
    }

    /// Updates the iptables back ends that hold shared rules. Returns whether it added one.
    fn choose_back_ends(&mut self) -> Result<bool, Error> {
        let Parts { connection, families, settings, .. } = &mut self.parts;
        let had_legacy = self.back_ends.contains(BackEnd::Legacy);
        let has_chosen = settings.mode != Mode::Nftables && self.back_ends.update(connection, families)?;
        if !had_legacy
            && self.back_ends.contains(BackEnd::Legacy)
            && let Err(error) = legacy::open_lock_file()
        {
            tracing::warn!(
                "Changing iptables-legacy without its lock, so another program's change at the same moment may fail \
                 or be lost: {}: {error}. Mount that file from the host, as kube-proxy's pod does",
                legacy::LOCK_FILE
            );
        }
        Ok(has_chosen)
    }

    fn has_kube_proxy_rules(&mut self) -> Result<bool, Error> {
        Ok(!shared::find_kube_proxy_rules(&mut self.parts.connection, &self.parts.families)?.is_empty())
    }

    fn has_rival(&self) -> bool {
        self.state == State::BesideRival
    }

    fn read_rival_fingerprint(&mut self) -> Option<u64> {
        shared::kube_proxy_legacy_fingerprint(&mut self.parts.connection, &self.parts.families).ok()
    }

    /// Notes, and returns, whether a rival has changed its rules in iptables-legacy since the last call.
    fn rival_has_written(&mut self) -> bool {
        let Some(before) = self.rival.legacy_fingerprint else { return false };
        self.rival.legacy_fingerprint = self.read_rival_fingerprint().or(Some(before));
        let has_written = self.rival.legacy_fingerprint != Some(before);
        if has_written {
            self.rival.note_write(Instant::now());
        }
        has_written
    }

    fn note_rival(&mut self, sign: &str) {
        let note = format!(
            "A rival proxy, kube-proxy, is running on this node ({sign}). A node needs only one: stop it, for \
             instance by deleting its DaemonSet, and nodegate takes over"
        );
        self.parts.events.warn_of_node("RivalProxy", &note);
        self.step(Event::RivalSeen);
    }

    fn note_failure(&mut self, error: &Error) {
        self.comparison.failures += 1;
        if self.comparison.failures != LASTING_FAILURES {
            return tracing::debug!("Will try the shared rules again: {error}");
        }
        self.tell_engine(HostState { shared_mode: None, ..self.host_state });
        let is_needed = self.back_ends.are_in_use || self.parts.settings.mode == Mode::Nftables;
        self.parts.health.set_sharing_pending(is_needed);
        if !is_needed {
            return tracing::info!("Going on without rules in iptables, which nothing here uses: {error}");
        }
        let note = format!(
            "Our rules in shared tables cannot be written, so a CNI's or firewall's rules may take or drop Service \
             traffic: {error}. Check that the kernel has nft_compat, xt_connmark, xt_mark, xt_conntrack and xt_comment, \
             and that no process owns the table or holds {}",
            legacy::LOCK_FILE
        );
        self.parts.events.warn_of_node("SharedRulesFailed", &note);
    }

    fn tell_engine(&mut self, host_state: HostState) {
        if std::mem::replace(&mut self.host_state, host_state) != host_state {
            self.parts.engine.send(Input::HostState(host_state));
        }
    }
}
