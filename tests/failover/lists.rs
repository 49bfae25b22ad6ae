//! Lists from an API server that is under load.

use serde_json::json;
use testbed::{
    Canary, Cluster, Endpoint, EndpointSlice, Family, Host, Object, Program, Proxy, Service, eventually,
    eventually_eq, ranges, sealed,
};

use crate::harness::{DATA_AGE, front_proxy, front_url, point_at, worker};

fn behind_front(cluster: &Cluster, front: &Host) -> Proxy {
    let mut proxy = worker(cluster, "worker");
    point_at(proxy.flag("--no-api-discovery"), &front_url(front), None);
    proxy
}

fn start_front(cluster: &Cluster, host: &Host, rules: &str) -> testbed::Daemon {
    front_proxy(cluster, host, &format!("IP:{}", host.ip(Family::V4)), "h2", rules)
}

/// The proxy's requests for all Services or all slices.
fn whole_lists(cluster: &Cluster, proxy: &Proxy) -> Vec<String> {
    let mut requests = cluster.servers()[0].requests_from(proxy.node());
    requests
        .retain(|it| it.starts_with("list ") && it.contains("labelSelector") && !it.contains("/namespaces/"));
    requests
}

fn add_unused_slices(cluster: &Cluster, count: usize) {
    let slice = |number| {
        let metadata =
            json!({"namespace": "default", "name": format!("unused-{number}"), "uid": format!("{number}")});
        let object = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4"});
        (format!("/registry/endpointslices/default/unused-{number}"), object)
    };
    cluster.etcd().put(&Vec::from_iter((0..count).map(slice)));
}

#[test]
fn on_a_blank_node_the_api_and_kube_system_answer_before_the_lists_arrive() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, host, node) = (cluster.api(), cluster.add_host("front"), cluster.add_node("worker"));
        let pod = node.add_pod("server");
        let _echo = pod.serve(8080);
        let [kept, gone] = ["kube-dns", "gone"].map(|name| {
            let service = api.create(
                Service::new(name).in_namespace("kube-system").tcp("dns", 53).families(&[Family::V4]),
            );
            api.create(EndpointSlice::new(&service, Family::V4, 8080).endpoints([pod.endpoint()]));
            service
        });
        let mut proxy = cluster.proxy(&node, Program::Nodegate(env!("CARGO_BIN_EXE_nodegate").into()));
        point_at(proxy.flag("--no-api-discovery"), &front_url(&host), None);
        let whole_lists = "/api/v1/services /apis/discovery.k8s.io/v1/endpointslices";
        let front = start_front(
            &cluster,
            &host,
            &format!("http-request return status 429 if {{ path {whole_lists} }}"),
        );
        proxy.start();
        for service in [&kept, &gone] {
            eventually("the Service answers", || node.probe_once(service.cluster_targets()[0]));
        }
        let served = || node.exec("nft", &["list set ip nodegate address-served"]);
        eventually_eq("the API is served", true, || served().contains("default/kubernetes"));
        assert_eq!(proxy.health("/readyz"), 503);

        api.delete(&gone);
        drop(front);
        let _front = start_front(&cluster, &host, "");
        proxy.wait_until_synced();
        eventually_eq("what was deleted meanwhile goes", false, || served().contains("kube-system/gone"));
        assert!(node.probe(kept.cluster_targets()[0]).is_ok());
    });
}

#[test]
fn a_load_that_overlaps_the_first_lists_leaves_nothing_for_a_restart_to_write() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, mut proxy) = (cluster.api(), worker(&cluster, "worker"));
        let endpoint = |number| Endpoint::new("pod", ranges::PODS.nth(number), "elsewhere", "zone");
        for number in 0..300 {
            let service = Service::new(&format!("web-{number}")).tcp("http", 80).families(&[Family::V4]);
            let service = api.create(if number % 7 == 0 { service.affinity(60) } else { service });
            // A Service's slices are far apart in the list, and some Services have none.
            for (prefix, pod) in [("a", number), ("z", 1000 + number)].into_iter().filter(|_| number % 10 > 0)
            {
                let slice =
                    EndpointSlice::new(&service, Family::V4, 8080).named(&format!("{prefix}-{number}"));
                api.create(slice.endpoints([endpoint(pod)]));
            }
        }
        proxy.start().wait_until_synced().restart().daemon().wait_for_log("The rules are in place");
        let line = proxy.daemon().lines_with("The rules are in place").concat();
        assert!(line.contains("steps=0"), "{line}");
    });
}

