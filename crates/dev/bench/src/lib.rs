//! Measures nodegate beside kube-proxy in sealed clusters. `scripts/bench` runs this crate, and
//! `docs/reference/benchmark.md` describes the method.
//!
//! The benchmark has several parts, such as `scale` and `failover`. A part creates a `Workload` of Services, runs each
//! `Contender` on a `ProxyNode` of its own, and adds its readings to a `Table`. `page` and `readme` publish the tables
//! in the manual. As in the test bed, a failure to set up a cluster is a panic.

mod allocation;
mod chart;
mod comparison;
mod connect;
mod contender;
mod counting;
mod dead_node;
mod doctor;
mod failover;
mod files;
mod growth;
mod iam;
mod iam_server;
mod markers;
mod neighbours;
mod options;
mod page;
mod progress;
mod proxy_node;
mod reading;
mod readme;
mod report;
mod rollout;
mod scale;
mod schedulers;
mod shape;
mod table;
mod traffic;
mod unit;
mod usage;
mod workload;

use anyhow::Result;
use clap::Parser;

use comparison::Targets;
use options::{Options, Part};
use progress::progress;
use report::Report;

/// Does what the command line asks for. Exits with status 1 on an error.
pub fn main() {
    let options = Options::parse();
    match &options.from {
        Some(file) => exit_on_error(Report::load(file).and_then(|report| present(&options, &report))),
        None => {
            testbed::sealed(|| exit_on_error(measure(&options).and_then(|report| present(&options, &report))))
        }
    }
}

fn measure(options: &Options) -> Result<Report> {
    if let Some(page) = &options.publish {
        page::check(page, options.readme(), &options.parts)?;
    }
    let mut report = Report::new(options)?;
    for &part in &options.parts {
        // The results are saved after each table, so that a later failure does not lose them.
        let mut add = |table| {
            report.add(part, table);
            report.save(&options.output)
        };
        match part {
            Part::Failover => add(failover::run(options))?,
            Part::Connect => add(connect::run(options))?,
            Part::Counting => add(counting::run(options))?,
            Part::Schedulers => {
                add(schedulers::at_scale(options))?;
                add(schedulers::connections(options))?;
            }
            Part::DeadNode => add(dead_node::run(options))?,
            Part::Rollout => add(rollout::run(options))?,
            Part::Doctor => add(doctor::run(options))?,
            Part::Iam => add(iam::run(options))?,
            Part::IamServer => {
                add(iam_server::cold_start(options))?;
                add(iam::cached_answers(options))?;
            }
            Part::Neighbours => {
                add(neighbours::run(options))?;
                options
                    .previous
                    .iter()
                    .try_for_each(|binary| add(neighbours::previous::run(options, binary)))?;
            }
            Part::Scale => {
                options.scale.services.iter().try_for_each(|count| add(scale::run(options, *count)))?
            }
            Part::Growth => {
                options.growth.shapes.iter().try_for_each(|case| add(growth::run(options, *case)))?
            }
        }
    }
    progress(format_args!("the results are in {}", options.output.display()));
    Ok(report)
}

fn present(options: &Options, report: &Report) -> Result<()> {
    print!("{}", report.markdown(Targets::Shown));
    match &options.publish {
        Some(page) => page::publish(page, options.readme(), report, &options.parts),
        None => Ok(()),
    }
}

fn exit_on_error(outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        std::process::exit(1)
    }
}
