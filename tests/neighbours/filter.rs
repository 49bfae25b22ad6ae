//! Firewalls, and what the proxy itself refuses or drops.

use std::net::TcpStream;
use std::time::Duration;

use testbed::{Failure, Family, Host, Iptables, Protocol, Target, eventually, eventually_eq, ranges};

use crate::scenarios;
use crate::site::{Mode, Site, TARGET_PORT, await_outcome, expect, tcp_and_udp};

scenarios! {
    service_traffic_passes_a_forward_policy_of_drop: Both in IPTABLES,
    in_ipvs_mode_so_does_unmasqueraded_traffic_but_no_rule_is_overridden: Nodegate in IPTABLES,
    in_the_other_back_end_only_the_policy_is_overridden: Nodegate in IPTABLES,
    health_check_ports_pass_an_input_policy_of_drop: Both in IPTABLES,
    replies_to_untracked_packets_pass: Both in ALL,
    a_segment_far_outside_the_window_ends_no_connection: Both in ALL,
    only_nftables_mode_guards_the_service_network: Both in ALL,
    tcp_is_refused_whatever_the_limit_on_icmp: Nodegate in ALL,
}

fn service_traffic_passes_a_forward_policy_of_drop(site: &Site) {
    site.iptables("-P FORWARD DROP");
    let (web, idle) = (site.deploy(site.service("web")), site.store(site.service("idle")));
    let mut proxy = site.start();
    for is_running in [true, false] {
        expect(&site.outsider, &site.node_ports(&web), Ok("server"));
        expect(&site.server, &web.cluster_targets(), Ok("server"));
        expect(&site.client, &idle.cluster_targets(), Err(Failure::Refused));
        // The firewall still decides on all else, a pod's unmasqueraded connections included.
        expect(&site.outsider, &tcp_and_udp(site.server.ips(), TARGET_PORT), Err(Failure::TimedOut));
        expect(&site.client, &web.cluster_targets(), Err(Failure::TimedOut));
        if is_running {
            proxy.kill();
        }
    }
}

fn in_ipvs_mode_so_does_unmasqueraded_traffic_but_no_rule_is_overridden(site: &Site) {
    site.iptables("-P FORWARD DROP");
    for family in Family::BOTH {
        let policy = format!("-A FORWARD -s {} -j DROP", site.other.ip(family));
        site.mode.back_end().run(&site.node, family, &policy);
    }
    site.iptables("-t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to-destination {other}");
    let web = site.deploy(site.service("web"));
    let mut proxy = site.proxy(site.program.clone());
    proxy.set("mode", "ipvs").start().wait_until_synced();
    expect(&site.client, &web.cluster_targets(), Ok("server"));
    expect(&site.other, &web.cluster_targets(), Err(Failure::TimedOut));
    expect(&site.outsider, &[Target::tcp(site.node.ip(Family::V4), 81)], Err(Failure::TimedOut));

    // A flow that gets no reply stays new, as syslog's does.
    let mut one_way = site.client.open(web.cluster_targets()[1]).unwrap();
    site.server.filter_input("udp dport 8080 drop");
    assert_eq!(one_way.glance(), Err(Failure::TimedOut));
    site.server.exec("nft", &["delete table inet test"]);
    assert_eq!(one_way.ask().unwrap().backend, "server");
    assert_eq!(site.node.exec("conntrack", &["--dump", "--mark", "0x8000/0x8000"]), "");

    site.iptables("-A FORWARD -i pod+ -j REJECT");
    await_outcome(&site.client, &web.cluster_targets(), Err(Failure::Refused));
    // Calico insists on being last.
    site.iptables("-N cali-FORWARD");
    site.iptables("-A FORWARD -j cali-FORWARD");
    eventually_eq("our rule goes", false, || site.saved().contains("NODEGATE-FORWARD"));
}

fn in_the_other_back_end_only_the_policy_is_overridden(site: &Site) {
    let other = if site.mode.back_end() == Iptables::Nft { Iptables::Legacy } else { Iptables::Nft };
    let firewall = |rule: &str| Family::BOTH.map(|family| other.run(&site.node, family, rule));
    firewall("-P FORWARD DROP");
    let web = site.deploy(site.service("web"));
    let (tcp, udp): (Vec<_>, Vec<_>) =
        site.node_ports(&web).into_iter().partition(|it| it.protocol == Protocol::Tcp);
    let _proxy = site.start();
    expect(&site.outsider, &site.node_ports(&web), Ok("server"));
    firewall("-A FORWARD -p udp -j REJECT");
    await_outcome(&site.outsider, &udp, Err(Failure::Refused));
    expect(&site.outsider, &tcp, Ok("server"));
}

