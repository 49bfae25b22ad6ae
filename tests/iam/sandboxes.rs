//! Address reuse and spoofing. An address identifies a pod only in that pod's own sandbox, on its own bridge port.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::json;
use testbed::iam::{Agent, CREDENTIALS, metadata_address};
use testbed::{Family, Pod, Target, eventually, eventually_eq};

use crate::fixture::{Fixture, WAIT, assert_contains, assert_lists, listed_role, role, run, started};

tests! {
    a_reused_address_never_gets_its_previous_pods_role,
    an_address_that_is_reused_while_the_agent_is_down_is_refused,
    a_reboot_ends_every_sandbox_until_the_kubelet_reports_a_new_one,
    with_nothing_saved_a_sandbox_that_is_newer_than_the_status_is_refused,
    the_status_of_a_pod_that_runs_nothing_gives_no_newer_sandbox_its_role,
    a_running_pod_whose_address_has_passed_on_fails_readiness,
    keys_that_come_after_their_pod_has_gone_are_not_sent,
    an_address_stays_with_its_first_sandbox_when_a_neighbour_adds_it,
    a_bridged_pod_cannot_ask_with_its_neighbours_address,
    answers_to_a_bridged_pod_leave_by_no_other_port,
    a_bridged_pod_is_answered_only_where_it_is_pinned,
    nft_prints_the_pins_truthfully_and_loads_them_again,
    a_graceful_stop_removes_the_pins,
}

/// A routed pod and a bridged one.
fn one_of_each(fixture: &Fixture) -> [Pod; 2] {
    [fixture.pod("routed"), fixture.bridged_pod("bridged")]
}

/// Asserts that the agent refuses the pod. A stale pin may drop the first packets, so the refusal can take a moment.
#[track_caller]
fn assert_refused(fixture: &Fixture, pod: &Pod) {
    assert_eq!(fixture.role_of(pod), Err(404), "{}", pod.name());
    assert_eq!(listed_role(pod, Family::V6), None);
}

fn a_reused_address_never_gets_its_previous_pods_role(fixture: &mut Fixture) {
    let pods = one_of_each(fixture);
    fixture.agent.set(WAIT, "0s").start();
    for old in &pods {
        assert_eq!(fixture.role_of(old), role(old.name()));
        let new = fixture.node.replace_pod(old, &format!("after-{}", old.name()));
        assert_refused(fixture, &new);
        // The old pod's status still shows the address.
        fixture.publish(&new);
        eventually_eq("the new pod has its own role", role(new.name()), || fixture.role_of(&new));
        assert_lists(&new, new.name());
    }
    assert!(fixture.metric("kube2iam_iam_k8s_dup_req_success_count") >= 2.0);
    fixture.wait_for_log("shows it, but not for this sandbox");
}

fn an_address_that_is_reused_while_the_agent_is_down_is_refused(fixture: &mut Fixture) {
    let (pods, unchanged) = (one_of_each(fixture), fixture.pod("unchanged"));
    fixture.agent.set(WAIT, "0s").start();
    fixture.wait_until_saved("unchanged");
    fixture.agent.daemon().kill();
    let successors = pods.each_ref().map(|old| fixture.node.replace_pod(old, "successor"));
    fixture.agent.start();
    successors.iter().for_each(|new| assert_refused(fixture, new));
    assert_eq!(fixture.role_of(&unchanged), role("unchanged"));
}

