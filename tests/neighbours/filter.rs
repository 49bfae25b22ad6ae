//! Firewalls, and what the proxy itself refuses or drops.

use std::net::TcpStream;
use std::time::Duration;

use testbed::{Failure, Family, Host, Iptables, Protocol, Target, eventually, eventually_eq, ranges};

use crate::fixture::{Fixture, Mode, TARGET_PORT, await_outcome, expect, tcp_and_udp};
use crate::scenarios;

scenarios! {
    service_traffic_passes_a_forward_policy_of_drop: Both in IPTABLES,
    in_ipvs_mode_unmasqueraded_traffic_passes_a_drop_policy_but_no_drop_rule: Nodegate in IPTABLES,
    in_the_other_back_end_only_the_policy_is_overridden: Nodegate in IPTABLES,
    a_policy_is_overridden_in_a_back_end_that_was_unused_so_far: Nodegate in IPTABLES,
    health_check_ports_pass_an_input_policy_of_drop: Both in IPTABLES,
    replies_to_untracked_packets_pass: Both in ALL,
    a_segment_far_outside_the_window_ends_no_connection: Both in ALL,
    only_nftables_mode_guards_the_service_network: Both in ALL,
    tcp_is_refused_whatever_the_limit_on_icmp: Nodegate in ALL,
}

fn service_traffic_passes_a_forward_policy_of_drop(fixture: &Fixture) {
    fixture.iptables("-P FORWARD DROP");
    let (web, idle) = (fixture.deploy(fixture.service("web")), fixture.store(fixture.service("idle")));
    let mut proxy = fixture.start();
    for is_running in [true, false] {
        expect(&fixture.external_client, &fixture.node_ports(&web), Ok("server"));
        expect(&fixture.server, &web.cluster_targets(), Ok("server"));
        expect(&fixture.client, &idle.cluster_targets(), Err(Failure::Refused));
        // The firewall still decides on all other traffic, including a pod's unmasqueraded connections to Services.
        expect(
            &fixture.external_client,
            &tcp_and_udp(fixture.server.ips(), TARGET_PORT),
            Err(Failure::Dropped),
        );
        expect(&fixture.client, &web.cluster_targets(), Err(Failure::Dropped));
        if is_running {
            proxy.kill();
        }
    }
}

fn in_ipvs_mode_unmasqueraded_traffic_passes_a_drop_policy_but_no_drop_rule(fixture: &Fixture) {
    fixture.iptables("-P FORWARD DROP");
    for family in Family::BOTH {
        let policy = format!("-A FORWARD -s {} -j DROP", fixture.other.ip(family));
        fixture.mode.back_end().run(&fixture.node, family, &policy);
    }
    fixture.iptables("-t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to-destination {other}");
    let web = fixture.deploy(fixture.service("web"));
    let mut proxy = fixture.proxy(fixture.program.clone());
    proxy.set("mode", "ipvs").start().wait_until_synced();
    expect(&fixture.client, &web.cluster_targets(), Ok("server"));
    expect(&fixture.other, &web.cluster_targets(), Err(Failure::Dropped));
    expect(&fixture.external_client, &[Target::tcp(fixture.node.ip(Family::V4), 81)], Err(Failure::Dropped));

    // A flow that gets no reply, such as syslog's, stays in the state NEW. Its later packets must pass too.
    let mut one_way = fixture.client.open(web.cluster_targets()[1]).unwrap();
    fixture.server.filter_input("udp dport 8080 drop");
    assert_eq!(one_way.ask_once(), Err(Failure::Dropped));
    fixture.server.exec("nft", &["delete table inet test"]);
    assert_eq!(one_way.ask().unwrap().backend, "server");
    assert_eq!(fixture.node.exec("conntrack", &["--dump", "--mark", "0x8000/0x8000"]), "");

    fixture.iptables("-A FORWARD -i pod+ -j REJECT");
    await_outcome(&fixture.client, &web.cluster_targets(), Err(Failure::Refused));
    // Calico keeps moving its jump to the end of the chain, so nodegate must not compete for that place.
    fixture.iptables("-N cali-FORWARD");
    fixture.iptables("-A FORWARD -j cali-FORWARD");
    eventually_eq("our rule goes", false, || fixture.saved().contains("NODEGATE-FORWARD"));
}

