//! Ties each address on a Linux bridge to its port, for the traffic between pods and the daemon.
//!
//! A route cannot tell a bridge's ports apart. Answers are pinned as well as requests, since a pod with `NET_RAW` can
//! draw a neighbour's packets to itself by ARP.

use std::collections::BTreeMap;
use std::net::IpAddr;

use netfilter::nft::Side::{self, Destination, Source};
use netfilter::nft::Statement::{self, Drop, FromPort, Goto, NotFrom, NotTo, OfFamily, ToPort, Within};
use netfilter::nft::{Chain, ChainKind, Hook, HookPoint, Interface, Rule, Table};
use netfilter::{Family, Protocol};

use super::Redirect;
use super::tables::Wanted;

const FORMAT: &str = "nodegate iam pins, format 1";
/// Before br_netfilter, which translates requests while they are still in the bridge.
const PRIORITY: i32 = -300;

/// The name of each address's port.
pub type Pins = BTreeMap<IpAddr, String>;

pub const fn table(family: Family) -> Table {
    match family {
        Family::Ipv4 => Table::for_bridges(family, "nodegate-iam-ip"),
        Family::Ipv6 => Table::for_bridges(family, "nodegate-iam-ip6"),
    }
}

pub fn wanted(redirect: &Redirect, pins: &Pins, family: Family) -> Wanted {
    let pins = pins.iter().filter(|(address, _)| Family::of(**address) == family);
    let pins: Vec<_> =
        pins.filter_map(|(address, port)| Some((*address, Interface::new(port, false)?))).collect();
    if pins.is_empty() {
        return Wanted::absent(table(family));
    }
    let direction = |name: &str,
                     point,
                     [ours, pods]: [Side; 2],
                     port: fn(u16) -> Statement,
                     elsewhere: fn(Interface) -> Statement| {
        let (inner, tcp) = (format!("{name}-by-port"), Statement::Protocol(Protocol::Tcp));
        let frontend_addresses = redirect.frontend_addresses().filter(|it| Family::of(it.ip()) == family);
        let select = frontend_addresses.map(|it| {
            [OfFamily, Within(ours, it.ip().into()), tcp.clone(), port(it.port()), Goto(inner.clone())]
        });
        let check = pins.iter().map(|(address, port)| {
            [OfFamily, Within(pods, (*address).into()), elsewhere(port.clone()), Drop]
        });
        let hook = Some(Hook { kind: ChainKind::Filter, point, priority: PRIORITY });
        [
            Chain { name: name.to_owned(), hook, rules: select.map(Rule::from).collect() },
            Chain { name: inner.clone(), hook: None, rules: check.map(Rule::from).collect() },
        ]
    };
    let requests = direction("requests", HookPoint::Prerouting, [Destination, Source], ToPort, NotFrom);
    let answers = direction("answers", HookPoint::Postrouting, [Source, Destination], FromPort, NotTo);
    Wanted { table: table(family), comment: FORMAT, chains: [requests, answers].concat() }
}
