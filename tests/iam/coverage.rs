//! Pods that the agent's rules do not cover must fail readiness, by name.

use std::process::Command;

use serde_json::json;
use testbed::iam::{Agent, metadata_address};
use testbed::{Family, Object, Pod};

use crate::fixture::{
    BINARY, Fixture, WAIT, assert_blocked, assert_contains, listed_role, role, run, started,
};

tests! {
    without_iptables_pods_are_refused_until_something_else_redirects_them,
    a_redirect_that_cannot_be_parsed_counts_once_it_has_worked,
    a_cilium_pod_fails_readiness_while_ciliums_config_map_is_forbidden,
    ciliums_ebpf_host_routing_fails_readiness,
    a_macvlan_pod_fails_readiness_by_name_unless_its_namespace_is_trusted,
    a_second_interface_that_bypasses_the_node_fails_readiness,
    a_pod_whose_sandbox_hides_its_address_is_served_only_if_trusted,
    a_hand_back_waits_until_kube2iams_rule_covers_every_pod,
}

/// The arguments of kube2iam's iptables rule.
fn rule(fixture: &Fixture, interface: &str, port: u16) -> String {
    let (from, to) = (metadata_address(Family::V4).ip(), fixture.node.ip(Family::V4));
    format!("PREROUTING -t nat -p tcp -d {from} --dport 80 {interface} -j DNAT --to-destination {to}:{port}")
}

fn without_iptables_pods_are_refused_until_something_else_redirects_them(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.unset("iptables").unset("host-ip");
    let (from, to) = (metadata_address(Family::V4).ip(), fixture.node.ip(Family::V4));
    let native =
        format!("nft add rule inet other in iifname pod* ip daddr {from} tcp dport 80 dnat ip to {to}:8181");
    fixture.nft("table inet other { chain in { type nat hook prerouting priority -100; }; }");
    fixture.agent.launch();
    for (add, remove) in [
        (format!("iptables-nft -A {}", rule(fixture, "-i pod+", Agent::PORT)), "iptables-nft -t nat -F"),
        (
            format!("iptables-legacy -A {}", rule(fixture, "! -i eth0", Agent::PORT)),
            "iptables-legacy -t nat -F",
        ),
        (native, "nft flush table inet other"),
    ] {
        assert_contains(&fixture.unready_with("/app is behind the interface pod2"), "pass --iptables");
        assert_blocked(fixture.aws, &pod);
        run(&fixture.node, &add);
        fixture.wait_until_ready();
        assert_eq!(fixture.role_of(&pod), role("app"));
        run(&fixture.node, remove);
    }
    assert_eq!(fixture.aws.metadata_requests(&pod), [""; 0]);
}

fn a_redirect_that_cannot_be_parsed_counts_once_it_has_worked(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.nft("table ip other { chain in { type nat hook prerouting priority -100; tcp dport 80 redirect to 8181; }; }");
    fixture.agent.unset("iptables").launch();
    fixture.unready_with("which nothing redirects");
    assert_eq!(fixture.role_of(&pod), role("app"));
    fixture.wait_until_ready();
}

fn a_cilium_pod_fails_readiness_while_ciliums_config_map_is_forbidden(fixture: &mut Fixture) {
    let pod = fixture.node.add_pod_behind("app", "lxc");
    fixture.publish(&pod);
    fixture.agent.launch();
    fixture.unready_with("/app is behind Cilium, and its host routing cannot be checked");
}

/// The steps form one test, because every agent in the shared cluster sees the ConfigMap.
fn ciliums_ebpf_host_routing_fails_readiness(fixture: &mut Fixture) {
    let pod = fixture.node.add_pod_behind("app", "lxc");
    fixture.publish(&pod);
    let data = json!({"kube-proxy-replacement": "true", "enable-bpf-masquerade": "true"});
    let config = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data}).named("cilium-config");
    fixture.api.create(config.in_namespace(fixture.node.name()));
    fixture.extend_permissions();
    fixture.agent.launch();
    fixture.unready_with("bpf.hostLegacyRouting=true");
    let set = |fixture: &Fixture, key: &str| {
        fixture.change("PATCH", "/configmaps/cilium-config", json!({"data": {key: "true"}}))
    };
    set(fixture, "enable-host-legacy-routing");
    fixture.wait_until_ready();

    fixture.agent.unset("iptables").launch();
    fixture.unready_with("which nothing redirects");
    set(fixture, "enable-local-redirect-policy");
    fixture.wait_until_ready();
}

