//! The comparison with a real kernel. Only `pods/exec` is stood in for, which tests/real_nodes does for real.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use explain::{Files, Query, Question};
use ops::Execution;
use serde_json::{Value, json};
use testbed::{Cluster, Endpoint, EndpointSlice, Family, Host, Object, Program, Service, ranges, sealed};

use crate::{Answer, NODEGATE, items};

type Exec<'a> = &'a (dyn Fn(&[&str]) -> Result<Execution, String> + Sync);

/// Objects that pass for a running cluster.
struct Staged<'a> {
    objects: &'a (dyn Fn() -> Vec<Value> + Sync),
    exec: Exec<'a>,
}

impl explain::Cluster for Staged<'_> {
    fn each(&self, query: &Query<'_>, take: &mut dyn FnMut(Value)) -> Result<(), String> {
        Files::new((self.objects)(), "default").each(query, take)
    }

    fn exec(&self, _: &str, _: &str, _: &str, command: &[&str]) -> Result<Execution, String> {
        (self.exec)(&command[1..])
    }

    fn namespace(&self) -> &str {
        "default"
    }

    fn is_live(&self) -> bool {
        true
    }
}

impl Staged<'_> {
    fn report(&self) -> Value {
        let question =
            Question { target: "web".parse().unwrap(), node: None, from: None, reads_kernels: true };
        json!(explain::explain(self, &question).unwrap())
    }

    #[track_caller]
    fn finds(&self, state: &str, details: &[&str]) {
        let kernel = self.report()["kernels"][0].take();
        assert_eq!(kernel["state"], state, "{kernel:#}");
        for detail in details {
            assert!(kernel["details"].to_string().contains(detail), "{detail:?} is not in {kernel:#}");
        }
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

fn run_on(node: &Host, arguments: &[&str]) -> Result<Execution, String> {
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
        let staged = Staged { objects: &|| objects.clone(), exec: &|arguments| run_on(&node, arguments) };

        let mut proxy = cluster.proxy(&node, Program::Nodegate(NODEGATE.into()));
        proxy.start().wait_until_synced();
        staged.finds("agrees", &[]);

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
            "have a gap or a repeat",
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
        staged.finds("differs", &differences);
        assert_eq!(node.exec("nft", &["--stateless", "list ruleset"]), before);

        // A difference that the proxy mends while explain waits is none.
        let (proxy, looks) = (std::sync::Mutex::new(proxy), AtomicU8::new(0));
        let exec = |arguments: &[&str]| {
            if looks.fetch_add(1, Ordering::Relaxed) == 1 {
                proxy.lock().unwrap().start().wait_until_synced();
            }
            run_on(&node, arguments)
        };
        Staged { exec: &exec, ..staged }.finds("agrees", &[]);
        assert_eq!(looks.into_inner(), 2);

        let mut command = Command::new(NODEGATE);
        Answer::of(node.run(|| command.args(["on-node", "routes", "web"]).output()).unwrap())
            .is(1, &["web is no frontend"]);
    });
}

fn plain_service(port: u8) -> Value {
    json!({"kind": "Service", "metadata": {"name": "web"}, "spec": {"clusterIP": "198.19.0.9", "ports": [{"port": port}]}})
}

fn answering(output: &str, errors: &str) -> Result<Execution, String> {
    let failure = output.is_empty().then(|| "executable file not found".to_owned());
    Ok(Execution { output: output.into(), errors: errors.into(), failure })
}

#[test]
fn a_node_that_cannot_be_asked_is_not_checked() {
    let node = json!({"kind": "Node"}).named("a");
    let objects = || [nodegate_on(&["a"]), vec![node.clone(), plain_service(80)]].concat();
    for (answer, detail) in [
        (Err("pods/exec is forbidden".to_owned()), "forbidden"),
        (answering("", "error: unrecognized subcommand 'on-node'"), "too old"),
        (answering("", ""), "could not run /usr/local/bin/nodegate: executable file not found"),
        (answering(r#"{"version": 2}"#, ""), "answers in format 2"),
        (answering(r#"{"version": 1, "frontends": [], "faults": []}"#, ""), "not a list of routes"),
    ] {
        Staged { objects: &objects, exec: &|_| answer.clone() }.finds("not-checked", &[detail]);
    }
    let objects = || [nodegate_on(&["b"]), vec![node.clone(), plain_service(80)]].concat();
    Staged { objects: &objects, exec: &|_| unreachable!() }
        .finds("not-checked", &["no nodegate pod is running"]);
}

#[test]
fn routes_that_keep_changing_are_not_called_wrong_and_only_five_nodes_are_asked() {
    let (names, looks) = (["a", "b", "c", "d", "e", "f", "g"], AtomicU8::new(1));
    let objects = || {
        let nodes = names.map(|name| json!({"kind": "Node"}).named(name));
        [nodegate_on(&names), nodes.into(), vec![plain_service(looks.load(Ordering::Relaxed))]].concat()
    };
    let exec = |_: &[&str]| {
        looks.fetch_add(1, Ordering::Relaxed);
        answering(r#"{"version": 1, "frontends": [{}, {}], "faults": []}"#, "")
    };
    let report = Staged { objects: &objects, exec: &exec }.report();
    assert_eq!(Vec::from_iter(items(&report["kernels"]).iter().map(|it| &it["state"])), ["changing"; 5]);
    assert_eq!(report["notChecked"], json!(["The kernels of f and g: name a node with --node"]));
}
