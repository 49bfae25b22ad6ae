//! Constant traffic and churn, while one fault follows another. `scripts/soak` runs it for any length of time.

mod churn;
mod faults;
mod plan;
mod rebuild;
mod services;
mod site;
mod traffic;
mod usage;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::churn::Churn;
use crate::faults::Faults;
use crate::plan::{Plan, Step};
use crate::rebuild::Twin;
use crate::site::Site;
use crate::traffic::Ledger;

#[test]
fn connections_rules_and_resources_outlast_every_fault() {
    testbed::sealed(|| {
        let plan = Plan::from_environment();
        println!("Soaking for {0:?}. To replay: scripts/soak {0:?} {1}", plan.duration, plan.seed);
        soak(&plan);
    });
}

fn soak(plan: &Plan) {
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let site = Site::start();
    let (steady, elastic) = (services::steady(&site, plan.plain_services()), services::elastic(&site));
    let paths = traffic::paths(&site, &steady, &elastic);
    let (churn, ledger) = (Churn::new(&site, elastic, random.fork()), Ledger::default());
    let mut faults = Faults::start(&site, plan, &churn, &ledger, random.fork());
    let mut twin = Twin::new(&site, plan);
    paths.iter().flatten().for_each(traffic::Path::wait_until_open);
    let descriptors = usage::resting_descriptors(faults.pid());
    let (start, mut memory) = (Instant::now(), Vec::new());

    thread::scope(|scope| {
        // Each of these ends when its sender is dropped, also by a panic.
        let mut running = vec![repeat(scope, churn::PAUSE, || churn.step())];
        for paths in &paths {
            let (mut turns, ledger) = (paths.iter().cycle(), &ledger);
            running.push(repeat(scope, traffic::PAUSE, move || {
                let path = turns.next().expect("every client has a path");
                scope.spawn(move || ledger.probe(path));
            }));
        }
        for (due, step) in plan.steps(&mut random) {
            thread::sleep(due.saturating_sub(start.elapsed()));
            println!("{:7.1} s  {step:?}", start.elapsed().as_secs_f64());
            match step {
                Step::Fault(fault) => faults.inflict(fault, &paths[0]),
                Step::Compare => churn.paused(|| twin.assert_equals_node()),
            }
            ledger.assert_nothing_lost(start);
            if step == Step::Fault(plan::Fault::KillProxy) {
                memory.clear();
            }
            memory.push(usage::anonymous_kib(faults.pid()));
            if step == Step::Compare && plan.is_over(start.elapsed()) {
                break;
            }
        }
        drop(running);
    });
    ledger.assert_nothing_lost(start);
    println!("{}\n{}", ledger.summary(), churn.summary());

    churn.remove_transients();
    twin.assert_equals_node();
    faults.assert_no_repair_of_own_work();
    usage::assert_descriptors_return_to(descriptors, faults.pid());
    if plan.is_strict() {
        usage::assert_memory_is_level(&memory);
    }
    ledger.assert_outages_within(plan.flush_allowance());
}

/// Does `work` again and again on a thread of its own, until the result is dropped.
fn repeat<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    pause: Duration,
    mut work: impl FnMut() + Send + 'scope,
) -> mpsc::Sender<()> {
    let (keep_going, stopped) = mpsc::channel();
    scope.spawn(move || {
        while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            work();
        }
    });
    keep_going
}