/// Gives `pod` a link `net1` on the node's uplink, as the macvlan plugin does.
fn add_macvlan(fixture: &Fixture, pod: &Pod) {
    let holder = pod.start("holder", Command::new("sleep").arg("infinity"));
    run(
        &fixture.node,
        &format!("ip link add net1 link eth0 netns {} type macvlan mode bridge", holder.pid()),
    );
    run(pod, "ip link set net1 up");
}

fn a_macvlan_pod_fails_readiness_by_name_unless_its_namespace_is_trusted(fixture: &mut Fixture) {
    let (pod, address) = (fixture.node.add_pod("direct"), testbed::ranges::LAN.nth(250).v4);
    add_macvlan(fixture, &pod);
    run(&pod, "ip link delete eth0");
    run(&pod, &format!("ip address add {address}/24 dev net1"));
    run(&pod, &format!("ip route add default via {}", fixture.cluster.gateway().ip(Family::V4)));
    fixture.api.create(
        fixture.object("direct", None).with(json!({"status": {"phase": "Running", "podIP": address}})),
    );
    fixture.agent.launch();
    assert_contains(&fixture.unready_with("/direct is on the node's own network"), "--trusted-namespace");
    assert_eq!(listed_role(&pod, Family::V4).as_deref(), Some("node"), "no rule of the node's can stop it");
    fixture.agent.set("trusted-namespace", fixture.node.name()).start();
}

fn a_second_interface_that_bypasses_the_node_fails_readiness(fixture: &mut Fixture) {
    let pod = fixture.pod("multihomed");
    add_macvlan(fixture, &pod);
    fixture.agent.launch();
    fixture.unready_with("/multihomed has the macvlan interface");
    run(&pod, "ip link delete net1");
    fixture.wait_until_ready();
}

/// This imitates gVisor, which removes the addresses from the link and handles them in its own network stack.
fn a_pod_whose_sandbox_hides_its_address_is_served_only_if_trusted(fixture: &mut Fixture) {
    let pod = fixture.node.add_bridged_pod("hidden");
    let (address, router) = (pod.ip(Family::V4), fixture.node.router_ips().v4);
    run(&pod, &format!("ip address add {address} dev lo"));
    run(&pod, "ip address flush dev eth0 scope global");
    run(&pod, &format!("ip route replace default via {router} dev eth0 onlink src {address}"));
    fixture.publish(&pod);
    fixture.set_status("hidden", started(0));
    fixture.agent.set(WAIT, "0s").launch();
    fixture.unready_with("/hidden has no sandbox that shows its address");
    assert_eq!(fixture.role_of(&pod), Err(404));
    fixture.agent.set("trusted-namespace", fixture.node.name()).start();
    assert_eq!(fixture.role_of(&pod), role("hidden"));
}

fn a_hand_back_waits_until_kube2iams_rule_covers_every_pod(fixture: &mut Fixture) {
    let pods = [fixture.pod("routed"), fixture.bridged_pod("bridged")];
    fixture.agent.start().daemon().stop();
    let _kube2iam =
        fixture.node.haproxy("listen iam\n  mode http\n  bind :8181\n  http-request return status 404");
    let units =
        format!("mount --bind {} /etc/systemd/system && exec \"$@\"", fixture.agent.units().display());
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &units, "sh", BINARY]);
    let mut hand_back = fixture
        .node
        .start("hand-back", command.args("on-node hand-back iam --address 127.0.0.1 --port 8181".split(' ')));
    for (reason, program, interface, port) in [
        ("no other rule redirects pods to port 8181", "iptables-nft", "-i cbr0", 8282),
        ("no other rule redirects pods to port 8181", "iptables-legacy", "-i pod+", 8181),
        ("misses the pods behind cbr0", "iptables-nft", "-i cbr0", 8181),
    ] {
        hand_back.wait_for_log(reason);
        assert_contains(&fixture.nft("list tables"), "nodegate-iam");
        run(&fixture.node, &format!("{program} -I {}", rule(fixture, interface, port)));
    }
    assert!(hand_back.wait_for_exit().success());
    assert!(
        !fixture.nft("list tables").contains("nodegate")
            && !run(&fixture.node, "ip rule").contains("prohibit")
    );
    pods.iter().for_each(|pod| assert_eq!(listed_role(pod, Family::V4), None));
}
