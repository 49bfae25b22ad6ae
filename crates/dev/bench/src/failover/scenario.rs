//! Putting every proxy on one API server, making that server fail, and timing each proxy's recovery.

use std::thread;
use std::time::Duration;

use testbed::{ApiServer, eventually, eventually_eq};

use super::worker::Worker;
use crate::contender::Contender;
use crate::proxy_node::ProxyNode;
use crate::reading::Stopwatch;
use crate::table::Table;
use crate::unit::Unit;
use crate::workload::Workload;

pub const SERVERS: usize = 3;
pub const ENDPOINTS: usize = 2;
/// The fault comes at a random time in this range after start-up.
/// The range spans a whole health-check period of each proxy.
const FAULT_DELAY_MILLIS: std::ops::Range<u64> = 1000..7000;

pub type Fault = fn(&ApiServer);

/// The API servers, the nodes that use them, and the readings so far.
pub struct Scenario<'a> {
    pub servers: &'a [ApiServer],
    /// One node for each proxy. nodegate's node comes first.
    pub workers: Vec<Worker<'a>>,
    pub workload: Workload,
    pub table: Table,
    pub cut_off: Duration,
}

impl Scenario<'_> {
    pub fn time_fault(&mut self, measure: &str, fault: Fault) {
        let failing = self.start_on_one_server(measure);
        let (change, expectation) = (self.workload.replace_all(0, ENDPOINTS), [self.workload.expectation(0)]);
        let stopwatch = Stopwatch::start(self.cut_off);
        fault(&self.servers[failing]);
        change.write(self.servers[(failing + 1) % SERVERS].api());
        let times = in_parallel(still_measured(&self.workers, &self.table, measure), |proxy_node| {
            proxy_node.client.time_until(stopwatch, &expectation)
        });
        for (contender, time) in times {
            self.table.add(contender, measure, Unit::Seconds, time);
        }
        self.clear();
        restore(&self.servers[failing]);
    }

    /// Starts nodegate as kubeadm configures it, and the peers on the server that nodegate turns out to use.
    /// Then waits for a random time, and returns that server's number.
    pub fn start_on_one_server(&mut self, measure: &str) -> usize {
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
            let in_use = Vec::from_iter(
                still_measured(&self.workers, &self.table, measure).map(Worker::server_in_use),
            );
            if in_use.iter().all(|it| *it == Some(server)) { Ok(server) } else { Err(in_use) }
        })
    }

    /// Times a start while the kubeconfig's server is unreachable, as after a reboot. nodegate has run on the node
    /// before, so its state file lists the other servers.
    pub fn time_cold_starts(&mut self, repeats: u32) {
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
                let serving = worker.proxy_node.client.time_until(stopwatch, &sample);
                self.table.add(worker.contender(), measure, Unit::Seconds, serving);
                worker.clear();
            }
        }
        restore(&self.servers[0]);
    }

    fn clear(&mut self) {
        self.workers.iter_mut().for_each(Worker::clear);
    }
}

/// The nodes whose proxies have not yet timed out on `measure`.
fn still_measured<'a>(
    workers: &'a [Worker<'a>],
    table: &Table,
    measure: &str,
) -> impl Iterator<Item = &'a Worker<'a>> {
    workers.iter().filter(move |worker| !table.was_cut_off(worker.contender(), measure))
}

/// Runs `work` for all the nodes at once, each on its own thread.
pub fn in_parallel<'a, T: Send>(
    workers: impl IntoIterator<Item = &'a Worker<'a>>,
    work: impl Fn(&ProxyNode) -> T + Sync,
) -> Vec<(Contender, T)> {
    thread::scope(|scope| {
        let spawn = |worker: &'a Worker<'a>| scope.spawn(|| (worker.contender(), work(&worker.proxy_node)));
        let threads: Vec<_> = workers.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("measuring does not panic")).collect()
    })
}

/// Brings a failed API server back as a new process, since the old process could take long to reconnect to etcd.
fn restore(server: &ApiServer) {
    server.kill();
    server.reconnect();
    server.start();
}
