//! The checks. Each has one finding id, and one file that is named after it.
//!
//! To add a check:
//!
//! 1. Copy a short one: `misplaced_role.rs` looks at the whole cluster, `node_role_as_default.rs` at one daemon, and
//!    `conntrack_headroom.rs` at the host. Call `out.add` for each finding, and `out.skip` or `out.require` for
//!    whatever cannot be seen.
//! 2. If something that the input cannot show would make a critical finding wrong, pass that to `Finding::unless`.
//! 3. Add the module below, and a line to [`CHECKS`].
//! 4. In the same file, test that it fires and that it stays quiet. `fixtures.rs` builds the input from YAML.
//! 5. Add the id to the manual's table of findings. An id never changes once it is released.

mod bootstrap_loop;
mod borrowed_identity;
mod bridge_netfilter;
mod config_problem;
mod conntrack_headroom;
mod excess_privilege;
mod forward_drop;
mod forwarding_off;
mod host_network_role;
mod iam_server_down;
mod kernel_feature;
mod left_behind;
mod loose_role_restriction;
mod misplaced_role;
mod missing_permission;
mod no_node_restriction;
mod no_proxy;
mod node_fault;
mod node_role_as_default;
mod open_at_boot;
mod pending_restart;
mod proxy_leftovers;
mod rival_agent;
mod rival_proxy;
mod role_not_allowed;
mod single_api_server;
mod stale_node;
mod uncovered_node;
mod unfinished_rollout;
mod will_be_reinstalled;
mod worker_can_assume;

use std::cmp::Reverse;

use crate::input::Input::{self, Configs, Daemons, Namespaces, Nodes, Rbac, Servers, Workloads};
use crate::prelude::*;

use Run::{OnCluster, OnEachDaemon, OnHost};

/// Every check: its id, its function, and the objects that it depends on. If some of those cannot be read, the check
/// is listed under "Not checked". Findings of one severity are printed in this order.
pub const CHECKS: &[Check] = &[
    check("borrowed-identity", OnEachDaemon(borrowed_identity::check), &[Daemons, Workloads, Configs]),
    check("missing-permission", OnEachDaemon(missing_permission::check), &[Daemons]),
    check("excess-privilege", OnEachDaemon(excess_privilege::check), &[Daemons, Rbac]),
    check("single-api-server", OnEachDaemon(single_api_server::check), &[Daemons, Servers]),
    check("bootstrap-loop", OnEachDaemon(bootstrap_loop::check), &[Daemons, Servers]),
    check("no-proxy", OnCluster(no_proxy::check), &[Daemons, Nodes]),
    check("uncovered-node", OnCluster(uncovered_node::check), &[Daemons, Nodes]),
    check("rival-proxy", OnCluster(rival_proxy::check), &[Daemons, Nodes]),
    check("rival-agent", OnCluster(rival_agent::check), &[Daemons, Nodes]),
    check("will-be-reinstalled", OnCluster(will_be_reinstalled::check), &[]),
    check("config-problem", OnCluster(config_problem::check), &[Daemons, Configs]),
    check("node-role-as-default", OnEachDaemon(node_role_as_default::check), &[Daemons, Workloads]),
    check("loose-role-restriction", OnEachDaemon(loose_role_restriction::check), &[Daemons, Namespaces]),
    check("role-not-allowed", OnEachDaemon(role_not_allowed::check), &[Daemons, Namespaces]),
    check("iam-server-down", OnEachDaemon(iam_server_down::check), &[Daemons]),
    check("no-node-restriction", OnEachDaemon(no_node_restriction::check), &[Daemons, Nodes]),
    check(
        "worker-can-assume",
        OnEachDaemon(worker_can_assume::check),
        &[Daemons, Workloads, Namespaces, Nodes],
    ),
    check("open-at-boot", OnEachDaemon(open_at_boot::check), &[Daemons]),
    check("host-network-role", OnCluster(host_network_role::check), &[Workloads]),
    check("misplaced-role", OnCluster(misplaced_role::check), &[Workloads]),
    check("stale-node", OnEachDaemon(stale_node::check), &[Daemons]),
    check("node-fault", OnEachDaemon(node_fault::check), &[Daemons]),
    check("unfinished-rollout", OnCluster(unfinished_rollout::check), &[Daemons]),
    check("pending-restart", OnEachDaemon(pending_restart::check), &[Daemons]),
    check("left-behind", OnCluster(left_behind::check), &[Daemons]),
    check("kernel-feature", OnHost(kernel_feature::check), &[]),
    check("forwarding-off", OnHost(forwarding_off::check), &[]),
    check("bridge-netfilter", OnHost(bridge_netfilter::check), &[]),
    check("forward-drop", OnHost(forward_drop::check), &[]),
    check("conntrack-headroom", OnHost(conntrack_headroom::check), &[]),
    check("proxy-leftovers", OnHost(proxy_leftovers::check), &[]),
];

pub struct Check {
    pub id: &'static str,
    run: Run,
    inputs: &'static [Input],
}

#[allow(clippy::enum_variant_names, reason = "the names are imported, and stand alone in the list")]
enum Run {
    /// Once. The function says what each finding is about, with `Findings::about`.
    OnCluster(fn(&Cluster, &mut Findings)),
    OnEachDaemon(fn(&Cluster, &NodeDaemon, &mut Findings)),
    /// With `--local` or `--nodes`.
    OnHost(fn(&Host, &mut Findings)),
}

const fn check(id: &'static str, run: Run, inputs: &'static [Input]) -> Check {
    Check { id, run, inputs }
}

pub fn run_on_cluster(cluster: &Cluster) -> Findings {
    run_each(|check, out| {
        let is_needed = |input| check.inputs.contains(input);
        for unread in cluster.unread.iter().filter(|unread| unread.inputs.iter().any(is_needed)) {
            out.about(&unread.target).skip(&unread.reason);
        }
        let daemons = cluster.daemons.iter();
        match check.run {
            OnCluster(run) => run(cluster, out),
            OnEachDaemon(run) => daemons.for_each(|daemon| run(cluster, daemon, out.about(&daemon.target))),
            OnHost(_) => {}
        }
    })
}

pub fn run_on_host(host: &Host) -> Findings {
    run_each(|check, out| {
        if let OnHost(run) = check.run {
            run(host, out.about(&Target::new(format!("Machine {}", host.name), None)));
        }
    })
}

/// Returns the findings by severity, then in the order of the checks, and then with the most widespread first.
fn run_each(run: impl Fn(&Check, &mut Findings)) -> Findings {
    let mut out = Findings::default();
    for check in CHECKS {
        let start = out.all.len();
        out.id = check.id;
        run(check, &mut out);
        out.all[start..].sort_by_key(|finding| Reverse(finding.affected.len()));
    }
    out.all.sort_by_key(|finding| finding.severity);
    out
}
