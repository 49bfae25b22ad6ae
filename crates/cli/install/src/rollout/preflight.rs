//! Checks nodes with the new image, before a daemon has to work there.

use host::report::{FamilyReport, NodeReport, Outcome};
use k8s_openapi::api::core::v1::ConfigMap;
use model::{Component, ObjectRef};
use parking_lot::Mutex;
use terminal::{Style, counted, short_list};

use super::helper_pod::REPORT_PATH;
use super::state::Rollout;
use crate::console::{self, say};
use crate::error::{Error, Result};
use crate::handover::{NodeState, Side};
use crate::nodes::Node;
use crate::plan::ForwardCheck;

/// A check changes nothing, so even a small cluster has this many nodes checked at once.
const MIN_PARALLELISM: usize = 8;

impl Rollout<'_> {
    /// Checks each node that is to get a new image, new API servers or nftables mode. This also pulls the image, which
    /// shortens the node's update.
    pub(super) fn preflight(&self) -> Result<()> {
        let (plan, image) = (&self.plan, self.nodegate_container().image.unwrap_or_default());
        let is_new_there = |node: &Node| {
            node.state(&plan.record) != NodeState::On(Side::Nodegate)
                || plan.forward_check == ForwardCheck::Everywhere
                || !plan.new_servers.is_empty()
                || node.nodegate_pod.as_ref().is_none_or(|pod| pod.image != image)
        };
        let is_due = |node: &&Node| {
            let is_to_change =
                node.is_included(self.options) && node.needs_update(&plan.goal, &plan.record, None);
            is_to_change
                && !plan.is_abandoning
                && node.target(&plan.goal) == Side::Nodegate
                && is_new_there(node)
        };
        let mut nodes: Vec<_> = plan.nodes.iter().filter(is_due).collect();
        nodes.sort_by_key(|node| node.sort_key(self.options));
        let Some((first, rest)) = nodes.split_first() else { return Ok(()) };
        let count = counted(nodes.len(), "node");
        say(Style::Plain, format_args!("{}: checking {count} with the new image.", plan.component.name()));
        let problems = Mutex::new(Vec::new());
        let check = |node: &&Node| {
            let problem = self.check_node(node)?;
            problems.lock().extend(problem.map(|problem| (problem, node.name().to_owned())));
            Ok(())
        };
        // One node goes first, so that an image which cannot be pulled costs the registry only one request.
        let parallelism = self.options.parallelism(plan.nodes.len()).max(MIN_PARALLELISM);
        let outcome = check(first).and_then(|()| self.for_each(rest, parallelism, check));
        let mut problems = problems.into_inner();
        problems.sort();
        let groups = problems.chunk_by(|a, b| a.0 == b.0);
        let mut causes: Vec<_> = groups
            .map(|it| format!("{}: {}", short_list(it.iter().map(|(_, name)| name)), it[0].0))
            .collect();
        causes.extend(outcome.err().map(|error| error.to_string()));
        if causes.is_empty() {
            Ok(())
        } else {
            Err(Error::stopped(causes.join("\n") + "\nNothing was changed."))
        }
    }

    /// Why the node must not be taken over, if so.
    pub(super) fn check_node(&self, node: &Node) -> Result<Option<String>> {
        let plan = &self.plan;
        let is_new_there = node.state(&plan.record) != NodeState::On(Side::Nodegate);
        let report = match self.node_report(node.name()) {
            // For a moment the node has both daemons, and the scheduler would evict a pod for the second.
            Err(Error::NoRoom { cause, .. }) if is_new_there => {
                return Ok(Some(format!(
                    "there is no room for another pod ({cause}), so nodegate's own would evict one. Make room for one \
                     pod, or accept that with --skip-node"
                )));
            }
            Err(Error::NoRoom { node, cause }) => {
                console::warn(format_args!(
                    "{node} is not checked, as it has no room for another pod ({cause})"
                ));
                return Ok(None);
            }
            report => report?,
        };
        if let Some(problem) = self.unreachable_server(node.name())? {
            return Ok(Some(problem));
        }
        let is_takeover = plan.component == Component::Proxy && is_new_there;
        let problem = problem(&report, plan.forward_check != ForwardCheck::Nowhere)
            .filter(|_| is_takeover || plan.forward_check == ForwardCheck::Everywhere);
        self.checked.lock().insert(node.name().to_owned());
        let lacks_hash =
            report.families().iter().any(|(_, it)| it.support.get().is_ok_and(|it| it.lacks_hash));
        let no_hash = (plan.needs_hash && lacks_hash).then(|| {
            "the kernel lacks CONFIG_NFT_HASH (module nft_hash), which the scheduler source-hash needs; use one that \
             has it, or another scheduler"
                .to_owned()
        });
        let reliance = report.ipvs_reliance.as_ref().filter(|_| is_takeover);
        Ok(problem.or(no_hash).or_else(|| self.ipvs_problem(reliance?)))
    }

    /// A running daemon remembers the servers that work, so its becoming ready says nothing about a new `--api-server`.
    fn unreachable_server(&self, node: &str) -> Result<Option<String>> {
        if self.plan.new_servers.is_empty() {
            return Ok(None);
        }
        let root_ca: ConfigMap = self
            .source()
            .require(&ObjectRef::of::<ConfigMap>(&self.plan.record.namespace, "kube-root-ca.crt"))?;
        let authority = format!(
            "--authority={}",
            root_ca.data.and_then(|mut it| it.remove("ca.crt")).unwrap_or_default()
        );
        let servers = self.plan.new_servers.iter().map(String::as_str);
        let words = Vec::from_iter(["on-node", "api-servers", &authority].into_iter().chain(servers));
        match self.run_helper(self.nodegate_helper("reach", &words), node, || Ok(())) {
            Err(Error::Failed(failure)) if failure.is_unknown_command() => {
                console::warn(format_args!(
                    "{node}: --api-server is not checked, as the image is too old for that"
                ));
                Ok(None)
            }
            Err(Error::Failed(failure)) => Ok(Some(format!(
                "a new node could never start from --api-server, so correct it: {}",
                failure.last_line().unwrap_or(&failure.summary).trim_start_matches("error: ")
            ))),
            outcome => outcome.map(|_| None),
        }
    }

    pub(super) fn node_report(&self, node: &str) -> Result<NodeReport> {
        let helper = self.nodegate_helper("check", &["on-node", "survey", "--report", REPORT_PATH]);
        let report = self.run_helper(helper, node, || Ok(())).map_err(|error| match error {
            Error::Failed(failure) if failure.last_line().is_none() => Error::failed(format_args!(
                "{failure}; check that --image is nodegate's, and that the node can run it"
            )),
            other => other,
        });
        NodeReport::from_json(&report?)
            .map_err(|cause| Error::failed(format_args!("{node}: {cause}; check that --image is nodegate's")))
    }
}

