//! `forward-drop`: a host firewall that drops forwarded Service traffic.

use host::report::{FamilyReport, Outcome};

use crate::prelude::*;

const ACCEPT_DNAT: &str = "-I FORWARD -m conntrack --ctstate DNAT -j ACCEPT";
const LOST: &str = "Traffic that is forwarded to a Service's pod is lost.";
const ONLY_MATCHED: &str = "Only what its own rules accept passes. Check that they cover all pods' traffic.";
const LOST_AFTER_REBOOT: &str = "Service traffic passes only through KUBE-FORWARD, and in nftables mode \
    no proxy brings that back after a reboot.";
const PARTLY_ACCEPTED: &str = "KUBE-FORWARD, which the proxy writes again after a reboot, accepts replies and \
    masqueraded Service traffic. The rest, such as a pod's to a ClusterIP, may need a rule of the CNI's or of yours.";
const DEPENDS_ON_MODE: &str = "A proxy in nftables mode would lose all traffic that is forwarded to a Service's pod. \
    In the other modes it accepts replies and masqueraded Service traffic.";

pub fn check(host: &Host, out: &mut Findings) {
    for (name, family) in host.families_in_use() {
        let iptables = if name == "IPv4" { "iptables" } else { "ip6tables" };
        for (program, chain) in [
            (Some(format!("{iptables}-nft")), &family.forward_iptables_nft),
            (Some(format!("{iptables}-legacy")), &family.forward_iptables_legacy),
            (None, &family.forward_nftables),
        ] {
            let Some(Some(forward)) = host.require(chain, out) else { continue };
            let (severity, impact) = match forward.without_kube_proxy {
                Outcome::Accepted | Outcome::AcceptedUnlessMatched => continue,
                Outcome::DroppedUnlessMatched => (Note, ONLY_MATCHED),
                Outcome::Dropped if program.is_some() => impact_in_iptables(family, forward.has_kube_forward),
                Outcome::Dropped => (Critical, LOST),
            };
            let (chain, accept) = match program {
                Some(program) => (format!("FORWARD in {program}"), Command::new(&program).args(ACCEPT_DNAT)),
                None => (format!("The nftables chain {}", forward.chain), nft_accept(&forward.chain)),
            };
            let cause = if forward.policy_drops { "has the policy DROP" } else { "ends in a drop or reject" };
            let advice = "Accept translated connections, and add that to the host's saved firewall too.";
            out.add(severity, format!("{chain} {cause}, for {name}."), impact, Fix::new(advice, [accept]));
        }
    }
}

/// Judges a `FORWARD` chain that accepts nothing itself. A proxy adds `KUBE-FORWARD` to it, except in nftables mode.
fn impact_in_iptables(family: &FamilyReport, has_kube_forward: bool) -> (Severity, &'static str) {
    let tables = family.tables.get();
    let is_nftables_mode = tables.is_ok_and(|it| it.kube_proxy_nftables || it.nodegate_nftables_mode);
    let has_proxy = is_nftables_mode
        || tables.is_ok_and(|it| it.kube_proxy_iptables || it.nodegate_proxy)
        || family.kube_proxy_legacy.get() == Ok(&true);
    match has_kube_forward {
        true if is_nftables_mode => (Warning, LOST_AFTER_REBOOT),
        true => (Note, PARTLY_ACCEPTED),
        false if has_proxy => (Critical, LOST),
        false => (Warning, DEPENDS_ON_MODE),
    }
}

/// `chain` is `FAMILY TABLE NAME`. nft joins its arguments and parses them again, so quoting cannot protect an unusual
/// name, and such a chain is only listed.
fn nft_accept(chain: &str) -> Command {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || " _-".contains(it);
    match chain.split(' ').count() == 3 && chain.chars().all(is_plain) {
        true => Command::new(&format!("nft insert rule {chain} ct status dnat accept")),
        false => Command::new("nft list ruleset"),
    }
}

#[cfg(test)]
mod tests {
    use host::report::{Fact, Forward};

    use super::*;
    use crate::fixtures::check_host;

    const ID: &str = "forward-drop";

    fn chain(name: &str, without_kube_proxy: Outcome) -> Fact<Option<Forward>> {
        Fact::Known(Some(Forward {
            chain: name.into(),
            policy_drops: true,
            has_kube_forward: false,
            without_kube_proxy,
        }))
    }

    #[test]
    fn a_chain_that_accepts_service_traffic_passes() {
        check_host(ID, |host| host.report.ipv4.forward_nftables = chain("inet a b", Outcome::Accepted))
            .assert_passes();
    }

    #[test]
    fn an_nftables_chain_that_drops_is_critical() {
        let outcome =
            check_host(ID, |host| host.report.ipv4.forward_nftables = chain("inet a b", Outcome::Dropped));
        outcome.assert_finds(Critical, "inet a b has the policy DROP");
    }

    #[test]
    fn an_iptables_chain_that_drops_is_a_warning_before_any_proxy_runs() {
        let outcome =
            check_host(ID, |host| host.report.ipv6.forward_iptables_nft = chain("", Outcome::Dropped));
        outcome.assert_finds(Warning, "FORWARD in ip6tables-nft");
    }

    #[test]
    fn an_unusual_chain_name_is_not_given_to_nft() {
        assert_eq!(nft_accept("inet a b;flush").to_string(), "nft list ruleset");
    }
}
