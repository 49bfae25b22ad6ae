//! Each node with its proxy, and what that makes of a client.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use dataplane::{Layout, PodTraffic};
use ipnet::IpNet;
use ops::placement::{self, Obstacle};
use ops::terminal::{counted, short_list};
use proxy_config::LocalDetector;
use routing::NodeContext;
use serde_json::Value;

use crate::cluster::{Cluster, Kind, typed};
use crate::proxies::{self, Proxy};
use crate::report::{Problem, Severity};
use crate::subject::Subject;
use crate::{Error, Origin, Report};

/// Stands for the nodes without an endpoint, when Nodes cannot be read. No Node can have this name.
const ANY_OTHER: &str = "any other node";

pub struct Node<'p> {
    pub name: String,
    pub proxy: &'p Proxy,
    pub layout: Layout,
    pub surroundings: NodeContext,
    /// Whether its Node was read. If not, its addresses and pod ranges are unknown rather than absent.
    pub is_known: bool,
    /// All that its Node lists. The machine may have more.
    pub addresses: Vec<IpAddr>,
    pod_networks: Vec<IpNet>,
}

/// A client, as a node's rules see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Client {
    /// Whether it is taken for a pod; `None` if the proxy cannot tell pods from others.
    pub is_pod: Option<bool>,
    pub is_node: bool,
}

/// Whether source ranges let a client in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Admission {
    Admitted,
    Refused,
    /// Only some clients of its kind are.
    Depends,
}

/// The node that is asked about, or else all, by name. Static pods that serve some of them join `proxies`.
pub fn read<'p>(
    cluster: &dyn Cluster,
    only: Option<&str>,
    subject: &Subject,
    proxies: &'p mut Vec<Proxy>,
    report: &mut Report,
) -> Result<Vec<Node<'p>>, Error> {
    let reduce = |object: Value| Some((placement::Node::from_object(&object), typed::<api::Node>(&object)?));
    let query = only.map_or(Kind::Node.all(), |name| Kind::Node.all().named(name));
    let listed = report.checking("The Nodes", query.filter(cluster, reduce));
    if let (Some(name), Some([])) = (only, listed.as_deref())
        && (cluster.is_live() || matches!(Kind::Node.all().first(cluster), Ok(Some(_))))
    {
        return Err(Error(format!("there is no Node {name}; use a name that `kubectl get nodes` shows")));
    }
    let Some(listed) = listed.filter(|listed| !listed.is_empty()) else {
        report.assumed.push(
            "With no Nodes to read, their names and zones come from the endpoints, and their addresses are unknown."
                .into(),
        );
        return Ok(inferred(only, subject, &proxies[0]));
    };
    let places = listed.iter().map(|(place, _)| place).filter(|it| !it.is_foreign() && !it.has_own_proxy());
    let bare = places.filter(|place| !proxies.iter().any(|proxy| obstacles(proxy, place).is_empty()));
    let bare: BTreeSet<_> = bare.map(|place| place.name.as_str()).collect();
    if !bare.is_empty() {
        proxies.extend(proxies::static_pods(cluster, &bare, report));
    }
    let proxies: &'p [Proxy] = proxies;
    let (mut nodes, mut uncovered, mut managed, mut foreign) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (place, object) in listed {
        if place.is_foreign() {
            foreign.push(place.name);
            continue;
        }
        let proxy = proxy_on(&place, proxies);
        let unserved =
            if place.has_own_proxy() || place.is_virtual() { &mut managed } else { &mut uncovered };
        unserved.extend(proxy.is_none().then(|| place.name.clone()));
        let mut node = Node::new(place.name, (&object).into(), proxy.unwrap_or(&proxies[0]));
        node.addresses
            .extend(object.status.addresses.iter().filter_map(|it| api::parse_address(&it.address)));
        nodes.push(Node { is_known: true, ..node });
    }
    if !foreign.is_empty() {
        report.not_checked.push(format!("Nodes that do not run Linux: {}", short_list(&foreign)));
        report.is_incomplete |= nodes.is_empty();
    }
    if !managed.is_empty() {
        report.assumed.push(format!(
            "The cloud provider's own proxy acts like the cluster's, on {}.",
            short_list(&managed)
        ));
    }
    if !uncovered.is_empty() {
        let message = format!(
            "No proxy's DaemonSet covers {} ({}). Without a proxy no Service works there, whatever is shown above.",
            counted(uncovered.len(), "node"),
            short_list(&uncovered)
        );
        let object = proxies[0].object.as_deref().unwrap_or_default();
        let problem = Problem::new("no-proxy", Severity::Warning, object, message);
        report.add(
            problem.fix("Find the taint or selector that keeps it off:").command("nodegate doctor".into()),
        );
    }
    nodes.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(nodes)
}

fn obstacles(proxy: &Proxy, node: &placement::Node) -> Vec<Obstacle> {
    proxy.pod_spec.as_ref().map_or(Vec::new(), |it| placement::obstacles(it, node))
}

