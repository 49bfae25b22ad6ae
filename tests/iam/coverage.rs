//! The guard is always there, and what it cannot cover is named.

use std::process::Command;

use serde_json::json;
use testbed::iam::{Agent, metadata_address};
use testbed::{Family, Object, Pod};

use crate::scene::{BINARY, Scene, WAIT, assert_holds, assert_lists, listed, role, run, started};

tests! {
    without_iptables_pods_are_refused_until_something_else_redirects_them,
    a_redirect_that_cannot_be_read_counts_once_it_has_worked,
    ciliums_ebpf_host_routing_fails_readiness,
    a_macvlan_pod_fails_readiness_by_name_unless_its_namespace_is_trusted,
    a_second_interface_that_bypasses_the_node_fails_readiness,
    a_pod_whose_sandbox_hides_its_address_is_served_only_if_trusted,
    a_hand_back_waits_until_kube2iams_rule_covers_every_pod,
}

/// As kube2iam writes it.
fn rule(scene: &Scene, interface: &str, port: u16) -> String {
    let (from, to) = (metadata_address(Family::V4).ip(), scene.node.ip(Family::V4));
    format!("PREROUTING -t nat -p tcp -d {from} --dport 80 {interface} -j DNAT --to-destination {to}:{port}")
}

fn without_iptables_pods_are_refused_until_something_else_redirects_them(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.unset("iptables").unset("host-ip");
    let (from, to) = (metadata_address(Family::V4).ip(), scene.node.ip(Family::V4));
    let native =
        format!("nft add rule inet other in iifname pod* ip daddr {from} tcp dport 80 dnat ip to {to}:8181");
    scene.nft("table inet other { chain in { type nat hook prerouting priority -100; }; }");
    scene.agent.launch();
    for (add, remove) in [
        (format!("iptables-nft -A {}", rule(scene, "-i pod+", Agent::PORT)), "iptables-nft -t nat -F"),
        (
            format!("iptables-legacy -A {}", rule(scene, "! -i eth0", Agent::PORT)),
            "iptables-legacy -t nat -F",
        ),
        (native, "nft flush table inet other"),
    ] {
        assert_holds(&scene.unready_with("/app is behind the interface pod2"), "pass --iptables");
        assert_lists(&pod, None);
        run(&scene.node, &add);
        scene.wait_until_ready();
        assert_eq!(scene.role_of(&pod), role("app"));
        run(&scene.node, remove);
    }
    assert_eq!(scene.aws.metadata_requests(&pod), [""; 0]);
}

fn a_redirect_that_cannot_be_read_counts_once_it_has_worked(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.nft("table ip other { chain in { type nat hook prerouting priority -100; tcp dport 80 redirect to 8181; }; }");
    scene.agent.unset("iptables").launch();
    scene.unready_with("which nothing redirects");
    assert_eq!(scene.role_of(&pod), role("app"));
    scene.wait_until_ready();
}

fn ciliums_ebpf_host_routing_fails_readiness(scene: &mut Scene) {
    let pod = scene.node.add_pod_behind("app", "lxc");
    scene.publish(&pod);
    scene.agent.launch();
    scene.unready_with("/app is behind Cilium, and its host routing cannot be checked");

    let data = json!({"kube-proxy-replacement": "true", "enable-bpf-masquerade": "true"});
    let config = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data}).named("cilium-config");
    scene.api.create(config.in_namespace(scene.node.name()));
    scene.extend_rights();
    scene.agent.launch();
    scene.unready_with("bpf.hostLegacyRouting=true");
    let set = |scene: &Scene, key: &str| {
        scene.change("PATCH", "/configmaps/cilium-config", json!({"data": {key: "true"}}))
    };
    set(scene, "enable-host-legacy-routing");
    scene.wait_until_ready();

    scene.agent.unset("iptables").launch();
    scene.unready_with("which nothing redirects");
    set(scene, "enable-local-redirect-policy");
    scene.wait_until_ready();
}