fn health_check_ports_pass_an_input_policy_of_drop(site: &Site) {
    site.drop_input_by_default();
    let _proxy = site.start();
    let web = site.deploy(site.service("web").load_balancer([]).external_local());
    let port = web.health_check_port();
    for ip in site.node.ips() {
        eventually("the port is open", || {
            site.outsider.run(|| TcpStream::connect_timeout(&(ip, port).into(), Duration::from_millis(100)))
        });
        eventually_eq("it answers", Ok(200), || site.outsider.http_get((ip, port), "/").map(|it| it.status));
    }
    assert!(site.saved().contains(&format!("--dport {port}")));
    site.delete(&web);
    eventually_eq("the rule is gone", false, || site.saved().contains(&format!("--dport {port}")));
}

fn replies_to_untracked_packets_pass(site: &Site) {
    site.deploy(site.service("web"));
    let _proxy = site.start();
    let targets: Vec<_> = site.server.ips().into_iter().map(|ip| Target::tcp(ip, TARGET_PORT)).collect();
    let closed: Vec<_> = site.server.ips().into_iter().map(|ip| Target::tcp(ip, 9)).collect();
    site.iptables(&format!("-t raw -A PREROUTING -p tcp -m multiport --dports 9,{TARGET_PORT} -j NOTRACK"));
    // kube-proxy's iptables mode drops every invalid packet that no earlier rule accepts.
    let passes = site.is_nodegate() || site.mode == Mode::Nftables;
    expect(&site.client, &targets, if passes { Ok("server") } else { Err(Failure::TimedOut) });
    site.iptables("-I FORWARD -i pod+ -j ACCEPT");
    expect(&site.client, &targets, Ok("server"));
    expect(&site.client, &closed, Err(Failure::Refused));
}

/// Whether a connection goes on after `sender` has sent one segment with a sequence number that is 1 GiB ahead.
fn survives(client: &Host, target: Target, sender: &Host) -> bool {
    let mut flow = client.open(target).unwrap();
    flow.ask().unwrap();
    // nft cannot add, so the carry is spelt out.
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

fn a_segment_far_outside_the_window_ends_no_connection(site: &Site) {
    let web = site.deploy(site.service("web"));
    let _proxy = site.start();
    let tcp = |targets: Vec<Target>| targets.into_iter().filter(|it| it.protocol == Protocol::Tcp);
    for target in tcp(site.node_ports(&web)) {
        assert_eq!(survives(&site.outsider, target, &site.server), site.is_nodegate(), "a reply, {target}");
        assert_eq!(
            survives(&site.outsider, target, &site.outsider),
            site.is_nodegate(),
            "a request, {target}"
        );
    }
    for target in tcp(web.cluster_targets()) {
        let expected = site.is_nodegate() || site.mode != Mode::Nftables;
        assert_eq!(
            survives(&site.client, target, &site.server),
            expected,
            "an unmasqueraded reply, {target}"
        );
    }
}

fn only_nftables_mode_guards_the_service_network(site: &Site) {
    let web = site.deploy(site.service("web"));
    let unallocated = ranges::SERVICES.nth(2);
    // A real host has both an address that no Service has, and one that a Service has with other ports.
    for ip in unallocated.into_iter().chain(web.cluster_ips()) {
        site.other.namespace().add_address("eth0", ip.into()).unwrap();
        let via = site.other.ip(Family::of(ip)).to_string();
        site.node.exec("ip", &["route", "add", &ip.to_string(), "via", &via]);
    }
    let (host, other_port) = (tcp_and_udp(unallocated, 81), tcp_and_udp(web.cluster_ips(), 81));
    let _echo = site.other.serve_at([&host[..], &other_port].concat());
    let mut proxy = site.start();
    if site.mode == Mode::Nftables {
        // kube-proxy does not wait for the ServiceCIDRs, and goes without them until its next start.
        eventually("it has the ServiceCIDRs", || {
            let rules = site.node.exec("nft", &["list ruleset"]);
            let has_them = ranges::SERVICES.into_iter().all(|range| rules.contains(&range.to_string()));
            has_them.then_some(()).ok_or_else(|| proxy.restart().daemon().pid())
        });
    }
    for client in [&*site.client, &site.node] {
        expect(client, &web.cluster_targets(), Ok("server"));
        let is_guarded = site.mode == Mode::Nftables;
        expect(client, &host, if is_guarded { Err(Failure::TimedOut) } else { Ok("other") });
        expect(client, &other_port, if is_guarded { Err(Failure::Refused) } else { Ok("other") });
    }
}

fn tcp_is_refused_whatever_the_limit_on_icmp(site: &Site) {
    let idle = site.store(site.service("idle"));
    let _proxy = site.start();
    let _listener = site.node.serve_at(site.node_ports(&idle));
    // Stricter than the kernel's limit, of which a test could otherwise not be sure.
    let no_icmp = "table inet quiet { chain out { type filter hook output priority 0; \
                   icmp type destination-unreachable drop; icmpv6 type destination-unreachable drop; }; }";
    site.node.exec("nft", &[no_icmp]);
    let mut targets = [idle.cluster_targets(), site.node_ports(&idle)].concat();
    targets.retain(|target| target.protocol == Protocol::Tcp);
    for client in [&site.outsider, &site.client, &site.node] {
        expect(client, &targets.repeat(20), Err(Failure::Refused));
    }
}
