//! `forward-drop`: a host's firewall in the way of Service traffic.

use host::report::{FamilyReport, Forward, Outcome};

use super::Audit;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::shell::Command;

const LOST: (Severity, &str) = (Severity::Critical, "Traffic that is forwarded to a Service's pod is lost.");

impl<'a> Audit<'a> {
    pub fn firewall(&mut self, family: &str, facts: &'a FamilyReport) {
        let iptables = if family == "IPv4" { "iptables" } else { "ip6tables" };
        for (back_end, fact) in [
            (Some("nft"), &facts.forward_iptables_nft),
            (Some("legacy"), &facts.forward_iptables_legacy),
            (None, &facts.forward_nftables),
        ] {
            let Some(Some(forward)) = self.known(Id::ForwardDrop, fact) else { continue };
            let Forward { chain, policy_drops, has_kube_forward, without_kube_proxy } = forward;
            let (severity, consequence) = match without_kube_proxy {
                Outcome::Accepted | Outcome::AcceptedUnlessMatched => continue,
                Outcome::DroppedUnlessMatched => (
                    Severity::Note,
                    "Only what its own rules accept passes. Check that they cover all pods' traffic.",
                ),
                Outcome::Dropped if back_end.is_some() => in_iptables(facts, *has_kube_forward),
                Outcome::Dropped => LOST,
            };
            let (name, accept) = match back_end {
                Some(back_end) => (
                    format!("FORWARD in {iptables}-{back_end}"),
                    Command::new(&format!(
                        "{iptables}-{back_end} -I FORWARD -m conntrack --ctstate DNAT -j ACCEPT"
                    )),
                ),
                None => (format!("The nftables chain {chain}"), insert_accept(chain)),
            };
            let cause =
                if *policy_drops { "has the policy DROP" } else { "ends in a rule that drops or rejects" };
            let mend = Mend::new(
                "Accept translated connections, and add that to the host's saved firewall too.",
                [accept],
            );
            self.add(Id::ForwardDrop, severity, format!("{name} {cause}, for {family}."), consequence, mend);
        }
    }
}

/// Of a `FORWARD` chain that accepts nothing itself. Either proxy keeps `KUBE-FORWARD` there, except in nftables mode.
fn in_iptables(facts: &FamilyReport, has_kube_forward: bool) -> (Severity, &'static str) {
    let tables = facts.tables.get();
    let is_nftables_mode = tables.is_ok_and(|it| it.kube_proxy_nftables || it.nodegate_nftables_mode);
    let has_proxy = is_nftables_mode
        || tables.is_ok_and(|it| it.kube_proxy_iptables || it.nodegate_proxy)
        || facts.kube_proxy_legacy.get() == Ok(&true);
    match (has_kube_forward, is_nftables_mode, has_proxy) {
        (true, true, _) => (
            Severity::Warning,
            "Service traffic passes only through KUBE-FORWARD, and in nftables mode no proxy brings that back \
             after a reboot.",
        ),
        (true, false, _) => (
            Severity::Note,
            "KUBE-FORWARD, which the proxy writes again after a reboot, accepts replies and masqueraded Service \
             traffic. The rest, such as a pod's to a ClusterIP, may need a rule of the CNI's or of yours.",
        ),
        (false, _, true) => LOST,
        (false, _, false) => (
            Severity::Warning,
            "A proxy in nftables mode would lose all traffic that is forwarded to a Service's pod. In the other \
             modes it accepts replies and masqueraded Service traffic.",
        ),
    }
}

/// nft joins its arguments and parses them, so a name that is not plain is left to be looked up.
fn insert_accept(chain: &str) -> Command {
    let is_plain = chain.split(' ').count() == 3
        && chain.chars().all(|it| it.is_ascii_alphanumeric() || " _-".contains(it));
    if is_plain {
        Command::new("nft insert rule").then(chain).then("ct status dnat accept")
    } else {
        Command::new("nft list ruleset")
    }
}
