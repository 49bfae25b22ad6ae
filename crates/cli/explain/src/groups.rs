//! Groups the nodes that behave alike.
//!
//! Routing every node would take nodes times endpoints. So nodes are first sorted by all that an answer can
//! depend on, one of each sort is routed, and the sorts whose answers read the same are joined.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use routing::{Frontend, FrontendAddress};

use crate::frontends::View;
use crate::mistakes;
use crate::nodes::{Admission, Client, Node, of_family};
use crate::report::{self, Group, Path};
use crate::routes::{MAX_FRONTENDS, Routes};
use crate::subject::{self, Subject};
use crate::{Origin, Report, Target};

/// Adds the groups to `report`, the largest first, and returns the nodes of each.
pub fn explain<'n>(
    subject: &Subject,
    nodes: &'n [Node<'n>],
    from: Option<Origin>,
    report: &mut Report,
) -> Vec<Vec<&'n Node<'n>>> {
    let mut groups: Vec<(Vec<&Node<'_>>, Vec<report::Frontend>)> = Vec::new();
    for sort in sorts(subject, concerned(subject, nodes), from) {
        let (node, routes) = (sort[0], Routes::new(subject, sort[0]));
        if groups.is_empty() && routes.beyond_limit > 0 {
            let more = routes.beyond_limit;
            report
                .not_checked
                .push(format!("{more} frontends past the first {MAX_FRONTENDS}: ask for each as IP:PORT"));
        }
        mistakes::of_routing(subject, node, &routes, report);
        let frontends = View { subject, node, routes: &routes, from }.frontends();
        let is_alike = |(members, shown): &&mut (Vec<&Node<'_>>, Vec<report::Frontend>)| {
            std::ptr::eq(members[0].proxy, node.proxy) && pairwise(shown, &frontends, frontends_are_alike)
        };
        match groups.iter_mut().find(is_alike) {
            Some((members, _)) => members.extend(sort),
            None => groups.push((sort, frontends)),
        }
    }
    groups.sort_by_key(|(members, _)| std::cmp::Reverse(members.len()));
    let publish = |(mut members, frontends): (Vec<&'n Node<'n>>, Vec<report::Frontend>)| {
        members[1..].sort_by_key(|node| (!node.is_real(), &node.name));
        let is_example = members.len() > 1 && frontends.iter().flat_map(|it| &it.paths).any(is_particular);
        report.groups.push(Group {
            nodes: members.iter().map(|node| node.name.clone()).collect(),
            shown_for: is_example.then(|| members[0].name.clone()),
            proxy: members[0].proxy.summary(),
            frontends,
        });
        members
    };
    let members = groups.into_iter().map(publish).collect();
    if let (Some(Origin::Address(client)), true) =
        (from, report.groups.iter().all(|it| it.frontends.is_empty()))
    {
        report
            .not_checked
            .push(format!("Any connection: the Service has no address of the family of {client}"));
        report.is_incomplete = true;
    }
    members
}

/// A connection to a node's own address is that node's business, unless a Service has the address itself.
fn concerned<'n>(subject: &Subject, nodes: &'n [Node<'n>]) -> Vec<&'n Node<'n>> {
    if let Target::Address(address, _) = subject.target {
        let owners: Vec<_> = nodes.iter().filter(|node| node.holds(address.ip())).collect();
        let is_claimed = |node: &Node<'_>| {
            let routes = Routes::new(subject, node);
            let is_exact = |it: &&Frontend| matches!(it, Frontend::Port(FrontendAddress::Address(_), ..));
            routes.consulted.iter().filter(is_exact).any(|frontend| routes.get(*frontend).is_some())
        };
        if owners.first().is_some_and(|owner| !is_claimed(owner)) {
            return owners;
        }
    }
    nodes.iter().collect()
}

/// All of a node that routing and the paths look at.
#[derive(PartialEq, Eq, Hash)]
struct Sort<'a> {
    proxy: Option<&'a str>,
    zone: Option<&'a str>,
    /// What its own endpoints, and those hinted for it, are like.
    ties: Option<&'a BTreeSet<Tie>>,
    has_host_network_endpoint: bool,
    has_node_ports_everywhere: [bool; 2],
    /// Whether it has the address that is asked about, and answers on NodePorts there.
    target: Option<(bool, bool)>,
    clients: Vec<(Client, Vec<Admission>)>,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Tie {
    /// An endpoint in a slice of this shape, with these conditions, is on the node, or else is hinted for it.
    Endpoint { shape: usize, conditions: [Option<bool>; 3], is_hint: bool },
    /// This address is listed twice, and which copy counts depends on the node.
    Repeat(IpAddr, String),
}

