//! Which server a node prefers, leaves and returns to.

use std::net::UdpSocket;

use testbed::{
    ApiServer, Canary, Cluster, Daemon, Family, Host, Proxy, eventually, eventually_eq, sealed, set_hosts,
};

use crate::harness::{
    DATA_AGE, FRONT_PORT, SERVER_NAME, front_url, point_at, proxy_on, state_file, wait_for_discovery,
    wait_for_probes, wait_until_on, worker,
};

/// A TCP load balancer in front of `server`.
fn balancer(host: &Host, server: &ApiServer) -> Daemon {
    host.haproxy(&format!("listen api\n bind :{FRONT_PORT}\n server api {}", server.address()))
}

#[test]
fn a_control_plane_node_uses_its_own_server_on_any_address_while_it_is_healthy() {
    sealed(|| {
        let cluster = Cluster::start(2);
        let [other, own] = cluster.servers() else { panic!("two were asked for") };
        let (mut canary, node) = (Canary::new(&cluster), cluster.add_control_plane_node(own));
        let (mut proxy, loopback) = (proxy_on(&cluster, &node), "https://127.0.0.1:6443");
        wait_until_on(proxy.start(), &own.url());
        canary.wait_at(&node);

        // Without etcd, the server keeps its watches open but sends no events.
        own.cut_off_from_etcd();
        canary.update(other.api());
        canary.wait_at(&node);
        wait_until_on(&proxy, &other.url());
        own.reconnect();
        wait_until_on(&proxy, &own.url());

        let mut restart_without_state = |url: &str, server_name| {
            proxy.stop();
            let _ = std::fs::remove_file(state_file(&node));
            canary.update(other.api());
            point_at(&mut proxy, url, server_name);
            canary.wait_at(proxy.start().node());
            let is_local = |url: &String| *url == own.url() || url == loopback;
            eventually("it is on its own server", || proxy.metrics().api_server().filter(is_local).ok_or(()));
        };
        // Simulates a load balancer without hairpin support, which drops connections from its own backend's node.
        let host = cluster.add_host("balancer");
        let _balancer = balancer(&host, own);
        let rule = format!("ip saddr {} drop", node.ip(Family::V4));
        host.filter_input(&rule);
        restart_without_state(&front_url(&host), Some(SERVER_NAME));
        // kubeadm's certificates do not name loopback.
        restart_without_state(loopback, None);

        own.set_flag("bind-address", own.address().ip()).restart();
        restart_without_state(loopback, None);

        own.set_flag("bind-address", "127.0.0.1").kill();
        wait_until_on(&proxy, &other.url());
        own.launch();
        wait_until_on(&proxy, loopback);
        canary.update(other.api());
        canary.wait_at(&node);

        // The local server is now ready, but rejects the tokens that the other server accepts.
        own.set_flag("service-account-issuer", "https://other.example").kill();
        own.launch();
        let refusals = "rest_client_requests_total{code=\"401\"";
        eventually("its own server refuses it", || (proxy.metric(refusals) > 0.0).then_some(()).ok_or(()));
        canary.update(other.api());
        canary.wait_at(&node);
    });
}

#[test]
fn a_worker_stays_on_its_load_balancer_and_follows_dns_changes() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, server) = (Canary::new(&cluster), &cluster.servers()[0]);
        let [one, two, silent] = ["one", "two", "silent"].map(|name| cluster.add_host(name));
        silent.filter_input("drop");
        let resolve_to = |hosts: &[&Host]| {
            let line = |host: &&Host| format!("{} kubernetes removed.example\n", host.ip(Family::V4));
            set_hosts(&hosts.iter().map(line).collect::<String>());
        };
        resolve_to(&[&silent, &one]);
        let first_balancer = balancer(&one, server);

        let [mut balanced, mut named, mut stale] =
            ["balanced", "named", "stale"].map(|it| worker(&cluster, it));
        point_at(balanced.flag("-v=2"), &front_url(&one), Some(SERVER_NAME));
        point_at(named.flag("--no-api-discovery"), &format!("https://kubernetes:{FRONT_PORT}"), None);
        point_at(&mut stale, &format!("https://removed.example:{FRONT_PORT}"), None);
        canary.wait_at(named.start().node());
        stale.start().daemon().wait_for_log("kubernetes.default.svc.cluster.local");
        stale.daemon().wait_for_log("set tls-server-name");
        wait_for_discovery(balanced.start().daemon(), cluster.servers());
        wait_for_probes(&mut balanced, 1);
        wait_until_on(&balanced, &front_url(&one));
        assert_eq!(
            balanced.daemon().lines_with(&format!("Moving from the API server {}", front_url(&one))),
            [""; 0]
        );

        let second_balancer = balancer(&two, server);
        resolve_to(&[&two]);
        drop(first_balancer);
        canary.update(cluster.api());
        canary.wait_at(named.node());
        canary.wait_at(balanced.node());
        wait_until_on(&balanced, &server.url());
        let _first_balancer = balancer(&one, server);

        // With no entry in the hosts file, look-ups go to a resolver that never answers.
        let _resolver = named.node().run(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
        resolve_to(&[]);
        drop(second_balancer);
        named.daemon().wait_for_log("cannot resolve the name");
        let _second_balancer = balancer(&two, server);
        canary.update(cluster.api());
        canary.wait_at(named.node());

        wait_until_on(&balanced, &front_url(&one));
    });
}

#[test]
fn listed_servers_serve_the_in_cluster_identity_and_a_lagging_one_rolls_nothing_back() {
    sealed(|| {
        let cluster = Cluster::start(2);
        let [first, second] = cluster.servers() else { panic!("two were asked for") };
        let (mut canary, lone_node) = (Canary::new(&cluster), cluster.add_node("lone"));
        let (mut listed, mut lone) = (worker(&cluster, "listed"), proxy_on(&cluster, &lone_node));
        listed.set("clientConnection.kubeconfig", "").flag(format!(
            "--api-server={},{}",
            first.url(),
            second.url()
        ));
        for proxy in [&mut listed, &mut lone] {
            canary.wait_at(proxy.flag("--no-api-discovery").start().node());
        }
        listed.daemon().wait_for_log("the pod's ServiceAccount");

        let slices =
            "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/canary-ipv4?resourceVersion=0";
        let cached_port = || second.api().get(slices)["ports"][0]["port"].clone();
        let old_port = canary.port();
        eventually_eq("the second server has the slice", old_port, cached_port);
        second.cut_off_from_etcd();
        canary.update(first.api());
        canary.wait_at(listed.node());
        canary.wait_at(&lone_node);
        first.kill();

        let assert_nothing_rolls_back = |proxy: &Proxy| {
            wait_until_on(proxy, &second.url());
            let age = proxy.metric(DATA_AGE);
            eventually("the data ages", || (proxy.metric(DATA_AGE) > age + 2.0).then_some(()).ok_or(()));
            assert_eq!(canary.port_at(proxy.node()), Ok(canary.port()));
            assert_eq!(cached_port(), old_port);
        };
        assert_nothing_rolls_back(&listed);
        listed.stop();
        assert_nothing_rolls_back(listed.start());

        second.reconnect();
        second.wait_until_ready();
        canary.update(second.api());
        canary.wait_at(listed.node());

        assert_eq!(lone.metrics().api_server(), None);
        assert!(!state_file(&lone_node).exists());
    });
}
