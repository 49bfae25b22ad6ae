//! How long `nodegate doctor` takes on a cluster of Kubernetes' largest supported size.

use std::process::Command;
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};
use testbed::{Cluster, Family, Host, NodeObject, Object};

use crate::comparison::Target;
use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::table::Table;
use crate::unit::Unit;

const NODES: usize = 5000;
const WRITERS: usize = 8;
const SYSTEM: &str = "kube-system";
const CASES: [(&str, &str); 2] = [
    ("With kube-proxy", "example/kube-proxy"),
    ("With nodegate pods whose ports are firewalled", "example/nodegate"),
];

pub fn run(options: &Options) -> Table {
    let mut table =
        Table::new(format!("doctor on {NODES} Nodes, each with a proxy pod"), &[Contender::Nodegate]);
    let cluster = Cluster::start(1);
    // The worst case: every request for a daemon's state hangs.
    let firewalled = cluster.add_host("firewalled");
    firewalled.filter_input("tcp dport 10256 drop");
    let (api, path) = (cluster.api(), format!("/apis/apps/v1/namespaces/{SYSTEM}/daemonsets/kube-proxy"));
    let template = &api.get(&path)["spec"]["template"];
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            let firewalled = &firewalled;
            scope.spawn(move || {
                for number in (writer..NODES).step_by(WRITERS) {
                    api.create(pod(template, api.create(node(number)).name(), firewalled));
                }
            });
        }
    });
    for (measure, image) in CASES {
        let mut daemon_set = api.get(&path);
        daemon_set["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
        daemon_set["spec"]["template"]["spec"]["tolerations"] =
            json!([{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}]);
        api.apply(daemon_set);
        for _ in 0..options.repeats(Part::Doctor) {
            let mut command = Command::new(&options.nodegate);
            command.arg("doctor").env("KUBECONFIG", cluster.admin_kubeconfig());
            let start = Instant::now();
            let output = cluster.gateway().run(|| command.output()).expect("start nodegate");
            table.add(Contender::Nodegate, measure, Unit::Seconds, start.elapsed());
            let page = String::from_utf8_lossy(&output.stdout);
            assert!(
                page.contains("uncovered-node") && page.contains(&format!("{} nodes", NODES / 5)),
                "{output:?}"
            );
            table.add(
                Contender::Nodegate,
                &format!("{measure}: lines of output"),
                Unit::Count,
                page.lines().count(),
            );
        }
        table.set_target(measure, Target::AtMost(10.0));
    }
    table
}

/// A Node as large as a real one, most of which is the list of images. Every fifth Node is tainted.
fn node(number: usize) -> NodeObject {
    let image = |index: usize| {
        let name = format!("registry.example/team/service-{index}");
        let names = [format!("{name}@sha256:{index:064x}"), format!("{name}:v1.2.3")];
        json!({"names": names, "sizeBytes": 123_456_789})
    };
    let condition = |kind: &str| {
        let status = if kind == "Ready" { "True" } else { "False" };
        json!({"type": kind, "status": status, "reason": "Kubelet", "message": "the kubelet says so"})
    };
    let taints = number.is_multiple_of(5).then(|| json!([{"key": "gpu", "effect": "NoSchedule"}]));
    NodeObject::new(&format!("node-{number:04}")).zone(&format!("zone-{}", number % 3)).with(json!({
        "spec": {"taints": taints},
        "status": {
            "conditions": (["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map(condition)),
            "images": Value::from_iter((0..30).map(image)),
        },
    }))
}

fn pod(template: &Value, node: &str, host: &Host) -> Value {
    let ready = json!({"type": "Ready", "status": "True"});
    let pod = template.clone().with(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {"nodeName": node},
        "status": {"phase": "Running", "podIP": host.ip(Family::V4), "conditions": [ready]},
    }));
    pod.named(&format!("proxy-{node}")).in_namespace(SYSTEM).label("controller-revision-hash", "1")
}
