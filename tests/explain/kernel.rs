//! The comparison with a real kernel. A closure stands in for `pods/exec`; tests/real_nodes uses the real one.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use model::{Access, Error, Execution, Source};
use serde_json::{Value, json};
use testbed::iam::{add_namespace, pod_object};
use testbed::{Cluster, Endpoint, EndpointSlice, Family, Host, Object, Program, Service, ranges, sealed};

use crate::{Answer, NODEGATE, about_web, items, source_of};

/// `run` stands in for `pods/exec`, and gets the arguments after the binary's path.
fn report(source: &Source, run: impl Fn(&[&str]) -> Result<Execution, Error> + Sync) -> Value {
    json!(explain::explain(source, &about_web(None), Some(&|_, _, command| run(&command[1..]))).unwrap())
}

#[track_caller]
fn assert_kernel(report: Value, state: &str, details: &[&str]) {
    let kernel = &report["kernels"][0];
    assert_eq!(kernel["state"], state, "{report:#}");
    for detail in details {
        assert!(kernel["details"].to_string().contains(detail), "{detail:?} is not in {kernel:#}");
    }
}

/// A DaemonSet of nodegate, and its pod on each of `nodes`.
fn nodegate_on(nodes: &[&str]) -> Vec<Value> {
    let spec = json!({"containers": [{"name": "proxy", "command": ["nodegate", "proxy"]}]});
    let pod = |node: &&str| {
        json!({"kind": "Pod", "spec": spec, "status": {"phase": "Running"}})
            .with(json!({"spec": {"nodeName": node}}))
    };
    nodes
        .iter()
        .map(pod)
        .chain([json!({"kind": "DaemonSet", "spec": {"template": {"spec": spec}}})])
        .collect()
}

fn run_on(node: &Host, arguments: &[&str]) -> Result<Execution, Error> {
    let output = node.run(|| Command::new(NODEGATE).args(arguments).output()).unwrap();
    let failure = (!output.status.success()).then(|| output.status.to_string());
    Ok(Execution { output: output.stdout, errors: output.stderr, failure })
}

