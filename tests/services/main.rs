//! What happens to real packets, under nodegate and under the real kube-proxy in nftables mode.
//!
//! Every scenario runs once for each proxy, as the test `PROXY::TOPIC::SCENARIO`, so a filter such as
//! `nodegate::`, `::affinity::` or `kube_proxy::udp` picks some out. The two proxies must agree, except
//! where [`differences`] says how they do not. The scenarios for what only nodegate has run only for it.

mod differences;
mod harness;
mod scenarios;

use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::thread;

use libtest_mimic::{Arguments, Trial};
use testbed::Program;

use crate::harness::{AGREEMENTS, Fixture, Topology};

/// Each thread needs a cluster of its own, and starting more than these costs more than it saves.
const MOST_THREADS: usize = 4;

static IDLE_TOPOLOGIES: Mutex<Vec<Topology>> = Mutex::new(Vec::new());

fn main() {
    let mut arguments = Arguments::from_args();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    // A scenario spends a third of its time waiting.
    arguments.test_threads.get_or_insert(MOST_THREADS.min(cores + 1));
    let run = || libtest_mimic::run(&arguments, trials());
    if arguments.list {
        run().exit();
    }
    testbed::sealed(|| {
        let conclusion = run();
        println!("explain agreed with the packets {} times\n", AGREEMENTS.load(Ordering::Relaxed));
        conclusion.exit()
    });
}

fn trials() -> Vec<Trial> {
    let nodegate = Program::Nodegate(env!("CARGO_BIN_EXE_nodegate").into());
    let mut trials = Vec::new();
    for (label, program) in [("kube_proxy", Program::KubeProxy), ("nodegate", nodegate)] {
        let is_nodegate = |_: &&_| program != Program::KubeProxy;
        let own = scenarios::NODEGATE_ONLY.iter().copied().flatten().filter(is_nodegate);
        let usual = own.chain(scenarios::ALL.iter().copied().flatten()).map(|it| (it, false));
        let sctp = scenarios::NODEGATE_ONLY_NEEDING_SCTP
            .iter()
            .copied()
            .flatten()
            .filter(is_nodegate)
            .chain(scenarios::NEEDING_SCTP);
        for (&(name, scenario), is_ignored) in usual.chain(sctp.map(|it| (it, true))) {
            let name = name.rsplit_once("scenarios::").map_or(name, |(_, name)| name);
            let program = program.clone();
            let trial = Trial::test(format!("{label}::{name}"), move || {
                run_scenario(scenario, program);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(is_ignored));
        }
    }
    trials
}

/// A failing scenario's topology is dropped and not reused, so that no other scenario inherits its state.
fn run_scenario(scenario: fn(&Fixture), program: Program) {
    let idle = IDLE_TOPOLOGIES.lock().expect("nothing panics under this lock").pop();
    let topology = idle.unwrap_or_else(Topology::new);
    let fixture = Fixture::new(&topology, program);
    scenario(&fixture);
    fixture.tear_down();
    IDLE_TOPOLOGIES.lock().expect("nothing panics under this lock").push(topology);
}
