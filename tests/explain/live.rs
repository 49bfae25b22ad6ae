//! The command on a real API server, in a cluster that runs the real kube-proxy.

use std::process::Command;

use serde_json::{Value, json};
use testbed::iam::{add_namespace, pod_object, running_at};
use testbed::{
    Cluster, EndpointSlice, Failure, Family, Node, Object, Program, Service, Target, eventually, ranges,
    sealed,
};

use crate::{Answer, NODEGATE, explain};

pub fn ask(cluster: &Cluster, arguments: &str) -> Answer {
    let mut command = Command::new(NODEGATE);
    command
        .arg("explain")
        .args(arguments.split(' '))
        .env_clear()
        .env("KUBECONFIG", cluster.admin_kubeconfig());
    Answer::of(cluster.gateway().run(|| command.output()).unwrap())
}

/// The output of the real kubectl, with `arguments` split at spaces.
pub fn kubectl(cluster: &Cluster, arguments: &str) -> String {
    let kubeconfig = format!("--kubeconfig={}", cluster.admin_kubeconfig().display());
    let cache = format!("--cache-dir={}", cluster.admin_kubeconfig().with_file_name("cache").display());
    cluster
        .gateway()
        .exec("kubectl", &Vec::from_iter([&*kubeconfig, &cache].into_iter().chain(arguments.split(' '))))
}

#[test]
fn a_cluster_without_nodegate_is_explained() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, node) = (cluster.api(), cluster.add_node("a"));
        let linux = json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}});
        api.apply(node.object().with(linux));
        add_namespace(api, "shop");
        let web = Service::new("web").tcp("http", 80).external_ips([ranges::EXTERNAL.nth(10).v4]);
        let web = api.create(web.spec(json!({"selector": {"app": "web"}})).in_namespace("shop"));
        let server = node.add_pod("web-a");
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        let pod = pod_object("shop", "web-a", "a", None).with(running_at(&server)).with(ready);

        api.create(pod.clone().label("app", "wbe"));
        api.create(EndpointSlice::new(&web, Family::V4, 8080).with(json!({"endpoints": null})));
        ask(&cluster, "shop/web").is(1, &["REJECTED: it has no endpoints", "web-a, which has app=wbe"]);
        api.request("PATCH", "/api/v1/namespaces/shop/pods/web-a", Some(&json!({}).label("app", "web")))
            .unwrap();
        ask(&cluster, "shop/web").is(1, &["in none of its EndpointSlices: web-a"]);
        api.apply(EndpointSlice::new(&web, Family::V4, 8080).endpoints([server.endpoint()]));
        let phrases =
            ["On a (kube-proxy, iptables mode)", "web-a on a", "source kept: the client is in clusterCIDR"];
        ask(&cluster, "web -n shop").is(0, &phrases).lacks("Problems").lacks("Assumed").lacks("Not checked");
        ask(&cluster, "web").is(2, &["there is no Service default/web; did you mean shop/web?"]);
        ask(&cluster, "shop/web --node b").is(2, &["there is no Node b"]);
        ask(&cluster, "kubernetes").is(0, &[&cluster.servers()[0].address().to_string()]);
        api.create(
            Service::new("bare").tcp("http", 6443).external_ips([cluster.servers()[0].address().ip()]),
        );
        ask(&cluster, "bare")
            .is(1, &["has no selector and no EndpointSlice", "kube-proxy does take the address"]);
        api.delete(&Service::new("bare"));

        a_dump_gives_the_same_answer(&cluster);
        what_is_denied_is_not_checked(&cluster, &web);
        let _echo = server.serve(8080);
        iptables_mode_leaves_unserved_addresses_alone(&cluster, &node, &web);
    });
}

fn a_dump_gives_the_same_answer(cluster: &Cluster) {
    let kinds = "services,endpointslices,servicecidrs,nodes,pods,daemonsets,configmaps";
    let dump = kubectl(cluster, &format!("get -A -o yaml {kinds}"));
    assert_eq!(explain(&dump, "shop/web -o json").json(), ask(cluster, "shop/web -o json").json());
}

fn what_is_denied_is_not_checked(cluster: &Cluster, web: &Service) {
    let rbac = |kind| {
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind}).named("dev").in_namespace("shop")
    };
    let allow = |resources: Value| {
        let rule =
            json!({"apiGroups": ["", "discovery.k8s.io"], "resources": resources, "verbs": ["get", "list"]});
        cluster.api().apply(rbac("Role").with(json!({"rules": [rule]})));
    };
    let as_developer = |target: &str, code: i32| {
        eventually("the permissions take effect", || {
            Some(ask(cluster, &format!("{target} --as dev")))
                .filter(|it| it.code == code && it.text.contains("Connections"))
                .ok_or(())
        })
    };
    ask(cluster, "shop/web --as dev").is(2, &["error:", "forbidden"]);
    let subjects =
        json!({"roleRef": {"kind": "Role", "name": "dev"}, "subjects": [{"kind": "User", "name": "dev"}]});
    cluster.api().create(rbac("RoleBinding").with(subjects));
    allow(json!(["services"]));
    as_developer("shop/web", 2)
        .is(2, &["The endpoints of shop/web:", "The pods of shop/web:"])
        .lacks("REJECTED");
    allow(json!(["services", "endpointslices"]));
    let gaps = [
        "Whether another Service has",
        "Which proxy runs",
        "The Nodes: nodes is forbidden",
        "Assumed",
        "web-a on a",
    ];
    as_developer("shop/web", 0).is(0, &gaps);
    ask(cluster, &format!("{}:80 --as dev", web.cluster_ip(Family::V4))).is(2, &["name the Service instead"]);
}

/// tests/services runs kube-proxy in nftables mode, where these are rejected and dropped.
fn iptables_mode_leaves_unserved_addresses_alone(cluster: &Cluster, node: &Node, web: &Service) {
    let (client, gateway) = (node.add_pod("client"), cluster.gateway());
    let mut proxy = cluster.proxy(node, Program::KubeProxy);
    proxy.start().wait_until_synced();
    let ip = web.cluster_ip(Family::V4);
    eventually::<_, Failure>("the Service answers", || client.probe_once(Target::tcp(ip, 80)));
    gateway.exec("ip", &["route", "add", "local", &ranges::SERVICES.v4.to_string(), "dev", "lo"]);
    for target in [Target::tcp(ip, 81), Target::tcp(ranges::SERVICES.nth(200).v4, 80)] {
        let _decoy = gateway.serve_at([target]);
        assert_eq!(client.probe(target).unwrap().backend, gateway.name());
        ask(cluster, &target.address.to_string()).is(1, &["UNTOUCHED", "in iptables mode there is no rule"]);
    }
}
