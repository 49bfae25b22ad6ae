//! The redirect as nftables rules.
//!
//! | Hook | What it does |
//! |---|---|
//! | Prerouting, filter | Drops a pod's request that fails the reverse-path check |
//! | Prerouting, NAT | DNATs pods' requests to the agent |
//! | Forward | Rejects whatever is still bound for the metadata service |
//! | Prerouting and output, NAT | DNATs requests of the container-credentials protocol, from anywhere, to the agent |
//!
//! The forward rule makes mistakes fail closed: no `--iptables`, a wrong interface, an IP family with no `--host-ip`,
//! or a connection that is older than the rules.

use std::net::SocketAddr;

use iam_config::{InterfacePattern, Redirect};
use netfilter::nft::Statement::{
    self, Dport, Drop, FibOifMissing, FibTypeLocal, Goto, Iifname, Reject, Return,
};
use netfilter::nft::{Chain, ChainKind, Connection, Hook, HookPoint, Interface, Rule, Side, Table};
use netfilter::{Family, Protocol};

use super::kernel;
use super::tables::DesiredTable;

pub const TABLE_NAME: &str = "nodegate-iam";
const FORMAT: &str = "nodegate iam, format 1";
/// Before connection tracking, so that a spoofed packet creates no conntrack entry.
const VERIFY_PRIORITY: i32 = -300;
/// Before the DNAT rule that kube2iam may have left, and before that of any Service proxy.
const REDIRECT_PRIORITY: i32 = -110;
const GUARD_PRIORITY: i32 = -10;
/// The prefix of Cilium's pod interfaces. They skip the reverse-path check, which they would fail, because Cilium routes
/// to pods through another interface. Cilium verifies source addresses itself.
pub const CILIUM_POD_PREFIX: &str = "lxc";

pub const fn table(family: Family) -> Table {
    Table::new(family, TABLE_NAME)
}

pub fn desired(redirect: &Redirect, family: Family) -> DesiredTable {
    DesiredTable {
        table: table(family),
        comment: FORMAT,
        chains: [chains(redirect, family), container_chains(redirect, family)].concat(),
    }
}

/// Installs the tables of both families, and returns whether anything had to change.
pub fn reconcile(connection: &mut Connection, redirect: &Redirect) -> Result<bool, netfilter::Error> {
    // Both families are attempted before either error is returned.
    let [ipv4, ipv6] = Family::ALL
        .map(|it| if kernel::supports(it) { desired(redirect, it).reconcile(connection) } else { Ok(false) });
    Ok(ipv4? | ipv6?)
}

fn chains(redirect: &Redirect, family: Family) -> Vec<Chain> {
    let tcp = Statement::L4proto(Protocol::Tcp);
    let requests: Vec<_> = (redirect.metadata.iter().filter(|address| Family::of(address.ip()) == family))
        .map(|to| [Statement::AddrIn(Side::Destination, to.ip().into()), tcp.clone(), Dport(to.port())])
        .collect();
    if requests.is_empty() {
        return Vec::new();
    }
    let mut chains = Vec::new();
    // Adds a base chain that only selects metadata requests, so that other traffic traverses few rules, and the
    // regular chain that it goes to.
    let mut add = |name: &str, (kind, point, priority), selectors: &[[Statement; 3]], rules: Vec<Rule>| {
        let inner = format!("{name}-by-interface");
        let enter = |selector: &[Statement; 3]| Rule([&selector[..], &[Goto(inner.clone())]].concat());
        let hook = Some(Hook { kind, point, priority });
        chains.push(Chain { name: name.to_owned(), hook, rules: selectors.iter().map(enter).collect() });
        let rules = to_nft(&redirect.interfaces.exempt).map(skip).chain(rules).collect();
        chains.push(Chain { name: inner, hook: None, rules });
    };
    if redirect.verifies_source {
        // Requests straight to the agent's port are checked only if --host-interface narrows the interfaces.
        // Otherwise the check would also drop metrics scrapes that arrive by an asymmetric route.
        let direct = (!redirect.interfaces.are_all())
            .then(|| [tcp.clone(), Dport(redirect.port), FibTypeLocal(Side::Destination)]);
        let cilium = Interface::new(CILIUM_POD_PREFIX, true);
        let rules = cilium.into_iter().map(skip).chain(for_pods(redirect, &[FibOifMissing, Drop])).collect();
        let hook = (ChainKind::Filter, HookPoint::Prerouting, VERIFY_PRIORITY);
        add("verify", hook, &[&requests[..], direct.as_slice()].concat(), rules);
    }
    if let Some(host) =
        redirect.host_ips.iter().find(|address| redirect.installs_dnat && Family::of(**address) == family)
    {
        // `nft` can load a DNAT to a port only if the same rule matches the protocol.
        let rules = for_pods(redirect, &[tcp, Statement::Dnat(SocketAddr::new(*host, redirect.port))]);
        add("translate", (ChainKind::Nat, HookPoint::Prerouting, REDIRECT_PRIORITY), &requests, rules);
    }
    add("guard", (ChainKind::Filter, HookPoint::Forward, GUARD_PRIORITY), &requests, vec![[Reject].into()]);
    chains
}

/// A token identifies these requests, so no interface or source address matters. The output hook serves the pods on the
/// host's network.
fn container_chains(redirect: &Redirect, family: Family) -> Vec<Chain> {
    let Some(host) = redirect.host_ips.iter().find(|address| Family::of(**address) == family) else {
        return Vec::new();
    };
    let addresses =
        redirect.container_credentials.iter().filter(|address| Family::of(address.ip()) == family);
    let rules = Vec::from_iter(addresses.map(|to| {
        let (address, agent) = (to.ip().into(), SocketAddr::new(*host, redirect.port));
        let tcp = Statement::L4proto(Protocol::Tcp);
        Rule::from([
            Statement::AddrIn(Side::Destination, address),
            tcp,
            Dport(to.port()),
            Statement::Dnat(agent),
        ])
    }));
    let hooks = [("container", HookPoint::Prerouting), ("container-local", HookPoint::Output)];
    let chain = |(name, point): (&str, _)| Chain {
        name: name.to_owned(),
        hook: Some(Hook { kind: ChainKind::Nat, point, priority: REDIRECT_PRIORITY }),
        rules: rules.clone(),
    };
    hooks.into_iter().filter(|_| !rules.is_empty()).map(chain).collect()
}

/// One rule with these statements for each included interface, or a single rule if all are included.
fn for_pods(redirect: &Redirect, statements: &[Statement]) -> Vec<Rule> {
    match &redirect.interfaces.included[..] {
        [] => vec![Rule(statements.to_vec())],
        included => to_nft(included).map(|it| Rule([&[Iifname(it)], statements].concat())).collect(),
    }
}

/// Flag validation accepts only names that nftables can match, so none is left out.
fn to_nft(patterns: &[InterfacePattern]) -> impl Iterator<Item = Interface> {
    patterns.iter().filter_map(|pattern| Interface::new(&pattern.name, pattern.is_prefix))
}

fn skip(interface: Interface) -> Rule {
    [Iifname(interface), Return].into()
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
