//! The takeover thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use netfilter::Error;
use netfilter::iptables::{BackEnd, legacy};
use netfilter::nft::{ChainKind, Hook, HookPoint};
use proxy_config::Mode;

use super::rival::Rival;
use super::{Conditions, Edit, Parts, Signal, ipvs};
use crate::engine::Input;
use crate::web::Port;
use dataplane::layout::priority;
use dataplane::sets;
use host::shared::{self, BackEnds, Repair, RuleLocation};

/// iptables-legacy and IPVS send no events, so they are looked at: this often, or that often where we have rules.
const POLL: Duration = Duration::from_secs(1);
const LEGACY_POLL: Duration = Duration::from_millis(250);
/// An edit that leaves a legacy table's size as it was is found by reading the table this often.
const LEGACY_REREAD: Duration = Duration::from_secs(30);
/// The least pause between two comparisons, and the first before a retry.
const COMPARISON_GAP: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// Fewer failures in a row are most likely races with another writer.
const LASTING_FAILURES: u32 = 3;

/// Why the shared rules are to be compared with what they should be.
enum Cause {
    Settings,
    Edit(Edit),
    LegacyChange,
}

pub struct Worker {
    parts: Parts,
    back_ends: BackEnds,
    has_rival: Arc<AtomicBool>,
    rival: Rival,
    taken_ports: Vec<Port>,
    /// What the engine was last told.
    conditions: Conditions,
    tables_are_complete: bool,
    /// When to replace whatever kube-proxy has left.
    take_over_at: Option<Instant>,
    comparison: Option<Cause>,
    next_comparison: Instant,
    failures: u32,
    legacy_sizes: Vec<legacy::Summary>,
    next_legacy_read: Instant,
    /// Of a rival's rules in iptables-legacy, when they were last read.
    rivals_fingerprint: Option<u64>,
}

impl Worker {
    pub fn new(parts: Parts, has_rival: Arc<AtomicBool>) -> Self {
        Self {
            parts,
            back_ends: BackEnds::default(),
            has_rival,
            rival: Rival::default(),
            taken_ports: Vec::new(),
            conditions: Conditions { has_ipvs_leftovers: ipvs::has_leftovers(), shared_mode: None },
            tables_are_complete: false,
            take_over_at: None,
            comparison: None,
            next_comparison: Instant::now(),
            failures: 0,
            legacy_sizes: Vec::new(),
            next_legacy_read: Instant::now() + LEGACY_REREAD,
            rivals_fingerprint: None,
        }
    }

    /// Runs before our tables are written. kube-proxy's rules must serve until those are complete.
    pub fn prepare(&mut self) -> Conditions {
        self.parts.health.set_sharing_pending(true);
        let outcome = match self.tables_ran_ahead() {
            true => self.take_over(),
            false => self.find_kube_proxy_rules().and_then(|stores| match stores.is_empty() {
                true => self.repair().map(drop),
                false => Ok(()),
            }),
        };
        // It is tried again, and reported, once the tables are complete.
        self.conditions.shared_mode = outcome.is_ok().then_some(self.parts.settings.mode);
        if self.conditions.has_ipvs_leftovers {
            self.warn_of_ipvs();
        }
        self.conditions
    }

    /// The first tables of format 1 ran ahead of leftovers in iptables-legacy, which must go before those move.
    fn tables_ran_ahead(&mut self) -> bool {
        let priority = priority::BEFORE_DESTINATION_NAT;
        let ahead = Some(Hook { kind: ChainKind::Nat, point: HookPoint::Prerouting, priority });
        self.parts.families.iter().any(|family| {
            let chain = self.parts.connection.chain(&sets::table(*family), "nat-prerouting");
            chain.is_ok_and(|chain| chain.is_some_and(|chain| chain.has_hook(ahead)))
        })
    }

    pub fn run(&mut self, inbox: &mpsc::Receiver<Signal>) {
        let mut next_poll = Instant::now() + POLL;
        loop {
            let comparison = self.comparison.as_ref().map(|_| self.next_comparison);
            let due = [self.take_over_at, self.rival.deadline(), comparison]
                .into_iter()
                .flatten()
                .fold(next_poll, Instant::min);
            match inbox.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(first) => std::iter::once(first).chain(inbox.try_iter()).for_each(|it| self.hear(it)),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            if next_poll <= Instant::now() {
                self.poll();
                let has_legacy_rules = self.back_ends.contains(BackEnd::Legacy);
                next_poll = Instant::now() + if has_legacy_rules { LEGACY_POLL } else { POLL };
            }
            self.work();
        }
    }

