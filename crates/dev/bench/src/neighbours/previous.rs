//! Compares connect time and change latency with an earlier release. Both releases run at once and are measured
//! alternately, because the machine's speed drifts by more than the releases differ.

use std::path::Path;
use std::thread;
use std::time::Duration;

use testbed::{Cluster, scratch_file};

use crate::comparison::Target;
use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::proxy_node::ProxyNode;
use crate::reading::{Reading, Stopwatch, percentile};
use crate::shape::Shape;
use crate::table::Table;
use crate::unit::Unit;
use crate::workload::Workload;

const SHAPE: Shape = Shape::plain(1000, 5);
const TURNS: usize = 400;
const CONNECTIONS_IN_A_TURN: usize = 42;
const TIMED_CHANGES: usize = 200;
/// Rules of the kinds that the kubelet and flannel keep. With them, iptables' hooks exist under either release.
const USUAL_RULES: &str = "*filter
:KUBE-FIREWALL - [0:0]
:CNI-FORWARD - [0:0]
-A INPUT -j KUBE-FIREWALL
-A OUTPUT -j KUBE-FIREWALL
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A FORWARD -m comment --comment pods -j CNI-FORWARD
-A CNI-FORWARD -s 198.18.0.0/15 -m comment --comment pods -j ACCEPT
-A CNI-FORWARD -d 198.18.0.0/15 -m comment --comment pods -j ACCEPT
COMMIT
*nat
:CNI-POSTROUTING - [0:0]
-A POSTROUTING -m comment --comment pods -j CNI-POSTROUTING
-A CNI-POSTROUTING -m mark --mark 0x4000/0x4000 -m comment --comment pods -j RETURN
-A CNI-POSTROUTING -s 198.18.0.0/15 -d 198.18.0.0/15 -m comment --comment pods -j RETURN
-A CNI-POSTROUTING -s 198.18.0.0/15 ! -d 224.0.0.0/4 -m comment --comment pods -j MASQUERADE
COMMIT
";
/// The mode, what to call the node, and the rules that it has before the proxy starts.
const SETUPS: [(&str, &str, &str); 3] = [
    ("iptables", "a bare node", ""),
    ("iptables", "beside a kubelet's and a CNI's rules", USUAL_RULES),
    ("nftables", "a bare node", ""),
];

pub fn run(options: &Options, previous: &Path) -> Table {
    let contenders = [(Contender::Nodegate, &*options.nodegate), (Contender::Previous, previous)];
    let mut table =
        Table::new(format!("Against an earlier release, with {SHAPE}"), &contenders.map(|it| it.0));
    let cluster = Cluster::start(1);
    let mut workload = Workload::create(&cluster, SHAPE);
    let cut_off = options.cut_off(Part::Neighbours);
    for (number, (mode, node, rules)) in
        (0..options.repeats(Part::Neighbours)).flat_map(|_| SETUPS).enumerate()
    {
        let mut proxy_nodes = contenders.map(|(contender, binary)| {
            let name = format!("{contender:?}-{number}").to_lowercase();
            let mut proxy_node = ProxyNode::new(&cluster, &name, contender, binary);
            proxy_node.node.exec("iptables-nft-restore", &[&scratch_file(rules).display().to_string()]);
            proxy_node.proxy.set("mode", mode).start().wait_until_synced();
            proxy_node
        });
        let (sample, mut connections, mut changes) = (workload.sample(), [vec![], vec![]], [vec![], vec![]]);
        for side in (0..2).cycle().take(2 * TURNS) {
            let frontends = sample.iter().map(|it| it.frontend).cycle().take(CONNECTIONS_IN_A_TURN);
            let times = proxy_nodes[side].client.connect(frontends).into_iter();
            connections[side].extend(times.map(|time| Reading::from(time.expect("no connection fails"))));
        }
        for (slice, side) in (0..2).cycle().take(2 * TIMED_CHANGES).enumerate() {
            thread::sleep(Duration::from_millis(20));
            let change = workload.replace_all(slice, SHAPE.slice_len());
            let stopwatch = Stopwatch::start(cut_off);
            change.write(cluster.api());
            changes[side]
                .push(proxy_nodes[side].client.time_until(stopwatch, &[workload.expectation(slice)]));
        }
        let connect = format!("TCP connect through a Service in {mode} mode, {node}, median");
        let change = format!("Slice write begun until traffic moves in {mode} mode, {node}, median");
        for (side, proxy_node) in proxy_nodes.iter_mut().enumerate() {
            table.add(proxy_node.contender, &connect, Unit::Seconds, percentile(&connections[side], 50));
            table.add(proxy_node.contender, &change, Unit::Seconds, percentile(&changes[side], 50));
            proxy_node.clear();
        }
        table.set_target(&connect, Target::WithinPercent(3.0));
    }
    table
}