/// Gives `pod` a link `net1` on the node's uplink, as the macvlan plugin does.
fn add_macvlan(scene: &Scene, pod: &Pod) {
    let holder = pod.start("holder", Command::new("sleep").arg("infinity"));
    run(&scene.node, &format!("ip link add net1 link eth0 netns {} type macvlan mode bridge", holder.pid()));
    run(pod, "ip link set net1 up");
}

fn a_macvlan_pod_fails_readiness_by_name_unless_its_namespace_is_trusted(scene: &mut Scene) {
    let (pod, address) = (scene.node.add_pod("direct"), testbed::ranges::LAN.nth(250).v4);
    add_macvlan(scene, &pod);
    run(&pod, "ip link delete eth0");
    run(&pod, &format!("ip address add {address}/24 dev net1"));
    run(&pod, &format!("ip route add default via {}", scene.cluster.gateway().ip(Family::V4)));
    scene
        .api
        .create(scene.object("direct", None).with(json!({"status": {"phase": "Running", "podIP": address}})));
    scene.agent.launch();
    assert_holds(&scene.unready_with("/direct is on the node's own network"), "--trusted-namespace");
    assert_eq!(listed(&pod, Family::V4).as_deref(), Some("node"), "no rule of the node's can stop it");
    scene.agent.set("trusted-namespace", scene.node.name()).start();
}

fn a_second_interface_that_bypasses_the_node_fails_readiness(scene: &mut Scene) {
    let pod = scene.pod("multihomed");
    add_macvlan(scene, &pod);
    scene.agent.launch();
    scene.unready_with("/multihomed has the macvlan interface");
    run(&pod, "ip link delete net1");
    scene.wait_until_ready();
}

/// gVisor takes the addresses off the link, and answers for them itself.
fn a_pod_whose_sandbox_hides_its_address_is_served_only_if_trusted(scene: &mut Scene) {
    let pod = scene.node.add_bridged_pod("hidden");
    let (address, router) = (pod.ip(Family::V4), scene.node.router_ips().v4);
    run(&pod, &format!("ip address add {address} dev lo"));
    run(&pod, "ip address flush dev eth0 scope global");
    run(&pod, &format!("ip route replace default via {router} dev eth0 onlink src {address}"));
    scene.publish(&pod);
    scene.set_status("hidden", started(0));
    scene.agent.set(WAIT, "0s").launch();
    scene.unready_with("/hidden has no sandbox that shows its address");
    assert_eq!(scene.role_of(&pod), Err(404));
    scene.agent.set("trusted-namespace", scene.node.name()).start();
    assert_eq!(scene.role_of(&pod), role("hidden"));
}

fn a_hand_back_waits_until_kube2iams_rule_covers_every_pod(scene: &mut Scene) {
    let pods = [scene.pod("routed"), scene.bridged_pod("bridged")];
    scene.agent.start().daemon().stop();
    let _kube2iam =
        scene.node.haproxy("listen iam\n  mode http\n  bind :8181\n  http-request return status 404");
    let units = format!("mount --bind {} /etc/systemd/system && exec \"$@\"", scene.agent.units().display());
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &units, "sh", BINARY]);
    let mut errand = scene
        .node
        .start("hand-back", command.args("on-node hand-back iam --address 127.0.0.1 --port 8181".split(' ')));
    for (said, program, interface, port) in [
        ("no other rule redirects pods to port 8181", "iptables-nft", "-i cbr0", 8282),
        ("no other rule redirects pods to port 8181", "iptables-legacy", "-i pod+", 8181),
        ("misses the pods behind cbr0", "iptables-nft", "-i cbr0", 8181),
    ] {
        errand.wait_for_log(said);
        assert_holds(&scene.nft("list tables"), "nodegate-iam");
        run(&scene.node, &format!("{program} -I {}", rule(scene, interface, port)));
    }
    assert!(errand.wait_for_exit().success());
    assert!(
        !scene.nft("list tables").contains("nodegate") && !run(&scene.node, "ip rule").contains("prohibit")
    );
    pods.iter().for_each(|pod| assert_eq!(listed(pod, Family::V4), None));
}
