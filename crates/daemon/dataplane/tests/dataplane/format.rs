//! The tables outlive the process, so their format is pinned here. A change to this snapshot must still take
//! over the earlier tables in place, or comes with a new format version.

use dataplane::{Layout, PodTraffic, Sharing};
use routing::{Ejection, Router, Scheduler, ServiceName};
use serde_json::json;

use crate::kernel::RealKernel;
use crate::objects::{Put, load, pod, pods, service, web};

#[test]
fn format_1() {
    testbed::sealed(|| {
        let mut shop = service(
            "shop",
            json!({
                "clusterIP": "198.19.0.2",
                "ports": [{ "port": 80, "nodePort": 30080 }],
                "externalTrafficPolicy": "Local",
                "loadBalancerSourceRanges": ["203.0.113.0/24"],
                "sessionAffinity": "ClientIP",
            }),
        );
        shop.status =
            serde_json::from_value(json!({ "loadBalancer": { "ingress": [{ "ip": "198.51.100.1" }] } }))
                .unwrap();
        let mut router = Router::default();
        router.put_service(&shop).put_slice(&pods("shop", [3]));
        router
            .put_service(&web("web", "198.19.0.1"))
            .put_slice(&pods("web", 1..=2))
            .put_service(&web("idle", "198.19.0.3"));
        for (name, address) in [("round-robin", "198.19.0.4"), ("source-hash", "198.19.0.5")] {
            let mut scheduled = web(name, address);
            scheduled.metadata.annotations.insert(Scheduler::ANNOTATION.to_owned(), name.to_owned());
            router.put_service(&scheduled).put_slice(&pods(name, 1..=2));
        }
        let ejection = Ejection { client: Some(pod(9)), endpoint: (pod(1), 8080).into() };
        router.set_ejections([(ServiceName::new("test", "web"), vec![ejection])].into());
        let layout = Layout {
            watches_replies: true,
            counts_connections: true,
            pods: PodTraffic::Networks(vec!["198.18.0.0/16".parse().unwrap()]),
            service_networks: vec!["198.19.0.0/16".parse().unwrap()],
            sharing: Sharing::Iptables { keeps_claims: false, is_written: true },
            ..Layout::default()
        };
        let mut kernel = RealKernel::new();
        load(&mut kernel, &mut router, layout);
        let clients = kernel.nft(&["list", "sets", "ip"], "");
        let clients = clients.split("set ").find(|set| set.starts_with("affinity-clients-10 ")).unwrap();
        assert!(clients.contains("size 65535"), "the kernel does not limit a set in use: {clients}");

        // Of each long run of lines that differ only in their numbers, the first will do.
        let text = kernel.transcript.concat();
        let mut lines: Vec<_> =
            text.lines().filter(|line| line.contains(" ip nodegate") && !line.starts_with("flush")).collect();
        let shape = |line: &str| line.replace(|character: char| character.is_ascii_digit(), "");
        lines.dedup_by(|one, other| {
            (one.contains("add rule") || one.contains("same-byte") || one.contains("add map"))
                && shape(one) == shape(other)
        });
        insta::assert_snapshot!(lines.join("\n").replace(" ip nodegate", ""));
    });
}
