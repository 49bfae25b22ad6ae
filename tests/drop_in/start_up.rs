//! Start-up with a wrong node name, missing privileges or a taken port.

use std::process::Command;

use testbed::{Daemon, Family, Proxy};

use crate::fixture::{BINARY, Fixture, with_fixture};

/// Starts the proxy under a wrong node name, checks that it suggests the right one, and returns its log.
fn log_with_node_name(fixture: &Fixture, name: &str) -> String {
    let mut proxy = fixture.nodegate();
    proxy.flag(format!("--hostname-override={name}")).start().wait_until_synced();
    proxy.daemon().wait_for_log("so pass --hostname-override=node-1;");
    fixture.await_answer(&fixture.web, "first");
    assert_eq!(fixture.await_event("NodeNameMismatch")["type"], "Warning");
    proxy.daemon().log()
}

#[test]
fn a_name_that_no_node_has_is_reported_with_the_right_one() {
    with_fixture(|fixture| assert!(log_with_node_name(fixture, "node").contains("No Node is named node,")));
}

#[test]
fn the_name_of_another_node_is_reported_with_the_right_one() {
    with_fixture(|fixture| {
        let other = fixture.cluster.add_node("node-2");
        assert!(log_with_node_name(fixture, "node-2").contains(&other.ip(Family::V4).to_string()));
    });
}

/// Starts the proxy as in an unprivileged container: with only these capabilities, a read-only `/proc/sys` and no
/// other program.
fn start_unprivileged(fixture: &Fixture, capabilities: &str, flags: &[&str]) -> Daemon {
    let kubeconfig = format!("--kubeconfig={}", fixture.cluster.admin_kubeconfig().display());

    let script = format!(
        "mount --bind -o ro /proc/sys /proc/sys && exec setpriv --bounding-set={capabilities} env PATH= \"$@\""
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &script, "sh", BINARY, "proxy", &kubeconfig]);
    fixture.node.start(
        "nodegate",
        command.args(["--hostname-override=node-1", "--conntrack-max-per-core=0"]).args(flags),
    )
}

#[test]
fn a_missing_net_admin_capability_is_named() {
    with_fixture(|fixture| {
        let mut powerless = start_unprivileged(fixture, "-all", &[]);
        assert_eq!(powerless.wait_for_exit().code(), Some(1));
        assert!(powerless.log().contains("needs the capability CAP_NET_ADMIN"), "{}", powerless.log());
    });
}

#[test]
fn net_admin_alone_is_enough() {
    with_fixture(|fixture| {
        let mut unprivileged = start_unprivileged(fixture, "-all,+net_admin", &[]);
        fixture.await_answer(&fixture.web, "first");
        unprivileged
            .wait_for_log("Cannot set /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait to 3600");
        assert!(unprivileged.stop().success());
    });
}

#[test]
fn after_init_only_an_unprivileged_proxy_has_no_sysctl_left_to_set() {
    with_fixture(|fixture| {
        assert!(fixture.nodegate().flag("--init-only").start().daemon().wait_for_exit().success());
        let prepared = start_unprivileged(fixture, "-all,+net_admin", &["--logging-format=json"]);
        prepared.wait_for_log("The rules are in place");
        crate::fixture::await_backend(
            &fixture.node,
            fixture.web.node_port_targets([[127, 0, 0, 1].into()])[0],
            "first",
        );
        for line in prepared.log().lines() {
            let entry: serde_json::Value = serde_json::from_str(line).unwrap();
            assert!(!entry["msg"].as_str().unwrap().contains("Cannot set"), "{line}");
        }
    });
}

#[test]
fn a_taken_port_is_fatal_with_bind_address_hard_fail() {
    with_fixture(|fixture| {
        let _listener =
            fixture.node.run(|| std::net::TcpListener::bind(("127.0.0.1", Proxy::METRICS_PORT))).unwrap();
        let mut proxy = fixture.nodegate();
        assert_eq!(proxy.set("bindAddressHardFail", true).start().daemon().wait_for_exit().code(), Some(1));
        assert!(proxy.daemon().log().contains("metricsBindAddress"));
    });
}

#[test]
fn a_taken_port_is_retried_by_default() {
    with_fixture(|fixture| {
        let listener =
            fixture.node.run(|| std::net::TcpListener::bind(("127.0.0.1", Proxy::METRICS_PORT))).unwrap();
        let mut proxy = fixture.started();
        drop(listener);
        proxy.daemon().wait_for_log("Listening on 127.0.0.1:10249 now");
        assert_eq!(proxy.get(Proxy::METRICS_PORT, "/healthz").unwrap().body, "ok");
    });
}
