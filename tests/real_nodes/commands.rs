//! Runs the operator's commands against a real cluster.

use serde_json::{Value, json};
use testbed::real::{BUSYBOX, ROLLOUT_TIMEOUT, RealCluster, RealNode};
use testbed::{Daemon, Object, eventually_eq, eventually_within};

/// Starts nodegate. A command that changes nodes does not ask.
pub fn start(cluster: &RealCluster, arguments: &[&str]) -> Daemon {
    let (mut command, name) = (cluster.command("nodegate"), arguments[0]);
    let changes_nodes = ["install", "rollback", "uninstall"].contains(&name);
    command.arg(name).args(["--yes", "--canary-wait=1s"].iter().filter(|_| changes_nodes));
    cluster.gateway().start(name, command.args(&arguments[1..]))
}

/// Waits until the command exits, and returns its output on one line.
#[track_caller]
pub fn finish(mut command: Daemon, expected_code: i32) -> String {
    let status = eventually_within(ROLLOUT_TIMEOUT * 2, "nodegate exits", || {
        command.exit_status().ok_or("still running")
    });
    println!("{}", command.log());
    assert_eq!(status.code(), Some(expected_code));
    Vec::from_iter(command.log().split_whitespace()).join(" ")
}

/// Runs nodegate until it exits, and returns its output on one line.
#[track_caller]
pub fn run(cluster: &RealCluster, arguments: &[&str], expected_code: i32) -> String {
    println!("$ nodegate {}", arguments.join(" "));
    finish(start(cluster, arguments), expected_code)
}

/// Runs the command in `line`, whose output must hold each of `phrases`.
#[track_caller]
pub fn expect(cluster: &RealCluster, line: &str, expected_code: i32, phrases: &[&str]) {
    let output = run(cluster, &Vec::from_iter(line.split(' ')), expected_code);
    phrases.iter().for_each(|phrase| assert!(output.contains(phrase), "no {phrase:?} in the output"));
}

/// The exit status and the report of a command, with `-o json`.
#[track_caller]
pub fn report(cluster: &RealCluster, arguments: &[&str]) -> (i32, Value) {
    let output =
        cluster.gateway().run(|| cluster.command("nodegate").args(arguments).args(["-o", "json"]).output());
    let output = output.expect("run nodegate");
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    println!("$ nodegate {}\n{report}", arguments.join(" "));
    (output.status.code().expect("it exits"), report)
}

/// The IDs of `doctor`'s findings that are more severe than a note.
pub fn findings(cluster: &RealCluster, flags: &[&str]) -> Vec<String> {
    let (_, report) = report(cluster, &[&["doctor"], flags].concat());
    let serious = report["findings"]
        .as_array()
        .expect("it lists findings")
        .iter()
        .filter(|it| it["severity"] != "note");
    serious.map(|it| it["id"].as_str().expect("a finding has an ID").to_owned()).collect()
}

/// The configuration file that a new pod of nodegate's proxy gets.
pub fn config(cluster: &RealCluster) -> String {
    let get = |object: &str, path: &str| {
        cluster.kubectl(&["-n", "kube-system", "get", object, &format!("-o=jsonpath={{{path}}}")])
    };
    get(&format!("configmap/{}", get("ds/nodegate-proxy", "..configMap.name")), r".data.config\.conf")
}

pub fn interrupt(command: &Daemon) {
    let process = rustix::process::Pid::from_raw(command.pid() as i32).expect("it has an ID");
    rustix::process::kill_process(process, rustix::process::Signal::INT).expect("send SIGINT");
}

/// Waits until nothing of a check is left in the cluster.
#[track_caller]
pub fn wait_until_checks_are_gone(cluster: &RealCluster) {
    eventually_eq("the check's objects are gone", "", || {
        cluster.kubectl(&[
            "get",
            "-A",
            "pods,services,endpointslices,jobs",
            "-l=app.kubernetes.io/component=check",
            "-o=name",
        ])
    });
}

/// Runs `test` while the worker is at `maxPods`, and checks that none of its pods was evicted.
pub fn with_full_worker(cluster: &RealCluster, test: impl FnOnce()) {
    wait_until_checks_are_gone(cluster);
    let node = cluster.worker().name();
    let used =
        cluster.kubectl(&["get", "pods", "-A", "-o=name", &format!("--field-selector=spec.nodeName={node}")]);
    let free = RealNode::MAX_PODS - used.lines().count();
    let containers = json!([{"name": "main", "image": BUSYBOX}]);
    let spec = json!({"nodeName": node, "hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": containers});
    for index in 0..free {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": spec}).named(&format!("filler-{index}"));
        cluster.api().create(pod.in_namespace("default").label("app", "filler"));
    }
    let states =
        |pods: Vec<Value>| Vec::from_iter(pods.iter().map(|pod| pod["status"]["containerStatuses"].clone()));
    let before = states(cluster.wait_for_pods("app=filler", free));
    test();
    assert_eq!(states(cluster.pods("app=filler")), before, "a pod was displaced");
    cluster.kubectl(&["delete", "pods", "-l=app=filler"]);
}
