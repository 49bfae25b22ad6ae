//! Groups the nodes that behave alike.
//!
//! Routing every endpoint for every node would take quadratic time. Instead:
//!
//! 1. Nodes that are equal in every input of an answer form a [`Class`].
//! 2. One node of each class is routed with a small sample of the endpoints. Classes with equal answers form a group.
//! 3. One node of each group that is printed is routed with all endpoints.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use routing::{Frontend, FrontendAddress};
use service_model::Service;

use crate::frontends::View;
use crate::nodes::{ANY_OTHER_NODE, Client, InRanges, Node, of_family};
use crate::path::HINTS_FIELD;
use crate::problems;
use crate::proxies::Proxy;
use crate::question::{Origin, Question};
use crate::report::{self, Group, Path, Report};
use crate::routes::{MAX_FRONTENDS, Routes};
use crate::sample::{Profile, Sampler};
use crate::scope::Scope;
use crate::text::MAX_SHOWN;

/// Everything about a node that its answer depends on.
#[derive(PartialEq, Eq, Hash)]
struct Class<'a> {
    proxy: *const Proxy,
    zone: Option<&'a str>,
    endpoints: BTreeSet<(Profile, bool, Option<usize>)>,
    /// The node's name, if conflicting hints make it unlike any other.
    name: Option<&'a str>,
    has_node_ports_everywhere: [bool; 2],
    /// Whether the node has the target's address, and whether NodePorts answer there.
    target: Option<(bool, bool)>,
    /// For each client and IP family: how it is classified, and whether it is in each Service's source ranges.
    clients: Vec<(Client, Vec<InRanges>)>,
}

/// Adds the groups to `report`, the largest first, and returns the nodes of each.
pub fn explain<'n>(
    scope: &Scope,
    nodes: &'n [Node],
    question: &Question,
    report: &mut Report,
) -> Vec<Vec<&'n Node>> {
    let client = if let Some(Origin::Address(ip)) = question.from { Some(ip) } else { None };
    let sampler = Sampler::new(scope, client);
    let mut omitted_frontends = 0;
    let mut answer = |services: &[Service], node: &Node, report: &mut Report| {
        let routes = Routes::new(scope, services, node);
        omitted_frontends = routes.beyond_limit;
        problems::check_routes(scope, node, &routes, report);
        report.routed_endpoints += services.iter().flat_map(Service::endpoints).count();
        View { scope, services, node, routes: &routes, from: question.from }.frontends()
    };
    let classes = group_by(handling_nodes(scope, nodes), |node| class(scope, &sampler, node, question.from));
    let mut groups = group_by(classes, |(class, nodes)| {
        let mut frontends = answer(&sampler.services(nodes[0]), nodes[0], report);
        frontends.iter_mut().flat_map(|it| &mut it.paths).for_each(Path::clear_endpoints);
        let follows_hints = frontends.iter().flat_map(|it| &it.paths).any(|it| it.field == Some(HINTS_FIELD));
        (class.proxy, class.name.filter(|_| follows_hints), frontends)
    });
    groups.sort_by_cached_key(|(_, classes)| {
        std::cmp::Reverse(classes.iter().map(|it| it.1.len()).sum::<usize>())
    });

    let mut members = Vec::new();
    for (index, ((.., mut frontends), classes)) in groups.into_iter().enumerate() {
        let mut nodes: Vec<_> = classes.into_iter().flat_map(|(_, nodes)| nodes).collect();
        nodes[1..].sort_by_key(|node| (node.name == ANY_OTHER_NODE, &node.name));
        if question.details_all_groups || index < MAX_SHOWN {
            frontends = answer(&scope.services, nodes[0], report);
            if nodes[0].proxy.is_kube_proxy() {
                problems::check_kube_proxy(scope, nodes[0], report);
            }
        }
        report.groups.push(describe(&nodes, frontends));
        members.push(nodes);
    }
    if omitted_frontends > 0 {
        let gap =
            format!("{omitted_frontends} frontends past the first {MAX_FRONTENDS}: ask for each as IP:PORT");
        report.not_checked.push(gap);
    }
    if let Some(client) = client.filter(|_| report.groups.iter().all(|it| it.frontends.is_empty())) {
        report
            .not_checked
            .push(format!("Any connection: the Service has no address of the family of {client}"));
        report.is_incomplete = true;
    }
    members
}

