//! Tests of the test bed's isolation and of its control plane, on which every other suite depends.

use std::process::Command;
use std::{fs, process};

use serde_json::json;
use testbed::{
    ApiServer, Authority, Cluster, EndpointSlice, Failure, Family, Program, Service, Target, Traffic,
    eventually, eventually_eq, sealed,
};

#[test]
fn sealed_namespaces_share_no_link_process_or_state_with_the_machine() {
    sealed(|| {
        assert_eq!(process::id(), 1);
        assert_eq!(fs::read_dir("/var/lib").unwrap().count(), 0);
        let links = Command::new("ip").args(["-brief", "link", "show", "up"]).output().unwrap().stdout;
        let links = String::from_utf8(links).unwrap();
        assert!(links.starts_with("lo ") && links.lines().count() == 1, "{links}");
    });
}

#[test]
#[should_panic(expected = "failed in its sealed namespaces")]
fn a_failure_in_sealed_namespaces_fails_the_test() {
    sealed(|| panic!("on purpose"));
}

#[test]
#[should_panic(expected = "outside testbed::sealed")]
fn nothing_starts_outside_sealed_namespaces() {
    Cluster::start(1);
}

#[test]
fn kube_proxy_carries_a_service_and_the_traffic_generator_notices_its_loss() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (near, far) = (cluster.add_node("near"), cluster.add_control_plane_node(&cluster.servers()[0]));
        let (client, server) = (near.add_bridged_pod("client"), far.add_pod("server"));
        let _echo = server.serve(8080);

        let mut proxy = cluster.proxy(&near, Program::KubeProxy);
        proxy.set("mode", "nftables").start().wait_until_synced();
        let rules = near.exec("nft", &["list ruleset"]);
        assert!(rules.contains("table ip kube-proxy") && rules.contains("table ip6 kube-proxy"), "{rules}");

        let web = cluster.api().create(Service::new("web").tcp("http", 80));
        let slice =
            cluster.api().create(EndpointSlice::new(&web, Family::V4, 8080).endpoints([server.endpoint()]));
        eventually("the Service answers", || client.probe_once(web.cluster_targets()[0]));

        let traffic = Traffic::start(&client, web.cluster_targets());
        traffic.let_run(10);
        assert_eq!(traffic.report().failures, []);
        cluster.api().delete(&slice);
        eventually("the generator notices", || traffic.report().failures.pop().ok_or("no failure"));
        assert!(traffic.stop().answers["server"] >= 10);
    });
}

/// An HTTPS server answers a plain request with an error, so even a running server yields a failure.
fn connect_to(cluster: &Cluster, server: &ApiServer) -> Failure {
    let target = Target::tcp(server.address().ip(), server.address().port());
    cluster.gateway().probe_once(target).expect_err("an API server is no echo server")
}

fn status(server: &ApiServer, path: &str) -> u16 {
    server.api().request("GET", path, None).expect("the server answers").status
}

#[test]
fn a_black_holed_api_server_drops_packets_until_it_is_reconnected() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let server = &cluster.servers()[0];
        server.black_hole();
        assert_eq!(connect_to(&cluster, server), Failure::Dropped);
        server.reconnect();
        server.wait_until_ready();
    });
}

#[test]
fn an_api_server_that_is_cut_off_from_etcd_still_answers() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let server = &cluster.servers()[0];
        server.cut_off_from_etcd();
        eventually_eq("the check of etcd fails", 500, || status(server, "/readyz/etcd"));
        assert_eq!(status(server, "/version"), 200);
        server.reconnect();
        server.wait_until_ready();
    });
}

#[test]
fn an_api_server_restarts_with_a_restored_etcd_and_new_settings() {
    sealed(|| {
        let cluster = Cluster::start(2);
        let [first, second] = cluster.servers() else { panic!("two were asked for") };
        let snapshot = cluster.etcd().snapshot();
        first.api().create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "later"}}));
        assert_eq!(status(second, "/api/v1/namespaces/later"), 200);
        first.stop();
        second.kill();
        eventually_eq("its port is closed", Failure::Refused, || connect_to(&cluster, second));

        cluster.etcd().restore(&snapshot);
        second.certify_by(&Authority::new(second.host())).set_flag("profiling", false).start();
        assert_eq!(status(second, "/api/v1/namespaces/later"), 404);
        assert_eq!(status(second, "/debug/pprof/cmdline"), 404);
    });
}

#[test]
fn the_daemonset_controller_makes_pods_with_no_kubelet() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let _controllers = cluster.start_controllers(&["daemonset"]);
        let _nodes = ["left", "right"].map(|name| cluster.add_node(name));
        eventually_eq("kubeadm's DaemonSet has a pod for each node", Some(2), || {
            cluster.api().get("/api/v1/namespaces/kube-system/pods")["items"].as_array().map(Vec::len)
        });
    });
}
