//! The chart's PodMonitor and alerts, rendered by the real Helm and evaluated by the real promtool.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Map, Value, json};

use crate::{CHART, HEADER, IMAGE, Outcome, SERVER, of_kind};

const COMPONENTS: [&str; 2] = ["proxy", "iam"];
const NAMESPACE: &str = "kube-system";
const GUIDE: &str = include_str!("../../docs/guides/alerts.md");
const REFERENCE: &str = include_str!("../../docs/reference/monitoring.md");
const PROXY_METRICS: &str = include_str!("../../crates/daemon/proxy/src/metrics.rs");
const IAM_METRICS: &str = include_str!("../../crates/daemon/iam/src/metrics.rs");

pub fn helm(mut values: Value) -> Outcome {
    values["image"] = IMAGE.into();
    values["apiServers"] = json!([SERVER]);
    let mut command = Command::new("helm");
    command.args(["template", CHART, "--kubeconfig=/dev/null", "--values=-", "--namespace", NAMESPACE]);
    Outcome::of(&mut command, values.to_string())
}

/// Runs promtool in a folder that holds `files`.
fn promtool(args: &[&str], files: &[(&str, &Value)]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    Outcome::of(Command::new("promtool").current_dir(folder.path()).args(args), "")
}

/// The rule file of a cluster that has both daemons.
fn rule_file() -> Value {
    let groups = COMPONENTS.map(|component| {
        let objects = helm(json!({"component": component, "alerts": {"enabled": true}})).objects();
        of_kind(&objects, "PrometheusRule")["spec"]["groups"][0].clone()
    });
    json!({"groups": groups})
}

fn rules() -> Vec<Value> {
    let file = rule_file();
    let groups = file["groups"].as_array().unwrap();
    groups.iter().flat_map(|group| group["rules"].as_array().unwrap().clone()).collect()
}

