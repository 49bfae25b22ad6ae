//! An address counts only for the sandbox that it was seen on, and only on that sandbox's port.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::json;
use testbed::iam::{Agent, CREDENTIALS, metadata_address};
use testbed::{Family, Pod, Target, eventually, eventually_eq};

use crate::scene::{Scene, WAIT, assert_holds, assert_lists, listed, role, run, started};

tests! {
    a_reused_address_never_gets_its_last_holders_role,
    an_address_that_changes_hands_while_the_daemon_is_down_is_not_believed,
    a_reboot_ends_every_sandbox_until_the_kubelet_reports_a_new_one,
    with_nothing_saved_a_sandbox_that_is_newer_than_the_status_is_refused,
    the_status_of_a_pod_that_runs_nothing_gives_no_newer_sandbox_its_role,
    a_running_pod_whose_address_has_passed_on_fails_readiness,
    keys_that_come_after_their_pod_has_gone_are_not_sent,
    an_address_stays_with_its_first_sandbox_when_a_neighbour_adds_it,
    a_bridged_pod_cannot_ask_with_its_neighbours_address,
    answers_to_a_bridged_pod_leave_by_no_other_port,
    a_bridged_pod_is_answered_only_where_it_is_pinned,
}

fn one_of_each(scene: &Scene) -> [Pod; 2] {
    [scene.pod("routed"), scene.bridged_pod("bridged")]
}

/// A stale pin drops the first packets, so it may take a moment to get an answer at all.
#[track_caller]
fn assert_refused(scene: &Scene, pod: &Pod) {
    assert_eq!(scene.role_of(pod), Err(404), "{}", pod.name());
    assert_eq!(listed(pod, Family::V6), None);
}

fn a_reused_address_never_gets_its_last_holders_role(scene: &mut Scene) {
    let pods = one_of_each(scene);
    scene.agent.set(WAIT, "0s").start();
    for old in &pods {
        assert_eq!(scene.role_of(old), role(old.name()));
        let new = scene.node.replace_pod(old, &format!("after-{}", old.name()));
        assert_refused(scene, &new);
        // The old pod's status still shows the address.
        scene.publish(&new);
        eventually_eq("the new pod has its own role", role(new.name()), || scene.role_of(&new));
        assert_lists(&new, Some(new.name()));
    }
    assert!(scene.metric("kube2iam_iam_k8s_dup_req_success_count") >= 2.0);
    scene.wait_for_log("shows it, but not for this sandbox");
}

fn an_address_that_changes_hands_while_the_daemon_is_down_is_not_believed(scene: &mut Scene) {
    let (pods, unchanged) = (one_of_each(scene), scene.pod("unchanged"));
    scene.agent.set(WAIT, "0s").start();
    scene.wait_until_saved("unchanged");
    scene.agent.daemon().kill();
    let successors = pods.each_ref().map(|old| scene.node.replace_pod(old, "successor"));
    scene.agent.start();
    successors.iter().for_each(|new| assert_refused(scene, new));
    assert_eq!(scene.role_of(&unchanged), role("unchanged"));
}

