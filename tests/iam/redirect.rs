//! The rules, and that whatever goes wrong leaves pods without the node's role.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use testbed::iam::{CREDENTIALS, metadata_address};
use testbed::{Family, Object, Target, eventually, eventually_eq};

use crate::scene::{Scene, assert_holds, assert_lists, listed, role};

tests! {
    no_pod_gets_the_nodes_role_before_or_between_runs,
    a_start_that_fails_still_leaves_the_redirect,
    a_flushed_or_altered_redirect_is_repaired,
    the_redirect_runs_before_a_rule_that_kube2iam_left,
    nft_prints_the_rules_truthfully_and_loads_them_again,
    a_wrong_interface_fails_closed_and_withholds_readiness,
    a_wrong_host_address_withholds_readiness_and_a_wrong_node_is_named,
    an_exempt_interface_is_left_alone_and_all_others_are_redirected,
    a_family_with_no_host_address_fails_closed,
    a_connection_older_than_the_rules_is_cut,
    the_default_serves_every_interface_also_one_that_appears_later,
    a_routed_pod_cannot_borrow_its_neighbours_address,
}

fn no_pod_gets_the_nodes_role_before_or_between_runs(scene: &mut Scene) {
    let pod = scene.pod("app");
    assert_lists(&pod, Some("node"));
    assert!(scene.agent.run(&["--init-only"]).0.success());
    assert_lists(&pod, None);
    let (agent, before) = (&mut scene.agent, scene.aws.metadata_requests(&pod));
    thread::scope(|scope| {
        let restarts = scope.spawn(|| {
            for is_graceful in [true, false] {
                agent.start();
                assert_lists(&pod, Some("app"));
                if is_graceful {
                    assert!(agent.daemon().stop().success())
                } else {
                    agent.daemon().kill()
                }
                assert_lists(&pod, None);
            }
        });
        while !restarts.is_finished() {
            assert!(listed(&pod, Family::V4).is_none_or(|name| name == "app"));
            thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    assert_eq!(scene.aws.metadata_requests(&pod), before);
    for _ in 0..2 {
        assert!(scene.agent.run(&["--cleanup"]).0.success());
    }
    assert_eq!(scene.nft("list ruleset"), "");
    assert_lists(&pod, Some("node"));
}

fn a_start_that_fails_still_leaves_the_redirect(scene: &mut Scene) {
    let pod = scene.pod("app");
    assert!(!scene.agent.run(&["--kubeconfig=/run/absent"]).0.success());
    assert_lists(&pod, None);
}

fn a_flushed_or_altered_redirect_is_repaired(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.start();
    let rules =
        || ["ip", "ip6"].map(|family| scene.node.exec("nft", &["list table", family, "nodegate-iam"]));
    let intact = rules();
    let damages = [
        "flush ruleset",
        "delete table ip nodegate-iam; add table ip nodegate-iam { comment \"nodegate iam, format 2\"; }",
        "flush chain ip6 nodegate-iam translate",
        "insert rule ip nodegate-iam guard accept",
        "add table ip nodegate-iam { flags dormant; }",
        "add chain ip nodegate-iam extra { type filter hook input priority 0; }",
    ];
    for (done, damage) in damages.into_iter().enumerate() {
        scene.node.exec("nft", &[damage]);
        eventually_eq(damage, done as f64 + 1.0, || scene.metric("nodegate_iam_redirect_repairs_total"));
        assert_eq!(rules(), intact);
        assert_lists(&pod, Some("app"));
    }
    scene.wait_for_log("Repaired the redirect after nft");
}

fn the_redirect_runs_before_a_rule_that_kube2iam_left(scene: &mut Scene) {
    let (pod, node) = (scene.pod("app"), &scene.node);
    let (from, to) = (metadata_address(Family::V4).ip(), node.ip(Family::V4));
    let rule = format!(
        "-t nat -A PREROUTING -p tcp -d {from} --dport 80 -i pod+ -j DNAT --to-destination {to}:8282"
    );
    scene.agent.start();
    for program in ["iptables-nft", "iptables-legacy"] {
        node.exec(program, &rule.split(' ').collect::<Vec<_>>());
        assert_eq!(scene.role_of(&pod), role("app"), "{program}");
    }
}

fn nft_prints_the_rules_truthfully_and_loads_them_again(scene: &mut Scene) {
    scene.agent.set("host-interface", "pod+,cni0,!eth0");
    assert!(scene.agent.run(&["--init-only"]).0.success());
    let nft = |script: &str| scene.node.exec("nft", &[script]);
    let listing = nft("list ruleset");
    assert_holds(&listing, "comment \"nodegate iam, format 1\"");
    assert_holds(&listing, "iifname \"pod*\" fib saddr . iif oif missing drop");
    for text in [scene.agent.run(&["--print-rules"]).1, listing.clone()] {
        nft("flush ruleset");
        nft(&text);
        assert_eq!(nft("list ruleset"), listing);
    }
    scene.agent.run(&["--init-only"]);
    assert_holds(&scene.agent.run(&["--init-only"]).1, "Found the redirect");
}

fn a_wrong_interface_fails_closed_and_withholds_readiness(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.set("host-interface", "docker0").launch();
    scene.unready_with("/app is behind the interface pod2; add that to --host-interface");
    assert_lists(&pod, None);
}

fn a_wrong_host_address_withholds_readiness_and_a_wrong_node_is_named(scene: &mut Scene) {
    scene.pod("app");
    scene.agent.set("host-ip", "203.0.113.77").launch();
    scene.unready_with("/app is sent to 203.0.113.77, which is not this node's; correct --host-ip");
    scene.agent.set("node", "mistyped").launch().wait_for_log("No pod is on a node named mistyped");
}

fn an_exempt_interface_is_left_alone_and_all_others_are_redirected(scene: &mut Scene) {
    let (routed, bridged, exempt) =
        (scene.pod("routed"), scene.bridged_pod("bridged"), scene.node.add_pod("x"));
    for list in ["!eth0,!pod4", "pod+,cbr0,!pod4"] {
        scene.agent.set("host-interface", list).start();
        for (pod, expected) in [(&routed, "routed"), (&bridged, "bridged"), (&exempt, "node")] {
            assert_lists(pod, Some(expected));
        }
    }
}

fn a_family_with_no_host_address_fails_closed(scene: &mut Scene) {
    let pod = scene.pod("app");
    for (served, closed) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        scene.agent.set("host-ip", scene.node.ip(served)).start();
        assert_eq!([listed(&pod, served), listed(&pod, closed)], [Some("app".to_owned()), None]);
    }
    let ipv4 = pod.ip(Family::V4);
    scene.remove_pod("app");
    scene.api.create(scene.object("ipv4-only", None).with(serde_json::json!({"status": {"podIP": ipv4}})));
    scene.wait_for_log("ipv4-only is of another IP family");
    assert_eq!(scene.agent.get("/readyz").expect("it answers").status, 503);
}

fn a_connection_older_than_the_rules_is_cut(scene: &mut Scene) {
    let pod = scene.pod("app");
    // With connection tracking already on, as under any proxy, the flow is known and is never translated.
    let counting = "chain c { type filter hook prerouting priority -20; ct state established iifname pod2 ip length > 100 counter; }";
    scene.nft(&format!("table ip test {{ {counting}; }}"));
    let mut stream = pod.run(|| TcpStream::connect(metadata_address(Family::V4))).expect("connect");
    scene.agent.start();
    write!(stream, "GET {CREDENTIALS} HTTP/1.1\r\nHost: metadata\r\n\r\n").expect("send");
    eventually_eq("it is sent again", false, || {
        let table = scene.nft("list table ip test");
        table.contains("packets 0 ") || table.contains("packets 1 ")
    });
    stream.set_nonblocking(true).expect("stop blocking");
    assert!(stream.read(&mut [0]).is_err());
    assert_eq!(scene.aws.metadata_requests(&pod), [""; 0]);
}

fn the_default_serves_every_interface_also_one_that_appears_later(scene: &mut Scene) {
    scene.agent.start();
    for pod in [scene.pod("routed"), scene.bridged_pod("one"), scene.bridged_pod("two")] {
        assert_lists(&pod, Some(pod.name()));
    }
    scene.wait_until_ready();
}

fn a_routed_pod_cannot_borrow_its_neighbours_address(scene: &mut Scene) {
    let [owner, borrower] = ["owner", "borrower"].map(|name| scene.pod(name));
    scene.agent.start();
    assert_lists(&borrower, Some("borrower"));
    for family in Family::BOTH {
        let (address, router) = (owner.ip(family), scene.node.router_ips()[family]);
        borrower.namespace().add_address("eth0", address.into()).expect("add an address");
        let route = format!("route add {} via {router} src {address}", metadata_address(family).ip());
        borrower.exec("ip", &route.split(' ').collect::<Vec<_>>());
    }
    // The answer would go to the owner in any case, so what counts is whether the packet gets in.
    let chain = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority -400; iifname pod3 tcp flags syn counter; }};"
        )
    };
    for (verifies, family) in
        [(true, Family::V4), (true, Family::V6), (false, Family::V4), (false, Family::V6)]
    {
        scene.agent.set("verify-source", verifies).start();
        let nft = |script: &str| scene.node.exec("nft", &[script]);
        let has_seen = |hook| !nft(&format!("list chain inet test {hook}")).contains("packets 0 ");
        nft(&format!("table inet test {{ {} {} }}", chain("prerouting"), chain("input")));
        eventually("the packet arrives, and gets in if it may", || {
            let outcome = borrower.glance(Target::tcp(metadata_address(family).ip(), 80));
            if has_seen("prerouting") && (verifies || has_seen("input")) { Ok(()) } else { Err(outcome) }
        });
        assert_eq!(has_seen("input"), !verifies, "{family}");
        nft("delete table inet test");
    }
}
