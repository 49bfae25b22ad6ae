//! Measures nodegate beside kube-proxy in sealed clusters. `scripts/bench` runs it, and
//! `docs/reference/performance.md` gives the method.
//!
//! A part puts a `workload` into a cluster, runs each `contender` on a `station` of its own, and adds
//! readings to a `table`. As in the test bed, a failure to set something up is a panic.

mod allocation;
mod chart;
mod contender;
mod doctor;
mod failover;
mod growth;
mod iam;
mod neighbours;
mod options;
mod page;
mod reading;
mod report;
mod scale;
mod shape;
mod station;
mod table;
mod traffic;
mod usage;
mod verdict;
mod workload;

use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Instant;

use clap::Parser;

use options::{Options, Part};
use report::Report;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn main() {
    let options = Options::parse();
    match &options.from {
        Some(file) => present(&options, &or_exit(Report::load(file))),
        None => testbed::sealed(|| present(&options, &measure(&options))),
    }
}

fn measure(options: &Options) -> Report {
    options.publish.iter().for_each(|page| or_exit(page::check(page, &options.parts)));
    let mut report = or_exit(Report::new(options));
    for &part in &options.parts {
        // Saves at once, so that a later failure loses nothing.
        let mut add = |table| {
            report.add(part, table);
            or_exit(report.save(&options.output));
        };
        match part {
            Part::Failover => add(failover::run(options)),
            Part::Doctor => add(doctor::run(options)),
            Part::Iam => add(iam::run(options)),
            Part::Neighbours => {
                add(neighbours::run(options));
                options.previous.iter().for_each(|binary| add(neighbours::previous::run(options, binary)));
            }
            Part::Scale => options.scale.services.iter().for_each(|count| add(scale::run(options, *count))),
            Part::Growth => options.growth.shapes.iter().for_each(|case| add(growth::run(options, *case))),
        }
    }
    progress(format_args!("the results are in {}", options.output.display()));
    report
}

fn present(options: &Options, report: &Report) {
    print!("{}", report.markdown());
    options.publish.iter().for_each(|page| or_exit(page::publish(page, report, &options.parts)));
}

fn or_exit<T>(outcome: Result<T, String>) -> T {
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        std::process::exit(1)
    })
}

fn progress(text: impl Display) {
    let seconds = START.elapsed().as_secs();
    eprintln!("[{:2}:{:02}] {text}", seconds / 60, seconds % 60);
}
