//! Discovered addresses that are unreachable or are not API servers, and the state file that saves them.

use std::fs;
use std::time::Instant;

use serde_json::{Value, json};
use testbed::{ApiServer, Canary, Cluster, Family, Host, Node, Proxy, eventually, sealed};

use crate::harness::{
    FRONT_PORT, SERVER_NAME, front_proxy, front_url, proxy_on, state_file, wait_for_probes, wait_until_on,
    wait_until_remembered, worker,
};

/// A cluster in which the test writes the EndpointSlice `default/kubernetes`, as a managed cluster's provider does.
fn managed_cluster() -> Cluster {
    Cluster::start_with(1, |server| server.set_flag("endpoint-reconciler-type", "none").audit())
}

fn advertise(cluster: &Cluster, host: &Host) {
    cluster.api().apply(json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "kubernetes", "namespace": "default"},
        "addressType": "IPv4",
        "ports": [{"name": "https", "port": FRONT_PORT}],
        "endpoints": [{"addresses": [host.ip(Family::V4)]}],
    }));
}

fn wait_until_known(node: &Node, host: &Host) {
    wait_until_remembered(node, (host.ip(Family::V4), FRONT_PORT).into());
}

/// Waits for a period in which the proxy makes at most one request in 5 s. A late ping on a busy machine causes
/// extra requests, so the measurement is repeated.
fn wait_for_idle_period(server: &ApiServer, proxy: &mut Proxy) {
    eventually("an idle node makes one request in 5 s", || {
        wait_for_probes(proxy, 1);
        let (began, before) = (Instant::now(), server.requests_from(proxy.node()).len());
        wait_for_probes(proxy, 2);
        let requests = server.requests_from(proxy.node()).split_off(before);
        let seconds = began.elapsed().as_secs();
        assert!(!requests.is_empty(), "the server does not note requests");
        if requests.len() as u64 * 5 <= seconds { Ok(()) } else { Err((seconds, requests)) }
    });
}

#[test]
fn an_unreachable_address_costs_nothing_and_an_impostor_gets_no_token() {
    sealed(|| {
        let cluster = managed_cluster();
        let (canary, server) = (Canary::new(&cluster), &cluster.servers()[0]);
        let (host, node) = (cluster.add_host("impostor"), cluster.add_node("worker"));
        let counter = format!("ip saddr {} counter drop", node.ip(Family::V4));
        host.filter_input(&counter);
        advertise(&cluster, &host);
        let mut proxy = proxy_on(&cluster, &node);
        canary.wait_at(proxy.flag("-v=2").start().node());
        wait_until_known(&node, &host);
        wait_for_idle_period(server, &mut proxy);
        let has_failed = !proxy.daemon().lines_with("Looking for an API server").is_empty();
        assert!(has_failed || host.exec("nft", &["list ruleset"]).contains("packets 0 "));

        // A kubelet can get such a certificate, for its own IP address, from the cluster's CA.
        host.exec("nft", &["flush ruleset"]);
        let impostor = front_proxy(&cluster, &host, &format!("IP:{}", host.ip(Family::V4)), "h2", "");
        server.kill();
        proxy.daemon().wait_for_log(&format!("not valid for {SERVER_NAME}"));
        impostor.wait_for_log("broke off the handshake");
        assert_eq!(impostor.lines_with("tokens="), [""; 0]);

        // Control case: the same listener does log a token, from a proxy that is configured to use it.
        server.start();
        let mut configured = worker(&cluster, "configured");
        configured.flag(format!("--master={}", front_url(&host))).start();
        impostor.wait_for_log("tokens=1");
        drop((configured, impostor));

        // Control case: with the API servers' name in its certificate, the same address is used.
        let _genuine = front_proxy(&cluster, &host, &format!("DNS:{SERVER_NAME}"), "h2", "");
        let rule = format!("ip saddr {} meta l4proto tcp reject with tcp reset", node.ip(Family::V4));
        server.host().filter_input(&rule);
        wait_until_on(&proxy, &front_url(&host));
    });
}

#[test]
fn a_missing_corrupt_foreign_or_unwritable_state_file_is_only_a_warning() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, server) = (Canary::new(&cluster), &cluster.servers()[0]);
        let node = cluster.add_node("worker");
        let (mut proxy, file) = (proxy_on(&cluster, &node), state_file(&node));
        let mut warns = |proxy: &mut Proxy, warning| {
            canary.update(cluster.api());
            canary.wait_at(proxy.start().node());
            proxy.daemon().wait_for_log(warning);
            let lines = proxy.daemon().lines_with(warning);
            assert!(lines.len() == 1 && lines[0].starts_with('W'), "{lines:#?}");
        };
        warns(&mut proxy, "api-servers.json does not exist yet");
        wait_until_remembered(&node, server.address());
        let good: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        assert_eq!((&good["version"], &good["servers"]), (&json!(1), &json!([server.address()])));

        let other = json!(["198.51.100.7:6443"]);
        for (content, warning) in [
            ("{\"version\": 1, \"serv".to_owned(), "is corrupt"),
            (
                json!({"version": 1, "authorities": ["00"], "servers": other}).to_string(),
                "another certificate authority",
            ),
            (
                json!({"version": 2, "authorities": good["authorities"], "servers": other}).to_string(),
                "format version 2",
            ),
        ] {
            proxy.stop();
            fs::write(&file, content).unwrap();
            warns(&mut proxy, warning);
            wait_until_remembered(&node, server.address());
            assert_eq!(serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap(), good);
        }

        proxy.stop();
        warns(proxy.flag("--state-dir=/proc/nodegate"), "cannot write /proc/nodegate/api-servers.json");
    });
}

#[test]
fn servers_are_saved_once_a_full_state_folder_has_room() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let node = cluster.add_node("worker");
        let folder = node.var_lib().join("nodegate").display().to_string();
        let fill = format!(
            "mkdir {folder} && mount -t tmpfs -o size=4k full {folder} && fallocate -l 4k {folder}/filler"
        );
        node.exec("sh", &["-c", &fill]);
        let mut proxy = proxy_on(&cluster, &node);
        proxy
            .mount(folder.as_ref(), "/var/lib/nodegate")
            .start()
            .daemon()
            .wait_for_log("No space left on device");
        node.exec("rm", &[&format!("{folder}/filler")]);
        wait_until_remembered(&node, cluster.servers()[0].address());
    });
}
