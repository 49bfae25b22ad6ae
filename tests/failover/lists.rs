//! Lists from an API server that is under load.

use serde_json::json;
use testbed::{Canary, Cluster, Family, Host, Proxy, ranges, sealed};

use crate::harness::{front_proxy, front_url, point_at, worker};

fn behind_front(cluster: &Cluster, front: &Host) -> Proxy {
    let mut proxy = worker(cluster, "worker");
    point_at(proxy.flag("--no-api-discovery"), &front_url(front), None);
    proxy
}

fn start_front(cluster: &Cluster, host: &Host, rules: &str) -> testbed::Daemon {
    front_proxy(cluster, host, &format!("IP:{}", host.ip(Family::V4)), "h2", rules)
}

#[test]
fn a_throttled_page_is_asked_for_again() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (canary, host) = (Canary::new(&cluster), cluster.add_host("front"));
        let slice = |number| {
            let metadata = json!({"namespace": "default", "name": format!("slice-{number}"), "uid": format!("{number}")});
            let object = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4"});
            (format!("/registry/endpointslices/default/slice-{number}"), object)
        };
        cluster.etcd().put(&Vec::from_iter((0..6001).map(slice)));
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

        let mut lists = cluster.servers()[0].requests_from(proxy.node());
        lists.retain(|request| request.starts_with("list ") && request.contains("labelSelector"));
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
