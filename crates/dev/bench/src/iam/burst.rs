//! Many pods that start at once, each asking for credentials with boto3, which by default tries once for 1 s.

use std::fs::File;
use std::time::Duration;
use std::{env, thread};

use testbed::iam::{self, Aws};
use testbed::{Cluster, Node, Pod, eventually};

use super::pods::NAMESPACE;
use crate::contender::Contender;
use crate::reading::{Reading, percentile};
use crate::table::Table;
use crate::unit::Unit;

const PODS: usize = 50;
const STS_LATENCY: Duration = Duration::from_millis(400);
/// How long after a container starts the kubelet publishes its address.
const STATUS_LAG: Duration = Duration::from_millis(300);
const PUBLISHERS: usize = 5;
/// The pods' program. Starting and ending Python take more CPU than the request, so each process loads first, waits on
/// a file lock until all are released together, and then stays alive.
const CLIENT: &str = "
import boto3, fcntl, signal, sys, time
session = boto3.Session()
session._session.get_component('credential_provider')
print('loaded', flush=True)
fcntl.flock(open(sys.argv[1]), fcntl.LOCK_SH)
started = time.monotonic()
credentials = session.get_credentials()
print('outcome', time.monotonic() - started, credentials.access_key if credentials else 'none', 'end', flush=True)
signal.pause()
";

pub fn measure(table: &mut Table, cluster: &Cluster, aws: &Aws, node: &Node) {
    aws.set_latency(node, STS_LATENCY);
    let path = env::temp_dir().join("start.lock");
    let start_lock = File::create(&path).and_then(|file| file.lock().map(|()| file)).expect("lock a file");
    let pods: Vec<_> = (0..PODS).map(|number| node.add_pod(&format!("{}-{number}", node.name()))).collect();
    let load = |pod: &Pod| {
        let client = pod.start("boto3", aws.command("python3").args(["-c", CLIENT]).arg(&path));
        client.wait_for_log("loaded");
        client
    };
    let clients: Vec<_> = pods.iter().map(load).collect();

    let for_each_pod = |write: &(dyn Fn(&Pod) + Sync)| {
        thread::scope(|scope| {
            for share in pods.chunks(PODS / PUBLISHERS) {
                scope.spawn(|| share.iter().for_each(write));
            }
        });
    };
    let api = cluster.api();
    for_each_pod(&|pod| {
        drop(api.create(iam::pod_object(NAMESPACE, pod.name(), node.name(), Some(pod.name()))))
    });
    drop(start_lock);
    thread::sleep(STATUS_LAG);
    for_each_pod(&|pod| {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/pods/{}/status", pod.name());
        let answer = api.request("PATCH", &path, Some(&iam::running_at(pod)));
        assert!(answer.is_ok_and(|answer| answer.status == 200), "cannot publish an address");
    });

    let outcome = |client: &testbed::Daemon| {
        eventually("boto3 finishes", || match Vec::from_iter(client.log().split_whitespace())[..] {
            [.., "outcome", seconds, key, "end"] => {
                Ok((seconds.parse::<f64>().expect("a time"), key.to_owned()))
            }
            _ => Err(client.log()),
        })
    };
    let (times, keys): (Vec<_>, Vec<_>) = clients.iter().map(outcome).unzip();
    let is_own = |(pod, key): &(&Pod, &String)| {
        *key != "none" && aws.owner(key) == iam::BASE_ARN.to_owned() + pod.name()
    };
    let failures = PODS - pods.iter().zip(&keys).filter(is_own).count();
    let times: Vec<Reading> = times.into_iter().map(Into::into).collect();
    table.add(Contender::Nodegate, &format!("{PODS} pods at once, failures"), Unit::Count, failures);
    table.add(
        Contender::Nodegate,
        &format!("{PODS} pods at once, slowest"),
        Unit::Seconds,
        percentile(&times, 100),
    );
}