    fn hear(&mut self, signal: Signal) {
        match signal {
            Signal::Settings(settings) => {
                let old = std::mem::replace(&mut self.parts.settings, settings);
                let is_first = !std::mem::replace(&mut self.tables_are_complete, true);
                if is_first
                    && !self.taken_ports.is_empty()
                    && self.find_kube_proxy_rules().is_ok_and(|it| !it.is_empty())
                {
                    self.note_rival("it holds our ports");
                } else if is_first || old.mode != self.parts.settings.mode && !self.has_rival() {
                    self.take_over_at = Some(Instant::now());
                }
                self.comparison.get_or_insert(Cause::Settings);
            }
            Signal::Port(port, is_taken) => {
                self.taken_ports.retain(|taken| *taken != port);
                self.taken_ports.extend(is_taken.then_some(port));
                if self.has_rival() && self.taken_ports.is_empty() {
                    self.take_over_at = Some(Instant::now());
                }
            }
            Signal::Change if self.has_rival() => {
                // What it wrote since the last look at iptables-legacy must not pass for following this change.
                if !self.rival.owes_a_change() {
                    self.rival_has_written();
                }
                self.rival.note_change(Instant::now(), !self.taken_ports.is_empty())
            }
            Signal::Change => {}
            Signal::Edit(edit) => {
                if edit.looks_like_kube_proxy && self.has_rival() {
                    self.rival.note_write(Instant::now());
                }
                self.comparison = Some(Cause::Edit(edit));
            }
        }
    }

    fn poll(&mut self) {
        let has_ipvs_leftovers = ipvs::has_leftovers();
        match (self.conditions.has_ipvs_leftovers, has_ipvs_leftovers) {
            (false, true) => self.warn_of_ipvs(),
            (true, false) => tracing::info!("kube-proxy's leftovers are gone"),
            _ => {}
        }
        self.tell_engine(Conditions { has_ipvs_leftovers, ..self.conditions });

        let sizes = self.legacy_sizes();
        let is_reread_due = !sizes.is_empty() && self.next_legacy_read <= Instant::now();
        // A policy changes no size, and an iptables table that we have not chosen may come into use.
        let is_shared_now = self.choose_back_ends().unwrap_or(false);
        if sizes != self.legacy_sizes || is_reread_due || is_shared_now {
            self.next_legacy_read = Instant::now() + LEGACY_REREAD;
            self.comparison.get_or_insert(if is_shared_now { Cause::Settings } else { Cause::LegacyChange });
        }
    }

    fn legacy_sizes(&self) -> Vec<legacy::Summary> {
        self.parts.families.iter().flat_map(|family| legacy::summaries(*family).unwrap_or_default()).collect()
    }

    /// Does what is due.
    fn work(&mut self) {
        let start = Instant::now();
        if self.rival.deadline().is_some_and(|deadline| deadline <= start) && !self.rival_has_written() {
            self.set_rival(false);
            self.take_over_at = Some(start);
        }
        let is_takeover = self.take_over_at.take_if(|due| *due <= start).is_some();
        let Some(cause) = self
            .comparison
            .take_if(|_| self.next_comparison <= start)
            .or(is_takeover.then_some(Cause::Settings))
        else {
            return;
        };
        // Before the reading, so that no change can fall between the two.
        self.legacy_sizes = self.legacy_sizes();
        let outcome = if is_takeover { self.take_over() } else { self.compare(&cause) };
        // Reading a CNI's large table again and again must not take much of a core.
        let mut pause = (start.elapsed() * 4).clamp(COMPARISON_GAP, Duration::from_secs(1));
        match outcome {
            Ok(()) => {
                self.failures = 0;
                self.tell_engine(Conditions {
                    shared_mode: Some(self.parts.settings.mode),
                    ..self.conditions
                });
                self.parts.health.set_sharing_pending(!self.tables_are_complete);
            }
            Err(error) => {
                pause = (COMPARISON_GAP * (1 << self.failures.min(8))).min(LONGEST_RETRY);
                self.take_over_at = self.take_over_at.or(is_takeover.then(|| Instant::now() + pause));
                self.comparison.get_or_insert(cause);
                self.note_failure(&error);
            }
        }
        self.next_comparison = Instant::now() + pause;
    }