/// Collects the items that have equal keys, in the order of the first of each.
fn group_by<T, K: Eq + Hash>(items: Vec<T>, mut key: impl FnMut(&T) -> K) -> Vec<(K, Vec<T>)> {
    let mut groups = HashMap::new();
    for (position, item) in items.into_iter().enumerate() {
        groups.entry(key(&item)).or_insert((position, Vec::new())).1.push(item);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, (position, _))| *position);
    groups.into_iter().map(|(key, (_, items))| (key, items)).collect()
}

/// A connection to a node's own address is handled by that node alone, unless a Service also has the address.
fn handling_nodes<'n>(scope: &Scope, nodes: &'n [Node]) -> Vec<&'n Node> {
    let owners: Vec<_> =
        nodes.iter().filter(|node| scope.target_ip().is_some_and(|ip| node.has_address(ip))).collect();
    let is_claimed = |owner: &&Node| {
        let routes = Routes::new(scope, &scope.services, owner);
        let mut routed = routes.consulted.iter().filter(|frontend| routes.get(**frontend).is_some());
        routed.any(|frontend| matches!(frontend, Frontend::Port(FrontendAddress::Address(_), ..)))
    };
    if owners.first().is_none_or(is_claimed) { nodes.iter().collect() } else { owners }
}

fn class<'a>(scope: &Scope, sampler: &Sampler<'a>, node: &'a Node, from: Option<Origin>) -> Class<'a> {
    let classify = |origin: Origin, is_ipv6: bool| {
        let restricted = scope.services.iter().map(|it| &it.object.spec.load_balancer_source_ranges);
        let in_ranges = restricted.filter(|texts| !texts.is_empty()).map(|texts| {
            let ranges: Vec<_> = texts.iter().filter_map(|text| api::parse_network(text)).collect();
            node.is_in_ranges(origin, is_ipv6, &Vec::from_iter(of_family(&ranges, is_ipv6)))
        });
        (node.client(origin, is_ipv6), in_ranges.collect())
    };
    let origins = Origin::KINDS.into_iter().chain(from);
    Class {
        proxy: Arc::as_ptr(&node.proxy),
        zone: sampler.hinted_zone(node),
        endpoints: sampler.related_profiles(node),
        name: sampler.has_conflicting_hints(node).then_some(&node.name),
        has_node_ports_everywhere: [false, true].map(|is_ipv6| node.has_node_ports_everywhere(is_ipv6)),
        target: scope.target_ip().map(|ip| (node.has_address(ip), node.layout.has_node_ports_on(ip))),
        clients: origins.flat_map(|origin| [classify(origin, false), classify(origin, true)]).collect(),
    }
}

fn describe(nodes: &[&Node], frontends: Vec<report::Frontend>) -> Group {
    let varies =
        |path: &Path| path.is_node_relative && !path.endpoints.is_empty() || path.has_source_exception;
    let is_example = nodes.len() > 1 && frontends.iter().flat_map(|it| &it.paths).any(varies);
    let proxy = &nodes[0].proxy;
    Group {
        nodes: nodes.iter().map(|node| node.name.clone()).collect(),
        shown_for: is_example.then(|| nodes[0].name.clone()),
        proxy: report::Proxy {
            program: proxy.program.map(|_| if proxy.is_nodegate() { "nodegate" } else { "kube-proxy" }),
            mode: proxy.config.mode().name(),
            object: proxy.object.as_ref().map(ToString::to_string),
        },
        counted_on: Vec::new(),
        frontends,
    }
}
