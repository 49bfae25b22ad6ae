//! Small constructors that the fixed chains share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};
use netfilter::Family;
use netfilter::nft::{Chain, ChainKind, Hook, HookPoint, Rule, Statement};

/// The network that holds every address of a family.
pub fn all_addresses(family: Family) -> IpNet {
    family.choose(IpNet::V4(Default::default()), IpNet::V6(Default::default()))
}

pub fn loopback(family: Family) -> IpNet {
    family.choose(
        Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8).into(),
        IpAddr::from(Ipv6Addr::LOCALHOST).into(),
    )
}

pub fn of_family(networks: &[IpNet], family: Family) -> impl Iterator<Item = IpNet> {
    networks.iter().copied().filter(move |network| Family::of(network.addr()) == family)
}

pub fn jump(chain: &str) -> Statement {
    Statement::Jump(chain.to_owned())
}

pub fn goto(chain: &str) -> Statement {
    Statement::Goto(chain.to_owned())
}

pub fn chain(name: &str, rules: Vec<Rule>) -> Chain {
    Chain { name: name.to_owned(), hook: None, rules }
}

pub fn base_chain(name: &str, kind: ChainKind, point: HookPoint, priority: i32, rules: Vec<Rule>) -> Chain {
    Chain { hook: Some(Hook { kind, point, priority }), ..chain(name, rules) }
}