    fn compare(&mut self, cause: &Cause) -> Result<(), Error> {
        let process = match cause {
            Cause::Edit(Edit { process: Some(process), .. }) => process,
            _ => "something",
        };
        let has_kube_proxy = !self.find_kube_proxy_rules()?.is_empty();
        let repair = if has_kube_proxy { Repair::KubeProxyActive } else { self.repair()? };
        match repair {
            // Our own takeover is still to come.
            Repair::KubeProxyActive if !self.tables_are_complete || self.take_over_at.is_some() => {
                return Ok(());
            }
            Repair::KubeProxyActive => {
                if self.has_rival() {
                    self.rival_has_written();
                } else {
                    self.note_rival(&format!("{process} wrote its rules"));
                }
                let Parts { connection, families, .. } = &mut self.parts;
                return families
                    .iter()
                    .try_for_each(|family| shared::yield_to_kube_proxy(connection, *family));
            }
            Repair::Translation => drop(self.parts.engine.send(Input::SharedRulesChanged)),
            Repair::Filtering | Repair::Unneeded => {}
        }
        self.set_rival(false);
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

    fn repair(&mut self) -> Result<Repair, Error> {
        self.choose_back_ends()?;
        let Parts { connection, families, settings, .. } = &mut self.parts;
        families.iter().try_fold(Repair::Unneeded, |worst, family| {
            Ok(worst.max(shared::repair(connection, *family, &self.back_ends, settings)?))
        })
    }

    fn take_over(&mut self) -> Result<(), Error> {
        self.set_rival(false);
        self.choose_back_ends()?;
        let Parts { connection, families, settings, engine, metrics, .. } = &mut self.parts;
        for family in families {
            let outcome = shared::take_over(connection, *family, &self.back_ends, settings);
            if outcome.inspect_err(|_| metrics.note_cleanup_failure(*family))? {
                let _ = engine.send(Input::SharedRulesChanged);
            }
        }
        Ok(())
    }

    /// Returns whether it chose a further one.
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

    fn find_kube_proxy_rules(&mut self) -> Result<Vec<RuleLocation>, Error> {
        shared::find_kube_proxy_rules(&mut self.parts.connection, &self.parts.families)
    }

    fn has_rival(&self) -> bool {
        self.has_rival.load(Ordering::Relaxed)
    }

    fn set_rival(&mut self, has_rival: bool) {
        match (self.has_rival.swap(has_rival, Ordering::Relaxed), has_rival) {
            (false, true) => self.rival.note_arrival(Instant::now(), !self.taken_ports.is_empty()),
            (true, false) => self.rival.note_departure(Instant::now()),
            _ => return,
        }
        self.parts.metrics.rival.set(has_rival.into());
        self.rivals_fingerprint = has_rival.then(|| self.read_rivals_fingerprint()).flatten();
    }

    fn read_rivals_fingerprint(&mut self) -> Option<u64> {
        shared::kube_proxy_legacy_fingerprint(&mut self.parts.connection, &self.parts.families).ok()
    }

    /// Notes, and returns, whether a rival has changed its rules in iptables-legacy since the last call.
    fn rival_has_written(&mut self) -> bool {
        let Some(before) = self.rivals_fingerprint else { return false };
        self.rivals_fingerprint = self.read_rivals_fingerprint().or(Some(before));
        let has_written = self.rivals_fingerprint != Some(before);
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
        self.set_rival(true);
    }

    fn note_failure(&mut self, error: &Error) {
        self.failures += 1;
        if self.failures != LASTING_FAILURES {
            return tracing::debug!("Will try the shared rules again: {error}");
        }
        self.tell_engine(Conditions { shared_mode: None, ..self.conditions });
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

    fn warn_of_ipvs(&self) {
        let note = format!("{}. Until then it gets no new connections", ipvs::ADVICE);
        self.parts.events.warn_of_node("LeftoverRules", &note);
    }

    fn tell_engine(&mut self, conditions: Conditions) {
        if std::mem::replace(&mut self.conditions, conditions) != conditions {
            let _ = self.parts.engine.send(Input::Conditions(conditions));
        }
    }
}