fn labels_of(job: &str, namespace: &str) -> String {
    format!(r#"job="{job}", namespace="{namespace}", node="a""#)
}

/// One case of alerts.yaml.
struct Case {
    alert: String,
    name: String,
    series: Map<String, Value>,
}

impl Case {
    /// `kind` is `fires` or `quiet`.
    fn all(kind: &str) -> Vec<Self> {
        let documents: Vec<Value> =
            yaml::documents(include_str!("alerts.yaml").as_bytes(), "alerts.yaml").unwrap();
        let mut cases = Vec::new();
        for (alert, kinds) in documents[0].as_object().unwrap() {
            for (name, series) in kinds[kind].as_object().unwrap() {
                let series = series.as_object().unwrap().clone();
                cases.push(Self { alert: alert.clone(), name: name.clone(), series });
            }
        }
        cases
    }

    fn own_labels(&self) -> String {
        let job = if self.alert.starts_with("NodegateIAM") { "nodegate-iam" } else { "nodegate-proxy" };
        labels_of(job, NAMESPACE)
    }

    /// A test for promtool, in which the series have `labels`. It expects this alert to fire once or never, and no other
    /// alert to fire at any time.
    fn test(&self, labels: &str, fires: bool) -> Value {
        let mut series = Map::new();
        for component in COMPONENTS {
            let target = labels_of(&format!("nodegate-{component}"), NAMESPACE);
            series.insert(format!("up{{{target}}}"), "1x90".into());
        }
        series.extend(self.series.iter().map(|(name, values)| (name.replace("POD", labels), values.clone())));
        let input =
            Vec::from_iter(series.iter().map(|(name, values)| json!({"series": name, "values": values})));
        let is_of_no_node = self.alert.ends_with("Absent") || self.alert.starts_with("NodegateService");
        let node = if is_of_no_node { "" } else { r#", node="a""# };
        let sample = json!({"labels": format!(r#"{{alertname="{}"{node}}}"#, self.alert), "value": 1});
        // promtool prints the expression of a test that fails, so a comment in it names the case.
        let fired = r#"count by (alertname, node) (max_over_time(ALERTS{alertstate="firing"}[2h]))"#;
        json!({
            "interval": "1m",
            "input_series": input,
            "promql_expr_test": [{
                "expr": format!("{fired} # {}: {}", self.alert, self.name),
                "eval_time": "90m",
                "exp_samples": Vec::from_iter(fires.then_some(sample)),
            }],
        })
    }
}

#[track_caller]
fn assert_pass(tests: impl Iterator<Item = Value>) {
    let file = json!({"rule_files": ["rules.json"], "tests": Vec::from_iter(tests)});
    promtool(&["test", "rules", "tests.json"], &[("rules.json", &rule_file()), ("tests.json", &file)])
        .success();
}

#[test]
fn promtool_accepts_the_rules() {
    let output = promtool(&["check", "rules", "rules.json"], &[("rules.json", &rule_file())]).success();
    assert!(output.contains(&format!("{} rules found", rules().len())), "{output}");
}

#[test]
fn each_alert_fires_once_and_alone() {
    assert_pass(Case::all("fires").iter().map(|case| case.test(&case.own_labels(), true)));
}

#[test]
fn each_alert_stays_quiet_when_little_is_wrong() {
    assert_pass(Case::all("quiet").iter().map(|case| case.test(&case.own_labels(), false)));
}

#[test]
fn no_alert_fires_on_the_series_of_kube_proxy() {
    assert_pass(Case::all("fires").iter().map(|case| case.test(&labels_of("kube-proxy", NAMESPACE), false)));
}

#[test]
fn no_alert_fires_on_a_release_in_another_namespace() {
    let elsewhere = |case: &Case| case.test(&case.own_labels().replace(NAMESPACE, "other"), false);
    assert_pass(Case::all("fires").iter().map(elsewhere));
}

#[test]
fn every_alert_has_cases_of_both_kinds() {
    let alerts = BTreeSet::from_iter(rules().iter().map(|rule| rule["alert"].as_str().unwrap().to_owned()));
    for kind in ["fires", "quiet"] {
        assert_eq!(BTreeSet::from_iter(Case::all(kind).into_iter().map(|case| case.alert)), alerts, "{kind}");
    }
}

#[test]
fn every_alert_links_to_its_own_section_of_the_guide() {
    let rules = rules();
    let links = rules.iter().map(|rule| {
        let (alert, link) = (&rule["alert"], &rule["annotations"]["runbook_url"]);
        (alert.as_str().unwrap(), link.as_str().unwrap().to_owned())
    });
    let headings = GUIDE.lines().filter_map(|line| line.strip_prefix("### "));
    let sections = headings.map(|name| (name, format!("docs/guides/alerts.md#{}", name.to_lowercase())));
    assert_eq!(Vec::from_iter(links), Vec::from_iter(sections));
}

#[test]
fn the_links_can_have_a_base_url() {
    for base in ["https://git.example/main", "https://git.example/main/"] {
        let objects = helm(json!({"alerts": {"enabled": true, "runbookBaseURL": base}})).objects();
        let rule = &of_kind(&objects, "PrometheusRule")["spec"]["groups"][0]["rules"][0];
        let expected = "https://git.example/main/docs/guides/alerts.md#nodegateproxyabsent";
        assert_eq!(rule["annotations"]["runbook_url"], expected);
    }
}

#[test]
fn every_metric_in_a_rule_exists() {
    let is_quoted = |code: &str, name: &str| code.contains(&format!("\"{name}\""));
    for rule in rules() {
        let before_selectors = rule["expr"].as_str().unwrap().rsplit('{').skip(1);
        let names = Vec::from_iter(before_selectors.filter_map(|text| text.rsplit([' ', '(', '\n']).next()));
        assert!(!names.is_empty(), "{rule}");
        for name in names {
            let exists = match name.strip_prefix("kubeproxy_sync_proxy_rules_") {
                Some(rest) => is_quoted(PROXY_METRICS, rest),
                None if name.starts_with("kube2iam_") => {
                    is_quoted(IAM_METRICS, name.trim_end_matches("_count"))
                }
                None => {
                    name == "up" || ['`', '{'].iter().any(|end| REFERENCE.contains(&format!("`{name}{end}")))
                }
            };
            assert!(exists, "{} uses {name}, which no daemon has", rule["alert"]);
        }
    }
}

fn monitored(mut values: Value) -> Outcome {
    values["podMonitor"] = json!({"enabled": true});
    helm(values)
}

/// The labels of each target that the PodMonitor keeps, of a pod at `address` on the node `a`. promtool only relabels the
/// targets, and connects to none.
fn targets(component: &str, address: &str) -> Vec<Value> {
    let args = json!(if component == "proxy" { vec!["--metrics-bind-address=::"] } else { Vec::new() });
    let objects = monitored(json!({"component": component, "args": args})).objects();
    let (monitor, pod) = (&of_kind(&objects, "PodMonitor")["spec"], &of_kind(&objects, "DaemonSet")["spec"]);
    assert_eq!(monitor["selector"], pod["selector"]);
    let endpoint = &monitor["podMetricsEndpoints"][0];
    // With any of these, the operator keeps only the ports that a container declares.
    assert!(["port", "portNumber", "targetPort"].iter().all(|key| endpoint[*key].is_null()), "{endpoint}");
    let relabelings = endpoint["relabelings"].to_string();
    let relabelings =
        relabelings.replace("sourceLabels", "source_labels").replace("targetLabel", "target_label");
    let lists = ["initContainers", "containers"].map(|key| pod["template"]["spec"][key].as_array());
    let discovered = lists.into_iter().flatten().flatten().map(|container| {
        let labels = json!({
            "__meta_kubernetes_pod_container_name": container["name"],
            "__meta_kubernetes_pod_ip": address,
            "__meta_kubernetes_pod_node_name": "a",
        });
        json!({"targets": [address], "labels": labels})
    });
    let config = json!({"scrape_configs": [{
        "job_name": "pods",
        "static_configs": Vec::from_iter(discovered),
        "relabel_configs": serde_json::from_str::<Value>(&relabelings).unwrap(),
    }]});
    let args = ["check", "service-discovery", "--timeout=3s", "config.json", "pods"];
    let found: Vec<Value> =
        serde_json::from_str(&promtool(&args, &[("config.json", &config)]).success()).unwrap();
    let kept = found.iter().map(|target| &target["labels"]).filter(|labels| labels["instance"].is_string());
    kept.map(|labels| json!([labels["__address__"], labels["job"], labels["node"]])).collect()
}

#[test]
fn the_agent_is_one_target_despite_its_init_container() {
    assert_eq!(targets("iam", "203.0.113.7"), [json!(["203.0.113.7:8181", "nodegate-iam", "a"])]);
}

#[test]
fn a_proxy_on_an_ipv6_node_is_a_target() {
    assert_eq!(targets("proxy", "2001:db8::7"), [json!(["[2001:db8::7]:10249", "nodegate-proxy", "a"])]);
}

#[test]
fn the_monitor_scrapes_the_port_that_the_daemon_opens() {
    for (values, port) in [
        (json!({"args": ["--metrics-bind-address=0.0.0.0"]}), 10249),
        (json!({"args": ["--metrics_bind_address=$(HOST_IP):9001"]}), 9001),
        (json!({"args": ["--metrics-bind-address=::", "--metrics-port=9002"]}), 9002),
        (json!({"args": ["--metrics-bind-address=[::]:9003", "--metrics-port=9002"]}), 9003),
        (json!({"config": format!("{HEADER}metricsBindAddress: 0.0.0.0:9004\n")}), 9004),
        (json!({"config": {"metricsBindAddress": "0.0.0.0"}, "args": ["--metrics-port=9002"]}), 10249),
        (json!({"component": "iam", "args": ["--app-port=9005"]}), 8181),
        (json!({"component": "iam", "args": ["--app-port=9005", "--metrics-port=9006"]}), 9006),
    ] {
        let objects = monitored(values.clone()).objects();
        let steps = &of_kind(&objects, "PodMonitor")["spec"]["podMetricsEndpoints"][0]["relabelings"];
        assert_eq!(steps[1]["replacement"], format!("$1:{port}"), "{values}");
    }
}

#[test]
fn the_monitor_refuses_metrics_on_loopback() {
    let (flag, field) =
        ("add --metrics-bind-address=0.0.0.0:10249", "set metricsBindAddress to 0.0.0.0:10249");
    for (values, fix) in [
        (json!({}), flag),
        (json!({"args": ["--metrics-port=9000"]}), flag),
        (json!({"args": ["--metrics-bind-address=127.0.0.2:9000"]}), flag),
        (json!({"args": ["--metrics-bind-address=::1"]}), flag),
        (json!({"config": {"metricsBindAddress": ""}}), field),
        (json!({"config": {"metricsBindAddress": "[::1]:10249"}}), field),
        (json!({"config": HEADER, "args": ["--metrics-bind-address=0.0.0.0"]}), field),
    ] {
        monitored(values)
            .assert_refused(&format!("loopback only, where Prometheus cannot scrape them; {fix}"));
    }
}

#[test]
fn the_monitor_refuses_a_port_that_it_cannot_know() {
    monitored(json!({"component": "iam", "args": ["--metrics-port=$(PORT)"]})).assert_refused("as a number");
}

#[test]
fn a_static_pod_gets_no_object_for_monitoring() {
    for name in ["podMonitor", "alerts", "dashboard"] {
        let mut values = json!({"style": "static-pod"});
        values[name] = json!({"enabled": true});
        helm(values).assert_refused(&format!("turn {name}.enabled off"));
    }
}

#[test]
fn each_object_takes_its_own_labels_and_the_monitor_its_interval() {
    let objects = helm(json!({
        "component": "iam",
        "podMonitor": {"enabled": true, "interval": "15s", "labels": {"release": "a"}},
        "alerts": {"enabled": true, "labels": {"release": "b", "app.kubernetes.io/name": "other"}},
    }))
    .objects();
    for (kind, release) in [("PodMonitor", "a"), ("PrometheusRule", "b")] {
        let labels = &of_kind(&objects, kind)["metadata"]["labels"];
        assert_eq!([&labels["release"], &labels["app.kubernetes.io/name"]], [release, "nodegate"]);
    }
    assert_eq!(of_kind(&objects, "PodMonitor")["spec"]["podMetricsEndpoints"][0]["interval"], "15s");
}

/// Null removes a default, which leaves the values as `helm upgrade --reuse-values` finds them in an older release.
#[test]
fn the_values_may_be_missing() {
    assert_eq!(
        helm(json!({"podMonitor": null, "alerts": null, "dashboard": null})).objects(),
        helm(json!({})).objects()
    );
}

#[test]
fn enabled_is_enough_when_the_other_values_are_missing() {
    let (monitor, alerts) = (
        json!({"enabled": true, "interval": null, "labels": null}),
        json!({"enabled": true, "labels": null, "runbookBaseURL": null}),
    );
    let bare = helm(json!({"component": "iam", "podMonitor": monitor, "alerts": alerts}));
    let usual = monitored(json!({"component": "iam", "alerts": {"enabled": true}}));
    assert_eq!(bare.objects(), usual.objects());
}
