//! Looks at a node with the new image, before that has to work there.

use host::report::{FamilyReport, NodeReport, Outcome};
use manifests::Component;
use ops::json::text;
use ops::terminal::{Style, counted, short_list};
use parking_lot::Mutex;

use super::Rollout;
use super::errand::REPORT_PATH;
use crate::console::say;
use crate::gate::{Place, Side};
use crate::nodes::Node;
use crate::plan::ForwardCheck;
use crate::{Error, Result};

impl Rollout<'_> {
    /// Inspects each node that is to get the new image or nftables mode. That also pulls the image, which shortens the node's turn.
    pub(super) fn inspect_all(&self) -> Result<()> {
        let plan = &self.plan;
        let image = text(&plan.record.pod["containers"][0]["image"]);
        let is_new_there = |node: &Node| {
            node.place(&plan.record) != Place::Settled(Side::Nodegate)
                || plan.forward_check == ForwardCheck::Everywhere
                || node.our_pod.as_ref().is_none_or(|pod| pod.image != image)
        };
        let is_due = |node: &&Node| {
            self.pace.visits(node) && node.target(&plan.goal) == Side::Nodegate && is_new_there(node)
        };
        let mut nodes: Vec<_> = plan.nodes.iter().filter(is_due).collect();
        nodes.sort_by_key(|node| self.pace.rank(node));
        if nodes.is_empty() {
            return Ok(());
        }
        let count = counted(nodes.len(), "node");
        say(0, Style::Plain, format_args!("{}: checking {count} with the new image.", plan.component.name()));
        let unfit = Mutex::new(Vec::new());
        let inspect = |node: &&Node| {
            let objection = self.inspect(node)?;
            unfit.lock().extend(objection.map(|objection| (objection, node.name().to_owned())));
            Ok(())
        };
        // An image that cannot be pulled should cost the registry one request.
        let (first, rest) = nodes.split_at(1);
        let outcome = first
            .iter()
            .try_for_each(inspect)
            .and_then(|()| self.for_each(rest, self.pace.width(plan.nodes.len()).max(8), inspect));
        let mut unfit = unfit.into_inner();
        unfit.sort();
        let groups = unfit.chunk_by(|a, b| a.0 == b.0);
        let mut causes: Vec<_> = groups
            .map(|it| format!("{}: {}", short_list(it.iter().map(|(_, name)| name)), it[0].0))
            .collect();
        causes.extend(outcome.err().map(|error| error.to_string()));
        if causes.is_empty() {
            Ok(())
        } else {
            Err(Error::Stopped(format!("{}\nNothing was changed.", causes.join("\n"))))
        }
    }

    /// Why the node must not be taken over, if so.
    pub(super) fn inspect(&self, node: &Node) -> Result<Option<String>> {
        let survey = self.survey(node.name())?;
        let is_takeover = self.plan.component == Component::Proxy
            && node.place(&self.plan.record) != Place::Settled(Side::Nodegate);
        let check = self.plan.forward_check;
        let objection = objection(&survey, check != ForwardCheck::Nowhere)
            .filter(|_| is_takeover || check == ForwardCheck::Everywhere);
        self.surveys.lock().insert(node.name().to_owned(), survey);
        Ok(objection)
    }

    pub(super) fn survey(&self, node: &str) -> Result<NodeReport> {
        let errand = self.our_errand("check", &["on-node", "survey", "--report", REPORT_PATH]);
        let report = self.send(&errand, node, || Ok(()))?;
        NodeReport::from_json(&report)
            .map_err(|cause| Error::Failed(format!("{node}: {cause}; check that --image is nodegate's")))
    }
}

/// Whether kube-proxy has left what only it can remove: the state of IPVS.
pub fn has_leftovers(survey: &NodeReport) -> bool {
    survey.ipvs.get() == Ok(&true)
}

fn objection(survey: &NodeReport, checks_forward: bool) -> Option<String> {
    let in_use = survey.families().into_iter().filter(|(_, family)| family.in_use.get() != Ok(&false));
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