/// After a reboot, a new sandbox could by chance equal an old one in every field. Here only the boot ID differs.
fn a_reboot_ends_every_sandbox_until_the_kubelet_reports_a_new_one(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set(WAIT, "0s").start();
    fixture.wait_until_saved("app");
    fixture.agent.daemon().kill();
    let file = fixture.agent.state_dir().join("pods.json");
    let saved = std::fs::read_to_string(&file).expect("read the file");
    std::fs::write(&file, saved.replace(r#""bootId":""#, r#""bootId":"earlier-"#)).expect("write it");
    fixture.agent.start();
    assert_refused(fixture, &pod);
    fixture.set_status("app", started(0));
    eventually_eq("it is served again", role("app"), || fixture.role_of(&pod));
}

fn with_nothing_saved_a_sandbox_that_is_newer_than_the_status_is_refused(fixture: &mut Fixture) {
    let (pod, fresh) = (fixture.pod_with("stale", Some("stale"), started(20)), fixture.pod("fresh"));
    fixture.set_status("fresh", started(0));
    fixture.agent.set(WAIT, "0s").launch();
    assert_contains(&fixture.unready_with("/stale is refused"), "newer than its status");
    assert_eq!([fixture.role_of(&pod), fixture.role_of(&fresh)], [Err(404), role("fresh")]);
    fixture.set_status("stale", json!({"status": {"phase": "Succeeded"}}));
    fixture.wait_until_ready();
}

/// Before Kubernetes 1.29 a status does not say when the sandbox was created, so only containers' start times count.
fn the_status_of_a_pod_that_runs_nothing_gives_no_newer_sandbox_its_role(fixture: &mut Fixture) {
    let crash = json!({"terminated": {"exitCode": 1, "startedAt": "2020-01-01T00:00:00Z"}});
    let pods = [("never-started", json!({})), ("crashing", crash)].map(|(name, last)| {
        let status = json!({"name": "main", "image": "none", "imageID": "", "state": {"waiting": {}}, "lastState": last});
        fixture.pod_with(name, Some(name), json!({"status": {"containerStatuses": [status]}}))
    });
    fixture.agent.set(WAIT, "0s").start();
    for pod in &pods {
        assert_refused(fixture, pod);
        fixture.set_status(pod.name(), started(0));
        eventually_eq("it is served once it runs", role(pod.name()), || fixture.role_of(pod));
    }
}

fn a_running_pod_whose_address_has_passed_on_fails_readiness(fixture: &mut Fixture) {
    let old = fixture.pod("app");
    fixture.set_status("app", started(0));
    fixture.agent.set(WAIT, "0s").start();
    let new = fixture.node.replace_pod(&old, "recreated");
    let _bystander = fixture.pod("bystander");
    fixture.unready_with("has passed to another sandbox");
    assert_refused(fixture, &new);
    // The kubelet restarts the pod's containers in its new sandbox.
    fixture.set_status("app", started(-1));
    fixture.wait_until_ready();
    assert_eq!(fixture.role_of(&new), role("app"));
}

fn keys_that_come_after_their_pod_has_gone_are_not_sent(fixture: &mut Fixture) {
    fixture.agent.set(WAIT, "0s").start();
    fixture.aws.set_latency(&fixture.node, Duration::from_secs(3));
    let pod = fixture.pod("app");
    // The agent logs one refusal a minute for each address and reason. Polling over IPv4 before it knows
    // the pod would suppress the line that this test waits for.
    eventually_eq("it is known", Some("app".to_owned()), || listed_role(&pod, Family::V6));
    let mut stream = pod.run(|| TcpStream::connect(metadata_address(Family::V4))).expect("connect");
    write!(stream, "GET {CREDENTIALS}app HTTP/1.0\r\n\r\n").expect("send");
    assert_lists(&pod, "app");
    fixture.remove_pod("app");
    assert_contains(&std::io::read_to_string(stream).expect("read the answer"), " 404 ");
    fixture.wait_for_log("its pod has gone");
}

/// Makes `spoofer` send to the metadata address from the addresses of `owner`.
fn spoof(fixture: &Fixture, spoofer: &Pod, owner: &Pod) {
    for family in Family::BOTH {
        let (address, router) = (owner.ip(family), fixture.node.router_ips()[family]);
        spoofer.namespace().add_address("eth0", address.into()).expect("add an address");
        run(spoofer, &format!("ip route add {} via {router} src {address}", metadata_address(family).ip()));
    }
}

/// Makes the node send the packets for `address` to `pod`, as a forged ARP answer would.
fn poison_neighbour_table(fixture: &Fixture, pod: &Pod, address: std::net::IpAddr) {
    let link = run(pod, "ip -brief link show eth0");
    let hardware = link.split_whitespace().nth(2).expect("it has a hardware address");
    run(&fixture.node, &format!("ip neighbour replace {address} lladdr {hardware} dev cbr0"));
}

fn an_address_stays_with_its_first_sandbox_when_a_neighbour_adds_it(fixture: &mut Fixture) {
    // The spoofer is listed first, and adds the address before the agent starts. The pause makes that address newer
    // than the spoofer's own, in the kernel's timestamps of 10 ms.
    let [spoofer, owner] = ["a-spoofer", "owner"].map(|name| fixture.bridged_pod(name));
    std::thread::sleep(Duration::from_millis(20));
    spoof(fixture, &spoofer, &owner);
    fixture.agent.start();
    let pin = format!("ip saddr {} iifname != \"{}\" drop", owner.ip(Family::V4), owner.link());
    assert_contains(&fixture.nft("list ruleset"), &pin);
}

fn a_bridged_pod_cannot_ask_with_its_neighbours_address(fixture: &mut Fixture) {
    let [owner, spoofer] = ["owner", "spoofer"].map(|name| fixture.bridged_pod(name));
    fixture.agent.set("verify-source", false).start();
    fixture.wait_until_saved("spoofer");
    spoof(fixture, &spoofer, &owner);
    Family::BOTH.into_iter().for_each(|family| poison_neighbour_table(fixture, &spoofer, owner.ip(family)));
    assert_lists(&spoofer, "owner");

    fixture.agent.unset("verify-source").start();
    for uses_br_netfilter in ["0", "1"] {
        for setting in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
            fixture.node.namespace().set_sysctl(setting, uses_br_netfilter).expect("br_netfilter is loaded");
        }
        let repairs = fixture.metric("nodegate_iam_redirect_repairs_total");
        fixture.nft("flush ruleset");
        eventually_eq("it is repaired", true, || {
            fixture.metric("nodegate_iam_redirect_repairs_total") > repairs
        });
        let chain = |hook| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority -400; iifname {} tcp flags syn counter; }};",
                spoofer.link()
            )
        };
        for family in Family::BOTH {
            fixture.nft(&format!("table bridge test {{ {} {} }}", chain("prerouting"), chain("input")));
            let has_seen =
                |hook| !fixture.nft(&format!("list chain bridge test {hook}")).contains("packets 0 ");
            eventually("the packet arrives", || {
                let outcome = spoofer.probe_once(Target::tcp(metadata_address(family).ip(), 80));
                if has_seen("prerouting") { Ok(()) } else { Err(outcome) }
            });
            assert!(!has_seen("input"), "{family}");
            fixture.nft("delete table bridge test");
        }
        let honest = fixture.bridged_pod(&format!("honest-{uses_br_netfilter}"));
        assert_lists(&honest, honest.name());
    }
}

