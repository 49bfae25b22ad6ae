//! Anti-spoofing rules for pods on a Linux bridge. A *pin* allows an address on one bridge port only, for the traffic
//! between pods and the agent.
//!
//! The reverse-path check cannot tell a bridge's ports apart. Responses are checked as well as requests, because a pod
//! with `NET_RAW` can attract a neighbour's packets by ARP spoofing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use iam_config::Redirect;
use netfilter::nft::Side::{self, Destination, Source};
use netfilter::nft::Statement::{
    self, AddrIn, Dport, Drop, Goto, IifnameNot, MetaProtocol, OifnameNot, Sport,
};
use netfilter::nft::{Chain, ChainKind, Hook, HookPoint, Interface, Rule, Table};
use netfilter::{Family, Protocol};

use super::tables::DesiredTable;

const FORMAT: &str = "nodegate iam pins, format 1";
/// Before br_netfilter, which applies DNAT to requests while they are still in the bridge.
const PRIORITY: i32 = -300;

/// The name of each address's bridge port.
pub type Pins = BTreeMap<IpAddr, String>;

pub const fn table(family: Family) -> Table {
    match family {
        Family::Ipv4 => Table::for_bridges(family, "nodegate-iam-ip"),
        Family::Ipv6 => Table::for_bridges(family, "nodegate-iam-ip6"),
    }
}

pub fn desired(redirect: &Redirect, pins: &Pins, family: Family) -> DesiredTable {
    let pins = pins.iter().filter(|(address, _)| Family::of(**address) == family);
    let pins: Vec<_> =
        pins.filter_map(|(address, port)| Some((*address, Interface::new(port, false)?))).collect();
    if pins.is_empty() {
        return DesiredTable::absent(table(family));
    }
    let direction = |name: &str,
                     point,
                     [agent, pods]: [Side; 2],
                     port: fn(u16) -> Statement,
                     other_port: fn(Interface) -> Statement| {
        let (inner, tcp) = (format!("{name}-by-port"), Statement::L4proto(Protocol::Tcp));
        let frontends = redirect.frontend_addresses().filter(|it| Family::of(it.ip()) == family);
        let select = frontends.map(|it| {
            [MetaProtocol, AddrIn(agent, it.ip().into()), tcp.clone(), port(it.port()), Goto(inner.clone())]
        });
        let check = pins.iter().map(|(address, port)| {
            [MetaProtocol, AddrIn(pods, (*address).into()), other_port(port.clone()), Drop]
        });
        let hook = Some(Hook { kind: ChainKind::Filter, point, priority: PRIORITY });
        [
            Chain { name: name.to_owned(), hook, rules: select.map(Rule::from).collect() },
            Chain { name: inner.clone(), hook: None, rules: check.map(Rule::from).collect() },
        ]
    };
    let requests = direction("requests", HookPoint::Prerouting, [Destination, Source], Dport, IifnameNot);
    let answers = direction("answers", HookPoint::Postrouting, [Source, Destination], Sport, OifnameNot);
    DesiredTable { table: table(family), comment: FORMAT, chains: [requests, answers].concat() }
}
