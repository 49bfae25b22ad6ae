//! Speed and size with many Services. The contenders run in turn, on the same objects.

mod changes;
pub mod measures;
mod recovery;

use std::thread;
use std::time::Duration;

use testbed::{Api, Cluster};

use crate::contender::Contender;
use crate::options::{Effort, Options, Part};
use crate::reading::{Reading, Stopwatch, percentile};
use crate::shape::Shape;
use crate::station::Station;
use crate::table::{Table, Unit};
use crate::traffic::time_until_api_answers;
use crate::usage::{self, PeakMemory};
use crate::verdict::Target;
use crate::workload::{self, Workload};
use measures::{
    CHANGE, CONNECT, ESSENTIALS, KERNEL_MEMORY, LONGEST_TRANSACTION, PEAK_MEMORY, START, START_CPU,
};

const TIMED_CONNECTIONS: usize = 2000;
/// Time for whatever a proxy does after it has become ready or made a repair, and for the kernel to free memory.
const AFTERMATH: Duration = Duration::from_secs(2);
const STEADY_MEMORY: &str = "Resident memory, steady";

/// One contender's turn.
pub struct Turn<'a> {
    pub station: Station,
    pub api: &'a Api,
    pub workload: &'a mut Workload,
    pub effort: Effort,
    pub cut_off: Duration,
    table: &'a mut Table,
}

/// Returned by a step after which the proxy is too far behind for the others to mean anything.
pub struct CutOff;

pub fn run(options: &Options, services: u32) -> Table {
    let shape = Shape::plain(services, options.scale.endpoints);
    let churn = options.effort(Part::Scale).churn;
    let churn_cpu = format!("CPU for {churn} slice changes at {} a second", changes::CHANGES_PER_SECOND);
    let mut table = take_turns(options, Part::Scale, shape.to_string(), shape, |turn| {
        let peak = turn.time_start()?;
        turn.time_changes()?;
        let (rate, cpu) = turn.count_cpu_under_churn();
        turn.add_unjudged("Slice changes a second that the API server took", Unit::Count, rate);
        turn.require(&churn_cpu, cpu)?;
        turn.time_changes_under_churn()?;
        turn.rest(options.scale.idle);
        turn.note_peak_memory(peak);
        turn.time_connections();
        turn.note_longest_transaction(LONGEST_TRANSACTION);
        turn.time_restart()?;
        let peak = PeakMemory::watch(turn.pid());
        turn.time_element_repair();
        turn.time_flush_repair();
        turn.note_cost_of_recovery(peak, options.scale.idle);
        Ok(())
    });
    for (measure, times) in
        [(START, 4), (CHANGE, 50), (&churn_cpu, 20), (STEADY_MEMORY, 8), (PEAK_MEMORY, 10)]
    {
        table.set_target(measure, Target::TimesBetter(times.into()));
    }
    table.set_target(CONNECT, Target::WithinPercent(5.0));
    table
}