fn answers_to_a_bridged_pod_leave_by_no_other_port(fixture: &mut Fixture) {
    let [owner, listener] = ["owner", "listener"].map(|name| fixture.bridged_pod(name));
    fixture.agent.start();
    let mut stream = owner.run(|| TcpStream::connect(metadata_address(Family::V4))).expect("connect");
    poison_neighbour_table(fixture, &listener, owner.ip(Family::V4));
    let chain = |name, priority| {
        format!(
            "chain {name} {{ type filter hook postrouting priority {priority}; oifname {} tcp sport 80 counter; }};",
            listener.link()
        )
    };
    fixture.nft(&format!("table bridge test {{ {} {} }}", chain("before", -400), chain("after", 400)));
    write!(stream, "GET {CREDENTIALS}owner HTTP/1.1\r\nHost: metadata\r\n\r\n").expect("send");
    let is_empty = |name| fixture.nft(&format!("list chain bridge test {name}")).contains("packets 0 ");
    eventually_eq("the answer is on its way to the listener", false, || is_empty("before"));
    assert!(is_empty("after"));
}

fn a_bridged_pod_is_answered_only_where_it_is_pinned(fixture: &mut Fixture) {
    let [routed, bridged] = one_of_each(fixture);
    fixture.agent.start();
    let status = |pod: &Pod, ip| {
        pod.http_get(SocketAddr::new(ip, Agent::PORT), CREDENTIALS).expect("it answers").status
    };
    let (host, router) = (fixture.node.ip(Family::V4), fixture.node.router_ips().v4);
    assert_eq!([status(&bridged, host), status(&bridged, router), status(&routed, router)], [200, 403, 200]);
}

fn nft_prints_the_pins_truthfully_and_loads_them_again(fixture: &mut Fixture) {
    let _pods = one_of_each(fixture);
    fixture.agent.start();
    let listing = fixture.nft("list ruleset");
    assert_contains(&listing, "comment \"nodegate iam pins, format 1\"");
    fixture.agent.daemon().kill();
    fixture.nft(&format!("flush ruleset\n{listing}"));
    assert_eq!(fixture.nft("list ruleset"), listing);
}

fn a_graceful_stop_removes_the_pins(fixture: &mut Fixture) {
    let _pod = fixture.bridged_pod("app");
    fixture.agent.start();
    assert_contains(&fixture.nft("list tables"), "bridge");
    assert!(fixture.agent.daemon().stop().success());
    assert!(!fixture.nft("list tables").contains("bridge"), "a pin would outlast its port");
}
