//! Real connections through the chains that pick an endpoint, without a cluster.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use dataplane::Layout;
use routing::Router;

use crate::kernel::RealKernel;
use crate::objects::{Put, load, pod, pods, web};

const CLUSTER_IP: &str = "198.19.0.1";

/// Makes every pod address local to the namespace, and returns one listener for all of them.
fn act_as_all_pods(kernel: &RealKernel) -> TcpListener {
    for arguments in [
        "address add 203.0.113.1 dev lo",
        "route add local 198.18.0.0/16 dev lo",
        "route add 198.19.0.0/16 dev lo",
    ] {
        assert!(
            kernel
                .namespace
                .spawn(Command::new("ip").args(arguments.split(' ')))
                .unwrap()
                .wait()
                .unwrap()
                .success()
        );
    }
    kernel.namespace.run(|| TcpListener::bind("0.0.0.0:8080")).unwrap().unwrap()
}

/// Connects to the Service, and returns the pod that was reached.
fn connect(listener: &TcpListener) -> IpAddr {
    let client = TcpStream::connect_timeout(
        &SocketAddr::new(CLUSTER_IP.parse().unwrap(), 80),
        Duration::from_secs(60),
    )
    .unwrap();
    // Close with a reset, so that no port is left in TIME_WAIT.
    rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO)).unwrap();
    listener.accept().unwrap().0.local_addr().unwrap().ip()
}

#[test]
fn every_endpoint_gets_its_share_in_every_tier() {
    testbed::sealed(|| {
        for (count, share) in [(1, 10), (7, 400), (9, 400), (28, 400), (100, 100), (129, 100), (513, 40)] {
            let (mut kernel, mut router) = (RealKernel::new(), Router::default());
            load(
                &mut kernel,
                router.put_service(&web("web", CLUSTER_IP)).put_slice(&pods("web", 1..=count)),
                Layout::default(),
            );
            let (listener, mut hits) = (act_as_all_pods(&kernel), BTreeMap::<_, i32>::new());
            let connect_all = || {
                (0..i32::from(count) * share).for_each(|_| *hits.entry(connect(&listener)).or_default() += 1)
            };
            kernel.namespace.run(connect_all).unwrap();
            assert_eq!(hits.keys().copied().collect::<Vec<_>>(), (1..=count).map(pod).collect::<Vec<_>>());
            // Seven standard deviations.
            assert!(hits.values().all(|hits| (hits - share).abs() <= 7 * share.isqrt()), "{hits:?}");
        }
    });
}

#[test]
fn no_packet_is_dropped_while_the_number_of_endpoints_changes() {
    testbed::sealed(|| {
        let (mut kernel, mut router) = (RealKernel::new(), Router::default());
        router.put_service(&web("web", CLUSTER_IP)).put_slice(&pods("web", [1]));
        let mut dataplane = load(&mut kernel, &mut router, Layout::default());
        let listener = act_as_all_pods(&kernel);
        // TCP would hide a drop by trying again, so count the opening packets before and after our rules.
        let counter = |name, priority| {
            format!(
                "chain {name} {{ type filter hook output priority {priority}; tcp flags == syn counter; }}\n"
            )
        };
        kernel.nft(
            &["-f", "-"],
            &format!("table ip count {{\n{}{}}}", counter("before", -300), counter("after", 300)),
        );

        let connect_all =
            move || (0..20_000).map(|_| connect(&listener)).collect::<std::collections::BTreeSet<_>>();
        let client = kernel.namespace.run(|| std::thread::spawn(connect_all)).unwrap();
        for numbers in [1..2, 2..3, 1..9, 9..10, 1..12, 3..140, 7..8, 1..3].into_iter().cycle() {
            dataplane.apply(&mut kernel, router.put_slice(&pods("web", numbers)).updates()).unwrap();
            kernel.transcript.clear();
            if client.is_finished() {
                break;
            }
        }
        assert!(client.join().unwrap().len() > 100, "the connections did not overlap the changes");
        let listing = kernel.nft(&["list", "table", "ip", "count"], "");
        let counts: Vec<_> = listing
            .lines()
            .filter_map(|line| line.split_once("counter packets "))
            .map(|(_, count)| count)
            .collect();
        assert!(counts.len() == 2 && counts[0] == counts[1], "{listing}");
    });
}
