//! Routing rules that refuse pods the metadata address, whatever becomes of nftables. They are format 1 of the lock.
//!
//! A redirected request has another destination by the time that it is routed, and so never meets them.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use netfilter::route::{Action, Routing, Rule};
use netfilter::{Error, Family};

use super::{Redirect, kernel_has};

/// Before the rules of Cilium, Calico and the Amazon VPC CNI, whose own tables would otherwise route the packet.
const SKIP: u32 = 5;
const PROHIBIT: u32 = 6;
const RESUME: u32 = 7;
const PRIORITIES: RangeInclusive<u32> = SKIP..=RESUME;
const LOOPBACK: &str = "lo";

/// In the order in which to add them, so that the node is never shut out itself. `links` are the names in use, since
/// a rule cannot match a prefix.
pub fn rules(redirect: &Redirect, links: &[String]) -> Vec<Rule> {
    let interfaces = &redirect.interfaces;
    let named = interfaces.exempt.iter().filter(|it| !it.is_prefix).map(|it| it.name.as_str());
    let mut passing: Vec<_> =
        named.chain(links.iter().map(String::as_str).filter(|it| interfaces.exempts(it))).collect();
    passing.push(LOOPBACK);
    passing.sort_unstable();
    passing.dedup();
    let for_address = |address: &SocketAddr| {
        // On another port the host may have other services. Without a port, fragments are refused too.
        let port = Some(address.port()).filter(|port| *port != 80);
        let rule = |priority, input: Option<&str>, action| Rule {
            priority,
            destination: address.ip(),
            port,
            input: input.map(Into::into),
            action,
        };
        let skips = passing.iter().map(|name| rule(SKIP, Some(name), Action::Goto(RESUME)));
        Vec::from_iter([rule(RESUME, None, Action::Nop)].into_iter().chain(skips).chain([rule(
            PROHIBIT,
            None,
            Action::Prohibit,
        )]))
    };
    redirect.metadata.iter().flat_map(for_address).collect()
}

/// The names in use, if [`rules`] needs them.
pub fn link_names(routing: &mut Routing, redirect: &Redirect) -> Result<Vec<String>, Error> {
    let links = if redirect.interfaces.exempts_a_prefix() { routing.links(None)? } else { Vec::new() };
    Ok(links.into_iter().map(|link| link.name).collect())
}

/// The command that adds a rule.
pub fn command(rule: &Rule) -> String {
    format!("ip -{} rule add {rule}", Family::of(rule.destination).choose(4, 6))
}

/// Makes the kernel hold exactly the lock, and says whether a part that is always there was missing.
pub fn reconcile(routing: &mut Routing, redirect: &Redirect) -> Result<bool, Error> {
    let mut wanted = rules(redirect, &link_names(routing, redirect)?);
    wanted.retain(|rule| kernel_has(Family::of(rule.destination)));
    let found = installed(routing)?;
    wanted.iter().filter(|rule| !found.contains(rule)).try_for_each(|rule| routing.add_rule(rule))?;
    delete(routing, Vec::from_iter(found.iter().filter(|rule| !wanted.contains(rule)).cloned()))?;
    Ok(wanted
        .iter()
        .any(|rule| !found.contains(rule) && rule.input.as_deref().is_none_or(|it| it == LOOPBACK)))
}

/// Says whether there was one.
pub fn remove(routing: &mut Routing) -> Result<bool, Error> {
    let rules = installed(routing)?;
    let was_locked = !rules.is_empty();
    delete(routing, rules).map(|()| was_locked)
}

/// The addresses that are locked.
pub fn addresses(routing: &mut Routing) -> Result<Vec<IpAddr>, Error> {
    Ok(installed(routing)?
        .into_iter()
        .filter(|it| it.action == Action::Prohibit)
        .map(|it| it.destination)
        .collect())
}

fn installed(routing: &mut Routing) -> Result<Vec<Rule>, Error> {
    Ok(routing.rules()?.into_iter().filter(|rule| PRIORITIES.contains(&rule.priority)).collect())
}

/// The prohibition goes first, so that the node is not shut out meanwhile.
fn delete(routing: &mut Routing, mut rules: Vec<Rule>) -> Result<(), Error> {
    rules.sort_by_key(|rule| rule.action != Action::Prohibit);
    rules.iter().try_for_each(|rule| routing.delete_rule(rule))
}
