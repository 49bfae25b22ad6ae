//! `top`, `trace` and the counts in `explain`, through `pods/exec`. `day_two` calls this, to save starting a cluster.

use serde_json::{Value, json};
use testbed::real::{BUSYBOX, RealCluster, Workload};
use testbed::{Object, eventually, eventually_eq};

use crate::commands::{expect, report, run, start};

pub fn one_refusing_pod_of_three_is_named(cluster: &RealCluster, workload: &Workload<'_>) {
    // Only this Service is to select the third pod, which is Ready and does not listen.
    let address = workload.add_service("cart");
    cluster.kubectl(&["label", "pods", "-l=app=backend", "role=cart"]);
    cluster.kubectl(&[
        "patch",
        "service",
        "cart",
        "--patch",
        r#"{"spec": {"selector": {"app": null, "role": "cart"}}}"#,
    ]);
    let containers = json!([{"name": "main", "image": BUSYBOX, "command": ["sleep", "infinity"]}]);
    let spec = json!({"nodeName": cluster.worker().name(), "terminationGracePeriodSeconds": 1, "containers": containers});
    let deaf =
        json!({"apiVersion": "v1", "kind": "Pod", "spec": spec}).named("cart-deaf").in_namespace("default");
    let deaf = cluster.api().create(deaf.label("role", "cart"));
    let connections = workload.keep_connecting(address);

    let table = eventually("top sees the refusals from both nodes", || {
        let (_, table) = report(cluster, &["top", "default/cart", "--once"]);
        let is_failing = |row: &Value| row["failuresPerSecond"].as_f64() > Some(0.0);
        // The Service had no endpoints for a moment when it was new.
        let is_settled = table["services"][0]["outcomes"]["no_endpoints"].is_null();
        if is_settled && is_failing(&table["nodes"][0]) && is_failing(&table["nodes"][1]) {
            Ok(table)
        } else {
            Err(table)
        }
    });
    let endpoints = table["endpoints"].as_array().expect("a list");
    assert_eq!([&endpoints[0]["pod"], &endpoints[0]["node"]], ["cart-deaf", "worker-1"]);
    let rates = |name| Vec::from_iter(endpoints.iter().map(|it| it[name].as_f64() > Some(0.0)));
    assert_eq!(
        [rates("connectionsPerSecond"), rates("failuresPerSecond")],
        [[true; 3], [true, false, false]]
    );
    expect(cluster, "top cart --once", 0, &["cart-deaf worker-1", "endpoint refused"]);
    expect(cluster, "top --once", 0, &["on 2 of 2 nodes", "FAIL/S WHY default/cart", "default/web"]);
    expect(
        cluster,
        "top --once --max-nodes=1 -n default",
        0,
        &["on 1 of 2 nodes", "This is a sample", "cart-deaf"],
    );
    expect(cluster, "top --once --as=nobody", 2, &["forbidden"]);
    expect(
        cluster,
        "explain cart",
        1,
        &["connections on control-plane-1 and worker-1:", "endpoint refused", "of pod cart-deaf"],
    );
    expect(cluster, "explain --all -n default", 1, &["1 broken", "of pod cart-deaf"]);

    let line = run(cluster, &["trace", "cart", "--failures", "--count=1", "--node=worker-1"], 0);
    let phrases =
        ["worker-1 default/client-", &format!("> {address}/TCP > cart-deaf ("), "REFUSED by the endpoint"];
    assert!(phrases.iter().all(|phrase| line.contains(phrase)), "{line}");
    let mut trace = start(cluster, &["trace", "cart"]);
    trace.wait_for_log("Tracing default/cart on 2 of 2 nodes");
    trace.wait_for_log(") answered");
    let helpers = || {
        let count = "for pid in $(busybox pidof nodegate); do grep -qszxE 'trace|traffic' /proc/$pid/cmdline && echo; done | wc -l";
        cluster.nodes().each_ref().map(|node| node.shell(count).trim() != "0")
    };
    assert_eq!(helpers(), [true; 2]);
    trace.kill();
    eventually_eq("nothing runs on the nodes", [false; 2], helpers);

    drop(connections);
    cluster.api().delete(&deaf);
    cluster.kubectl(&["delete", "service", "cart"]);
}
