//! `on-node trace`: prints each new connection to a Service.
//!
//! Conntrack's events show those that are forwarded, and the rules note the others in sets. Neither outlasts this
//! process by more than a few seconds, however it ends.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dataplane::trace::{self, Failure, LEASE_SECONDS};
use netfilter::conntrack_events::{Change, Queue};
use netfilter::nft;
use routing::Frontend;
use routing::traffic::Outcome;

use super::frontends::{self, Frontends};
use super::output;
use super::pending::Pending;
use crate::wire::{Connection, Skipped, TraceLine, VERSION};

const TICK: Duration = Duration::from_millis(100);
/// The most events that are read in a tick. It bounds the CPU time that a trace takes from the node.
const EVENTS_PER_TICK: usize = 1500;
const RENEWAL: Duration = Duration::from_secs(LEASE_SECONDS as u64 / 2);

/// The arguments of `on-node trace`.
#[derive(clap::Args)]
pub struct TraceArguments {
    /// The Service, as NAMESPACE/NAME
    service: String,
    /// Its frontends, each as IP:PORT/PROTOCOL, with 0.0.0.0 or [::] for a NodePort
    #[arg(value_parser = frontends::parse, required = true)]
    frontends: Vec<Frontend>,
    /// The most connections to print in a second, and as many failures
    #[arg(long)]
    rate: u16,
    /// Print only failures
    #[arg(long)]
    failures: bool,
}

/// Prints connections until standard input closes or falls silent.
pub fn trace(arguments: &TraceArguments) -> Result<()> {
    output::exit_without_heartbeats()?;
    let TraceArguments { service, frontends: claimed, .. } = arguments;
    let mut events = frontends::subscribe(&[Change::Created, Change::Updated, Change::Deleted], claimed)?;
    let mut connection = nft::Connection::open()?;
    // Another trace has had these noted.
    let (mut known_failures, _) = trace::failures(&mut connection)?;
    let (mut pending, mut printer) = (Pending::default(), Printer::new(arguments));
    loop {
        let (start, frontends) = (Instant::now(), Frontends::read(&mut connection, service, claimed)?);
        ensure!(!frontends.own.is_empty(), "the node has no rule for {service} at the addresses that it had");
        trace::renew(&mut connection, &frontends.own)?;
        output::print(&TraceLine { version: VERSION, ..TraceLine::default() })?;
        while start.elapsed() < RENEWAL {
            std::thread::sleep(TICK);
            let mut decided = Vec::new();
            let queue = events.take(EVENTS_PER_TICK, |change, flow| {
                if frontends.has_flow(&flow) {
                    decided.extend(pending.note(change, flow));
                }
            })?;
            match queue {
                Queue::Empty => decided.extend(pending.take_unanswered()),
                Queue::Overflowed => decided.extend(pending.take_all()),
                Queue::Backlogged => {}
            }
            let (failures, may_be_full) = trace::failures(&mut connection)?;
            decided.extend(new_failures(&failures, &known_failures, &frontends));
            known_failures = failures;
            printer.skipped.may_be_more |= may_be_full || queue == Queue::Overflowed;
            printer.print(decided)?;
        }
    }
}

fn new_failures(now: &HashSet<Failure>, before: &HashSet<Failure>, frontends: &Frontends) -> Vec<Connection> {
    let describe = |failure: &Failure| Connection {
        unix_milliseconds: jiff::Timestamp::now().as_millisecond(),
        client: failure.client,
        frontend: failure.destination,
        protocol: failure.protocol.to_string().to_uppercase(),
        endpoint: None,
        outcome: failure.outcome,
        answered: Some(false),
    };
    now.difference(before)
        .filter(|it| frontends.contains(it.protocol, it.destination))
        .map(describe)
        .collect()
}

/// Keeps to the rate. Failures have their own, so that good connections cannot hide them.
struct Printer<'a> {
    arguments: &'a TraceArguments,
    second_start: Instant,
    /// How many good and failed connections were printed since then.
    printed: [u16; 2],
    skipped: Skipped,
}

impl<'a> Printer<'a> {
    fn new(arguments: &'a TraceArguments) -> Self {
        Self { arguments, second_start: Instant::now(), printed: [0; 2], skipped: Skipped::default() }
    }

    fn print(&mut self, connections: Vec<Connection>) -> Result<()> {
        let line = || TraceLine { version: VERSION, ..TraceLine::default() };
        for connection in connections {
            let has_failed = connection.outcome != Outcome::Forwarded;
            match &mut self.printed[usize::from(has_failed)] {
                _ if self.arguments.failures && !has_failed => {}
                printed if *printed < self.arguments.rate => {
                    *printed += 1;
                    output::print(&TraceLine { connection: Some(connection), ..line() })?;
                }
                _ if has_failed => self.skipped.failed += 1,
                _ => self.skipped.good += 1,
            }
        }
        if self.second_start.elapsed() >= Duration::from_secs(1) {
            let skipped = std::mem::replace(self, Self::new(self.arguments)).skipped;
            if skipped != Skipped::default() {
                output::print(&TraceLine { skipped: Some(skipped), ..line() })?;
            }
        }
        Ok(())
    }
}