#[test]
fn a_throttled_page_is_asked_for_again() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (canary, host) = (Canary::new(&cluster), cluster.add_host("front"));
        add_unused_slices(&cluster, 6001);
        // Every fourth request fails, and the list takes four pages.
        let rules = "stick-table type ip size 10 store http_req_cnt
             http-request track-sc0 src if { path_end /endpointslices }
             http-request return status 429 if { path_end /endpointslices } { sc_http_req_cnt(0),mod(4) eq 0 }";
        let (front, mut proxy) = (start_front(&cluster, &host, rules), behind_front(&cluster, &host));
        // Rules of an unknown age need a consistent list, which comes in pages.
        proxy.node().exec("nft", &["add table ip nodegate; add chain ip nodegate services"]);
        canary.wait_at(proxy.start().node());
        front.wait_for_log("/endpointslices 429");
    });
}

#[test]
fn a_restart_lists_from_the_cache_and_no_older_than_the_rules() {
    sealed(|| {
        let cluster = Cluster::start_with(1, |server| server.audit());
        let (mut canary, mut proxy) = (Canary::new(&cluster), worker(&cluster, "worker"));
        proxy.start().wait_until_synced();
        canary.update(cluster.api());
        canary.wait_at(proxy.node());
        let slices = cluster.api().get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices");
        let version =
            |it: &serde_json::Value| it["metadata"]["resourceVersion"].as_str()?.parse::<u64>().ok();
        let in_rules = slices["items"].as_array().into_iter().flatten().filter_map(version).max();
        proxy.restart().wait_until_synced();

        let lists = whole_lists(&cluster, &proxy);
        let version = |request: &String| request.split_once("resourceVersion=")?.1.parse::<u64>().ok();
        assert!(lists.len() == 4 && lists.iter().all(|it| version(it).is_some()), "{lists:#?}");
        assert!(lists.iter().rfind(|it| it.contains("endpointslices")).and_then(version) >= in_rules);
    });
}

#[test]
fn service_cidrs_that_cannot_be_listed_at_a_restart_keep_their_rules() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, host) = (Canary::new(&cluster), cluster.add_host("front"));
        let (front, mut proxy) = (start_front(&cluster, &host, ""), behind_front(&cluster, &host));
        proxy.set("mode", "nftables").start().wait_until_synced().stop();
        let rules = |proxy: &Proxy| proxy.node().exec("nft", &["list chain ip nodegate unallocated"]);
        let before = rules(&proxy);
        assert!(before.contains(&ranges::SERVICES.v4.to_string()), "{before}");

        drop(front);
        let front =
            start_front(&cluster, &host, "http-request return status 429 if { path_end /servicecidrs }");
        canary.update(cluster.api());
        canary.wait_at(proxy.start().wait_until_synced().node());
        assert_eq!(rules(&proxy), before);

        drop(front);
        let _front =
            start_front(&cluster, &host, "http-request return status 404 if { path_end /servicecidrs }");
        proxy.restart().wait_until_synced();
        assert!(!rules(&proxy).contains("drop"), "a cluster without the kind has no ranges");
    });
}

#[test]
fn after_an_outage_of_over_a_minute_the_lists_come_from_the_cache() {
    sealed(|| {
        let cluster = Cluster::start_with(1, |server| server.audit());
        let (mut canary, mut proxy) = (Canary::new(&cluster), worker(&cluster, "worker"));
        let server = &cluster.servers()[0];
        proxy.start().wait_until_synced();
        server.kill();
        eventually("a minute passes", || (proxy.metric(DATA_AGE) > 61.0).then_some(()).ok_or(()));
        server.start();
        canary.update(cluster.api());
        canary.wait_at(proxy.node());
        let lists = whole_lists(&cluster, &proxy);
        let is_from_cache = |it: &String| it.contains("resourceVersion=") && !it.ends_with("Version=0");
        assert!(!lists.is_empty() && lists.iter().all(is_from_cache), "{lists:#?}");
    });
}

#[test]
fn a_proxy_that_starts_with_rules_from_before_an_etcd_restore_follows_the_restored_cluster() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, mut proxy) = (Canary::new(&cluster), worker(&cluster, "worker"));
        let (snapshot, old_port, server) = (cluster.etcd().snapshot(), canary.port(), &cluster.servers()[0]);
        // The rules' version must stay ahead of what the restarted API server writes.
        for _ in 0..300 {
            canary.update(cluster.api());
        }
        canary.wait_at(proxy.start().wait_until_synced().node());
        proxy.kill();
        server.kill();
        cluster.etcd().restore(&snapshot);
        server.start();
        proxy.start().wait_until_synced();
        assert_eq!(canary.port_at(proxy.node()), Ok(old_port));
    });
}
