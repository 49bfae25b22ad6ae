//! The routing rules that keep pods from the metadata service while nftables does not.

use std::thread;

use testbed::iam::metadata_address;
use testbed::{Family, eventually_eq};

use crate::scene::{Scene, assert_holds, assert_lists, listed, run};

tests! {
    no_reload_of_a_firewall_lets_a_polling_pod_through,
    a_flush_while_the_daemon_is_down_opens_nothing,
    the_lock_comes_before_a_network_plugins_rules_and_is_repaired,
    an_exempt_interface_passes_the_lock_also_when_it_appears_later,
}

fn no_reload_of_a_firewall_lets_a_polling_pod_through(scene: &mut Scene) {
    let pods = [scene.pod("routed"), scene.bridged_pod("bridged")];
    scene.agent.start();
    let scene = &*scene;
    thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            for done in 0..20 {
                scene.nft("flush ruleset; add table inet firewall");
                eventually_eq("it is repaired", f64::from(done + 1), || {
                    scene.metric("nodegate_iam_redirect_repairs_total")
                });
            }
        });
        while !reloads.is_finished() {
            for (pod, family) in pods.iter().flat_map(|pod| Family::BOTH.map(|family| (pod, family))) {
                assert!(crate::clients::poll(pod, family).is_none_or(|(name, _)| name == pod.name()));
            }
        }
    });
    for pod in &pods {
        assert_eq!(scene.aws.metadata_requests(pod), [""; 0]);
        assert_lists(pod, Some(pod.name()));
    }
}

fn a_flush_while_the_daemon_is_down_opens_nothing(scene: &mut Scene) {
    let pods = [scene.pod("routed"), scene.bridged_pod("bridged")];
    scene.agent.start().daemon().kill();
    scene.nft("flush ruleset");
    pods.iter().for_each(|pod| assert_lists(pod, None));
    assert_lists(&scene.node, Some("node"));
}

fn the_lock_comes_before_a_network_plugins_rules_and_is_repaired(scene: &mut Scene) {
    let (pod, gateway) = (scene.pod("app"), scene.cluster.gateway().ip(Family::V4));
    // As the Amazon VPC CNI routes the pods of a second interface.
    run(&scene.node, &format!("ip route add default via {gateway} table 2"));
    run(&scene.node, &format!("ip rule add priority 1536 from {} lookup 2", pod.ip(Family::V4)));
    assert_eq!(listed(&pod, Family::V4).as_deref(), Some("node"));
    scene.agent.start();
    let rules =
        |scene: &Scene| ["-4", "-6"].map(|family| run(&scene.node, &format!("ip -details {family} rule")));
    let intact = rules(scene);
    // systemd-networkd removes the rules of any other protocol.
    assert_holds(&intact[0], &format!("to {} prohibit proto kernel", metadata_address(Family::V4).ip()));
    for damage in ["-4 rule delete priority 5", "-4 rule delete priority 6", "-6 rule delete priority 7"] {
        run(&scene.node, &format!("ip {damage}"));
        eventually_eq(damage, intact.clone(), || rules(scene));
    }
    scene.wait_for_log("Repaired the routing rules");
    scene.agent.daemon().kill();
    scene.nft("flush ruleset");
    assert_lists(&pod, None);

    assert!(scene.agent.run(&["--cleanup"]).0.success());
    assert_eq!(
        rules(scene).map(|text| text.lines().count()),
        [4, 2],
        "the kernel's own stay, and the plugin's"
    );
}

fn an_exempt_interface_passes_the_lock_also_when_it_appears_later(scene: &mut Scene) {
    let guarded = scene.bridged_pod("guarded");
    scene.agent.set("host-interface", "!pod+").start();
    let exempt = scene.node.add_pod("exempt");
    for family in Family::BOTH {
        eventually_eq("it reaches the service", Some("node".to_owned()), || listed(&exempt, family));
    }
    assert_lists(&guarded, Some("guarded"));
    assert_eq!(scene.metric("nodegate_iam_redirect_repairs_total"), 0.0);
}
