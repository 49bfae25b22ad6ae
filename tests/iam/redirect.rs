//! The nftables rules. Whatever goes wrong, pods must not get the node's role.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use testbed::iam::{CREDENTIALS, metadata_address};
use testbed::{Family, Object, Target, eventually, eventually_eq};

use crate::fixture::{Fixture, assert_blocked, assert_contains, assert_lists, listed_role, role};

tests! {
    no_pod_gets_the_nodes_role_before_or_between_runs,
    a_start_that_fails_still_leaves_the_redirect,
    a_flushed_or_altered_redirect_is_repaired,
    the_redirect_runs_before_a_rule_that_kube2iam_left,
    nft_prints_the_rules_truthfully_and_loads_them_again,
    init_only_changes_nothing_the_second_time,
    a_wrong_interface_fails_closed_and_fails_readiness,
    a_wrong_host_address_fails_readiness,
    a_wrong_node_name_is_logged,
    an_exempt_interface_is_left_alone_and_all_others_are_redirected,
    a_family_with_no_host_address_fails_closed,
    a_pod_with_no_address_in_the_host_ips_family_fails_readiness,
    a_connection_older_than_the_rules_is_cut,
    the_default_serves_every_interface_also_one_that_appears_later,
    a_routed_pod_cannot_spoof_its_neighbours_address,
}

