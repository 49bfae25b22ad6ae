//! The scenarios, by topic.

use crate::harness::Fixture;

/// A scenario's path, and the scenario.
type Scenario = (&'static str, fn(&Fixture));

/// Lists a module's scenarios. One that is left out is reported as dead code.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[super::Scenario] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}

mod affinity;
mod cluster_ip;
mod counts;
mod endpoint_health;
mod endpoints;
mod explain;
mod external;
mod health;
mod hints;
mod masquerade;
mod names;
mod node;
mod policy;
mod restarts;
mod retries;
mod schedulers;
mod sctp;
mod tcp;
mod trace;
mod udp;
mod unserved;

/// The topics with long waits come first, so that other threads have work meanwhile.
pub const ALL: &[&[Scenario]] = &[
    node::ALL,
    restarts::ALL,
    affinity::ALL,
    cluster_ip::ALL,
    endpoints::ALL,
    explain::ALL,
    external::ALL,
    health::ALL,
    hints::ALL,
    masquerade::ALL,
    names::ALL,
    policy::ALL,
    tcp::ALL,
    udp::ALL,
    unserved::ALL,
];

/// The scenarios that run only when ignored tests are asked for, since not every kernel has SCTP sockets.
pub const NEEDING_SCTP: &[Scenario] = sctp::ALL;

/// The scenarios for what kube-proxy does not have.
pub const NODEGATE_ONLY: &[&[Scenario]] =
    &[counts::ALL, trace::ALL, endpoint_health::ALL, schedulers::ALL, retries::ALL];
pub const NODEGATE_ONLY_NEEDING_SCTP: &[&[Scenario]] = &[retries::NEEDING_SCTP, counts::NEEDING_SCTP];
