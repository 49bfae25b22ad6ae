//! Measuring the proxies one after another in one cluster. `changes.rs` and `recovery.rs` add further measurements.

use std::thread;
use std::time::Duration;

use testbed::{Api, Cluster};

use super::measures::{
    CONNECT, IDLE_CPU, KERNEL_MEMORY, PEAK_MEMORY, START, START_API_AND_DNS, START_CPU, STEADY_MEMORY,
};
use crate::comparison::Target;
use crate::contender::Contender;
use crate::options::{Limits, Options, Part};
use crate::progress::progress;
use crate::proxy_node::ProxyNode;
use crate::reading::{Reading, Stopwatch, percentile};
use crate::shape::Shape;
use crate::table::Table;
use crate::traffic::time_until_api_answers;
use crate::unit::Unit;
use crate::usage::{self, PeakMemory};
use crate::workload::{self, Workload};

/// A peer that takes longer than this to start is measured only once.
const SLOW_START: Duration = Duration::from_secs(60);
const TIMED_CONNECTIONS: usize = 2000;
/// A pause in which a proxy can finish the work that follows a start or a repair, and the kernel can free memory.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);

/// One proxy's series of measurements, with the node, the cluster and the table that they need.
pub struct Turn<'a> {
    pub proxy_node: ProxyNode,
    pub api: &'a Api,
    pub workload: &'a mut Workload,
    pub limits: Limits,
    pub cut_off: Duration,
    table: &'a mut Table,
}

/// A measurement timed out. The proxy is then too far behind for the remaining measurements to mean anything.
pub struct CutOff;

/// Creates a cluster of the given shape, and calls `measure` for each proxy and repeat.
pub fn take_turns(
    options: &Options,
    part: Part,
    title: String,
    shape: Shape,
    measure: impl Fn(&mut Turn<'_>) -> Result<(), CutOff>,
) -> Table {
    let is_alone = part == Part::Growth && !options.has_peers_flag();
    let peers = [Contender::Nftables, Contender::IptablesLegacy, Contender::IptablesNft];
    let contenders = match part {
        Part::Schedulers => Contender::SCHEDULERS.into(),
        _ => options.contenders(if is_alone { &[] } else { &peers }),
    };
    let mut table = Table::new(title, &contenders);
    let cluster = Cluster::start(1);
    let mut workload = Workload::create(&cluster, shape);
    workload::create_dns(cluster.api());
    let turns = (0..options.repeats(part)).flat_map(|_| &contenders);
    for (number, contender) in turns.enumerate() {
        let start = table.row(START).and_then(|row| row.median(contender.title()));
        if *contender != Contender::Nodegate
            && start.is_some_and(|it| it.is_cut_off || it.value > SLOW_START.as_secs_f64())
        {
            continue;
        }
        let mut turn = Turn {
            proxy_node: ProxyNode::new(&cluster, &format!("node-{number}"), *contender, &options.nodegate),
            api: cluster.api(),
            workload: &mut workload,
            limits: options.limits(part),
            cut_off: options.cut_off(part),
            table: &mut table,
        };
        if measure(&mut turn).is_err() {
            progress("  timed out, so this proxy's remaining measurements are skipped");
        }
        turn.proxy_node.clear();
    }
    table
}

impl Turn<'_> {
    /// Starts the proxy on an empty kernel, and returns the sampler of its peak memory.
    pub fn time_start(&mut self) -> Result<PeakMemory, CutOff> {
        thread::sleep(SETTLE_TIME);
        let (sample, kernel_before) = (self.workload.sample(), usage::kernel_bytes());
        let stopwatch = Stopwatch::start(self.cut_off);
        self.proxy_node.proxy.start();
        let peak = PeakMemory::watch(self.pid());
        time_until_api_answers(&self.proxy_node.node, stopwatch);
        let api_and_dns = self.proxy_node.client.time_until(stopwatch, &[workload::dns()]);
        let serving = self.proxy_node.client.time_until(stopwatch, &sample);
        self.add(START_API_AND_DNS, Unit::Seconds, api_and_dns);
        self.require(START, serving)?;
        let cpu = self.cpu_time();
        self.add(START_CPU, Unit::Seconds, cpu);
        thread::sleep(SETTLE_TIME);
        self.add(KERNEL_MEMORY, Unit::Bytes, usage::kernel_bytes().saturating_sub(kernel_before));
        Ok(peak)
    }

    pub fn measure_idle(&mut self, duration: Duration) {
        let before = self.cpu_time();
        thread::sleep(duration);
        let used = self.cpu_time().saturating_sub(before).div_duration_f64(duration);
        self.add(IDLE_CPU, Unit::Seconds, used);
        let steady = usage::resident_bytes(self.pid());
        self.add(STEADY_MEMORY, Unit::Bytes, steady);
        let anonymous = usage::anonymous_bytes(self.pid());
        self.add("The same, without pages of the binary", Unit::Bytes, anonymous);
    }

    pub fn record_peak_memory(&mut self, peak: PeakMemory) {
        self.add(PEAK_MEMORY, Unit::Bytes, peak.stop());
    }

    pub fn time_connections(&mut self) {
        let sample = self.workload.sample();
        let frontends = sample.iter().map(|it| it.frontend).cycle().take(TIMED_CONNECTIONS);
        let opened = |time: Option<Duration>| time.expect("a proxy at rest fails no connection").into();
        let times: Vec<_> = self.proxy_node.client.connect(frontends).into_iter().map(opened).collect();
        self.add(CONNECT, Unit::Seconds, percentile(&times, 50));
    }

    pub fn record_longest_transaction(&mut self, measure: &str) {
        let metrics = self.proxy_node.proxy.metrics();
        if let Some((_, longest)) = metrics.series("nodegate_longest_transaction_seconds").pop() {
            self.add_with_target(measure, Unit::Seconds, longest, Target::AtMost(0.25));
        }
    }

    pub fn pid(&mut self) -> u32 {
        let daemon = self.proxy_node.proxy.daemon();
        assert_eq!(daemon.exit_status(), None, "the proxy has ended:\n{}", daemon.log());
        daemon.pid()
    }

    pub fn cpu_time(&mut self) -> Duration {
        usage::cpu_time(self.pid())
    }

    pub fn add(&mut self, measure: &str, unit: Unit, reading: impl Into<Reading>) {
        self.table.add(self.proxy_node.contender, measure, unit, reading);
    }

    pub fn add_with_target(
        &mut self,
        measure: &str,
        unit: Unit,
        reading: impl Into<Reading>,
        target: Target,
    ) {
        self.add(measure, unit, reading);
        self.table.set_target(measure, target);
    }

    pub fn add_uncompared(&mut self, measure: &str, unit: Unit, reading: impl Into<Reading>) {
        self.add_with_target(measure, unit, reading, Target::NotJudged);
    }

    /// Adds a reading, and returns `CutOff` if the wait for it timed out.
    pub fn require(&mut self, measure: &str, time: Reading) -> Result<(), CutOff> {
        // `pid` panics if the proxy has exited, so that a crash is not recorded as a timeout.
        self.pid();
        self.add(measure, Unit::Seconds, time);
        if time.is_cut_off { Err(CutOff) } else { Ok(()) }
    }
}
