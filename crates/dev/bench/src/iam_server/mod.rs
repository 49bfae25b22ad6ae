//! The `iam-server` part: one credentials server and all its agents, started at once with nothing cached.

mod agents;
mod sts;

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use testbed::iam::{self, Agent, Aws, BASE_ARN, ServerSetUp};
use testbed::{Api, Cluster, Host, Object, scratch_file};

use crate::contender::Contender;
use crate::iam::add_open_namespace;
use crate::options::{Options, Part};
use crate::progress::progress;
use crate::reading::{Reading, percentile};
use crate::table::Table;
use crate::unit::Unit;
use crate::usage::{PeakMemory, cpu_time};
use agents::SimulatedNode;
use sts::Sts;

const NODES: usize = 500;
const PODS_PER_NODE: usize = 30;
/// Each workload has a namespace, a ServiceAccount and a role. No node has two pods of one, so no session is shared.
const WORKLOADS: usize = 300;
/// The agents connect from this many addresses, since a server limits the handshakes from each.
const HOSTS: usize = 10;
/// On each host. That makes 40 requests a second in all.
const ASK_INTERVAL: Duration = Duration::from_millis(250);
/// The default, and a rate that with its burst comes close to the quota.
const RATES: [(&str, u32); 2] = [("`--sts-rate=150`", 150), ("`--sts-rate=400`", 400)];

pub fn cold_start(options: &Options) -> Table {
    let contenders = RATES.map(|(title, _)| Contender::ServerFlag(title));
    let title = format!("A cold start of one server, {NODES} agents and {} pods", NODES * PODS_PER_NODE);
    let mut table = Table::new(title, &contenders);
    let cluster = Cluster::start(1);
    let (aws, sts) = (Aws::start(&cluster), Sts::start(cluster.gateway()));
    let set_up = ServerSetUp::apply(&cluster, &aws, &options.nodegate, "servers");
    let nodes = populate(cluster.api(), &set_up);
    let hosts = Vec::from_iter((0..HOSTS).map(|number| cluster.add_host(&format!("agents-{number}"))));
    let mut server = set_up.server(&cluster.add_node("trusted"));
    server.unset("namespace-restrictions").env("AWS_ENDPOINT_URL_STS", format!("http://{}", sts.address));
    for _ in 0..options.repeats(Part::IamServer) {
        for (contender, (_, rate)) in contenders.into_iter().zip(RATES) {
            progress(format_args!("a cold start at {rate} calls a second"));
            let mut add = |measure: &str, unit, reading| table.add(contender, measure, unit, reading);
            let started = Instant::now();
            server.set("sts-rate", rate).start();
            add("Until the server is ready", Unit::Seconds, started.elapsed().into());
            measure(&mut add, &mut server, &set_up, (&hosts, &nodes), options.cut_off(Part::IamServer));
            let usage = sts.take_usage();
            add("Calls to STS", Unit::Count, usage.calls().into());
            add("Most calls in one second", Unit::Count, usage.peak.into());
            add(&format!("Calls over the quota of {}", sts::QUOTA), Unit::Count, usage.throttled.into());
            server.daemon().stop();
        }
    }
    table.uncompared()
}

fn measure(
    add: &mut impl FnMut(&str, Unit, Reading),
    server: &mut Agent,
    set_up: &ServerSetUp<'_>,
    (hosts, nodes): (&[Host], &[SimulatedNode]),
    cut_off: Duration,
) {
    let (pid, directory) = (server.daemon().pid(), set_up.directory());
    let (memory, cpu_before, started) = (PeakMemory::watch(pid), cpu_time(pid), Instant::now());
    let run = |nodes| {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().expect("start a runtime");
        runtime.block_on(agents::run(nodes, &directory, ASK_INTERVAL, started + cut_off))
    };
    let outcomes = thread::scope(|scope| {
        let shares = hosts.iter().zip(nodes.chunks(NODES / HOSTS));
        let threads =
            Vec::from_iter(shares.map(|(host, nodes)| scope.spawn(move || host.run(|| run(nodes)))));
        Vec::from_iter(threads.into_iter().map(|it| it.join().expect("the agents do not panic")))
    });
    let is_cut_off = outcomes.iter().any(|it| it.unserved > 0);
    add(
        "Until every pod's credentials are cached",
        Unit::Seconds,
        Reading { is_cut_off, ..started.elapsed().into() },
    );
    let waits = Vec::from_iter(outcomes.iter().flat_map(|it| &it.waits).map(|wait| Reading::from(*wait)));
    add("Pods that ask before that", Unit::Count, waits.len().into());
    add("Of those, failures", Unit::Count, outcomes.iter().map(|it| it.failures).sum::<usize>().into());
    for (label, percent) in [("p50", 50), ("p99", 99), ("longest", 100)] {
        add(&format!("Their wait, {label}"), Unit::Seconds, percentile(&waits, percent));
    }
    add("The server's CPU time", Unit::Seconds, (cpu_time(pid) - cpu_before).into());
    add("The server's peak memory", Unit::Bytes, memory.stop().into());
}

/// Creates the workloads, and each node's agent and pods.
fn populate(api: &Api, set_up: &ServerSetUp<'_>) -> Vec<SimulatedNode> {
    let workloads = Vec::from_iter((0..WORKLOADS).map(|number| format!("app-{number}")));
    for name in &workloads {
        add_open_namespace(api, name);
        let metadata = json!({"annotations": {"eks.amazonaws.com/role-arn": format!("{BASE_ARN}{name}")}});
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
        api.create(account.named(name).in_namespace(name));
    }
    let add_node = |number: usize| {
        let name = format!("worker-{number}");
        let add_pod = |index| {
            let workload: &String = &workloads[(number * PODS_PER_NODE + index) % WORKLOADS];
            let pod = iam::pod_object(workload, &format!("{workload}-{number}"), &name, None);
            let mut stored = api.create(pod.with(json!({"spec": {"serviceAccountName": workload}})));
            (
                serde_json::from_value(stored["metadata"].take()).expect("it has a UID"),
                format!("{BASE_ARN}{workload}"),
            )
        };
        let pods = (0..PODS_PER_NODE).map(add_pod).collect();
        SimulatedNode { token_file: scratch_file(&set_up.add_agent_pod(&name)), name, pods }
    };
    thread::scope(|scope| {
        let share = |first| scope.spawn(move || Vec::from_iter((first..NODES).step_by(HOSTS).map(add_node)));
        let threads = Vec::from_iter((0..HOSTS).map(share));
        threads.into_iter().flat_map(|it| it.join().expect("create the pods")).collect()
    })
}