fn sorts<'n>(subject: &Subject, nodes: Vec<&'n Node<'n>>, from: Option<Origin>) -> Vec<Vec<&'n Node<'n>>> {
    let ties = ties(subject);
    let endpoints = || subject.slices().flat_map(|slice| &slice.object.endpoints);
    let addresses: HashSet<_> = endpoints().filter_map(subject::address).collect();
    let has_zone_hints = endpoints().any(|endpoint| !endpoint.hints.for_zones.is_empty());
    let parse = |texts: &[String]| texts.iter().filter_map(|it| api::parse_network(it)).collect::<Vec<_>>();
    let ranges: Vec<_> =
        subject.services.iter().map(|it| parse(&it.object.spec.load_balancer_source_ranges)).collect();
    let origins: Vec<_> = Origin::KINDS.into_iter().chain(from).collect();
    let (mut sorts, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for node in nodes {
        let client = |origin: Origin, is_ipv6: bool| {
            let admission = |ranges: &Vec<_>| {
                node.admission(origin, is_ipv6, &Vec::from_iter(of_family(ranges, is_ipv6)))
            };
            (node.client(origin, is_ipv6), ranges.iter().map(admission).collect())
        };
        let sort = Sort {
            proxy: node.proxy.object.as_deref(),
            zone: node.surroundings.zone.as_deref().filter(|_| has_zone_hints),
            ties: ties.get(node.name.as_str()),
            has_host_network_endpoint: node.addresses.iter().any(|address| addresses.contains(address)),
            has_node_ports_everywhere: [false, true].map(|is_ipv6| node.has_node_ports_everywhere(is_ipv6)),
            target: match subject.target {
                Target::Address(it, _) => Some((node.holds(it.ip()), node.layout.has_node_ports_on(it.ip()))),
                Target::Service(..) => None,
            },
            clients: origins
                .iter()
                .flat_map(|origin| [client(*origin, false), client(*origin, true)])
                .collect(),
        };
        let place = *places.entry(sort).or_insert_with(|| {
            sorts.push(Vec::new());
            sorts.len() - 1
        });
        sorts[place].push(node);
    }
    sorts
}

fn ties(subject: &Subject) -> HashMap<&str, BTreeSet<Tie>> {
    let (mut shapes, mut first_copies) = (HashMap::new(), HashMap::new());
    let mut ties: HashMap<&str, BTreeSet<Tie>> = HashMap::new();
    for service in &subject.services {
        for api::EndpointSlice { metadata, address_type, ports, endpoints } in
            service.slices().iter().map(|it| &it.object)
        {
            let ports: BTreeSet<_> = ports.iter().map(|it| (&it.name, &it.protocol, it.port)).collect();
            let next = shapes.len();
            let shape = *shapes
                .entry((&service.name, address_type, ports, routing::skipping_label(metadata)))
                .or_insert(next);
            for endpoint in endpoints {
                let api::EndpointConditions { ready, serving, terminating } = endpoint.conditions;
                for (node, is_hint) in tied_nodes(endpoint) {
                    let conditions = [ready, serving, terminating];
                    ties.entry(node).or_default().insert(Tie::Endpoint { shape, conditions, is_hint });
                }
                let Some(address) = subject::address(endpoint) else { continue };
                let first = *first_copies.entry((&service.name, address)).or_insert(endpoint);
                // Copies that say the same, as for a pod in one slice for each port, change nothing.
                if first != endpoint {
                    for (node, _) in tied_nodes(first).chain(tied_nodes(endpoint)) {
                        ties.entry(node).or_default().insert(Tie::Repeat(address, node.to_owned()));
                    }
                }
            }
        }
    }
    ties
}

/// The node that an endpoint is on, and those that it is hinted for.
fn tied_nodes(endpoint: &api::Endpoint) -> impl Iterator<Item = (&str, bool)> {
    let hinted = endpoint.hints.for_nodes.iter().map(|hint| (hint.name.as_str(), true));
    hinted.chain([(endpoint.node_name.as_str(), false)])
}

fn pairwise<T>(ones: &[T], others: &[T], are_alike: fn(&T, &T) -> bool) -> bool {
    ones.len() == others.len() && ones.iter().zip(others).all(|(one, other)| are_alike(one, other))
}

fn frontends_are_alike(one: &report::Frontend, other: &report::Frontend) -> bool {
    (one.kind, one.address, &one.service, &one.answers_on)
        == (other.kind, other.address, &other.service, &other.answers_on)
        && pairwise(&one.paths, &other.paths, paths_are_alike)
}

fn paths_are_alike(one: &Path, other: &Path) -> bool {
    let addresses = |path: &Path| Vec::from_iter(path.endpoints.iter().map(|endpoint| endpoint.address));
    (one.verdict, &one.reason, &one.only_from, &one.source)
        == (other.verdict, &other.reason, &other.only_from, &other.source)
        && has_exception(one) == has_exception(other)
        && (one.is_node_relative || addresses(one) == addresses(other))
}

/// Whether some endpoint sees another source address than the rest.
fn has_exception(path: &Path) -> bool {
    path.endpoints.iter().any(|it| path.source.as_ref().is_some_and(|source| source.kept != it.source_kept))
}

fn is_particular(path: &Path) -> bool {
    path.is_node_relative && !path.endpoints.is_empty() || has_exception(path)
}
