//! Black-box tests of `nodegate iam`, with network namespaces as pods, a real API server, moto as STS and a stand-in
//! metadata service.
//!
//! The tests share the cluster and moto. Each has a node, a namespace and an agent of its own.

/// Lists a module's tests, each under its own name.
macro_rules! tests {
    ($($test:ident,)*) => {
        pub const TESTS: &[crate::Test] = &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}

mod accounts;
mod api_proxy;
mod boot;
mod callers;
mod clients;
mod command_line;
mod coverage;
mod credentials;
mod fixture;
mod limits;
mod metadata;
mod outages;
mod redirect;
mod roles;
mod routing_rules;
mod sandboxes;
mod server_failover;
mod server_trust;
mod servers;
mod sessions;
mod soak;
mod start_up;
mod sts;
mod tokens;
mod upgrades;

use std::sync::LazyLock;

use libtest_mimic::{Arguments, Trial};

use crate::fixture::{Fixture, Shared};

type Test = (&'static str, fn(&mut Fixture));

static SHARED: LazyLock<Shared> = LazyLock::new(|| Shared::new(1));

fn main() {
    let mut arguments = Arguments::from_args();
    // Tests spend most of their time waiting.
    arguments.test_threads.get_or_insert(4);
    let run = || libtest_mimic::run(&arguments, trials()).exit();
    if arguments.list { run() } else { testbed::sealed(run) }
}

fn trials() -> Vec<Trial> {
    let modules = [
        soak::TESTS,
        accounts::TESTS,
        boot::TESTS,
        callers::TESTS,
        command_line::TESTS,
        coverage::TESTS,
        credentials::TESTS,
        limits::TESTS,
        routing_rules::TESTS,
        metadata::TESTS,
        outages::TESTS,
        redirect::TESTS,
        roles::TESTS,
        sandboxes::TESTS,
        server_failover::TESTS,
        server_trust::TESTS,
        sessions::TESTS,
        start_up::TESTS,
        sts::TESTS,
        tokens::TESTS,
        upgrades::TESTS,
    ];
    let trial = |(name, test): Test| {
        Trial::test(name.trim_start_matches("iam::"), move || {
            test(&mut Fixture::new(&SHARED));
            Ok(())
        })
    };
    modules.concat().into_iter().map(trial).collect()
}
