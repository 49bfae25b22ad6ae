//! Trouble on the node that must not hold up changes or probes.

use std::io::{BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use testbed::{Family, Proxy, Service, eventually, eventually_eq, ranges, scratch_file};

use crate::fixture::{BINARY, Fixture, with_fixture};

fn assert_changes_flow(fixture: &Fixture) {
    for (index, server) in [(1, "second"), (0, "first")] {
        fixture.set_endpoints(&fixture.web, &fixture.servers[index..=index]);
        fixture.await_answer(&fixture.web, server);
    }
}

fn dropped_lines(fixture: &Fixture) -> f64 {
    let metrics = fixture.node.http_get(([127, 0, 0, 1], Proxy::METRICS_PORT), "/metrics");
    metrics.map_or(0.0, |it| it.series("nodegate_log_lines_dropped_total")[0].1)
}

#[test]
fn a_log_that_is_not_read_loses_lines_and_stops_neither_changes_nor_sigterm() {
    with_fixture(|fixture| {
        let mut command = Command::new(BINARY);
        command.args([
            "proxy",
            "-v=5",
            "--hostname-override=node-1",
            "--conntrack-max-per-core=0",
            "--kubeconfig",
        ]);
        command.arg(fixture.cluster.admin_kubeconfig()).stderr(Stdio::piped());
        let mut proxy = fixture.node.namespace().spawn(&mut command).unwrap();
        let mut log = BufReader::new(proxy.stderr.take().unwrap()).lines();
        // At this verbosity, each load logs all of its rules.
        let overflow_the_log = |dropped_before| {
            eventually("lines are dropped", || {
                fixture.await_answer(&fixture.web, "first");
                fixture.node.exec("nft", &["flush ruleset"]);
                Some(dropped_lines(fixture)).filter(|count| *count > dropped_before).ok_or("not yet")
            })
        };
        overflow_the_log(0.0);
        assert_changes_flow(fixture);
        assert!(log.any(|line| line.unwrap().contains("Dropped log lines")));

        overflow_the_log(dropped_lines(fixture));
        kill_process(Pid::from_child(&proxy), Signal::TERM).unwrap();
        assert!(eventually("the proxy exits", || proxy.try_wait().unwrap().ok_or("it runs")).success());
    });
}

#[test]
fn a_token_file_that_cannot_be_read_to_its_end_stops_neither_changes_nor_probes() {
    with_fixture(|fixture| {
        let mut proxy = fixture.started();
        let folder = proxy.service_account().path().display().to_string();
        // Opening a pipe that has no writer blocks, as a read from a dead disk does.
        fixture.node.exec("sh", &["-c", &format!("mkfifo {folder}/pipe && mv {folder}/pipe {folder}/token")]);
        proxy.daemon().wait_for_log("reading their files does not finish");
        assert_changes_flow(fixture);
        assert_eq!(proxy.health("/readyz"), 200);
        assert!(proxy.stop().success());
    });
}

#[test]
fn a_second_proxy_waits_says_so_and_takes_over_with_fresh_data() {
    with_fixture(|fixture| {
        let (mut first, mut second) = (fixture.started(), fixture.nodegate());
        second.set("healthzBindAddress", "127.0.0.1:10257").set("metricsBindAddress", "127.0.0.1:10258");
        second.set("iptables.masqueradeAll", true).start();
        assert!(fixture.await_event("RivalProxy")["note"].to_string().contains("Another nodegate proxy"));
        let status = |proxy: &Proxy, path| proxy.get(10257, path).map(|reply| reply.status);
        eventually_eq("it is live", Ok(200), || status(&second, "/livez"));
        assert_eq!(status(&second, "/readyz"), Ok(503));
        assert_changes_flow(fixture);
        assert_eq!(first.metric("nodegate_repairs_total"), 0.0);

        let settings_of_first = fixture.node.exec("nft", &["list chain ip nodegate address-policy"]);
        first.kill();
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        eventually_eq("it takes over", Ok(200), || status(&second, "/readyz"));
        fixture.await_answer(&fixture.web, "second");
        assert_ne!(fixture.node.exec("nft", &["list chain ip nodegate address-policy"]), settings_of_first);
    });
}

#[test]
fn another_user_cannot_keep_the_proxy_waiting() {
    with_fixture(|fixture| {
        let _holder = fixture.node.run(|| {
            // This changes only the calling thread, which then ends.
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(1000)).unwrap();
            UnixListener::bind_addr(&SocketAddr::from_abstract_name("nodegate/proxy").unwrap()).unwrap()
        });
        fixture.started().daemon().wait_for_log("a process of user 1000 holds it");
    });
}

#[test]
fn addresses_are_followed_among_thousands_even_when_events_are_lost() {
    with_fixture(|fixture| {
        let spec = Service::new("balanced").tcp("http", 80).families(&[Family::V4]);
        let port = fixture.cluster.api().create(spec.load_balancer([]).external_local()).health_check_port();
        let mut proxy = fixture.nodegate();
        proxy.set("nodePortAddresses", vec![ranges::EXTERNAL.v4.to_string()]).start().wait_until_synced();
        let wanted = ranges::EXTERNAL.nth(7).v4;
        let change = |verb: &str| {
            let others = (0..9000).map(|number| ranges::PODS.nth(20_000 + number).v4);
            let lines = others.chain([wanted]).map(|ip| format!("address {verb} {ip}/32 dev lo\n"));
            fixture.node.exec("ip", &["-batch", &scratch_file(&String::from_iter(lines)).to_string_lossy()]);
        };
        let is_listening = || fixture.node.exec("ss", &["-Hltn"]).contains(&format!("{wanted}:{port}"));
        change("add");
        eventually_eq("the health-check port opens on the new address", true, is_listening);
        change("del");
        eventually_eq("it closes again", false, is_listening);
    });
}