#[test]
fn a_real_kernel_agrees_until_it_is_tampered_with() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, node) = (cluster.api(), cluster.add_node("a"));
        let ports = Service::new("web").families(&Family::BOTH).tcp("http", 80).udp("dns", 53).affinity(60);
        let web = ports.load_balancer(ranges::EXTERNAL.nth(20)).source_ranges(ranges::LAN).external_local();
        let web = api.create(web);
        let endpoint =
            |n: u32| Endpoint::new("pod", node.pod_cidrs().nth(10 + n), if n < 2 { "a" } else { "b" }, "z");
        let mut objects = nodegate_on(&["a"]);
        objects.extend([web.json().clone(), node.object().json().clone()]);
        for family in Family::BOTH {
            objects.push(
                api.create(EndpointSlice::new(&web, family, 8080).endpoints((0..9).map(endpoint)))
                    .json()
                    .clone(),
            );
        }
        let source = source_of(objects);
        let compare = || report(&source, |arguments| run_on(&node, arguments));

        let mut proxy = cluster.proxy(&node, Program::Nodegate(NODEGATE.into()));
        proxy.start().wait_until_synced();
        assert_kernel(compare(), "agrees", &[]);

        // The proxy would repair it at once.
        proxy.kill();
        let (ip, balancer) = (web.cluster_ip(Family::V4), ranges::EXTERNAL.nth(20).v4);
        for command in [
            testbed::set_endpoint_slot(testbed::Target::tcp(ip, 80), 3, None),
            testbed::set_endpoint_slot(testbed::Target::udp(ip, 53), 9, "198.18.9.9:1".parse().ok()),
            format!("delete element ip nodegate address-over-8 {{ {ip} . udp . 53 }}"),
            format!("delete element ip nodegate address-guarded {{ {balancer} . tcp . 80 }}"),
            format!("delete element ip nodegate address-external-local {{ {balancer} . tcp . 80 }}"),
            format!("delete element ip nodegate address-served {{ {balancer} . udp . 53 }}"),
            format!("delete element ip nodegate cluster-ips {{ {ip} }}"),
            "flush chain ip nodegate services; insert rule ip nodegate address-pick drop".to_owned(),
            "delete table ip6 nodegate".to_owned(),
        ] {
            node.exec("nft", &["--json", &command]);
        }
        let before = node.exec("nft", &["--stateless", "list ruleset"]);
        let differences = [
            &format!("{ip}:80/TCP: lacks the endpoint 198.18.1."),
            "have a gap",
            "does not have two rules for each endpoint",
            &format!("{ip}:53/UDP: has the extra endpoint 198.18.9.9:1"),
            "missing from address-over-8",
            "the check of source ranges is off, not on",
            "the external policy is none, not Local",
            &format!("{balancer}:53/UDP: the action is none, not forward"),
            &format!("other ports of {ip}: the action is none, not reject"),
            "chain services is not as the proxy writes it",
            "chain address-pick is not",
            "there is no table ip6 nodegate",
        ];
        assert_kernel(compare(), "differs", &differences);
        assert_eq!(node.exec("nft", &["--stateless", "list ruleset"]), before);

        // A difference does not count if the proxy repairs it while explain waits.
        let (proxy, attempts) = (std::sync::Mutex::new(proxy), AtomicU8::new(0));
        let exec = |arguments: &[&str]| {
            if arguments[1] == "routes" && attempts.fetch_add(1, Ordering::Relaxed) == 1 {
                proxy.lock().unwrap().start().wait_until_synced();
            }
            run_on(&node, arguments)
        };
        assert_kernel(report(&source, exec), "agrees", &[]);
        assert_eq!(attempts.into_inner(), 2);

        let mut command = Command::new(NODEGATE);
        Answer::of(node.run(|| command.args(["on-node", "routes", "web"]).output()).unwrap())
            .is(1, &["web is no frontend"]);
    });
}

fn answering(output: &str, errors: &str) -> Result<Execution, Error> {
    let failure = output.is_empty().then(|| "executable file not found".to_owned());
    Ok(Execution { output: output.into(), errors: errors.into(), failure })
}

/// The Service `web` without endpoints, these nodes, and nodegate's pods on `with_pod`.
fn cluster_of(nodes: &[&str], with_pod: &[&str]) -> Source {
    let web =
        json!({"kind": "Service", "spec": {"clusterIP": "198.19.0.9", "ports": [{"port": 80}]}}).named("web");
    let slice =
        json!({"kind": "EndpointSlice", "addressType": "IPv4"}).label("kubernetes.io/service-name", "web");
    let nodes = nodes.iter().map(|name| json!({"kind": "Node"}).named(name));
    source_of(nodes.chain(nodegate_on(with_pod)).chain([web, slice]))
}

#[track_caller]
fn is_not_checked(answer: Result<Execution, Error>, detail: &str) {
    assert_kernel(report(&cluster_of(&["a"], &["a"]), |_| answer.clone()), "not-checked", &[detail]);
}

