//! Outages of the API server, and the routine renewal of watches.

use serde_json::json;
use testbed::iam::CREDENTIALS;
use testbed::{eventually, eventually_eq};

use crate::api_proxy::{ApiProxy, Mode};
use crate::fixture::{Fixture, Shared, WAIT, get, role};

tests! {
    running_pods_keep_their_roles_through_an_outage_and_a_restart_in_it,
    running_pods_keep_their_roles_while_etcd_is_unreachable,
    max_staleness_limits_service_during_an_outage,
    renewing_the_watch_lists_no_pods,
}

const REGION: &str = "/latest/meta-data/placement/region";

fn wait_until_stale(fixture: &Fixture) {
    eventually_eq("the data ages", true, || fixture.metric("nodegate_api_data_age_seconds") > 1.0);
}

fn running_pods_keep_their_roles_through_an_outage_and_a_restart_in_it(fixture: &mut Fixture) {
    let api_proxy = ApiProxy::new(fixture);
    let [steady, leaving, replaced] =
        [fixture.bridged_pod("steady"), fixture.pod("leaving"), fixture.pod("replaced")];
    fixture.change("DELETE", "/pods/leaving", json!({"gracePeriodSeconds": 600}));
    fixture.allow(r#"["*"]"#);
    fixture.agent.unset("namespace-restrictions").set(WAIT, "1s").start();
    fixture.wait_until_saved("replaced");

    api_proxy.set(Mode::Closed);
    let successor = fixture.node.replace_pod(&replaced, "successor");
    for is_restarted in [false, true] {
        if is_restarted {
            fixture.agent.unset("node").launch();
            fixture.unready_with("have not been listed");
        }
        wait_until_stale(fixture);
        assert_eq!(
            [&steady, &leaving, &successor].map(|pod| fixture.role_of(pod)),
            [role("steady"), role("leaving"), Err(503)]
        );
        assert_eq!(get(&steady, REGION).body, "eu-west-2");
    }
    fixture.publish(&successor);
    api_proxy.set(Mode::Expired);
    eventually_eq("the new pod is served", role("successor"), || fixture.role_of(&successor));
    fixture.wait_until_ready();
}

/// The shared cluster must keep its etcd, so this test starts a cluster of its own.
fn running_pods_keep_their_roles_while_etcd_is_unreachable(_: &mut Fixture) {
    let mut fixture = Fixture::new(Box::leak(Box::new(Shared::new(1))));
    let pods = ["steady", "leaving"].map(|name| fixture.pod(name));
    fixture.change("DELETE", "/pods/leaving", json!({"gracePeriodSeconds": 600}));
    fixture.agent.start();
    let server = &fixture.cluster.servers()[0];
    server.cut_off_from_etcd();
    eventually("the server has noticed", || match server.api().request("GET", "/readyz", None) {
        Ok(answer) if answer.status == 200 => Err("it is ready"),
        _ => Ok(()),
    });
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [role("steady"), role("leaving")]);
    assert_eq!(get(&pods[0], REGION).status, 200);
    server.kill();
}

fn max_staleness_limits_service_during_an_outage(fixture: &mut Fixture) {
    let (api_proxy, pod) = (ApiProxy::new(fixture), fixture.pod("app"));
    fixture.agent.set(WAIT, "0s").set("max-staleness", "1s").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
    api_proxy.set(Mode::Closed);
    wait_until_stale(fixture);
    assert_eq!(fixture.role_of(&pod), Err(503));
    fixture.wait_for_log("longer than --max-staleness");
}

fn renewing_the_watch_lists_no_pods(fixture: &mut Fixture) {
    let (api_proxy, pod, unlisted) =
        (ApiProxy::new(fixture), fixture.pod("app"), fixture.node.add_pod("unlisted"));
    api_proxy.set(Mode::Renewing);
    fixture.agent.set(WAIT, "0s").start();
    let (lists, watches) = (api_proxy.count_for_pods(false), api_proxy.count_for_pods(true));
    eventually_eq("the watch is renewed twice", true, || {
        assert_eq!(get(&pod, CREDENTIALS).body, "app");
        assert_ne!(get(&unlisted, CREDENTIALS).status, 200);
        api_proxy.count_for_pods(true) > watches + 2
    });
    assert_eq!([lists, api_proxy.count_for_pods(false)], [1, 1]);
}
