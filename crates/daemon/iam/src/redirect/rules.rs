//! The redirect as nftables rules.
//!
//! | Hook | What it does |
//! |---|---|
//! | Prerouting, filter | Drops a pod's request whose source address is behind another interface |
//! | Prerouting, NAT | Sends pods' requests to the daemon |
//! | Forward | Refuses whatever is still bound for the metadata service |
//!
//! The last makes mistakes fail closed: no `--iptables`, a wrong interface, an IP family with no `--host-ip`, or a
//! connection that is older than the rules.

use std::net::SocketAddr;

use iam_config::{InterfacePattern, Redirect};
use netfilter::nft::Statement::{self, Drop, FailsReversePath, From, Goto, IsLocal, Reject, Return, ToPort};
use netfilter::nft::{Chain, ChainKind, Connection, Hook, HookPoint, Interface, Rule, Side, Table};
use netfilter::{Family, Protocol};

use super::kernel_has;
use super::tables::Wanted;

pub const TABLE_NAME: &str = "nodegate-iam";
const FORMAT: &str = "nodegate iam, format 1";
/// Before connection tracking, so that a forged packet leaves no trace.
const VERIFY_PRIORITY: i32 = -300;
/// Before the rule that kube2iam may have left, and before any Service proxy.
const REDIRECT_PRIORITY: i32 = -110;
const GUARD_PRIORITY: i32 = -10;
/// Cilium routes pods through one interface and receives from others, and checks sources itredirect.
pub const CILIUM_POD_PREFIX: &str = "lxc";

pub const fn table(family: Family) -> Table {
    Table::new(family, TABLE_NAME)
}

pub fn wanted(redirect: &Redirect, family: Family) -> Wanted {
    Wanted { table: table(family), comment: FORMAT, chains: chains(redirect, family) }
}

/// Makes the kernel hold exactly these tables, and says whether it had to change anything.
pub fn reconcile(connection: &mut Connection, redirect: &Redirect) -> Result<bool, netfilter::Error> {
    // A failure in one family must not leave the other open.
    let [ipv4, ipv6] = Family::ALL
        .map(|it| if kernel_has(it) { wanted(redirect, it).reconcile(connection) } else { Ok(false) });
    Ok(ipv4? | ipv6?)
}

fn chains(redirect: &Redirect, family: Family) -> Vec<Chain> {
    let tcp = Statement::Protocol(Protocol::Tcp);
    let requests: Vec<_> = (redirect.metadata.iter().filter(|address| Family::of(address.ip()) == family))
        .map(|to| [Statement::Within(Side::Destination, to.ip().into()), tcp.clone(), ToPort(to.port())])
        .collect();
    if requests.is_empty() {
        return Vec::new();
    }
    let mut chains = Vec::new();
    // Each hook only picks out requests, so that other traffic meets as few rules as can be.
    let mut add = |name: &str, (kind, point, priority), selectors: &[[Statement; 3]], rules: Vec<Rule>| {
        let inner = format!("{name}-by-interface");
        let enter = |selector: &[Statement; 3]| Rule([&selector[..], &[Goto(inner.clone())]].concat());
        let hook = Some(Hook { kind, point, priority });
        chains.push(Chain { name: name.to_owned(), hook, rules: selectors.iter().map(enter).collect() });
        let rules = to_nft(&redirect.interfaces.exempt).map(pass).chain(rules).collect();
        chains.push(Chain { name: inner, hook: None, rules });
    };
    if redirect.verifies_source {
        // With no interface to go by, this would also drop scrapes that come by an asymmetric route.
        let direct = (!redirect.interfaces.are_all())
            .then(|| [tcp.clone(), ToPort(redirect.port), IsLocal(Side::Destination)]);
        let cilium = Interface::new(CILIUM_POD_PREFIX, true);
        let rules =
            cilium.into_iter().map(pass).chain(for_pods(redirect, &[FailsReversePath, Drop])).collect();
        let hook = (ChainKind::Filter, HookPoint::Prerouting, VERIFY_PRIORITY);
        add("verify", hook, &[&requests[..], direct.as_slice()].concat(), rules);
    }
    if let Some(host) =
        redirect.host_ips.iter().find(|address| redirect.installs_dnat && Family::of(**address) == family)
    {
        // `nft` loads a translation to a port only if the same rule names the protocol.
        let rules = for_pods(redirect, &[tcp, Statement::Translate(SocketAddr::new(*host, redirect.port))]);
        add("translate", (ChainKind::Nat, HookPoint::Prerouting, REDIRECT_PRIORITY), &requests, rules);
    }
    add("guard", (ChainKind::Filter, HookPoint::Forward, GUARD_PRIORITY), &requests, vec![[Reject].into()]);
    chains
}

fn for_pods(redirect: &Redirect, statements: &[Statement]) -> Vec<Rule> {
    match &redirect.interfaces.included[..] {
        [] => vec![Rule(statements.to_vec())],
        included => to_nft(included).map(|it| Rule([&[From(it)], statements].concat())).collect(),
    }
}

/// Flag validation accepts only names that nftables can match, so none is left out.
fn to_nft(patterns: &[InterfacePattern]) -> impl Iterator<Item = Interface> {
    patterns.iter().filter_map(|pattern| Interface::new(&pattern.name, pattern.is_prefix))
}

fn pass(interface: Interface) -> Rule {
    [From(interface), Return].into()
}

#[cfg(test)]
mod tests {
    use iam_config::Interfaces;

    use super::*;

    #[test]
    fn nftables_can_match_every_interface_that_the_flag_accepts() {
        let characters = ('\0'..='\u{ff}').map(|character| format!("a{character}"));
        let lengths = (1..20).flat_map(|len| ["", "+"].map(|end| "a".repeat(len) + end));
        let parsed = characters.chain(lengths).flat_map(|text| Interfaces::parse([&*text].into_iter()));
        let patterns = Vec::from_iter(parsed.flat_map(|interfaces| interfaces.included));
        assert!(patterns.len() > 100);
        assert_eq!(to_nft(&patterns).count(), patterns.len());
    }
}
