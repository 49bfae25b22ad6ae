//! Policy routing rules (`ip rule`) that prohibit the metadata address for pods, even while nftables is flushed.
//!
//! A redirected request has been DNATed before it is routed, and so never matches them. The rules carry no marker and
//! are recognised by their priorities, which every release must therefore keep.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use iam_config::Redirect;
use netfilter::route::{Action, Routing, Rule};
use netfilter::{Error, Family};

use super::kernel;

// The priorities come before those of Cilium, Calico and the Amazon VPC CNI, whose tables would otherwise route the
// packet. Packets from the node and from exempt interfaces jump from SKIP to RESUME, over PROHIBIT.
const SKIP: u32 = 5;
const PROHIBIT: u32 = 6;
const RESUME: u32 = 7;
const PRIORITIES: RangeInclusive<u32> = SKIP..=RESUME;
const LOOPBACK: &str = "lo";

/// The rules, in an order in which adding them never cuts off the node itself. `links` are the names of the existing
/// links, against which exempt prefixes are expanded, because a routing rule cannot match a prefix.
pub fn rules(redirect: &Redirect, links: &[String]) -> Vec<Rule> {
    let interfaces = &redirect.interfaces;
    let named = interfaces.exempt.iter().filter(|it| !it.is_prefix).map(|it| it.name.as_str());
    let mut exempt: Vec<_> =
        named.chain(links.iter().map(String::as_str).filter(|it| interfaces.exempts(it))).collect();
    exempt.push(LOOPBACK);
    exempt.sort_unstable();
    exempt.dedup();
    let for_address = |address: &SocketAddr| {
        // With port 80 the rule covers the whole address, and so fragments too. A metadata service on another port may
        // share its address with other services, so then the rule names the port.
        let port = Some(address.port()).filter(|port| *port != 80);
        let rule = |priority, input: Option<&str>, action| Rule {
            priority,
            destination: address.ip(),
            port,
            input: input.map(Into::into),
            action,
        };
        let skips = exempt.iter().map(|name| rule(SKIP, Some(name), Action::Goto(RESUME)));
        let (resume, prohibit) = (rule(RESUME, None, Action::Nop), rule(PROHIBIT, None, Action::Prohibit));
        Vec::from_iter([resume].into_iter().chain(skips).chain([prohibit]))
    };
    redirect.metadata.iter().flat_map(for_address).collect()
}

/// The names of the existing links, if [`rules`] needs them.
pub fn link_names(routing: &mut Routing, redirect: &Redirect) -> Result<Vec<String>, Error> {
    let links = if redirect.interfaces.exempts_a_prefix() { routing.links(None)? } else { Vec::new() };
    Ok(links.into_iter().map(|link| link.name).collect())
}

/// The command that adds a rule.
pub fn command(rule: &Rule) -> String {
    format!("ip -{} rule add {rule}", Family::of(rule.destination).choose(4, 6))
}

/// Installs exactly these rules, and returns whether that was a repair. Adding an exempt interface is not one.
pub fn reconcile(routing: &mut Routing, redirect: &Redirect) -> Result<bool, Error> {
    let mut desired = rules(redirect, &link_names(routing, redirect)?);
    desired.retain(|rule| kernel::supports(Family::of(rule.destination)));
    let found = installed(routing)?;
    desired.iter().filter(|rule| !found.contains(rule)).try_for_each(|rule| routing.add_rule(rule))?;
    delete(routing, Vec::from_iter(found.iter().filter(|rule| !desired.contains(rule)).cloned()))?;
    let is_essential = |rule: &Rule| rule.input.as_deref().is_none_or(|it| it == LOOPBACK);
    Ok(desired.iter().any(|rule| is_essential(rule) && !found.contains(rule)))
}

/// Removes the rules, and returns whether there were any.
pub fn remove(routing: &mut Routing) -> Result<bool, Error> {
    let rules = installed(routing)?;
    let had_any = !rules.is_empty();
    delete(routing, rules).map(|()| had_any)
}

/// The addresses that the installed rules prohibit.
pub fn prohibited_addresses(routing: &mut Routing) -> Result<Vec<IpAddr>, Error> {
    let rules = installed(routing)?.into_iter();
    Ok(rules.filter(|it| it.action == Action::Prohibit).map(|it| it.destination).collect())
}

fn installed(routing: &mut Routing) -> Result<Vec<Rule>, Error> {
    Ok(routing.rules()?.into_iter().filter(|rule| PRIORITIES.contains(&rule.priority)).collect())
}

/// Deletes the prohibit rules first, so that the node is not cut off when its exemption goes.
fn delete(routing: &mut Routing, mut rules: Vec<Rule>) -> Result<(), Error> {
    rules.sort_by_key(|rule| rule.action != Action::Prohibit);
    rules.iter().try_for_each(|rule| routing.delete_rule(rule))
}