/// A taint that only keeps new pods off may have come after the proxy did.
fn proxy_on<'p>(node: &placement::Node, proxies: &'p [Proxy]) -> Option<&'p Proxy> {
    let candidates =
        || proxies.iter().filter(|it| it.only_on.as_ref().is_none_or(|it| it.contains(&node.name)));
    let unhindered = candidates().find(|proxy| obstacles(proxy, node).is_empty());
    unhindered.or_else(|| candidates().find(|proxy| !obstacles(proxy, node).iter().any(Obstacle::evicts)))
}

fn inferred<'p>(only: Option<&str>, subject: &Subject, proxy: &'p Proxy) -> Vec<Node<'p>> {
    let mut zones = BTreeMap::new();
    for slice in subject.slices() {
        let names = slice.object.endpoints.iter().map(|endpoint| endpoint.node_name.as_str());
        zones.extend(names.zip(&slice.zones));
    }
    let hosts = zones.keys().copied().filter(|name| !name.is_empty());
    let names = only.map_or_else(|| hosts.chain([ANY_OTHER]).collect(), |name| vec![name]);
    let node = |name: &str| {
        let zone = zones.get(name).and_then(|zone| (*zone).clone());
        Node::new(name.to_owned(), routing::Node { zone, ..routing::Node::default() }, proxy)
    };
    names.into_iter().map(node).collect()
}

impl<'p> Node<'p> {
    fn new(name: String, node: routing::Node, proxy: &'p Proxy) -> Self {
        let surroundings =
            dataplane::intent::node_context(&proxy.config, &node, proxy.api_servers.addresses.clone());
        Self {
            name,
            proxy,
            layout: dataplane::intent::layout(&proxy.config, &node),
            is_known: false,
            addresses: surroundings.node_addresses.clone(),
            surroundings,
            pod_networks: node.pod_networks,
        }
    }

    pub fn is_real(&self) -> bool {
        self.name != ANY_OTHER
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.contains(&address)
    }

    /// Whether NodePorts are known to answer on all its addresses of this family.
    pub fn has_node_ports_everywhere(&self, is_ipv6: bool) -> bool {
        self.is_known && of_family(&self.layout.node_port_networks, is_ipv6).any(|it| it.prefix_len() == 0)
    }

    pub fn client(&self, origin: Origin, is_ipv6: bool) -> Client {
        let is_node = matches!(origin, Origin::Address(it) if self.holds(it)) || origin == Origin::Node;
        let is_pod = match (self.pod_ranges(is_ipv6), self.sources(origin, is_ipv6)) {
            (Some(ranges), _) if ranges.is_empty() => None,
            (Some(ranges), Some(sources)) => Some(ranges.iter().any(|range| overlap(range, &sources))),
            // The interface decides, and the node's pods are taken to come in through the right one.
            (None, Some(sources)) if matches!(origin, Origin::Address(_)) => {
                Some(!is_node && self.pod_networks.iter().any(|range| range.contains(&sources)))
            }
            _ => Some(origin == Origin::Pod),
        };
        Client { is_pod, is_node }
    }

    pub fn admission(&self, origin: Origin, is_ipv6: bool, ranges: &[IpNet]) -> Admission {
        let all_pods = || self.pod_ranges(is_ipv6)?.first().copied().filter(|_| origin == Origin::Pod);
        match self.sources(origin, is_ipv6).or_else(all_pods) {
            Some(sources) if ranges.iter().any(|range| range.contains(&sources)) => Admission::Admitted,
            Some(sources) if !ranges.iter().any(|range| overlap(range, &sources)) => Admission::Refused,
            _ if ranges.is_empty() => Admission::Refused,
            _ => Admission::Depends,
        }
    }

    /// The ranges by which the proxy recognises pods, unless it goes by something else or they are unknown.
    fn pod_ranges(&self, is_ipv6: bool) -> Option<Vec<IpNet>> {
        let needs_node = *self.proxy.config.local_detector() == LocalDetector::NodeCidr;
        match &self.layout.pods {
            PodTraffic::Networks(ranges) if !self.proxy.is_assumed && (self.is_known || !needs_node) => {
                Some(of_family(ranges, is_ipv6).collect())
            }
            _ => None,
        }
    }

    /// The addresses that such a client may have, if they are known.
    fn sources(&self, origin: Origin, is_ipv6: bool) -> Option<IpNet> {
        match origin {
            Origin::Pod => of_family(&self.pod_networks, is_ipv6).next(),
            Origin::Node => self.addresses.iter().find(|it| it.is_ipv6() == is_ipv6).map(|it| (*it).into()),
            Origin::External => None,
            Origin::Address(address) => Some(address.into()),
        }
    }
}

pub fn of_family(networks: &[IpNet], is_ipv6: bool) -> impl Iterator<Item = IpNet> {
    networks.iter().copied().filter(move |network| network.addr().is_ipv6() == is_ipv6)
}

fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(other) || other.contains(one)
}