fn problem(report: &NodeReport, checks_forward: bool) -> Option<String> {
    let in_use = report.families().into_iter().filter(|(_, family)| family.in_use.get() != Ok(&false));
    in_use.into_iter().find_map(|(name, family)| {
        match family.support.get().map(|support| &support.lacks) {
            Ok(None) => {}
            Ok(Some(option)) => return Some(format!("the kernel lacks {option} for {name}; use one that has it")),
            Err(cause) => return Some(format!("nftables cannot be used: {cause}")),
        }
        let fault = forward_fault(name, family).filter(|_| checks_forward)?;
        Some(format!(
            "{fault}. In nftables mode nodegate writes no rule there, so use iptables mode, or accept the pods' \
             traffic in the host's firewall, in a way that survives a reboot. If it is already, pass --ignore-forward-policy"
        ))
    })
}

fn forward_fault(name: &str, family: &FamilyReport) -> Option<String> {
    [("iptables-nft", &family.forward_iptables_nft), ("iptables-legacy", &family.forward_iptables_legacy)]
        .into_iter()
        .find_map(|(back_end, chain)| {
            let subject = format!("the {name} FORWARD chain of {back_end}");
            let chain = match chain.get() {
                Ok(chain) => chain.as_ref()?,
                Err(cause) => return Some(format!("{subject} cannot be read ({cause}), and may drop Service traffic")),
            };
            let policy = if chain.policy_drops { "has the policy DROP" } else { "ends by dropping" };
            match chain.without_kube_proxy {
                Outcome::Dropped => Some(format!("{subject} {policy}, and would drop Service traffic")),
                Outcome::DroppedUnlessMatched if chain.has_kube_forward => Some(format!(
                    "{subject} {policy}, and without KUBE-FORWARD would drop the Service traffic that no other rule accepts"
                )),
                _ => None,
            }
        })
}
