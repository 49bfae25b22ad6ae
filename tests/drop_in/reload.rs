//! Changes to the configuration file of a running proxy. Each is a swap of symlinks, as for a ConfigMap.

use testbed::{Family, Proxy, Traffic, eventually_eq};

use crate::fixture::{Fixture, metric, with_fixture};

fn masquerades(fixture: &Fixture) -> bool {
    fixture.client.probe(fixture.web.cluster_targets()[0]).unwrap().source != fixture.client.ip(Family::V4)
}

#[test]
fn a_change_waits_for_a_restart() {
    with_fixture(|fixture| {
        let mut proxy = fixture.started();
        proxy.set("iptables.masqueradeAll", true);
        proxy.daemon().wait_for_log("(iptables.masqueradeAll); it is valid and pending a restart");
        eventually_eq("it is reported", Some(1.0), || metric(&proxy, "nodegate_config_pending_restart"));
        assert!(!masquerades(fixture));

        proxy.set("iptables.masqueradeAll", false);
        eventually_eq("undoing it is noticed", Some(0.0), || {
            metric(&proxy, "nodegate_config_pending_restart")
        });
    });
}

#[test]
fn with_reload_config_a_valid_change_applies_live_and_an_invalid_one_never() {
    with_fixture(|fixture| {
        let mut proxy = fixture.nodegate();
        proxy.flag("--reload-config").start().wait_until_synced();
        let traffic = Traffic::start(&fixture.client, fixture.web.cluster_targets());
        proxy.set("iptables.masqueradeAll", true).set("iptables.masqueradeBit", 7);
        eventually_eq("all is masqueraded", true, || masquerades(fixture));

        proxy.set("iptables.masqueradeBit", 77).set("iptables.masqueradeAll", false);
        proxy.daemon().wait_for_log("invalid, so the old one stays in use");
        eventually_eq("it is reported", Some(1.0), || metric(&proxy, "nodegate_config_invalid"));
        assert!(masquerades(fixture));

        proxy
            .set("mode", "nftables")
            .set("metricsBindAddress", "127.0.0.1:10300")
            .set("iptables.masqueradeBit", 14);
        eventually_eq("the metrics move", Ok(200), || proxy.get(10300, "/configz").map(|reply| reply.status));
        assert!(proxy.get(Proxy::METRICS_PORT, "/metrics").is_err());
        eventually_eq("the other mode's settings apply", false, || masquerades(fixture));

        proxy.set("clientConnection.kubeconfig", "/elsewhere");
        proxy.daemon().wait_for_log("clientConnection.kubeconfig cannot change while running");
        assert_eq!(traffic.stop().failures, []);
    });
}
