//! What happens to real packets on a node that also has a CNI's rules and a firewall.
//!
//! Each test is `PROXY::MODE::TOPIC::SCENARIO`. Most scenarios run for nodegate and for the real kube-proxy, in
//! iptables mode on both back ends and in nftables mode.
#![allow(clippy::unwrap_used)]

mod differential;
mod filter;
mod fixture;
mod handover;
mod nat;
mod portmap;
mod sharing;

use std::sync::Mutex;

use libtest_mimic::{Arguments, Trial};
use testbed::{Cluster, Program};

use crate::fixture::{Fixture, Mode, nodegate};

/// Each thread needs a cluster of its own.
const MAX_THREADS: usize = 3;
/// A scenario takes up to four of the LAN's 250 addresses.
const SCENARIOS_PER_CLUSTER: usize = 60;

/// Idle clusters, each with the number of scenarios that it has seen.
static CLUSTERS: Mutex<Vec<(Cluster, usize)>> = Mutex::new(Vec::new());

/// Which proxies a scenario is for.
#[derive(Clone, Copy, PartialEq)]
enum Proxies {
    Both,
    Nodegate,
}

struct Scenario {
    name: &'static str,
    proxies: Proxies,
    modes: &'static [Mode],
    run: fn(&Fixture),
}

/// Lists a module's scenarios, each with its proxies and its modes.
macro_rules! scenarios {
    ($($name:ident: $proxies:ident in $modes:ident),* $(,)?) => {
        pub(crate) const ALL: &[crate::Scenario] = &[$(crate::Scenario {
            name: concat!(module_path!(), "::", stringify!($name)),
            proxies: crate::Proxies::$proxies,
            modes: crate::fixture::Mode::$modes,
            run: $name,
        }),*];
    };
}
use scenarios;

fn main() {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(MAX_THREADS);
    let run = || libtest_mimic::run(&arguments, trials());
    if arguments.list {
        run().exit();
    }
    testbed::sealed(|| run().exit());
}

fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for scenario in
        [differential::ALL, sharing::ALL, handover::ALL, nat::ALL, filter::ALL].into_iter().flatten()
    {
        let peer = (scenario.proxies == Proxies::Both).then_some(("kube_proxy", Program::KubeProxy));
        for (label, program) in peer.into_iter().chain([("nodegate", nodegate())]) {
            for &mode in scenario.modes {
                let (name, program) = (scenario.name.trim_start_matches("neighbours::"), program.clone());
                trials.push(Trial::test(format!("{label}::{}::{name}", mode.name()), move || {
                    run_scenario(scenario, program, mode);
                    Ok(())
                }));
            }
        }
    }
    trials
}

/// Runs a scenario on an idle cluster. If it fails, the cluster is dropped instead of being reused.
fn run_scenario(scenario: &Scenario, program: Program, mode: Mode) {
    let idle = CLUSTERS.lock().unwrap().pop();
    let (cluster, count) = idle.unwrap_or_else(|| (Cluster::start(1), 0));
    (scenario.run)(&Fixture::new(&cluster, program, mode));
    CLUSTERS.lock().unwrap().extend((count + 1 < SCENARIOS_PER_CLUSTER).then_some((cluster, count + 1)));
}
