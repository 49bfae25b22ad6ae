//! The `neighbours` part: how much a proxy that applies changes slows down `nft` and iptables on the same node.

pub mod previous;

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use testbed::{Cluster, Node, scratch_file};

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::proxy_node::ProxyNode;
use crate::reading::{Reading, Stopwatch, percentile};
use crate::shape::Shape;
use crate::table::Table;
use crate::unit::Unit;
use crate::workload::Workload;

/// There are few Services, so that kube-proxy syncs once a second and its own work does not hold up the readers.
const SHAPE: Shape = Shape::plain(100, 5);
const CNI_RULES: u32 = 10_000;
const CHANGE_INTERVAL: Duration = Duration::from_millis(50);
const RUNS: u32 = 9;

pub fn run(options: &Options) -> Table {
    let contenders = options.contenders(&[Contender::Nftables, Contender::IptablesNft]);
    let title = format!("Beside 10,000 iptables-nft rules of a CNI, with {SHAPE} and 20 changes a second");
    let mut table = Table::new(title, &contenders);
    let cluster = Cluster::start(1);
    let mut workload = Workload::create(&cluster, SHAPE);
    let rule =
        |number| format!("-A POLICY -s 198.51.100.{} -p tcp --dport {number} -j RETURN\n", number % 250);
    let policy =
        format!("*filter\n:POLICY - [0:0]\n{}COMMIT\n", String::from_iter((1..=CNI_RULES).map(rule)));
    let policy = scratch_file(&policy).display().to_string();
    let restore = ["iptables-nft-restore", "--noflush", &policy];
    let readers: [(_, &[&str]); 3] = [
        ("`iptables-save`", &["iptables-nft-save"]),
        ("`iptables-restore --noflush`", &restore),
        ("`nft list ruleset`", &["nft", "list", "ruleset"]),
    ];
    let cut_off = options.cut_off(Part::Neighbours);
    for (number, &contender) in (0..options.repeats(Part::Neighbours)).flat_map(|_| &contenders).enumerate() {
        let mut proxy_node =
            ProxyNode::new(&cluster, &format!("node-{number}"), contender, &options.nodegate);
        proxy_node.node.exec(restore[0], &restore[1..]);
        proxy_node.proxy.start().wait_until_synced();
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| churn(&cluster, &mut workload, &is_over));
            for (name, command) in readers {
                let times = time_runs(&proxy_node.node, command, cut_off);
                table.add(contender, &format!("{name}, median"), Unit::Seconds, percentile(&times, 50));
                table.add(contender, &format!("{name}, slowest"), Unit::Seconds, percentile(&times, 100));
            }
            is_over.store(true, Ordering::Relaxed);
        });
        proxy_node.clear();
    }
    table
}

fn churn(cluster: &Cluster, workload: &mut Workload, is_over: &AtomicBool) {
    let start = Instant::now();
    for number in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        workload.replace_one(number as usize % workload.len()).write(cluster.api());
        thread::sleep((CHANGE_INTERVAL * number).saturating_sub(start.elapsed()));
    }
}

/// Runs `command` several times and returns its times. Stops early if a run times out.
fn time_runs(node: &Node, command: &[&str], cut_off: Duration) -> Vec<Reading> {
    let mut times = Vec::<Reading>::new();
    while times.len() < RUNS as usize && times.iter().all(|time| !time.is_cut_off) {
        // Each run starts at a different point in kube-proxy's one-second sync cycle.
        thread::sleep(Duration::from_secs(1) + Duration::from_secs(1) / RUNS);
        let stopwatch = Stopwatch::start(cut_off);
        let mut reader = Command::new(command[0]);
        reader.args(&command[1..]).stdout(Stdio::null()).stderr(Stdio::null());
        let mut reader = node.namespace().spawn(&mut reader).expect("start a reader");
        let mut has_ended = || reader.try_wait().expect("wait for a reader");
        times.push(
            stopwatch
                .until(|| has_ended().inspect(|it| assert!(it.success(), "{command:?}: {it}")).is_some()),
        );
        reader.kill().and_then(|()| reader.wait()).expect("end a reader");
    }
    times
}
