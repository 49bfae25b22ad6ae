//! `single-api-server` and `bootstrap-loop`.

use std::net::TcpListener;

use serde_json::json;
use testbed::{Family, Object, eventually_eq};

use crate::harness::{DAEMON_SETS, TestCluster, object, pod_of, with_injected_server};

tests! {
    a_pinned_proxy_is_told_from_one_that_fails_over,
    a_proxy_behind_its_own_service_is_repointed,
    a_server_that_a_webhook_gave_the_pods_is_no_loop,
}

const SINGLE: &str = "single-api-server";
const LOOP: &str = "bootstrap-loop";

fn a_pinned_proxy_is_told_from_one_that_fails_over() {
    let cluster = &TestCluster::start(2);
    let api = cluster.api();
    let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
    eventually_eq("both servers are listed", Some(2), || {
        api.get(slice)["endpoints"].as_array().map(Vec::len)
    });
    let first = cluster.servers()[0].url();
    cluster.audit(&[]).is_quiet(LOOP).has(SINGLE, "warning", &[&first, "one of 2 API servers"]);

    let config = "--config=/var/lib/kube-proxy/config.conf";
    cluster.change_kube_proxy(json!({"command": ["nodegate", "proxy", config]}), json!({}));
    cluster.audit(&[]).is_quiet(SINGLE);
    cluster.change_kube_proxy(
        json!({"command": ["nodegate", "proxy", config, "--no-api-discovery"]}),
        json!({}),
    );
    cluster.find_and_fix(SINGLE, "warning", &[&first]);

    cluster.change_kube_proxy(json!({}), json!({}));
    let original = api.get("/api/v1/namespaces/kube-system/configmaps/kube-proxy");
    let balancer = cluster.add_host("balancer");
    let listener = balancer.run(|| TcpListener::bind((balancer.ip(Family::V4), 6443)).unwrap());
    let endpoint = listener.local_addr().unwrap();
    let kubeadm = format!("apiVersion: kubeadm.k8s.io/v1beta4\ncontrolPlaneEndpoint: {}\n", endpoint.ip());
    let map = object("ConfigMap", "kubeadm-config").with(json!({"data": {"ClusterConfiguration": kubeadm}}));
    let kubeadm = api.create(map.clone());
    cluster.find_and_fix(SINGLE, "warning", &[&first]);

    api.delete(&kubeadm);
    cluster.audit(&[]).is_quiet(SINGLE);
    drop(listener);
    let gone = format!("https://{endpoint}, where nothing answers");
    cluster.audit(&[]).has(SINGLE, "critical", &[&gone]);

    // kubeadm still names the dead balancer.
    let kubeadm = api.create(map);
    cluster.shell(cluster.audit(&[]).fix(SINGLE, "critical", &[&gone]));
    let after = cluster.audit(&[]);
    after.has(SINGLE, "warning", &["one of 2 API servers"]);
    assert!(!after.0.to_string().contains(&endpoint.to_string()), "{:#}", after.0);
    api.delete(&kubeadm);
    api.apply(original);
}

fn a_proxy_behind_its_own_service_is_repointed() {
    let cluster = &TestCluster::shared();
    cluster.put(pod_without_kubeconfig(cluster));
    cluster.find_and_fix(LOOP, "critical", &["No kubeconfig"]);
    let service = cluster.api().get("/api/v1/namespaces/default/services/kubernetes");
    for host in [service["spec"]["clusterIP"].as_str().unwrap(), "kubernetes.default.svc.cluster.local"] {
        let words =
            ["kube-proxy", "--config=/var/lib/kube-proxy/config.conf", &format!("--master=https://{host}")];
        cluster.change_kube_proxy(json!({"command": words}), json!({}));
        cluster.find_and_fix(LOOP, "critical", &[host]);
    }
}

/// Takes the kubeconfig away from kube-proxy, and returns a pod of the new template.
fn pod_without_kubeconfig(cluster: &TestCluster) -> serde_json::Value {
    cluster.change_kube_proxy(json!({"command": ["kube-proxy"]}), json!({}));
    pod_of(&cluster.api().get(&format!("{DAEMON_SETS}/kube-proxy")))
}

fn a_server_that_a_webhook_gave_the_pods_is_no_loop() {
    let cluster = &TestCluster::shared();
    let pod = pod_without_kubeconfig(cluster);
    cluster.audit(&[]).has(LOOP, "warning", &["a webhook may add"]);
    cluster.put(with_injected_server(pod));
    cluster.audit(&[]).is_quiet(LOOP);
}
