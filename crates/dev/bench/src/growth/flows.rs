//! How long a proxy takes to delete the conntrack entries of a removed UDP endpoint, on a node with many flows.

use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread;
use std::time::Duration;

use netfilter::conntrack::{self, Flow, Scope};
use serde_json::json;
use testbed::{Api, Endpoint, EndpointSlice, Family, Host, Service, ranges};

use crate::comparison::Target;
use crate::options::{Options, Part};
use crate::proxy_node::ProxyNode;
use crate::reading::{Stopwatch, percentile};
use crate::scale::turn::{CutOff, Turn, take_turns};
use crate::shape::{Shape, counted};
use crate::table::Table;
use crate::unit::Unit;
use crate::usage::{self, PeakMemory};
use crate::workload::{FIRST_POD, TARGET_PORT};

const FLOWS: u32 = 200_000;
const OTHER_SERVICES: u32 = 1000;
/// The client sends from these addresses, since one address has too few ports.
const SOURCE_NETWORK: &str = "198.18.31.0/24";
const FIRST_SOURCE: u32 = 31 << 8 | 1;
const PORTS_PER_SOURCE: u32 = 25_000;
const CHANGE_PAUSE: Duration = Duration::from_millis(20);

/// A UDP Service of one endpoint. The number selects its ClusterIP. All of these Services have the same port, so a
/// proxy cannot have the kernel filter their flows by port.
#[derive(Clone, Copy)]
struct UdpService(u16);

const MOVED: UdpService = UdpService(0);
const UNTOUCHED: UdpService = UdpService(1);

pub fn run(options: &Options) -> Table {
    // Stay within 80% of `nf_conntrack_max`, or the kernel would evict the flows that are being counted. The limit
    // applies to the whole machine, so the benchmark must not raise it.
    let flows = (FLOWS / options.growth.shrink).min(read_setting("nf_conntrack_max") / 5 * 4);
    let title = format!("A UDP endpoint with half of {} is replaced", counted(flows, "flow"));
    let shape = Shape::plain(OTHER_SERVICES, 5).shrunk(options.growth.shrink);
    take_turns(options, Part::Growth, title, shape, |turn| measure(turn, flows / 2))
}

fn measure(turn: &mut Turn<'_>, flows_each: u32) -> Result<(), CutOff> {
    [MOVED, UNTOUCHED].iter().for_each(|service| service.set_endpoint(turn.api, FIRST_POD));
    let (sample, stopwatch) = (turn.workload.sample(), Stopwatch::start(turn.cut_off));
    let proxy = turn.proxy_node.proxy.start();
    if stopwatch.until(|| proxy.is_synced()).is_cut_off
        || turn.proxy_node.client.time_until(stopwatch, &sample).is_cut_off
    {
        return Err(CutOff);
    }
    fill(&turn.proxy_node, flows_each);
    let (node, pid) = (Host::clone(&turn.proxy_node.node), turn.pid());
    let (all, untouched) = (tracked(&node), UNTOUCHED.flows(&node));
    turn.add_uncompared("Flows tracked before", Unit::Count, all as usize);
    turn.add("Resident memory before", Unit::Bytes, usage::resident_bytes(pid));

    let (peak, cpu_before) = (PeakMemory::watch(pid), turn.cpu_time());
    let stopwatch = Stopwatch::start(turn.cut_off);
    MOVED.set_endpoint(turn.api, FIRST_POD + 1);
    let (cleaned, moves) = thread::scope(|scope| {
        // Counting one Service's flows walks the whole conntrack table, so do that only once the total has dropped.
        let is_clean = || tracked(&node) < all - flows_each / 10 * 9 && MOVED.flows(&node) == 0;
        let cleaning = scope.spawn(move || stopwatch.until(is_clean));
        let mut moves = Vec::new();
        while moves.is_empty() || !cleaning.is_finished() {
            thread::sleep(CHANGE_PAUSE);
            moves.push(turn.move_traffic(moves.len(), turn.workload.shape.slice_len()).1);
        }
        (cleaning.join().expect("counting does not panic"), moves)
    });
    let cpu = turn.cpu_time().saturating_sub(cpu_before);
    turn.add("Slice write begun until its flows are gone", Unit::Seconds, cleaned);
    turn.add("CPU meanwhile", Unit::Seconds, cpu);
    turn.record_peak_memory(peak);
    for (name, percent) in [("median", 50), ("slowest", 100)] {
        turn.add(
            &format!("Other Services' changes meanwhile, {name}"),
            Unit::Seconds,
            percentile(&moves, percent),
        );
    }
    turn.add_uncompared("Changes timed", Unit::Count, moves.len());
    let lost = untouched.saturating_sub(UNTOUCHED.flows(&node));
    turn.add_with_target("Other flows lost", Unit::Count, lost, Target::AtMost(0.0));
    Ok(())
}

/// Sends one datagram for each flow. Nothing listens, and the node keeps the flows for an hour.
fn fill(ProxyNode { node, client, .. }: &ProxyNode, flows_each: u32) {
    node.namespace()
        .set_sysctl("netfilter/nf_conntrack_udp_timeout", "3600")
        .expect("set the node's timeout");
    client.pod().exec("ip", &["route", "add", "local", SOURCE_NETWORK, "dev", "lo"]);
    node.exec("ip", &["route", "add", SOURCE_NETWORK, "via", &client.pod().ip(Family::V4).to_string()]);
    client.pod().run(|| {
        for number in 0..2 * flows_each {
            let address = ranges::PODS.nth(FIRST_SOURCE + number / PORTS_PER_SOURCE).v4;
            let socket = UdpSocket::bind((address, 1024 + (number % PORTS_PER_SOURCE) as u16));
            let service = if number % 2 == 0 { MOVED } else { UNTOUCHED };
            socket.and_then(|it| it.send_to(b"?", service.frontend())).expect("send a datagram");
        }
    });
}

fn tracked(node: &Host) -> u32 {
    node.run(|| read_setting("nf_conntrack_count"))
}

fn read_setting(name: &str) -> u32 {
    let text = fs::read_to_string(format!("/proc/sys/net/netfilter/{name}"));
    text.ok().and_then(|text| text.trim().parse().ok()).expect("the module nf_conntrack is loaded")
}

impl UdpService {
    fn address(self) -> IpAddr {
        ranges::SERVICES.nth(20 + u32::from(self.0)).v4
    }

    fn frontend(self) -> SocketAddr {
        SocketAddr::new(self.address(), 5300)
    }

    fn set_endpoint(self, api: &Api, pod: u32) {
        let service = Service::new(&format!("udp-{}", self.0))
            .udp("udp", self.frontend().port())
            .spec(json!({"clusterIP": self.address()}));
        if pod == FIRST_POD {
            api.apply(service.clone());
        }
        let endpoint = Endpoint::new("udp", ranges::PODS.nth(pod), "worker-000", "zone-0");
        api.apply(EndpointSlice::new(&service, Family::V4, TARGET_PORT).endpoints([endpoint]));
    }

    fn flows(self, node: &Host) -> usize {
        let (scope, mut count) = (Scope::Udp(netfilter::Family::Ipv4, Some(self.frontend().port())), 0);
        let note = |flow: Flow| count += usize::from(flow.destination == self.frontend());
        node.run(|| conntrack::list_flows(scope, note)).expect("list the node's flows");
        count
    }
}
