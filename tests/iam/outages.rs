//! The API server fails, or does its routine work.

use serde_json::json;
use testbed::iam::CREDENTIALS;
use testbed::{eventually, eventually_eq};

use crate::gate::{Gate, Mode};
use crate::scene::{Scene, WAIT, World, get, role};

tests! {
    running_pods_keep_their_roles_through_an_outage_and_a_restart_in_it,
    running_pods_keep_their_roles_while_etcd_is_unreachable,
    an_outage_can_be_given_a_limit,
    renewing_the_watch_lists_no_pods,
}

const REGION: &str = "/latest/meta-data/placement/region";

fn wait_until_stale(scene: &Scene) {
    eventually_eq("the data ages", true, || scene.metric("nodegate_api_data_age_seconds") > 1.0);
}

fn running_pods_keep_their_roles_through_an_outage_and_a_restart_in_it(scene: &mut Scene) {
    let gate = Gate::new(scene);
    let [steady, leaving, replaced] =
        [scene.bridged_pod("steady"), scene.pod("leaving"), scene.pod("replaced")];
    scene.change("DELETE", "/pods/leaving", json!({"gracePeriodSeconds": 600}));
    scene.allow(r#"["*"]"#);
    scene.agent.unset("namespace-restrictions").set(WAIT, "1s").start();
    scene.wait_until_saved("replaced");

    gate.set(Mode::Closed);
    let successor = scene.node.replace_pod(&replaced, "successor");
    for is_restarted in [false, true] {
        if is_restarted {
            scene.agent.unset("node").launch();
            scene.unready_with("have not been listed");
        }
        wait_until_stale(scene);
        assert_eq!(
            [&steady, &leaving, &successor].map(|pod| scene.role_of(pod)),
            [role("steady"), role("leaving"), Err(503)]
        );
        assert_eq!(get(&steady, REGION).body, "eu-west-2");
    }
    scene.publish(&successor);
    gate.set(Mode::Expired);
    eventually_eq("the new pod is served", role("successor"), || scene.role_of(&successor));
    scene.wait_until_ready();
}

/// The shared cluster must keep its etcd, so this has one of its own.
fn running_pods_keep_their_roles_while_etcd_is_unreachable(_: &mut Scene) {
    let mut scene = Scene::new(Box::leak(Box::new(World::new(1))));
    let pods = ["steady", "leaving"].map(|name| scene.pod(name));
    scene.change("DELETE", "/pods/leaving", json!({"gracePeriodSeconds": 600}));
    scene.agent.start();
    let server = &scene.cluster.servers()[0];
    server.cut_off_from_etcd();
    eventually("the server has noticed", || match server.api().request("GET", "/readyz", None) {
        Ok(answer) if answer.status == 200 => Err("it is ready"),
        _ => Ok(()),
    });
    assert_eq!(pods.each_ref().map(|pod| scene.role_of(pod)), [role("steady"), role("leaving")]);
    assert_eq!(get(&pods[0], REGION).status, 200);
    server.kill();
}

fn an_outage_can_be_given_a_limit(scene: &mut Scene) {
    let (gate, pod) = (Gate::new(scene), scene.pod("app"));
    scene.agent.set(WAIT, "0s").set("max-staleness", "1s").start();
    assert_eq!(scene.role_of(&pod), role("app"));
    gate.set(Mode::Closed);
    wait_until_stale(scene);
    assert_eq!(scene.role_of(&pod), Err(503));
    scene.wait_for_log("longer than --max-staleness");
}

fn renewing_the_watch_lists_no_pods(scene: &mut Scene) {
    let (gate, pod, stranger) = (Gate::new(scene), scene.pod("app"), scene.node.add_pod("stranger"));
    gate.set(Mode::Renewing);
    scene.agent.set(WAIT, "0s").start();
    let (lists, watches) = (gate.count_for_pods(false), gate.count_for_pods(true));
    eventually_eq("the watch is renewed twice", true, || {
        assert_eq!(get(&pod, CREDENTIALS).body, "app");
        assert_ne!(get(&stranger, CREDENTIALS).status, 200);
        gate.count_for_pods(true) > watches + 2
    });
    assert_eq!([lists, gate.count_for_pods(false)], [1, 1]);
}