/// After a reboot, a new sandbox could by chance have every mark of an old one. This one has.
fn a_reboot_ends_every_sandbox_until_the_kubelet_reports_a_new_one(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.set(WAIT, "0s").start();
    scene.wait_until_saved("app");
    scene.agent.daemon().kill();
    let file = scene.agent.state_dir().join("pods.json");
    let saved = std::fs::read_to_string(&file).expect("read the file");
    std::fs::write(&file, saved.replace(r#""bootId":""#, r#""bootId":"earlier-"#)).expect("write it");
    scene.agent.start();
    assert_refused(scene, &pod);
    scene.set_status("app", started(0));
    eventually_eq("it is served again", role("app"), || scene.role_of(&pod));
}

fn with_nothing_saved_a_sandbox_that_is_newer_than_the_status_is_refused(scene: &mut Scene) {
    let (pod, fresh) = (scene.pod_with("stale", Some("stale"), started(20)), scene.pod("fresh"));
    scene.set_status("fresh", started(0));
    scene.agent.set(WAIT, "0s").launch();
    assert_holds(&scene.unready_with("/stale is refused"), "newer than its status");
    assert_eq!([scene.role_of(&pod), scene.role_of(&fresh)], [Err(404), role("fresh")]);
    scene.set_status("stale", json!({"status": {"phase": "Succeeded"}}));
    scene.wait_until_ready();
}

/// Clusters before 1.29 do not say when a sandbox was made.
fn the_status_of_a_pod_that_runs_nothing_gives_no_newer_sandbox_its_role(scene: &mut Scene) {
    let crash = json!({"terminated": {"exitCode": 1, "startedAt": "2020-01-01T00:00:00Z"}});
    let pods = [("never-started", json!({})), ("crashing", crash)].map(|(name, last)| {
        let status = json!({"name": "main", "image": "none", "imageID": "", "state": {"waiting": {}}, "lastState": last});
        scene.pod_with(name, Some(name), json!({"status": {"containerStatuses": [status]}}))
    });
    scene.agent.set(WAIT, "0s").start();
    for pod in &pods {
        assert_refused(scene, pod);
        scene.set_status(pod.name(), started(0));
        eventually_eq("it is served once it runs", role(pod.name()), || scene.role_of(pod));
    }
}

fn a_running_pod_whose_address_has_passed_on_fails_readiness(scene: &mut Scene) {
    let old = scene.pod("app");
    scene.set_status("app", started(0));
    scene.agent.set(WAIT, "0s").start();
    let new = scene.node.replace_pod(&old, "recreated");
    let _bystander = scene.pod("bystander");
    scene.unready_with("has passed to another sandbox");
    assert_refused(scene, &new);
    // The kubelet restarts the pod's containers in its new sandbox.
    scene.set_status("app", started(-1));
    scene.wait_until_ready();
    assert_eq!(scene.role_of(&new), role("app"));
}

fn keys_that_come_after_their_pod_has_gone_are_not_sent(scene: &mut Scene) {
    scene.agent.set(WAIT, "0s").start();
    scene.aws.set_latency(&scene.node, Duration::from_secs(3));
    let pod = scene.pod("app");
    // The agent logs one refusal a minute for each address and reason. Polling over IPv4 before it knows
    // the pod would suppress the line that this test waits for.
    eventually_eq("it is known", Some("app".to_owned()), || listed(&pod, Family::V6));
    let mut stream = pod.run(|| TcpStream::connect(metadata_address(Family::V4))).expect("connect");
    write!(stream, "GET {CREDENTIALS}app HTTP/1.0\r\n\r\n").expect("send");
    assert_lists(&pod, Some("app"));
    scene.remove_pod("app");
    assert_holds(&std::io::read_to_string(stream).expect("read the answer"), " 404 ");
    scene.wait_for_log("its pod has gone");
}

/// Makes `borrower` send to the metadata address from the addresses of `owner`.
fn borrow(scene: &Scene, borrower: &Pod, owner: &Pod) {
    for family in Family::BOTH {
        let (address, router) = (owner.ip(family), scene.node.router_ips()[family]);
        borrower.namespace().add_address("eth0", address.into()).expect("add an address");
        run(borrower, &format!("ip route add {} via {router} src {address}", metadata_address(family).ip()));
    }
}

/// Makes the node send the packets for `address` to `pod`, as a forged ARP answer would.
fn draw_to(scene: &Scene, pod: &Pod, address: std::net::IpAddr) {
    let link = run(pod, "ip -brief link show eth0");
    let hardware = link.split_whitespace().nth(2).expect("it has a hardware address");
    run(&scene.node, &format!("ip neighbour replace {address} lladdr {hardware} dev cbr0"));
}

fn an_address_stays_with_its_first_sandbox_when_a_neighbour_adds_it(scene: &mut Scene) {
    // The borrower's object comes first, and it has had the address since before the daemon started.
    let [borrower, owner] = ["a-borrower", "owner"].map(|name| scene.bridged_pod(name));
    std::thread::sleep(Duration::from_millis(20));
    borrow(scene, &borrower, &owner);
    scene.agent.start();
    let pin = format!("ip saddr {} iifname != \"{}\" drop", owner.ip(Family::V4), owner.link());
    assert_holds(&scene.nft("list ruleset"), &pin);
}

fn a_bridged_pod_cannot_ask_with_its_neighbours_address(scene: &mut Scene) {
    let [owner, borrower] = ["owner", "borrower"].map(|name| scene.bridged_pod(name));
    scene.agent.set("verify-source", false).start();
    scene.wait_until_saved("borrower");
    borrow(scene, &borrower, &owner);
    Family::BOTH.into_iter().for_each(|family| draw_to(scene, &borrower, owner.ip(family)));
    assert_lists(&borrower, Some("owner"));

    scene.agent.unset("verify-source").start();
    for translates_in_the_bridge in ["0", "1"] {
        for setting in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
            scene
                .node
                .namespace()
                .set_sysctl(setting, translates_in_the_bridge)
                .expect("br_netfilter is loaded");
        }
        let repairs = scene.metric("nodegate_iam_redirect_repairs_total");
        scene.nft("flush ruleset");
        eventually_eq("it is repaired", true, || {
            scene.metric("nodegate_iam_redirect_repairs_total") > repairs
        });
        let chain = |hook| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority -400; iifname {} tcp flags syn counter; }};",
                borrower.link()
            )
        };
        for family in Family::BOTH {
            scene.nft(&format!("table bridge test {{ {} {} }}", chain("prerouting"), chain("input")));
            let has_seen =
                |hook| !scene.nft(&format!("list chain bridge test {hook}")).contains("packets 0 ");
            eventually("the packet arrives", || {
                let outcome = borrower.glance(Target::tcp(metadata_address(family).ip(), 80));
                if has_seen("prerouting") { Ok(()) } else { Err(outcome) }
            });
            assert!(!has_seen("input"), "{family}");
            scene.nft("delete table bridge test");
        }
        let honest = scene.bridged_pod(&format!("honest-{translates_in_the_bridge}"));
        assert_lists(&honest, Some(honest.name()));
    }
}