fn in_other_back_end(fixture: &Fixture, arguments: &str) {
    let other = if fixture.mode.back_end() == Iptables::Nft { Iptables::Legacy } else { Iptables::Nft };
    for family in Family::BOTH {
        other.run(&fixture.node, family, arguments);
    }
}

fn a_policy_is_overridden_in_a_back_end_that_was_unused_so_far(fixture: &Fixture) {
    // Listing creates a legacy table. A new policy then sends no event, and does not change the table's size.
    in_other_back_end(fixture, "-S");
    let web = fixture.deploy(fixture.service("web"));
    let _proxy = fixture.start();
    in_other_back_end(fixture, "-P FORWARD DROP");
    await_outcome(&fixture.external_client, &fixture.node_ports(&web), Ok("server"));
}

fn in_the_other_back_end_only_the_policy_is_overridden(fixture: &Fixture) {
    let firewall = |rule: &str| in_other_back_end(fixture, rule);
    firewall("-P FORWARD DROP");
    let web = fixture.deploy(fixture.service("web"));
    let (tcp, udp): (Vec<_>, Vec<_>) =
        fixture.node_ports(&web).into_iter().partition(|it| it.protocol == Protocol::Tcp);
    let _proxy = fixture.start();
    expect(&fixture.external_client, &fixture.node_ports(&web), Ok("server"));
    firewall("-A FORWARD -p udp -j REJECT");
    await_outcome(&fixture.external_client, &udp, Err(Failure::Refused));
    expect(&fixture.external_client, &tcp, Ok("server"));
}

fn health_check_ports_pass_an_input_policy_of_drop(fixture: &Fixture) {
    fixture.drop_input_by_default();
    let _proxy = fixture.start();
    let web = fixture.deploy(fixture.service("web").load_balancer([]).external_local());
    let port = web.health_check_port();
    for ip in fixture.node.ips() {
        eventually("the port is open", || {
            fixture
                .external_client
                .run(|| TcpStream::connect_timeout(&(ip, port).into(), Duration::from_millis(100)))
        });
        eventually_eq("it answers", Ok(200), || {
            fixture.external_client.http_get((ip, port), "/").map(|it| it.status)
        });
    }
    assert!(fixture.saved().contains(&format!("--dport {port}")));
    fixture.delete(&web);
    eventually_eq("the rule is gone", false, || fixture.saved().contains(&format!("--dport {port}")));
}

fn replies_to_untracked_packets_pass(fixture: &Fixture) {
    fixture.deploy(fixture.service("web"));
    let _proxy = fixture.start();
    let targets: Vec<_> = fixture.server.ips().into_iter().map(|ip| Target::tcp(ip, TARGET_PORT)).collect();
    let closed: Vec<_> = fixture.server.ips().into_iter().map(|ip| Target::tcp(ip, 9)).collect();
    fixture
        .iptables(&format!("-t raw -A PREROUTING -p tcp -m multiport --dports 9,{TARGET_PORT} -j NOTRACK"));
    // kube-proxy's iptables mode drops every invalid packet that no earlier rule accepts.
    let passes = fixture.is_nodegate() || fixture.mode == Mode::Nftables;
    expect(&fixture.client, &targets, if passes { Ok("server") } else { Err(Failure::Dropped) });
    fixture.iptables("-I FORWARD -i pod+ -j ACCEPT");
    expect(&fixture.client, &targets, Ok("server"));
    expect(&fixture.client, &closed, Err(Failure::Refused));
}

