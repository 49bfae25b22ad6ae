//! The `rollout` part: rolling updates of two real pods that have no readiness probe, and so are Ready before they listen.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::Object;
use testbed::real::{BUSYBOX, Mode, NODEGATE, RealCluster, Workload};

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::table::Table;
use crate::unit::Unit;

const UPDATES: usize = 3;
/// About 25 ms of CPU time.
const COMPUTE: &str = "i=0; while [ $i -lt 30000 ]; do i=$((i + 1)); done";
/// The row, the shell script that a pod runs before it listens, and whether the nodes are overloaded, which comes last.
const CASES: [(&str, &str, bool); 3] = [
    ("Pods that listen after 2 s", "sleep 2", false),
    ("Overloaded nodes, and pods that listen at once", "", true),
    ("Overloaded nodes, and pods that compute a little first", COMPUTE, true),
];

pub fn run(options: &Options) -> Table {
    let contenders = options.contenders(&[Contender::Nftables]);
    let mut table =
        Table::new(format!("Failed requests in {UPDATES} rolling updates, for each 1,000"), &contenders);
    for contender in (0..options.repeats(Part::Rollout)).flat_map(|_| &contenders) {
        let cluster = RealCluster::start(&options.nodegate);
        cluster.install_kube_proxy(Mode::Nftables);
        if contender.is_nodegate() {
            cluster.kubectl(&[
                "-n",
                "kube-system",
                "set",
                "image",
                "ds/kube-proxy",
                &format!("*={NODEGATE}"),
            ]);
            cluster.wait_for_rollout("kube-proxy");
        }
        let workload = Workload::start(&cluster);
        cluster.kubectl(&["delete", "daemonset", "backend", "--cascade=foreground"]);
        update(&cluster, 0, "");
        let address = workload.add_service("web");
        for (case, (row, start_up, is_overloaded)) in CASES.into_iter().enumerate() {
            if is_overloaded {
                cluster.api().apply(busy_pods());
                cluster.wait_for_pods("app=busy", 2);
            }
            let connections = workload.keep_connecting(address);
            (1..=UPDATES).for_each(|it| update(&cluster, case * UPDATES + it, start_up));
            let tallies = connections.tallies();
            let failed = tallies.iter().map(|it| it.failures.len()).sum::<usize>();
            let made = tallies.iter().map(|it| it.attempts).sum::<usize>();
            table.add(*contender, row, Unit::Count, (1000.0 * failed as f64 / made as f64).round());
        }
    }
    table.uncompared()
}

fn update(cluster: &RealCluster, revision: usize, start_up: &str) {
    cluster.api().apply(deployment(revision, start_up));
    cluster.kubectl(&["rollout", "status", "deployment/backend", "--timeout=5m"]);
    cluster.wait_for_pods("app=backend", 2);
    // The last pod may not listen yet.
    thread::sleep(Duration::from_secs(2));
}

/// httpd ignores SIGTERM, so an old pod serves until it is killed, and only the new ones fail requests.
fn deployment(revision: usize, start_up: &str) -> Value {
    let script = format!("# {revision}\n{start_up}\nexec httpd -f -p 8080 -h /etc");
    let container = json!({"name": "backend", "image": BUSYBOX, "command": ["sh", "-c", script]});
    workload("Deployment", "backend", container).with(json!({"spec": {"replicas": 2}}))
}

/// Pods that keep every core busy. Their requests give them more weight than kubeadm's kube-proxy or the backends have.
fn busy_pods() -> Value {
    let script = "for _ in 1 2; do while :; do :; done & done; wait";
    let container = json!({
        "name": "busy",
        "image": BUSYBOX,
        "command": ["sh", "-c", script],
        "resources": {"requests": {"cpu": "200m"}},
    });
    workload("DaemonSet", "busy", container)
}

fn workload(kind: &str, name: &str, container: Value) -> Value {
    let pod = json!({"containers": [container], "terminationGracePeriodSeconds": 3, "tolerations": [{"operator": "Exists"}]});
    let labels = json!({"app": name});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": kind, "spec": spec}).named(name).in_namespace("default")
}