fn answers_to_a_bridged_pod_leave_by_no_other_port(scene: &mut Scene) {
    let [owner, listener] = ["owner", "listener"].map(|name| scene.bridged_pod(name));
    scene.agent.start();
    let mut stream = owner.run(|| TcpStream::connect(metadata_address(Family::V4))).expect("connect");
    draw_to(scene, &listener, owner.ip(Family::V4));
    let chain = |name, priority| {
        format!(
            "chain {name} {{ type filter hook postrouting priority {priority}; oifname {} tcp sport 80 counter; }};",
            listener.link()
        )
    };
    scene.nft(&format!("table bridge test {{ {} {} }}", chain("before", -400), chain("after", 400)));
    write!(stream, "GET {CREDENTIALS}owner HTTP/1.1\r\nHost: metadata\r\n\r\n").expect("send");
    let is_empty = |name| scene.nft(&format!("list chain bridge test {name}")).contains("packets 0 ");
    eventually_eq("the answer is on its way to the listener", false, || is_empty("before"));
    assert!(is_empty("after"));
}

fn a_bridged_pod_is_answered_only_where_it_is_pinned(scene: &mut Scene) {
    let [routed, bridged] = one_of_each(scene);
    scene.agent.start();
    let status = |pod: &Pod, ip| {
        pod.http_get(SocketAddr::new(ip, Agent::PORT), CREDENTIALS).expect("it answers").status
    };
    let (host, router) = (scene.node.ip(Family::V4), scene.node.router_ips().v4);
    assert_eq!([status(&bridged, host), status(&bridged, router), status(&routed, router)], [200, 403, 200]);

    let listing = scene.nft("list ruleset");
    assert_holds(&listing, "comment \"nodegate iam pins, format 1\"");
    scene.agent.daemon().kill();
    scene.nft(&format!("flush ruleset\n{listing}"));
    assert_eq!(scene.nft("list ruleset"), listing);
    assert!(scene.agent.start().daemon().stop().success());
    assert!(!scene.nft("list tables").contains("bridge"), "a pin would outlast its port");
}
