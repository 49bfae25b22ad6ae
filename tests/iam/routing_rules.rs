//! The routing rules that keep pods from the metadata service while the nftables rules are missing.

use std::thread;

use testbed::iam::metadata_address;
use testbed::{Family, Pod, eventually_eq};

use crate::fixture::{Fixture, assert_blocked, assert_contains, assert_lists, listed_role, run};

tests! {
    no_reload_of_a_firewall_lets_a_polling_pod_through,
    a_flush_while_the_agent_is_down_exposes_nothing,
    the_routing_rules_come_before_a_cni_plugins,
    a_deleted_routing_rule_is_repaired,
    cleanup_removes_only_the_agents_routing_rules,
    an_exempt_interface_passes_the_routing_rules_also_when_it_appears_later,
}

fn no_reload_of_a_firewall_lets_a_polling_pod_through(fixture: &mut Fixture) {
    let pods = [fixture.pod("routed"), fixture.bridged_pod("bridged")];
    fixture.agent.start();
    let fixture = &*fixture;
    thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            for done in 0..20 {
                fixture.nft("flush ruleset; add table inet firewall");
                eventually_eq("it is repaired", f64::from(done + 1), || {
                    fixture.metric("nodegate_iam_redirect_repairs_total")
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
        assert_eq!(fixture.aws.metadata_requests(pod), [""; 0]);
        assert_lists(pod, pod.name());
    }
}

fn a_flush_while_the_agent_is_down_exposes_nothing(fixture: &mut Fixture) {
    let pods = [fixture.pod("routed"), fixture.bridged_pod("bridged")];
    fixture.agent.start().daemon().kill();
    fixture.nft("flush ruleset");
    pods.iter().for_each(|pod| assert_blocked(fixture.aws, pod));
    assert_lists(&fixture.node, "node");
}

/// Routes the pod as the Amazon VPC CNI routes the pods of a secondary interface.
fn add_cni_rule(fixture: &Fixture, pod: &Pod) {
    let gateway = fixture.cluster.gateway().ip(Family::V4);
    run(&fixture.node, &format!("ip route add default via {gateway} table 2"));
    run(&fixture.node, &format!("ip rule add priority 1536 from {} lookup 2", pod.ip(Family::V4)));
}

fn rules(fixture: &Fixture) -> [String; 2] {
    ["-4", "-6"].map(|family| run(&fixture.node, &format!("ip -details {family} rule")))
}

fn the_routing_rules_come_before_a_cni_plugins(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    add_cni_rule(fixture, &pod);
    assert_eq!(listed_role(&pod, Family::V4).as_deref(), Some("node"));
    fixture.agent.start().daemon().kill();
    fixture.nft("flush ruleset");
    assert_blocked(fixture.aws, &pod);
}

fn a_deleted_routing_rule_is_repaired(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let intact = rules(fixture);
    // systemd-networkd removes the rules of any protocol but `kernel`.
    assert_contains(&intact[0], &format!("to {} prohibit proto kernel", metadata_address(Family::V4).ip()));
    for damage in ["-4 rule delete priority 5", "-4 rule delete priority 6", "-6 rule delete priority 7"] {
        run(&fixture.node, &format!("ip {damage}"));
        eventually_eq(damage, intact.clone(), || rules(fixture));
    }
    fixture.wait_for_log("Repaired the routing rules");
    fixture.agent.daemon().kill();
    fixture.nft("flush ruleset");
    assert_blocked(fixture.aws, &pod);
}

fn cleanup_removes_only_the_agents_routing_rules(fixture: &mut Fixture) {
    add_cni_rule(fixture, &fixture.pod("app"));
    let before = rules(fixture);
    fixture.agent.start().daemon().kill();
    assert_ne!(rules(fixture), before);
    assert!(fixture.agent.run(&["--cleanup"]).0.success());
    assert_eq!(rules(fixture), before);
}

fn an_exempt_interface_passes_the_routing_rules_also_when_it_appears_later(fixture: &mut Fixture) {
    let guarded = fixture.bridged_pod("guarded");
    fixture.agent.set("host-interface", "!pod+").start();
    let exempt = fixture.node.add_pod("exempt");
    for family in Family::BOTH {
        eventually_eq("it reaches the service", Some("node".to_owned()), || listed_role(&exempt, family));
    }
    assert_lists(&guarded, "guarded");
    assert_eq!(fixture.metric("nodegate_iam_redirect_repairs_total"), 0.0);
}
