//! A ServiceCIDR that covers what the node cannot do without.

use serde_json::json;
use testbed::{Failure, Family, Target, eventually_eq, ranges};

use crate::site::{await_backend, on_site};

#[test]
fn no_rule_of_ours_cuts_the_proxy_off_from_its_api_server() {
    on_site(|site| {
        let (api, server) = (site.cluster.api(), site.cluster.servers()[0].address());
        let (gateway, _echo) =
            (Target::tcp(site.cluster.gateway().ip(Family::V4), 7), site.cluster.gateway().serve(7));
        let mut proxy = site.nodegate();
        proxy.set("mode", "nftables").start().wait_until_synced();
        await_backend(&site.node, gateway, "gateway");
        api.create(json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "ServiceCIDR",
            "metadata": {"name": "lan"},
            "spec": {"cidrs": [ranges::LAN.v4.to_string()]},
        }));
        eventually_eq("the range is guarded", Err(Failure::TimedOut), || site.node.glance(gateway));
        // Plain HTTP gets the API server's complaint.
        assert_eq!(site.node.http_get(server, "/").map(|reply| reply.status), Ok(400));
        proxy.restart();

        // As if the server had come to this address while no proxy ran.
        proxy.stop();
        site.node
            .exec("nft", &["flush chain ip nodegate refuse; add rule ip nodegate refuse goto unallocated"]);
        assert_eq!(site.node.glance(Target::tcp(server.ip(), server.port())), Err(Failure::TimedOut));
        proxy.start().wait_until_synced();
        eventually_eq("the range is guarded again", Err(Failure::TimedOut), || site.node.glance(gateway));
        site.point(&site.web, &site.servers[1..]);
        site.await_answer(&site.web, "second");
    });
}
