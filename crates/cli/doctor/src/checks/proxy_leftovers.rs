//! `proxy-leftovers`: rules that no running proxy keeps up to date.

use crate::prelude::*;

const NO_LISTENER: &str = "but no proxy listens on port 10256 or 10249";

pub fn check(host: &Host, out: &mut Findings) {
    let (mut nftables, mut iptables_nft, mut legacy, mut has_nodegate) = (false, false, false, false);
    for (_, family) in host.report.families() {
        if let Some(tables) = host.require(&family.tables, out) {
            nftables |= tables.kube_proxy_nftables;
            iptables_nft |= tables.kube_proxy_iptables;
            has_nodegate |= tables.nodegate_proxy;
        }
        legacy |= host.require(&family.kube_proxy_legacy, out) == Some(&true);
    }
    let ipvs = host.require(&host.report.ipvs, out) == Some(&true);
    // IPVS mode writes iptables rules too, so those count as one rule set with it.
    let rule_sets = u8::from(nftables) + u8::from(ipvs).max(u8::from(iptables_nft) + u8::from(legacy));
    let situation = match (rule_sets, has_nodegate, host.is_proxy_listening) {
        (0, true, false) => {
            let cleanup = host.commands.nodegate("proxy --cleanup");
            let fix = Fix::new("Start it again. If it is gone for good, remove them.", [cleanup]);
            let found = format!("nodegate's rules are here, {NO_LISTENER}.");
            out.add(Warning, found, "They keep working, but follow no changes.", fix);
            return;
        }
        (0, ..) | (1, false, true) => return,
        (_, true, _) => "beside nodegate's",
        (_, _, false) => NO_LISTENER,
        _ => "though one proxy uses only one",
    };
    let places =
        [("nftables", nftables), ("iptables-nft", iptables_nft), ("iptables-legacy", legacy), ("IPVS", ipvs)];
    let places = Vec::from_iter(places.into_iter().filter_map(|(name, has_rules)| has_rules.then_some(name)));
    let found = format!("kube-proxy's rules are in {}, {situation}.", places.join(", "));
    let impact = "Stale rules can send connections to pods that are gone, or refuse them.";
    out.add(Warning, found, impact, remove_rules(host, ipvs, has_nodegate));
}

fn remove_rules(host: &Host, has_ipvs: bool, has_nodegate: bool) -> Fix {
    let cleanup = [host.commands.nodegate("proxy --cleanup")];
    match (host.is_proxy_listening, has_nodegate) {
        (true, true) if has_ipvs => Fix::advice(
            "nodegate removes them once kube-proxy has stopped and IPVS's last connection has ended. Its log says \
             what it waits for.",
        ),
        // No command is offered, since it would remove the rules of a nodegate that may be running.
        (true, true) => Fix::advice(
            "If kube-proxy is to stay, run `nodegate proxy --cleanup` once nodegate is stopped. If nodegate \
             is to stay, make sure that it runs and then stop kube-proxy, whose rules it removes.",
        ),
        (true, false) => Fix::new("Stop kube-proxy, run this, and start the proxy that you want.", cleanup),
        (false, true) => {
            Fix::new("Start nodegate, which removes them; or remove the rules of both.", cleanup)
        }
        (false, false) => Fix::new("Remove them.", cleanup),
    }
}

#[cfg(test)]
mod tests {
    use host::report::Fact::Known;

    use super::*;
    use crate::fixtures::{Outcome, check_host};

    fn check_ipvs_mode(is_listening: bool) -> Outcome {
        check_host("proxy-leftovers", |host| {
            (host.report.ipvs, host.report.ipv4.kube_proxy_legacy) = (Known(true), Known(true));
            host.is_proxy_listening = is_listening;
        })
    }

    #[test]
    fn the_rules_of_a_running_proxy_pass() {
        check_ipvs_mode(true).assert_passes();
    }

    #[test]
    fn the_rules_of_a_stopped_proxy_are_a_warning() {
        check_ipvs_mode(false).assert_finds(Warning, "in iptables-legacy, IPVS, but no proxy listens");
    }
}
