//! The `failover` part: losing one of three API servers. The proxies run at the same time, so all see the same fault.

mod haproxy;
mod rolling;
mod scenario;
mod worker;

use testbed::{ApiServer, Cluster};

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::proxy_node::ProxyNode;
use crate::shape::Shape;
use crate::table::Table;
use crate::workload::Workload;
use scenario::{ENDPOINTS, Fault, SERVERS, Scenario};
use worker::Worker;

const SERVICES: u32 = 200;
const FAULTS: [(&str, Fault); 3] = [
    ("Server killed", ApiServer::kill),
    ("Server black-holed, both directions", ApiServer::black_hole),
    ("Server cut off from etcd", ApiServer::cut_off_from_etcd),
];

pub fn run(options: &Options) -> Table {
    let contenders = options.contenders(&[Contender::Nftables, Contender::Haproxy]);
    let table = Table::new("Losing one of three API servers".to_owned(), &contenders);
    let cluster = Cluster::start(SERVERS);
    let servers = cluster.servers();
    let worker = |(number, contender)| {
        Worker::new(
            ProxyNode::new(&cluster, &format!("node-{number}"), contender, &options.nodegate),
            servers,
        )
    };
    let mut scenario = Scenario {
        servers,
        workers: contenders.into_iter().enumerate().map(worker).collect(),
        workload: Workload::create(&cluster, Shape::plain(SERVICES, ENDPOINTS as u32)),
        table,
        cut_off: options.cut_off(Part::Failover),
    };
    let repeats = options.repeats(Part::Failover);
    for (measure, fault) in FAULTS {
        (0..repeats).for_each(|_| scenario.time_fault(measure, fault));
    }
    scenario.time_cold_starts(repeats);
    scenario.restart_all_under_churn();
    scenario.table
}
