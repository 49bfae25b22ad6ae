//! Workers whose kubeconfig names one server, as kubeadm's does, while servers crash, drop packets and restart.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use testbed::{
    ApiServer, Canary, Cluster, EndpointSlice, Family, Proxy, Service, Traffic, eventually, eventually_eq,
    sealed,
};

use crate::harness::{
    DATA_AGE, FAILOVERS, proxy_on, state_file, wait_for_discovery, wait_for_probes, wait_until_on,
    wait_until_remembered, worker,
};

fn is_on(proxy: &Proxy, server: &ApiServer) -> bool {
    proxy.metrics().api_server() == Some(server.url())
}

/// How often `proxy` has listed all EndpointSlices, on any server. Revision checks list only one, and are not
/// counted.
fn full_lists(servers: &[ApiServer], proxy: &Proxy) -> usize {
    let requests = servers.iter().flat_map(|server| server.requests_from(proxy.node()));
    requests.filter(|request| request.starts_with("list /apis/discovery.k8s.io/v1/endpointslices?")).count()
}

#[test]
fn workers_spread_fail_over_without_a_relist_and_do_not_stampede_back() {
    sealed(|| {
        let cluster = Cluster::start_with(3, ApiServer::audit);
        let servers = cluster.servers();
        let [first, second, third] = servers else { panic!("three were asked for") };
        // A server's watch cache goes back only to its start, so all servers must be running before the proxies
        // list.
        let mut canary = Canary::new(&cluster);
        // With these names, rendezvous hashing assigns two workers to each server.
        let nodes = [1, 2, 3, 4, 5, 9].map(|number| cluster.add_node(&format!("worker-{number}")));
        let mut proxies: Vec<_> = nodes.iter().map(|node| proxy_on(&cluster, node)).collect();
        for (proxy, node) in proxies.iter_mut().zip(&nodes) {
            wait_for_discovery(proxy.flag("-v=2").start().daemon(), servers);
            wait_until_remembered(node, third.address());
            canary.wait_at(node);
        }
        let in_use =
            |proxies: &[Proxy]| BTreeSet::from_iter(proxies.iter().map(|it| it.metrics().api_server()));
        eventually_eq(
            "every server has workers",
            BTreeSet::from_iter(servers.iter().map(|it| Some(it.url()))),
            || in_use(&proxies),
        );

        let mut fail = |server: &ApiServer, fault: fn(&ApiServer), proxies: &[Proxy]| {
            let own = proxies.iter().filter(|proxy| is_on(proxy, server));
            let own: Vec<_> = own.map(|it| (it, it.metric(FAILOVERS), full_lists(servers, it))).collect();
            assert!(!own.is_empty());
            fault(server);
            canary.update(third.api());
            nodes.iter().for_each(|node| canary.wait_at(node));
            for (proxy, failovers, lists) in own {
                assert!(proxy.metric(FAILOVERS) > failovers && !is_on(proxy, server));
                assert!(lists > 0 && full_lists(servers, proxy) == lists);
                eventually_eq("the data is current", 0.0, || proxy.metric(DATA_AGE));
            }
        };
        fail(first, ApiServer::kill, &proxies);
        fail(second, ApiServer::black_hole, &proxies);

        // Rebalancing starts after a minute at the earliest, so until then only a failover can bring a worker back.
        let failovers = |proxies: &[Proxy]| proxies.iter().map(|it| it.metric(FAILOVERS)).collect::<Vec<_>>();
        let before = failovers(&proxies);
        second.reconnect();
        second.wait_until_ready();
        wait_for_probes(&mut proxies[0], 2);
        let moved = proxies.iter().zip(before.iter().zip(failovers(&proxies)));
        assert_eq!(moved.filter(|(proxy, (before, now))| *before == now && is_on(proxy, second)).count(), 0);

        // Simulates a reboot of the node while its configured server is still down.
        let (node, proxy) = (&nodes[0], &mut proxies[0]);
        proxy.stop();
        node.exec("nft", &["flush ruleset"]);
        second.kill();
        canary.wait_at(proxy.start().node());
        wait_until_on(proxy, &third.url());
        proxy.stop();
        fs::remove_file(state_file(node)).unwrap();
        proxy.start().daemon().wait_for_log("No API server is ready");
    });
}

#[test]
fn restarting_every_server_in_turn_fails_no_connection_and_loses_no_update() {
    sealed(|| {
        let cluster = Cluster::start(3);
        let (mut canary, servers) = (Canary::new(&cluster), cluster.servers());
        let local = cluster.add_control_plane_node(&servers[1]);
        let mut proxies = [worker(&cluster, "worker"), proxy_on(&cluster, &local)];
        for proxy in &mut proxies {
            wait_for_discovery(proxy.start().daemon(), servers);
            canary.wait_at(proxy.node());
        }
        let backend = cluster.add_node("backend");
        let _echo = backend.serve(8080);
        // Each update of the canary deletes the conntrack entries of its UDP flows, which loses a reply that is in
        // flight. So UDP goes to a Service that does not change.
        let steady = cluster.api().create(Service::new("steady").udp("udp", 80));
        cluster.api().create(EndpointSlice::new(&steady, Family::V4, 8080).endpoints([backend.endpoint()]));
        let targets = [canary.service().cluster_targets()[0], steady.cluster_targets()[0]];
        let traffic = proxies.each_ref().map(|it| {
            eventually("the steady Service answers", || it.node().probe_once(targets[1]));
            Traffic::start(it.node(), targets)
        });

        // A later change to the canary would hide a lost one, so each round also adds a Service.
        let mut added = Vec::new();
        for (index, server) in servers.iter().enumerate() {
            let api = servers[(index + 1) % servers.len()].api();
            thread::scope(|scope| {
                let restart = scope.spawn(|| {
                    server.stop();
                    server.start();
                });
                while !restart.is_finished() {
                    canary.update(api);
                    let service = api.create(Service::new(&format!("added-{}", added.len())).tcp("tcp", 80));
                    api.create(
                        EndpointSlice::new(&service, Family::V4, 8080).endpoints([backend.endpoint()]),
                    );
                    added.extend(service.cluster_targets());
                    thread::sleep(Duration::from_millis(200));
                }
            });
        }

        for (proxy, traffic) in proxies.iter_mut().zip(traffic) {
            canary.wait_at(proxy.node());
            for target in &added {
                eventually("every added Service answers", || proxy.node().probe_once(*target));
            }
            let report = traffic.stop();
            assert!(report.answered() > 0 && report.failures.is_empty(), "{report:?}");
            assert!(proxy.metric(FAILOVERS) > 0.0);
            assert_eq!(proxy.daemon().lines_with("may not"), [""; 0], "a starting server denies everything");
        }
    });
}
