//! Outages of all API servers, and a restore of etcd.

use testbed::{
    Canary, Cluster, EndpointSlice, Family, Proxy, Service, eventually, eventually_eq, ranges, sealed,
};

use crate::harness::{DATA_AGE, FAILOVERS, point_at, worker};

fn health_codes(proxy: &Proxy) -> [u16; 3] {
    ["/readyz", "/livez", "/healthz"].map(|route| proxy.health(route))
}

#[test]
fn an_unsynced_proxy_is_not_ready_an_outage_fails_no_probe_and_an_etcd_restore_is_detected() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, server, api) = (Canary::new(&cluster), &cluster.servers()[0], cluster.api());
        let [mut proxy, mut unreachable, mut in_cluster] =
            ["worker", "unreachable", "in-cluster"].map(|it| worker(&cluster, it));
        point_at(&mut unreachable, &format!("https://{}:1", server.address().ip()), None);
        in_cluster.set("clientConnection.kubeconfig", "").start();
        unreachable.start().daemon().wait_for_log("No API server is ready");
        assert_eq!(health_codes(&unreachable)[..2], [503, 200]);
        assert_eq!(unreachable.daemon().lines_with("ClusterIP"), [""; 0]);

        let backend = cluster.add_node("backend");
        let (_echo, snapshot, old_port) = (backend.serve(8080), cluster.etcd().snapshot(), canary.port());
        // Add more revisions than an API server writes at start-up, so that the proxy's revision is ahead of the
        // restored one.
        for _ in 0..100 {
            canary.update(api);
        }
        let later = api.create(Service::new("later").tcp("tcp", 80));
        api.create(EndpointSlice::new(&later, Family::V4, 8080).endpoints([backend.endpoint()]));
        canary.wait_at(proxy.start().wait_until_synced().node());
        assert!(proxy.node().probe(later.cluster_targets()[0]).is_ok());
        eventually_eq("the data is current", 0.0, || proxy.metric(DATA_AGE));

        in_cluster.daemon().wait_for_log("probably the `kubernetes` ClusterIP");
        let hint = in_cluster.daemon().lines_with("ClusterIP").remove(0);
        assert!(
            hint.contains("--api-server") && hint.contains(&ranges::SERVICES.nth(1).v4.to_string()),
            "{hint}"
        );

        server.kill();
        eventually("the data ages", || (proxy.metric(DATA_AGE) > 1.0).then_some(()).ok_or(()));
        assert_eq!((health_codes(&proxy), proxy.metrics().api_server()), ([200; 3], None));
        assert_eq!(canary.port_at(proxy.node()), Ok(canary.port()));

        cluster.etcd().restore(&snapshot);
        server.start();
        eventually_eq("the restored slice is in force", Ok(old_port), || canary.port_at(proxy.node()));
        eventually("the lost Service is gone", || match proxy.node().exec("nft", &["list ruleset"]) {
            rules if rules.contains(&later.cluster_ip(Family::V4).to_string()) => Err(rules),
            _ => Ok(()),
        });
        proxy.daemon().wait_for_log("as after an etcd restore");
        canary.update(api);
        canary.wait_at(proxy.node());
        eventually_eq("the data is current again", 0.0, || proxy.metric(DATA_AGE));
        assert_eq!((health_codes(&proxy), proxy.metric(FAILOVERS)), ([200; 3], 0.0));
        assert_eq!(proxy.daemon().lines_with("may not"), [""; 0], "a starting server denies everything");
    });
}
