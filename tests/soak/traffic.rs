//! Connections that must not fail, and the log of their outcomes.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use testbed::{Answer, Failure, Host, Object, Protocol, Service, Target, eventually};

use crate::services::Resizing;
use crate::topology::{CHANGING_PORT, STEADY_PORT, Topology};

/// The pause between one client's connections. At this rate a conntrack entry expires before its port is reused.
pub const PAUSE: Duration = Duration::from_millis(8);
/// Each probe has its own thread, so one that times out delays no other.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// A client, and one frontend of a Service.
#[derive(Clone)]
pub struct Path {
    pub client: Host,
    pub target: Target,
    service: String,
    target_port: u16,
}

/// The paths of the pod, the external client and the node: every frontend, with as many paths to resizing Services as
/// to steady ones.
pub fn paths(topology: &Topology, steady: &[Service], resizing: &[Resizing]) -> [Vec<Path>; 3] {
    [&*topology.pod, &topology.external, &*topology.node].map(|client| {
        let paths_to = |service: &Service, target_port| {
            let targets = [
                service.cluster_targets(),
                service.targets(external_ips(service)),
                service.node_port_targets(topology.node.ips()),
            ];
            // The node probes only UDP, because a flush would delete its rule against retransmitting a SYN.
            let shows_loss =
                |it: &Target| client.ips() != topology.node.ips() || it.protocol == Protocol::Udp;
            let path = |target| Path {
                client: client.clone(),
                target,
                service: service.name().to_owned(),
                target_port,
            };
            targets.into_iter().flatten().filter(shows_loss).map(path).collect::<Vec<_>>()
        };
        let resizing: Vec<_> = resizing.iter().flat_map(|it| paths_to(&it.service, CHANGING_PORT)).collect();
        let steady = steady.iter().flat_map(|service| paths_to(service, STEADY_PORT));
        steady.zip(resizing.into_iter().cycle()).flat_map(<[Path; 2]>::from).collect()
    })
}

fn external_ips(service: &Service) -> Vec<IpAddr> {
    let list = |pointer| service.json().pointer(pointer).and_then(|it| it.as_array()).into_iter().flatten();
    let balanced = list("/status/loadBalancer/ingress").map(|ingress| &ingress["ip"]);
    list("/spec/externalIPs").chain(balanced).filter_map(|ip| ip.as_str()?.parse().ok()).collect()
}

impl Path {
    pub fn wait_until_open(&self) {
        eventually(&format!("{self} answers"), || self.check(self.client.probe_once(self.target)));
    }

    pub fn check(&self, outcome: Result<Answer, Failure>) -> Result<(), String> {
        match outcome {
            Ok(answer) if answer.port == self.target_port => Ok(()),
            Ok(answer) => Err(format!("{self}: was misrouted to port {}", answer.port)),
            Err(failure) => Err(format!("{self}: {failure:?}")),
        }
    }
}

impl Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} to {} at {}", self.client.name(), self.service, self.target)
    }
}

#[derive(Default)]
pub struct ProbeLog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// When each probe that has not ended began, oldest first.
    in_flight: Vec<Instant>,
    steady_answers: usize,
    resizing_answers: usize,
    failures: Vec<(Instant, String)>,
    /// A connection that began within one of these may fail.
    tolerated: Vec<Range<Instant>>,
    /// From just before each flush until the proxy was seen to have counted its repair.
    repairs: Vec<Range<Instant>>,
}

impl ProbeLog {
    pub fn probe(&self, path: &Path) {
        let mut entries = self.entries();
        let began = Instant::now();
        entries.in_flight.push(began);
        drop(entries);
        let outcome = path.check(path.client.probe_within(path.target, PROBE_TIMEOUT));
        let mut entries = self.entries();
        let position = entries.in_flight.iter().position(|it| *it == began).expect("it was noted");
        entries.in_flight.remove(position);
        match outcome {
            Ok(()) if path.target_port == STEADY_PORT => entries.steady_answers += 1,
            Ok(()) => entries.resizing_answers += 1,
            Err(failure) => entries.failures.push((began, failure)),
        }
    }

    /// Runs `flush_and_await_repair`, and tolerates failures of the connections that overlap it.
    /// Returns how long it took.
    pub fn during_repair(&self, flush_and_await_repair: impl FnOnce()) -> Duration {
        // Wait out older probes, so that one that was lost before the flush is not blamed on it.
        let oldest = eventually("only young probes are in flight", || {
            let entries = self.entries();
            let oldest = entries.in_flight.first().copied().unwrap_or_else(Instant::now);
            (oldest.elapsed() < Duration::from_millis(50)).then_some(oldest).ok_or(())
        });
        let start = Instant::now();
        flush_and_await_repair();
        let repair = start.elapsed();
        let mut entries = self.entries();
        entries.tolerated.push(oldest..start + repair);
        entries.repairs.push(start..start + repair);
        repair
    }

    /// Failure times are printed relative to `start`, like those of the steps.
    pub fn assert_nothing_lost(&self, start: Instant, topology: &Topology) {
        let entries = self.entries();
        let is_tolerated = |began| entries.tolerated.iter().any(|period| period.contains(began));
        let lost = entries.failures.iter().filter(|(began, _)| !is_tolerated(began));
        let lost: Vec<_> =
            lost.map(|(began, what)| format!("{:9.3} s  {what}", (*began - start).as_secs_f64())).collect();
        drop(entries);
        assert!(
            lost.is_empty(),
            "{} connections failed:\n{}\n{}",
            lost.len(),
            lost[..lost.len().min(30)].join("\n"),
            topology.drop_counters()
        );
    }

    /// Call this last, so that one slow repair does not keep a long run from making its other checks.
    pub fn assert_outages_within(&self, allowance: Duration) {
        let entries = self.entries();
        let into_repair = |(began, _): &(Instant, String)| {
            Some(*began - entries.repairs.iter().find(|repair| repair.contains(began))?.start)
        };
        let latest = entries.failures.iter().filter_map(into_repair).max().unwrap_or_default();
        println!("The latest connection to fail began {} ms after a flush", latest.as_millis());
        assert!(latest <= allowance, "connections failed more than {allowance:?} after a flush");
    }

    pub fn summary(&self) -> String {
        let Entries { steady_answers, resizing_answers, failures, repairs, .. } = &mut *self.entries();
        assert!(*steady_answers > 0 && *resizing_answers > 0, "no traffic flowed");
        let mut repairs: Vec<_> = repairs.iter().map(|it| (it.end - it.start).as_millis()).collect();
        repairs.sort_unstable();
        format!(
            "Connections: {steady_answers} answered by untouched Services and {resizing_answers} by those being \
             resized; {} failed, all during repairs\nRepairs: {}, median {} ms, longest {} ms",
            failures.len(),
            repairs.len(),
            repairs[repairs.len() / 2],
            repairs[repairs.len() - 1],
        )
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().expect("no earlier panic")
    }
}
