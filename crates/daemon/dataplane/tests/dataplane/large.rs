//! Maps that are too large to list, and are read by key.

use dataplane::{Coverage, Layout, may_hold_more, read_tables, sets};
use netfilter::Family;
use routing::Router;
use serde_json::json;

use crate::kernel::RealKernel;
use crate::objects::{Put, load, pods, service, web};

/// Each Service may have 16,384 endpoints by its tier, so five make the NodePorts' map count as large. The sizes end at,
/// just before and just after the end of a request.
fn router() -> Router {
    let mut router = Router::default();
    for (number, size) in (1..).zip([513, 543, 544, 545, 600]) {
        let name = format!("web-{number}");
        let spec = json!({"clusterIP": format!("198.19.0.{number}"), "ports": [{"port": 80, "nodePort": 30_000 + number}]});
        router.put_service(&service(&name, spec)).put_slice(&pods(&name, 1..=size));
    }
    router
}

#[test]
fn a_restart_that_reads_by_key_writes_nothing() {
    testbed::sealed(|| {
        let mut kernel = RealKernel::new();
        load(&mut kernel, &mut router(), Layout::default());
        assert_eq!(kernel.restart(router(), &Layout::default()), 0);

        let table = sets::table(Family::Ipv4);
        let tells_counts = kernel.connection.element_count(&table, &sets::CLUSTER_IPS).unwrap() == Some(5);
        let found = read_tables(&mut kernel.connection, &Family::ALL, Coverage::Slots).unwrap();
        assert_eq!(may_hold_more(&found), !tells_counts);
    });
}

#[test]
fn an_element_that_reading_by_key_misses_is_suspected_and_a_listing_finds_it() {
    testbed::sealed(|| {
        let (mut kernel, mut reference) = (RealKernel::new(), RealKernel::new());
        let mut dataplane = load(&mut kernel, &mut router(), Layout::default());
        load(&mut reference, &mut router(), Layout::default());
        let element = json!([[{"concat": ["tcp", 30_001, 900]}, {"concat": ["198.18.9.9", 1]}]]);
        let element =
            json!({"family": "ip", "table": "nodegate", "name": "nodeport-endpoints ", "elem": element});
        kernel.nft(&["--json", &json!({"nftables": [{"add": {"element": element}}]}).to_string()], "");

        let mut read = |coverage| read_tables(&mut kernel.connection, &Family::ALL, coverage).unwrap();
        let (by_key, listed) = (read(Coverage::Slots), read(Coverage::Everything));
        assert!(may_hold_more(&by_key) && !may_hold_more(&listed));
        assert!(dataplane.compare(by_key).is_empty());
        let suspects = dataplane.compare(listed);
        dataplane.repair(&mut kernel.connection, &suspects).unwrap();
        kernel.assert_same(&reference);
    });
}

#[test]
fn tables_that_lack_a_tier_get_it_without_leaving_endpoints_out() {
    testbed::sealed(|| {
        let (mut kernel, mut reference) = (RealKernel::new(), RealKernel::new());
        let with_a_smaller_one = || {
            let mut router = router();
            router.put_service(&web("small", "198.19.0.9")).put_slice(&pods("small", 1..=20));
            router
        };
        load(&mut kernel, &mut with_a_smaller_one(), Layout::default());
        load(&mut reference, &mut with_a_smaller_one(), Layout::default());
        kernel.nft(&["flush table ip nodegate; delete set ip nodegate address-over-32"], "");
        kernel.transcript.clear();
        kernel.restart(with_a_smaller_one(), &Layout::default());
        assert!(kernel.transcript[0].contains("address-over-32 { 198.19.0.5 . tcp . 80 }"));
        kernel.assert_same(&reference);
    });
}