/// Fills a new cluster, and has `measure` take each contender through it.
pub fn take_turns(
    options: &Options,
    part: Part,
    title: String,
    shape: Shape,
    measure: impl Fn(&mut Turn<'_>) -> Result<(), CutOff>,
) -> Table {
    let is_alone = part == Part::Growth && !options.names_peers();
    let peers = [Contender::Nftables, Contender::IptablesLegacy, Contender::IptablesNft];
    let contenders = options.contenders(if is_alone { &[] } else { &peers });
    let mut table = Table::new(title, &contenders);
    let cluster = Cluster::start(1);
    let mut workload = Workload::create(&cluster, shape);
    workload::create_dns(cluster.api());
    let turns = (0..options.repeats(part)).flat_map(|_| &contenders);
    for (number, contender) in turns.enumerate() {
        let mut turn = Turn {
            station: Station::new(&cluster, &format!("node-{number}"), *contender, &options.nodegate),
            api: cluster.api(),
            workload: &mut workload,
            effort: options.effort(part),
            cut_off: options.cut_off(part),
            table: &mut table,
        };
        if measure(&mut turn).is_err() {
            crate::progress("  cut off, so the rest of its turn is left out");
        }
        turn.station.clear();
    }
    table
}

impl Turn<'_> {
    /// Starts the proxy on an empty kernel, and returns the watch on its memory.
    pub fn time_start(&mut self) -> Result<PeakMemory, CutOff> {
        thread::sleep(AFTERMATH);
        let (sample, kernel_before) = (self.workload.sample(), usage::kernel_bytes());
        let stopwatch = Stopwatch::start(self.cut_off);
        self.station.proxy.start();
        let peak = PeakMemory::watch(self.pid());
        time_until_api_answers(&self.station.node, stopwatch);
        let essentials = self.station.client.time_until(stopwatch, &[workload::dns()]);
        let serving = self.station.client.time_until(stopwatch, &sample);
        self.add(ESSENTIALS, Unit::Seconds, essentials);
        self.require(START, serving)?;
        let cpu = self.cpu_time();
        self.add(START_CPU, Unit::Seconds, cpu);
        thread::sleep(AFTERMATH);
        self.add(KERNEL_MEMORY, Unit::Bytes, usage::kernel_bytes().saturating_sub(kernel_before));
        Ok(peak)
    }

    fn rest(&mut self, duration: Duration) {
        let before = self.cpu_time();
        thread::sleep(duration);
        let used = self.cpu_time().saturating_sub(before).div_duration_f64(duration);
        self.add("CPU for each idle second", Unit::Seconds, used);
        let steady = usage::resident_bytes(self.pid());
        self.add(STEADY_MEMORY, Unit::Bytes, steady);
    }

    pub fn note_peak_memory(&mut self, peak: PeakMemory) {
        self.add(PEAK_MEMORY, Unit::Bytes, peak.stop());
    }

    pub fn time_connections(&mut self) {
        let sample = self.workload.sample();
        let frontends = sample.iter().map(|it| it.frontend).cycle().take(TIMED_CONNECTIONS);
        let opened = |time: Option<Duration>| time.expect("a proxy at rest fails no connection").into();
        let times: Vec<_> = self.station.client.connect(frontends).into_iter().map(opened).collect();
        self.add(CONNECT, Unit::Seconds, percentile(&times, 50));
    }

    pub fn note_longest_transaction(&mut self, measure: &str) {
        let metrics = self.station.proxy.metrics();
        if let Some((_, longest)) = metrics.series("nodegate_longest_transaction_seconds").pop() {
            self.add_judged(measure, Unit::Seconds, longest, Target::AtMost(0.25));
        }
    }

    pub fn pid(&mut self) -> u32 {
        let daemon = self.station.proxy.daemon();
        assert_eq!(daemon.exit_status(), None, "the proxy has ended:\n{}", daemon.log());
        daemon.pid()
    }

    pub fn cpu_time(&mut self) -> Duration {
        usage::cpu_time(self.pid())
    }

    pub fn add(&mut self, measure: &str, unit: Unit, reading: impl Into<Reading>) {
        self.table.add(self.station.contender, measure, unit, reading);
    }

    pub fn add_judged(&mut self, measure: &str, unit: Unit, reading: impl Into<Reading>, target: Target) {
        self.add(measure, unit, reading);
        self.table.set_target(measure, target);
    }

    pub fn add_unjudged(&mut self, measure: &str, unit: Unit, reading: impl Into<Reading>) {
        self.add_judged(measure, unit, reading, Target::NotJudged);
    }

    /// Adds a time that later steps depend on.
    pub fn require(&mut self, measure: &str, time: Reading) -> Result<(), CutOff> {
        // A crash must not pass for slowness.
        self.pid();
        self.add(measure, Unit::Seconds, time);
        if time.is_cut_off { Err(CutOff) } else { Ok(()) }
    }
}
