//! The `connect` part: the CPU time of opening a connection through Services of several sizes. All proxies run at once
//! and are measured in turns, because the machine's speed drifts by more than they differ.

use testbed::Cluster;

use crate::comparison::Target;
use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::proxy_node::ProxyNode;
use crate::reading::{Reading, percentile};
use crate::shape::{Shape, counted};
use crate::table::Table;
use crate::unit::Unit;
use crate::workload::Workload;

const SHAPE: Shape = Shape::plain(1000, 5);
const SIZES: [u32; 4] = [1, 5, 20, 200];
/// Services with consecutive addresses, so that each of nodegate's maps has one of each size.
const SERVICES_PER_SIZE: usize = 8;
const TURNS: usize = 200;
const CONNECTIONS_IN_A_TURN: usize = 64;
const MODES: [&str; 2] = ["iptables", "nftables"];

pub fn run(options: &Options) -> Table {
    let contenders =
        options.contenders(&[Contender::Nftables, Contender::IptablesLegacy, Contender::IptablesNft]);
    side_by_side(options, &contenders, &MODES)
}

/// The first of `contenders` is nodegate, which runs in each of `modes`.
pub fn side_by_side(options: &Options, contenders: &[Contender], modes: &[&'static str]) -> Table {
    let mut table = Table::new(format!("CPU time of `connect`, among {SHAPE}"), contenders);
    let cluster = Cluster::start(1);
    let mut workload = Workload::create(&cluster, SHAPE);
    // Each frontend, with the index of its size.
    let mut frontends = Vec::new();
    for slice in 0..SIZES.len() * SERVICES_PER_SIZE {
        let size = slice / SERVICES_PER_SIZE;
        workload.replace_all(slice, SIZES[size] as usize).write(cluster.api());
        frontends.push((workload.expectation(slice).frontend, size));
    }
    // A peer's one mode is set already, and stands in the rows of all.
    let own = modes.iter().map(|mode| (Contender::Nodegate, Some(*mode)));
    let setups = Vec::from_iter(own.chain(contenders[1..].iter().map(|peer| (*peer, None))));
    for repeat in 0..options.repeats(Part::Connect) {
        let start = |(number, &(contender, mode)): (usize, &(_, Option<&'static str>))| {
            let mut node =
                ProxyNode::new(&cluster, &format!("node-{repeat}-{number}"), contender, &options.nodegate);
            mode.into_iter().for_each(|mode| _ = node.proxy.set("mode", mode));
            node.proxy.start().wait_until_synced();
            (node, mode, SIZES.map(|_| Vec::<Reading>::new()))
        };
        let mut nodes = Vec::from_iter(setups.iter().enumerate().map(start));
        for _ in 0..TURNS {
            fastrand::shuffle(&mut nodes);
            fastrand::shuffle(&mut frontends);
            let turn = || frontends.iter().cycle().take(CONNECTIONS_IN_A_TURN);
            for (node, _, times) in &mut nodes {
                let measured = node.client.connect_cpu_times(turn().map(|(frontend, _)| *frontend));
                turn().zip(measured).for_each(|((_, size), time)| times[*size].push(time.into()));
            }
        }
        nodes.sort_by_key(|(_, mode, _)| (mode.is_none(), *mode));
        for (mut node, own_mode, times) in nodes {
            for mode in modes.iter().copied().filter(|mode| own_mode.is_none_or(|own| own == *mode)) {
                for (size, times) in SIZES.into_iter().zip(&times) {
                    let measure = format!("{}, with nodegate in {mode} mode", counted(size, "endpoint"));
                    table.add(node.contender, &measure, Unit::Seconds, percentile(times, 50));
                    table.set_target(&measure, Target::WithinPercent(2.0));
                }
            }
            node.clear();
        }
    }
    table
}