/// Whether a connection goes on after `sender` has sent one segment with a sequence number that is 1 GiB ahead.
fn survives(client: &Host, target: Target, sender: &Host) -> bool {
    let mut flow = client.open(target).unwrap();
    flow.ask().unwrap();
    // nft has no addition, so add 2^30 with XOR and an explicit carry.
    let rules = "table inet stray {
        chain ahead {
            tcp sequence & 0x40000000 == 0 tcp sequence set tcp sequence ^ 0x40000000 return
            tcp sequence set tcp sequence ^ 0xc0000000
        }
        chain out { type filter hook output priority 0;
            tcp flags & psh == psh numgen inc mod 1000000 == 0 counter jump ahead
        }
    }";
    sender.exec("nft", &[rules]);
    let goes_on = flow.ask().and_then(|_| flow.ask()).is_ok();
    assert!(sender.exec("nft", &["list table inet stray"]).contains("packets 1 "));
    sender.exec("nft", &["delete table inet stray"]);
    goes_on
}

fn a_segment_far_outside_the_window_ends_no_connection(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web"));
    let _proxy = fixture.start();
    let tcp = |targets: Vec<Target>| targets.into_iter().filter(|it| it.protocol == Protocol::Tcp);
    for target in tcp(fixture.node_ports(&web)) {
        assert_eq!(
            survives(&fixture.external_client, target, &fixture.server),
            fixture.is_nodegate(),
            "a reply, {target}"
        );
        assert_eq!(
            survives(&fixture.external_client, target, &fixture.external_client),
            fixture.is_nodegate(),
            "a request, {target}"
        );
    }
    for target in tcp(web.cluster_targets()) {
        let expected = fixture.is_nodegate() || fixture.mode != Mode::Nftables;
        assert_eq!(
            survives(&fixture.client, target, &fixture.server),
            expected,
            "an unmasqueraded reply, {target}"
        );
    }
}

fn only_nftables_mode_guards_the_service_network(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web"));
    let unallocated = ranges::SERVICES.nth(2);
    // Give a real host both an unallocated Service address and the Service's own ClusterIP, to see what reaches it.
    for ip in unallocated.into_iter().chain(web.cluster_ips()) {
        fixture.other.namespace().add_address("eth0", ip.into()).unwrap();
        let via = fixture.other.ip(Family::of(ip)).to_string();
        fixture.node.exec("ip", &["route", "add", &ip.to_string(), "via", &via]);
    }
    let (host, other_port) = (tcp_and_udp(unallocated, 81), tcp_and_udp(web.cluster_ips(), 81));
    let _echo = fixture.other.serve_at([&host[..], &other_port].concat());
    let mut proxy = fixture.start();
    if fixture.mode == Mode::Nftables {
        // kube-proxy does not wait for the ServiceCIDRs, and goes without them until its next start.
        eventually("it has the ServiceCIDRs", || {
            let rules = fixture.node.exec("nft", &["list ruleset"]);
            let has_them = ranges::SERVICES.into_iter().all(|range| rules.contains(&range.to_string()));
            has_them.then_some(()).ok_or_else(|| proxy.restart().daemon().pid())
        });
    }
    for client in [&*fixture.client, &fixture.node] {
        expect(client, &web.cluster_targets(), Ok("server"));
        let is_guarded = fixture.mode == Mode::Nftables;
        expect(client, &host, if is_guarded { Err(Failure::Dropped) } else { Ok("other") });
        expect(client, &other_port, if is_guarded { Err(Failure::Refused) } else { Ok("other") });
    }
}

fn tcp_is_refused_whatever_the_limit_on_icmp(fixture: &Fixture) {
    let idle = fixture.store(fixture.service("idle"));
    let _proxy = fixture.start();
    let _listener = fixture.node.serve_at(fixture.node_ports(&idle));
    // Block ICMP errors altogether. The kernel's own rate limit would not reliably take effect in a test.
    let no_icmp = "table inet quiet { chain out { type filter hook output priority 0; \
                   icmp type destination-unreachable drop; icmpv6 type destination-unreachable drop; }; }";
    fixture.node.exec("nft", &[no_icmp]);
    let mut targets = [idle.cluster_targets(), fixture.node_ports(&idle)].concat();
    targets.retain(|target| target.protocol == Protocol::Tcp);
    for client in [&fixture.external_client, &fixture.client, &fixture.node] {
        expect(client, &targets.repeat(20), Err(Failure::Refused));
    }
}
