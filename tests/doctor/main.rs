//! `nodegate doctor`, and the node report that `--local` builds on.
//!
//! Most tests that need a cluster take turns with one: see `TestCluster::shared`.
#![allow(clippy::unwrap_used)]

/// Lists a module's tests, each under its own name.
macro_rules! tests {
    ($($test:ident,)*) => {
        pub const TESTS: &[(&str, fn())] = &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}

mod config;
mod coverage;
mod files;
mod harness;
mod identity;
mod local;
mod node_report;
mod rivals;
mod roles;
mod safe_fixes;
mod servers;
mod stale_nodes;

use libtest_mimic::{Arguments, Trial};

const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");

fn main() {
    let modules = [
        config::TESTS,
        coverage::TESTS,
        files::TESTS,
        identity::TESTS,
        local::TESTS,
        node_report::TESTS,
        rivals::TESTS,
        roles::TESTS,
        safe_fixes::TESTS,
        servers::TESTS,
        stale_nodes::TESTS,
    ];
    let trial = |(name, test): (&str, fn())| {
        Trial::test(name.trim_start_matches("doctor::"), move || {
            test();
            Ok(())
        })
    };
    let arguments = Arguments::from_args();
    let run = || libtest_mimic::run(&arguments, modules.concat().into_iter().map(trial).collect()).exit();
    if arguments.list { run() } else { testbed::sealed(run) }
}
