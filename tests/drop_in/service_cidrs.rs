//! A ServiceCIDR that covers the API server's address.

use serde_json::json;
use testbed::{Failure, Family, Target, eventually_eq, ranges};

use crate::fixture::{await_backend, with_fixture};

#[test]
fn no_rule_of_ours_cuts_the_proxy_off_from_its_api_server() {
    with_fixture(|fixture| {
        let (api, server) = (fixture.cluster.api(), fixture.cluster.servers()[0].address());
        let (gateway, _echo) =
            (Target::tcp(fixture.cluster.gateway().ip(Family::V4), 7), fixture.cluster.gateway().serve(7));
        let mut proxy = fixture.nodegate();
        proxy.set("mode", "nftables").start().wait_until_synced();
        await_backend(&fixture.node, gateway, "gateway");
        api.create(json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "ServiceCIDR",
            "metadata": {"name": "lan"},
            "spec": {"cidrs": [ranges::LAN.v4.to_string()]},
        }));
        eventually_eq("the range is guarded", Err(Failure::Dropped), || fixture.node.probe_once(gateway));
        // The API server is still reachable: it answers plain HTTP with 400.
        assert_eq!(fixture.node.http_get(server, "/").map(|reply| reply.status), Ok(400));
        proxy.restart();

        // Remove the exemption, as if the API server had moved to this address while no proxy ran.
        proxy.stop();
        fixture
            .node
            .exec("nft", &["flush chain ip nodegate refuse; add rule ip nodegate refuse goto unallocated"]);
        assert_eq!(fixture.node.probe_once(Target::tcp(server.ip(), server.port())), Err(Failure::Dropped));
        proxy.start().wait_until_synced();
        eventually_eq("the range is guarded again", Err(Failure::Dropped), || {
            fixture.node.probe_once(gateway)
        });
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        fixture.await_answer(&fixture.web, "second");
    });
}
