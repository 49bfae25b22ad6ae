//! Losing one of three API servers. The contenders run side by side, and meet the very same fault.

mod haproxy;
mod rolling;
mod worker;

use std::thread;
use std::time::Duration;

use testbed::{ApiServer, Cluster, eventually, eventually_eq};

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::reading::Stopwatch;
use crate::shape::Shape;
use crate::station::Station;
use crate::table::{Table, Unit};
use crate::workload::Workload;
use worker::Worker;

const SERVERS: usize = 3;
const SERVICES: u32 = 200;
const ENDPOINTS: usize = 2;
/// A fault falls anywhere in this span after start-up, which covers a period of every contender's health checks.
const FAULT_DELAY_MILLIS: std::ops::Range<u64> = 1000..7000;

type Fault = fn(&ApiServer);
const FAULTS: [(&str, Fault); 3] = [
    ("Server killed", ApiServer::kill),
    ("Server black-holed, both directions", ApiServer::black_hole),
    ("Server cut off from etcd", ApiServer::cut_off_from_etcd),
];

struct Scene<'a> {
    servers: &'a [ApiServer],
    /// nodegate's comes first.
    workers: Vec<Worker<'a>>,
    workload: Workload,
    table: Table,
    cut_off: Duration,
}

pub fn run(options: &Options) -> Table {
    let contenders = options.contenders(&[Contender::Nftables, Contender::Haproxy]);
    let table = Table::new("Losing one of three API servers".to_owned(), &contenders);
    let cluster = Cluster::start(SERVERS);
    let servers = cluster.servers();
    let worker = |(number, contender)| {
        Worker::new(Station::new(&cluster, &format!("node-{number}"), contender, &options.nodegate), servers)
    };
    let mut scene = Scene {
        servers,
        workers: contenders.into_iter().enumerate().map(worker).collect(),
        workload: Workload::create(&cluster, Shape::plain(SERVICES, ENDPOINTS as u32)),
        table,
        cut_off: options.cut_off(Part::Failover),
    };
    let repeats = options.repeats(Part::Failover);
    for (measure, fault) in FAULTS {
        (0..repeats).for_each(|_| scene.time_fault(measure, fault));
    }
    scene.time_cold_starts(repeats);
    scene.restart_all_under_churn();
    scene.table
}

impl Scene<'_> {
    fn time_fault(&mut self, measure: &str, fault: Fault) {
        let victim = self.line_up(measure);
        let (change, expectation) = (self.workload.replace_all(0, ENDPOINTS), [self.workload.expectation(0)]);
        let stopwatch = Stopwatch::start(self.cut_off);
        fault(&self.servers[victim]);
        change.write(self.servers[(victim + 1) % SERVERS].api());
        let times = side_by_side(entrants(&self.workers, &self.table, measure), |station| {
            station.client.time_until(stopwatch, &expectation)
        });
        for (contender, time) in times {
            self.table.add(contender, measure, Unit::Seconds, time);
        }
        self.clear();
        revive(&self.servers[victim]);
    }

    /// Starts nodegate as kubeadm configures it, and the peers on the server that nodegate turns out to use.
    /// Returns that server's number at a random moment.
    fn line_up(&mut self, measure: &str) -> usize {
        eventually_eq("every server is advertised", SERVERS, || {
            let slice = self.servers[0]
                .api()
                .get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes");
            slice["endpoints"].as_array().map_or(0, Vec::len)
        });
        eventually("all the proxies use one server", || {
            self.clear();
            let mut server = 0;
            for worker in
                self.workers.iter_mut().filter(|it| !self.table.was_cut_off(it.contender(), measure))
            {
                worker.start(server);
                worker.wait_until_settled();
                server = worker.server_in_use().unwrap_or(server);
            }
            thread::sleep(Duration::from_millis(fastrand::u64(FAULT_DELAY_MILLIS)));
            let in_use =
                Vec::from_iter(entrants(&self.workers, &self.table, measure).map(Worker::server_in_use));
            if in_use.iter().all(|it| *it == Some(server)) { Ok(server) } else { Err(in_use) }
        })
    }

    /// As when a node boots while the machine in its kubeconfig is off. nodegate has run on the node before.
    fn time_cold_starts(&mut self, repeats: u32) {
        let measure = "Start on an empty kernel, configured server dead";
        let sample = self.workload.sample();
        self.servers[0].black_hole();
        for worker in &mut self.workers {
            for _ in 0..repeats {
                if self.table.was_cut_off(worker.contender(), measure) {
                    break;
                }
                let stopwatch = Stopwatch::start(self.cut_off);
                worker.start(0);
                let serving = worker.station.client.time_until(stopwatch, &sample);
                self.table.add(worker.contender(), measure, Unit::Seconds, serving);
                worker.clear();
            }
        }
        revive(&self.servers[0]);
    }

    fn clear(&mut self) {
        self.workers.iter_mut().for_each(Worker::clear);
    }
}

fn entrants<'a>(
    workers: &'a [Worker<'a>],
    table: &Table,
    measure: &str,
) -> impl Iterator<Item = &'a Worker<'a>> {
    workers.iter().filter(move |worker| !table.was_cut_off(worker.contender(), measure))
}

fn side_by_side<'a, T: Send>(
    workers: impl IntoIterator<Item = &'a Worker<'a>>,
    work: impl Fn(&Station) -> T + Sync,
) -> Vec<(Contender, T)> {
    thread::scope(|scope| {
        let spawn = |worker: &'a Worker<'a>| scope.spawn(|| (worker.contender(), work(&worker.station)));
        let threads: Vec<_> = workers.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("measuring does not panic")).collect()
    })
}

/// With a new process, since the old one could take long to find etcd again.
fn revive(server: &ApiServer) {
    server.kill();
    server.reconnect();
    server.start();
}