fn no_pod_gets_the_nodes_role_before_or_between_runs(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    assert_lists(&pod, "node");
    assert!(fixture.agent.run(&["--init-only"]).0.success());
    assert_blocked(fixture.aws, &pod);
    let (agent, aws, before) = (&mut fixture.agent, fixture.aws, fixture.aws.metadata_requests(&pod));
    thread::scope(|scope| {
        let restarts = scope.spawn(|| {
            for is_graceful in [true, false] {
                agent.start();
                assert_lists(&pod, "app");
                if is_graceful {
                    assert!(agent.daemon().stop().success())
                } else {
                    agent.daemon().kill()
                }
                assert_blocked(aws, &pod);
            }
        });
        while !restarts.is_finished() {
            assert!(listed_role(&pod, Family::V4).is_none_or(|name| name == "app"));
            thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    assert_eq!(fixture.aws.metadata_requests(&pod), before);
    for _ in 0..2 {
        assert!(fixture.agent.run(&["--cleanup"]).0.success());
    }
    assert_eq!(fixture.nft("list ruleset"), "");
    assert_lists(&pod, "node");
}

fn a_start_that_fails_still_leaves_the_redirect(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    assert!(!fixture.agent.run(&["--kubeconfig=/run/absent"]).0.success());
    assert_blocked(fixture.aws, &pod);
}

fn a_flushed_or_altered_redirect_is_repaired(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let rules =
        || ["ip", "ip6"].map(|family| fixture.node.exec("nft", &["list table", family, "nodegate-iam"]));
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
        fixture.node.exec("nft", &[damage]);
        eventually_eq(damage, done as f64 + 1.0, || fixture.metric("nodegate_iam_redirect_repairs_total"));
        assert_eq!(rules(), intact);
        assert_lists(&pod, "app");
    }
    fixture.wait_for_log("Repaired the redirect after nft");
}

fn the_redirect_runs_before_a_rule_that_kube2iam_left(fixture: &mut Fixture) {
    let (pod, node) = (fixture.pod("app"), &fixture.node);
    let (from, to) = (metadata_address(Family::V4).ip(), node.ip(Family::V4));
    let rule = format!(
        "-t nat -A PREROUTING -p tcp -d {from} --dport 80 -i pod+ -j DNAT --to-destination {to}:8282"
    );
    fixture.agent.start();
    for program in ["iptables-nft", "iptables-legacy"] {
        node.exec(program, &rule.split(' ').collect::<Vec<_>>());
        assert_eq!(fixture.role_of(&pod), role("app"), "{program}");
    }
}

fn nft_prints_the_rules_truthfully_and_loads_them_again(fixture: &mut Fixture) {
    fixture.agent.set("host-interface", "pod+,cni0,!eth0");
    assert!(fixture.agent.run(&["--init-only"]).0.success());
    let nft = |script: &str| fixture.node.exec("nft", &[script]);
    let listing = nft("list ruleset");
    assert_contains(&listing, "comment \"nodegate iam, format 1\"");
    assert_contains(&listing, "iifname \"pod*\" fib saddr . iif oif missing drop");
    for text in [fixture.agent.run(&["--print-rules"]).1, listing.clone()] {
        nft("flush ruleset");
        nft(&text);
        assert_eq!(nft("list ruleset"), listing);
    }
    fixture.agent.run(&["--init-only"]);
    assert_contains(&fixture.agent.run(&["--init-only"]).1, "Found the redirect");
}

fn init_only_changes_nothing_the_second_time(fixture: &mut Fixture) {
    assert_contains(&fixture.agent.run(&["--init-only"]).1, "Installed the redirect");
    assert_contains(&fixture.agent.run(&["--init-only"]).1, "Found the redirect");
}

fn a_wrong_interface_fails_closed_and_fails_readiness(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set("host-interface", "docker0").launch();
    fixture.unready_with("/app is behind the interface pod2; add that to --host-interface");
    assert_blocked(fixture.aws, &pod);
}

fn a_wrong_host_address_fails_readiness(fixture: &mut Fixture) {
    let (_pod, unused) = (fixture.pod("app"), testbed::ranges::LAN.nth(251).v4);
    fixture.agent.set("host-ip", unused).launch();
    fixture.unready_with(&format!("/app is sent to {unused}, which is not this node's; correct --host-ip"));
}

fn a_wrong_node_name_is_logged(fixture: &mut Fixture) {
    let _pod = fixture.pod("app");
    fixture.agent.set("node", "mistyped").launch().wait_for_log("No pod is on a node named mistyped");
}

fn an_exempt_interface_is_left_alone_and_all_others_are_redirected(fixture: &mut Fixture) {
    let (routed, bridged, exempt) =
        (fixture.pod("routed"), fixture.bridged_pod("bridged"), fixture.node.add_pod("x"));
    for list in ["!eth0,!pod4", "pod+,cbr0,!pod4"] {
        fixture.agent.set("host-interface", list).start();
        for (pod, expected) in [(&routed, "routed"), (&bridged, "bridged"), (&exempt, "node")] {
            assert_lists(pod, expected);
        }
    }
}

fn a_family_with_no_host_address_fails_closed(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    for (served, closed) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        fixture.agent.set("host-ip", fixture.node.ip(served)).start();
        assert_eq!([listed_role(&pod, served), listed_role(&pod, closed)], [Some("app".to_owned()), None]);
    }
    assert_eq!(fixture.aws.metadata_requests(&pod), [""; 0]);
}

fn a_pod_with_no_address_in_the_host_ips_family_fails_readiness(fixture: &mut Fixture) {
    let pod = fixture.node.add_pod("ipv4-only");
    fixture.agent.set("host-ip", fixture.node.ip(Family::V6)).start();
    let ipv4 = pod.ip(Family::V4);
    fixture
        .api
        .create(fixture.object("ipv4-only", None).with(serde_json::json!({"status": {"podIP": ipv4}})));
    fixture.wait_for_log("ipv4-only is of another IP family");
    assert_eq!(fixture.agent.get("/readyz").expect("it answers").status, 503);
}

fn a_connection_older_than_the_rules_is_cut(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    // This rule turns conntrack on, as any Service proxy does. The flow then already has an entry, and is never DNATed.
    let counting = "chain c { type filter hook prerouting priority -20; ct state established iifname pod2 ip length > 100 counter; }";
    fixture.nft(&format!("table ip test {{ {counting}; }}"));
    let mut stream = pod.run(|| TcpStream::connect(metadata_address(Family::V4))).expect("connect");
    fixture.agent.start();
    write!(stream, "GET {CREDENTIALS} HTTP/1.1\r\nHost: metadata\r\n\r\n").expect("send");
    eventually_eq("the request is retransmitted", false, || {
        let table = fixture.nft("list table ip test");
        table.contains("packets 0 ") || table.contains("packets 1 ")
    });
    stream.set_nonblocking(true).expect("stop blocking");
    assert!(stream.read(&mut [0]).is_err());
    assert_eq!(fixture.aws.metadata_requests(&pod), [""; 0]);
}

fn the_default_serves_every_interface_also_one_that_appears_later(fixture: &mut Fixture) {
    fixture.agent.start();
    for pod in [fixture.pod("routed"), fixture.bridged_pod("one"), fixture.bridged_pod("two")] {
        assert_lists(&pod, pod.name());
    }
    fixture.wait_until_ready();
}

fn a_routed_pod_cannot_spoof_its_neighbours_address(fixture: &mut Fixture) {
    let [owner, spoofer] = ["owner", "spoofer"].map(|name| fixture.pod(name));
    fixture.agent.start();
    assert_lists(&spoofer, "spoofer");
    for family in Family::BOTH {
        let (address, router) = (owner.ip(family), fixture.node.router_ips()[family]);
        spoofer.namespace().add_address("eth0", address.into()).expect("add an address");
        let route = format!("route add {} via {router} src {address}", metadata_address(family).ip());
        spoofer.exec("ip", &route.split(' ').collect::<Vec<_>>());
    }
    // A reply would be routed to the owner anyway, so the test counts whether the SYN reaches the input hook.
    let chain = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority -400; iifname pod3 tcp flags syn counter; }};"
        )
    };
    for (verifies, family) in
        [(true, Family::V4), (true, Family::V6), (false, Family::V4), (false, Family::V6)]
    {
        fixture.agent.set("verify-source", verifies).start();
        let nft = |script: &str| fixture.node.exec("nft", &[script]);
        let has_seen = |hook| !nft(&format!("list chain inet test {hook}")).contains("packets 0 ");
        nft(&format!("table inet test {{ {} {} }}", chain("prerouting"), chain("input")));
        eventually("the packet arrives, and gets in if it may", || {
            let outcome = spoofer.probe_once(Target::tcp(metadata_address(family).ip(), 80));
            if has_seen("prerouting") && (verifies || has_seen("input")) { Ok(()) } else { Err(outcome) }
        });
        assert_eq!(has_seen("input"), !verifies, "{family}");
        nft("delete table inet test");
    }
}