cases! {
    a_denied_exec_is_not_checked:
        is_not_checked(Err(Error::Status { code: 403, message: "pods/exec is forbidden".into() }), "forbidden");
    a_release_without_the_command_is_not_checked:
        is_not_checked(answering("", "error: unrecognized subcommand 'on-node'"), "too old");
    an_image_without_the_binary_is_not_checked:
        is_not_checked(answering("", ""), "could not run /usr/local/bin/nodegate: executable file not found");
    another_format_is_not_checked: is_not_checked(answering(r#"{"version": 2}"#, ""), "answers in format 2");
    an_incomplete_answer_is_not_checked:
        is_not_checked(answering(r#"{"version": 1, "frontends": [], "faults": []}"#, ""), "not a list of routes");
    a_node_without_a_pod_is_not_checked: assert_kernel(
        report(&cluster_of(&["a"], &["b"]), |_| unreachable!()), "not-checked", &["no nodegate pod is running"]
    );
}

const NO_ROUTES: &str = r#"{"version": 1, "frontends": [{}, {}], "faults": []}"#;

#[test]
fn only_five_nodes_are_asked() {
    let names = ["a", "b", "c", "d", "e", "f", "g"];
    let report = report(&cluster_of(&names, &names), |_| answering(NO_ROUTES, ""));
    assert_eq!(Vec::from_iter(items(&report["kernels"]).iter().map(|it| &it["state"])), ["differs"; 5]);
    assert_eq!(
        report["notChecked"][0],
        "The kernels of f and g: name a node with --node, or pass --all-nodes"
    );
}

#[test]
fn routes_that_keep_changing_are_not_called_wrong() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, _node) = (cluster.api(), cluster.add_node("a"));
        let spec = json!({"containers": [{"name": "proxy", "image": "nodegate", "args": ["proxy"]}]});
        let spec = spec.with(json!({"tolerations": [{"operator": "Exists"}]}));
        let template = json!({"metadata": {"labels": {"app": "proxy"}}, "spec": spec});
        let daemon_set = json!({"selector": {"matchLabels": {"app": "proxy"}}, "template": template});
        let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": daemon_set});
        add_namespace(api, "proxies");
        api.create(daemon_set.named("proxy").in_namespace("proxies"));
        api.create(
            pod_object("proxies", "proxy", "a", None)
                .with(json!({"spec": spec, "status": {"phase": "Running"}})),
        );
        api.create(Service::new("web").tcp("http", 80));

        let port = AtomicU8::new(81);
        let change_port = |_: &[&str]| {
            let patch = json!({"spec": {"ports": [{"port": port.fetch_add(1, Ordering::Relaxed)}]}});
            api.request("PATCH", "/api/v1/namespaces/default/services/web", Some(&patch)).unwrap();
            answering(NO_ROUTES, "")
        };
        let access = Access { kubeconfig: Some(cluster.admin_kubeconfig().into()), ..Access::default() };
        let report =
            cluster.gateway().run(|| report(&Source::Cluster(access.connect().unwrap()), change_port));
        assert_kernel(report, "changing", &[]);
    });
}

#[test]
fn an_endpoint_that_refuses_on_a_node_is_named_with_its_pod() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, node) = (cluster.api(), cluster.add_node("a"));
        let (web, deaf) = (api.create(Service::new("web").tcp("http", 80)), node.add_pod("deaf"));
        let slice = api.create(EndpointSlice::new(&web, Family::V4, 8080).endpoints([deaf.endpoint()]));
        let mut objects = nodegate_on(&["a"]);
        objects.extend([web.json().clone(), slice.json().clone(), node.object().json().clone()]);
        let source = source_of(objects);
        let problems = || report(&source, |arguments| run_on(&node, arguments))["problems"].to_string();
        let mut proxy = cluster.proxy(&node, Program::Nodegate(NODEGATE.into()));
        proxy.start().wait_until_synced();
        assert!(!problems().contains("endpoint-suspect"));

        assert_eq!(node.probe(web.cluster_targets()[0]), Err(testbed::Failure::Refused));
        let message = format!(
            "Endpoint {}:8080 of pod deaf on a refuses connections. Through a, that has hit 1 connection.",
            deaf.ip(Family::V4)
        );
        testbed::eventually("explain names the pod", || {
            Some(problems()).filter(|it| it.contains(&message)).ok_or_else(problems)
        });
        testbed::eventually_eq(
            "explain has the counts",
            json!([["a"], {"forwarded": 1, "endpoint_refused": 1}]),
            || {
                let group = report(&source, |arguments| run_on(&node, arguments))["groups"][0].take();
                json!([group["countedOn"], group["frontends"][0]["connections"]["total"]])
            },
        );
    });
}
