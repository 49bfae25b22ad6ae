//! The `counting` part: what the counts of connections cost, when every one of 10,000 Services has had traffic. A proxy
//! that counts and one that does not run at once, and are measured in turns.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use testbed::{Api, Cluster, Host, Proxy};

use crate::comparison::Target;
use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::proxy_node::ProxyNode;
use crate::reading::{Reading, Stopwatch, percentile};
use crate::shape::Shape;
use crate::table::Table;
use crate::unit::Unit;
use crate::usage;
use crate::workload::Workload;

const CONTENDERS: [Contender; 2] = [Contender::Nodegate, Contender::NotCounting];
const TURNS: usize = 400;
const CONNECTIONS_IN_A_TURN: usize = 64;
/// Two of the proxy's readings.
const BUSY_TIME: Duration = Duration::from_secs(10);
const CHANGES: usize = 100;
const PAUSE: Duration = Duration::from_millis(20);
const SCRAPE_PAUSE: Duration = Duration::from_millis(100);

pub fn run(options: &Options) -> Table {
    let shape = Shape::plain(10_000, 5).shrunk(options.growth.shrink);
    let mut table = Table::new(format!("Counting, when each of {shape} has had traffic"), &CONTENDERS);
    let cluster = Cluster::start(1);
    let mut workload = Workload::create(&cluster, shape);
    for repeat in 0..options.repeats(Part::Counting) {
        let mut nodes = CONTENDERS.map(|contender| {
            let name = format!("node-{repeat}-{}", u8::from(contender == Contender::Nodegate));
            let mut node = ProxyNode::new(&cluster, &name, contender, &options.nodegate);
            node.proxy.start().wait_until_synced();
            node
        });
        measure_connections(&mut nodes, &workload, &mut table);
        for node in &mut nodes {
            for is_scraped in [false, true] {
                time_changes_and_probes(node, is_scraped, (cluster.api(), &mut workload), &mut table);
            }
        }
        nodes.iter_mut().for_each(ProxyNode::clear);
    }
    table
}

fn measure_connections(nodes: &mut [ProxyNode; 2], workload: &Workload, table: &mut Table) {
    let frontends = Vec::from_iter((0..workload.len()).map(|slice| workload.expectation(slice).frontend));
    nodes.iter().for_each(|node| drop(node.client.connect_cpu_times(frontends.iter().copied())));
    let mut times: [Vec<Reading>; 2] = Default::default();
    let take_turn = |nodes: &[ProxyNode; 2], times: &mut [Vec<Reading>; 2]| {
        let (chosen, first) =
            (fastrand::choose_multiple(&frontends, CONNECTIONS_IN_A_TURN), fastrand::usize(..2));
        for index in [first, 1 - first] {
            let measured = nodes[index].client.connect_cpu_times(chosen.iter().map(|it| **it));
            times[index].extend(measured.into_iter().map(Reading::from));
        }
    };
    (0..TURNS).for_each(|_| take_turn(nodes, &mut times));
    let pids = nodes.each_mut().map(|node| node.proxy.daemon().pid());
    let (before, start) = (pids.map(usage::cpu_time), Instant::now());
    while start.elapsed() < BUSY_TIME {
        take_turn(nodes, &mut Default::default());
        thread::sleep(PAUSE);
    }
    let (connect, busy) =
        ("CPU time of `connect`, median", "The proxy's CPU for each second, while all have traffic");
    for (index, ProxyNode { contender, proxy, .. }) in nodes.iter().enumerate() {
        let used =
            usage::cpu_time(pids[index]).saturating_sub(before[index]).div_duration_f64(start.elapsed());
        table.add(*contender, connect, Unit::Seconds, percentile(&times[index], 50));
        table.add(*contender, busy, Unit::Seconds, Duration::from_secs_f64(used));
        table.add(*contender, "Resident memory", Unit::Bytes, usage::resident_bytes(pids[index]));
        table.add(*contender, "Size of `/metrics`", Unit::Bytes, proxy.metrics().body.len());
    }
    table.set_target(connect, Target::WithinPercent(3.0));
}

fn time_get(node: &Host, port: u16, path: &str) -> Reading {
    let start = Instant::now();
    node.http_get((Ipv4Addr::LOCALHOST, port), path).expect("the proxy answers");
    start.elapsed().into()
}

fn time_changes_and_probes(
    node: &ProxyNode,
    is_scraped: bool,
    (api, workload): (&Api, &mut Workload),
    table: &mut Table,
) {
    let (host, is_done): (&Host, _) = (&node.node, AtomicBool::new(!is_scraped));
    let (mut changes, mut probes) = (Vec::new(), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                time_get(host, Proxy::METRICS_PORT, "/metrics");
                thread::sleep(SCRAPE_PAUSE);
            }
        });
        for slice in (0..CHANGES).map(|_| fastrand::usize(..workload.len())).collect::<Vec<_>>() {
            thread::sleep(PAUSE);
            let change = workload.replace_all(slice, workload.shape.slice_len());
            let stopwatch = Stopwatch::start(BUSY_TIME);
            change.write(api);
            changes.push(node.client.time_until(stopwatch, &[workload.expectation(slice)]));
            probes.push(time_get(host, Proxy::HEALTH_PORT, "/livez"));
        }
        is_done.store(true, Ordering::Relaxed);
    });
    let condition = if is_scraped { ", under 10 scrapes a second" } else { "" };
    for (what, times) in [("Slice write begun until traffic moves", &changes), ("`/livez`", &probes)] {
        for (rank, label) in [(50, "median"), (95, "p95")] {
            table.add(
                node.contender,
                &format!("{what}, {label}{condition}"),
                Unit::Seconds,
                percentile(times, rank),
            );
        }
    }
}
