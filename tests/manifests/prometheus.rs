//! The chart's dashboard and Service alerts, in a real Prometheus that scrapes a real proxy under traffic.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::{Value, json};
use testbed::{Cluster, EndpointSlice, Family, Host, Program, Service, eventually_eq, sealed};

use crate::alerts::helm;
use crate::{BINARY, of_kind};

const PORT: u16 = 9090;

/// For each result, the values of its labels, in the order of their names.
fn query(host: &Host, expression: &str) -> BTreeSet<String> {
    let body = String::from_iter(
        ["query=".to_owned()].into_iter().chain(expression.bytes().map(|it| format!("%{it:02x}"))),
    );
    let form = [("Content-Type", "application/x-www-form-urlencoded")];
    let reply = host.http((Ipv4Addr::LOCALHOST, PORT).into(), "POST /api/v1/query", &form, &body);
    let Some(answer) = reply.ok().filter(|it| it.status != 503).map(|it| it.json()) else {
        return BTreeSet::new();
    };
    let results = answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {answer}"));
    let values = |result: &Value| {
        Vec::from_iter(result["metric"].as_object().unwrap().values().flat_map(Value::as_str)).join(" ")
    };
    results.iter().map(values).collect()
}

fn rendered() -> (Value, Value) {
    let objects =
        helm(json!({"style": "in-cluster", "alerts": {"enabled": true}, "dashboard": {"enabled": true}}))
            .objects();
    let map = objects.iter().find(|it| it["metadata"]["labels"]["grafana_dashboard"] == "1").unwrap();
    let dashboard = serde_json::from_str(map["data"]["nodegate-services.json"].as_str().unwrap()).unwrap();
    (of_kind(&objects, "PrometheusRule")["spec"].clone(), dashboard)
}

#[test]
fn the_alerts_and_every_panel_name_what_fails() {
    sealed(|| {
        let (rules, dashboard) = rendered();
        let cluster = Cluster::start(1);
        let (api, node) = (cluster.api(), cluster.add_node("a"));
        let (good, deaf) = (node.add_pod("good"), node.add_pod("deaf"));
        let _server = good.serve(8080);
        let services = [("fine", Some(&good)), ("deaf", Some(&deaf)), ("empty", None)].map(|(name, pod)| {
            let service = api.create(Service::new(name).tcp("http", 80));
            api.create(EndpointSlice::new(&service, Family::V4, 8080).endpoints(pod.map(|it| it.endpoint())));
            service
        });
        let mut proxy = cluster.proxy(&node, Program::Nodegate(BINARY.into()));
        proxy.start().wait_until_synced();

        let folder = tempfile::tempdir().unwrap();
        let target =
            json!({"targets": ["127.0.0.1:10249"], "labels": {"namespace": "kube-system", "node": "a"}});
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{"job_name": "nodegate-proxy", "static_configs": [target]}],
        });
        for (name, content) in [("config.json", config), ("rules.json", rules)] {
            std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        }
        let mut command = Command::new("prometheus");
        command.current_dir(folder.path()).args(["--config.file=config.json", "--storage.tsdb.path=data"]);
        let _prometheus =
            node.start("prometheus", command.arg(format!("--web.listen-address=127.0.0.1:{PORT}")));

        let await_results = |expression: &str, expected: &[&str]| {
            eventually_eq(expression, BTreeSet::from_iter(expected.iter().map(ToString::to_string)), || {
                services.iter().for_each(|service| drop(node.probe(service.cluster_targets()[0])));
                query(&node, expression)
            });
        };
        // An alert is pending for ten minutes. The cases of alerts.yaml show that it fires after that.
        let alerts = ["NodegateServiceEndpointsFail deaf", "NodegateServiceWithoutEndpoints empty"];
        await_results("count by (alertname, service_name) (ALERTS)", &alerts);
        let failing = ["deaf default", "empty default"];
        let expected: [(_, &[_]); 6] = [
            ("Failures by Service", &failing),
            ("Share that fails", &failing),
            ("Failures by cause", &["endpoint_refused", "no_endpoints"]),
            ("Failures by node", &["a"]),
            ("Connections by Service", &["deaf default", "empty default", "fine default"]),
            ("Connections by node", &["a"]),
        ];
        let panels = dashboard["panels"].as_array().unwrap();
        assert_eq!(Vec::from_iter(panels.iter().map(|it| &it["title"])), expected.map(|(title, _)| title));
        let filled = |text: &str| {
            let text = text.replace("$__rate_interval", "1m");
            ["$namespace", "$service", "$node"]
                .iter()
                .fold(text, |text, variable| text.replace(variable, ".*"))
        };
        for (panel, (_, results)) in panels.iter().zip(expected) {
            await_results(&filled(panel["targets"][0]["expr"].as_str().unwrap()), results);
        }
        let choices: [&[_]; 3] = [&["default"], &["deaf", "empty", "fine"], &["a"]];
        for (index, results) in (1..).zip(choices) {
            let definition = dashboard["templating"]["list"][index]["query"].as_str().unwrap();
            let (series, label) =
                definition.strip_prefix("label_values(").unwrap().rsplit_once(", ").unwrap();
            await_results(&format!("count by ({label} ({})", filled(series)), results);
        }
    });
}

#[test]
fn the_agent_has_no_dashboard() {
    helm(json!({"component": "iam", "dashboard": {"enabled": true}}))
        .assert_refused("only the proxy has one");
}
