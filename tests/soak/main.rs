//! Constant traffic and churn, while one fault follows another. `scripts/soak` runs it for any length of time.

mod churn;
mod faults;
mod plan;
mod rebuild;
mod services;
mod throttle;
mod topology;
mod traffic;
mod usage;

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::churn::Churn;
use crate::faults::Faults;
use crate::plan::{Length, Plan, Step};
use crate::rebuild::ReferenceProxy;
use crate::topology::Topology;
use crate::traffic::ProbeLog;

#[test]
fn connections_rules_and_resources_outlast_every_fault() {
    testbed::sealed(|| drop(soak(&Plan::from_environment(Length::Short))));
}

#[test]
#[ignore = "takes five minutes or more, and needs a release build; run scripts/soak"]
fn a_long_run_also_keeps_memory_level_and_repairs_within_a_second() {
    testbed::sealed(|| usage::assert_memory_is_level(&soak(&Plan::from_environment(Length::Long))));
}

/// Returns the anonymous memory of the last proxy process in each second, in KiB.
fn soak(plan: &Plan) -> Vec<u64> {
    println!("Soaking for {0:?}. To replay: scripts/soak {0:?} {1}", plan.duration, plan.seed);
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let topology = Topology::start();
    let (steady, resizing) =
        (services::steady(&topology, plan.plain_services()), services::resizing(&topology));
    let paths = traffic::paths(&topology, &steady, &resizing);
    let (churn, probes) = (Churn::new(&topology, resizing, random.fork()), ProbeLog::default());
    let mut faults = Faults::start(&topology, plan, &churn, &probes, random.fork());
    let mut reference = ReferenceProxy::new(&topology, plan);
    paths.iter().flatten().for_each(traffic::Path::wait_until_open);
    let descriptors = usage::idle_descriptors(faults.pid());
    let (start, memory) = (Instant::now(), Mutex::new((faults.pid(), Vec::new())));

    thread::scope(|scope| {
        // Each of these threads ends when its sender is dropped, also by a panic.
        let mut running = vec![repeat(scope, churn::PAUSE, || churn.step())];
        running.push(repeat(scope, Duration::from_secs(1), || {
            let (pid, samples) = &mut *memory.lock().expect("no earlier panic");
            samples.extend(usage::anonymous_kib(*pid));
        }));
        for paths in &paths {
            let (mut turns, probes) = (paths.iter().cycle(), &probes);
            running.push(repeat(scope, traffic::PAUSE, move || {
                let path = turns.next().expect("every client has a path");
                scope.spawn(move || probes.probe(path));
            }));
        }
        for (due, step) in plan.steps(&mut random) {
            thread::sleep(due.saturating_sub(start.elapsed()));
            println!("{:7.1} s  {step:?}", start.elapsed().as_secs_f64());
            match step {
                Step::Fault(fault) => faults.inject(fault, &paths[0]),
                Step::Compare => churn.paused(|| reference.assert_equals_node()),
            }
            probes.assert_nothing_lost(start, &topology);
            if step == Step::Fault(plan::Fault::KillProxy) {
                *memory.lock().expect("no earlier panic") = (faults.pid(), Vec::new());
            }
            if step == Step::Compare && plan.is_over(start.elapsed()) {
                break;
            }
        }
        drop(running);
    });
    probes.assert_nothing_lost(start, &topology);
    println!("{}\n{}", probes.summary(), churn.summary());

    churn.remove_transients();
    reference.assert_equals_node();
    faults.assert_no_repair_of_own_work();
    usage::assert_descriptors_return_to(descriptors, faults.pid());
    probes.assert_outages_within(plan.flush_allowance());
    memory.into_inner().expect("no earlier panic").1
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
