//! Which route a connection meets on a node, in the order of the proxy's chains.

use std::net::{IpAddr, SocketAddr};

use ops::terminal::short_list;
use proxy_config::NodePortAddresses;
use routing::{Action, Frontend, FrontendAddress, Notice, Protocol, Role};

use crate::nodes::{Node, of_family};
use crate::path::{Entry, ending};
use crate::question::PROTOCOLS;
use crate::report::{self, FrontendKind, Verdict};
use crate::routes::{Routes, candidates};
use crate::subject::Subject;
use crate::{Origin, Target};

/// Why a connection meets no route, with the field that decides.
type Miss = (Verdict, String, Option<&'static str>);

/// A question, on one node.
pub struct View<'a> {
    pub subject: &'a Subject,
    pub node: &'a Node<'a>,
    pub routes: &'a Routes,
    pub from: Option<Origin>,
}

impl View<'_> {
    pub fn frontends(&self) -> Vec<report::Frontend> {
        let mut frontends: Vec<_> = match self.subject.target {
            Target::Service(..) => {
                self.routes.consulted.iter().filter_map(|it| self.of_service(*it)).collect()
            }
            Target::Address(address, protocol) => {
                let has_route = |protocol: &Protocol| {
                    candidates(address, *protocol).into_iter().any(|it| self.routes.get(it).is_some())
                };
                let mut protocols: Vec<_> =
                    protocol.map_or_else(|| PROTOCOLS.into_iter().filter(has_route).collect(), |it| vec![it]);
                protocols.extend(protocols.is_empty().then_some(Protocol::Tcp));
                protocols.into_iter().map(|protocol| self.at_address(address, protocol)).collect()
            }
        };
        frontends.retain(|frontend| !frontend.paths.is_empty());
        frontends
    }

    fn of_service(&self, frontend: Frontend) -> Option<report::Frontend> {
        let Frontend::Port(entrance, protocol, port) = frontend else { return None };
        match entrance {
            FrontendAddress::Address(ip) => Some(self.at_address(SocketAddr::new(ip, port), protocol)),
            FrontendAddress::NodePort { .. } => self.routed(frontend, None),
        }
    }

    fn at_address(&self, address: SocketAddr, protocol: Protocol) -> report::Frontend {
        let (ip, [exact, node_port]) = (address.ip(), candidates(address, protocol));
        let reachable =
            [Some(exact), self.answers_node_ports_on(ip).then_some(node_port)].into_iter().flatten();
        // Translation comes before refusal.
        let met = reachable
            .filter_map(|frontend| Some((frontend, self.routes.get(frontend)?)))
            .min_by_key(|(_, route)| route.action == Action::Reject);
        met.and_then(|(frontend, _)| self.routed(frontend, Some(ip))).unwrap_or_else(|| {
            let mut shown = bare(exact, Some(ip));
            self.miss(&mut shown, Some(ip), self.why_unrouted(address, protocol));
            shown
        })
    }

    fn routed(&self, frontend: Frontend, address: Option<IpAddr>) -> Option<report::Frontend> {
        let (route, reasons) = (self.routes.get(frontend)?, self.routes.reasons(frontend)?);
        let service = self.subject.service(&route.service)?;
        let entry = Entry::new(self.node, service, frontend, route, &reasons);
        Some(report::Frontend {
            kind: match reasons.role {
                Role::ClusterIp => FrontendKind::ClusterIp,
                Role::NodePort => FrontendKind::NodePort,
                Role::Balancer => FrontendKind::LoadBalancer,
                Role::ExternalIp => FrontendKind::ExternalIp,
            },
            service: Some(route.service.to_string()),
            port_name: Some(reasons.port_name.to_string()).filter(|name| !name.is_empty()),
            answers_on: address.is_none().then(|| self.node_port_addresses(frontend.is_ipv6())),
            paths: self.origins(frontend.is_ipv6(), address).map(|origin| entry.follow(origin)).collect(),
            ..bare(frontend, address)
        })
    }

    fn miss(&self, shown: &mut report::Frontend, address: Option<IpAddr>, (verdict, reason, field): Miss) {
        let origins = self.origins(shown.family == "IPv6", address);
        shown.paths = origins.map(|origin| ending(origin, verdict, &reason, field)).collect();
    }

    fn origins(&self, is_ipv6: bool, address: Option<IpAddr>) -> impl Iterator<Item = Origin> {
        // Only the node can reach its own loopback.
        let kinds =
            if address.is_some_and(|it| it.is_loopback()) { &[Origin::Node][..] } else { &Origin::KINDS };
        let origins = self.from.map_or_else(|| kinds.to_vec(), |origin| vec![origin]);
        origins
            .into_iter()
            .filter(move |it| !matches!(it, Origin::Address(from) if from.is_ipv6() != is_ipv6))
    }

    fn answers_node_ports_on(&self, ip: IpAddr) -> bool {
        let (node, layout) = (self.node, &self.node.layout);
        if ip.is_loopback() {
            let is_from_node = self.from.is_none_or(|origin| node.client(origin, ip.is_ipv6()).is_node);
            return ip.is_ipv4() && layout.localhost_node_ports && is_from_node;
        }
        node.holds(ip) && layout.has_node_ports_on(ip)
    }

    fn node_port_addresses(&self, is_ipv6: bool) -> String {
        match self.node.proxy.config.node_port_addresses() {
            _ if self.node.has_node_ports_everywhere(is_ipv6) => "every node address".to_owned(),
            NodePortAddresses::Only { primary, cidrs } => {
                let ranges = of_family(cidrs, is_ipv6).map(|range| format!("node addresses in {range}"));
                let places =
                    primary.then(|| "the node's primary address".to_owned()).into_iter().chain(ranges);
                Some(short_list(places))
                    .filter(|it| !it.is_empty())
                    .unwrap_or_else(|| "every node address".into())
            }
            NodePortAddresses::All => "every node address".to_owned(),
        }
    }

    fn why_unrouted(&self, address: SocketAddr, protocol: Protocol) -> Miss {
        let (ip, port, layout) = (address.ip(), address.port(), &self.node.layout);
        let guarded = |verdict, reason: String, field| {
            let has_rule =
                if verdict == Verdict::Drop { layout.drops_unallocated } else { layout.refuses_other_ports };
            match has_rule {
                true if self.is_spared(ip) => {
                    let reason = format!("{reason}; an API server has it too, so nodegate leaves it alone");
                    (Verdict::Untouched, reason, Some(field))
                }
                true => (verdict, reason, Some(field)),
                false => {
                    let mode = self.node.proxy.config.mode();
                    (
                        Verdict::Untouched,
                        format!("{reason}; in {mode} mode there is no rule for that"),
                        Some(field),
                    )
                }
            }
        };
        let owner =
            self.routes.get(Frontend::OtherPorts(ip)).and_then(|it| self.subject.service(&it.service));
        if let Some(service) = owner.filter(|_| !self.node.holds(ip)) {
            let ports = service.object.spec.ports.iter();
            let ports = ports.map(|it| {
                format!("{}/{}", it.port, if it.protocol.is_empty() { "TCP" } else { &it.protocol })
            });
            let reason =
                format!("{} has this ClusterIP, but only the port {}", service.name, short_list(ports));
            return guarded(Verdict::Reject, reason, "spec.ports");
        }
        if let Some(range) =
            self.subject.service_networks.iter().find(|it| it.contains(&ip) && !self.node.holds(ip))
        {
            let reason =
                format!("it is in the ServiceCIDR {range}, but no Service that this proxy carries has it");
            return guarded(Verdict::Drop, reason, "spec.cidrs");
        }
        let Some(route) = self.routes.get(candidates(address, protocol)[1]) else {
            let (cause, field) = self.why_unserved(address, protocol);
            return (Verdict::Untouched, format!("{cause}, so the node routes it like any other"), field);
        };
        let fact = format!("{port} is a NodePort of {}", route.service);
        let (obstacle, field) = if ip.is_loopback() {
            (
                "but on loopback those answer only the node itself, on IPv4 in iptables mode".to_owned(),
                "localhostNodePorts",
            )
        } else if self.node.holds(ip) {
            (
                format!("but those answer only on {}", self.node_port_addresses(ip.is_ipv6())),
                "nodePortAddresses",
            )
        } else {
            (
                format!("but {ip} is not known as this node's address; on a node that has it, it may answer"),
                "status.addresses",
            )
        };
        (Verdict::Untouched, format!("{fact}, {obstacle}"), Some(field))
    }

    /// As `Layout::spared` has it. The node's own addresses never meet those rules.
    fn is_spared(&self, ip: IpAddr) -> bool {
        let (proxy, subject) = (self.node.proxy, self.subject);
        let is_given = proxy.api_servers.addresses.iter().any(|server| server.ip() == ip);
        let is_discovered = !proxy.api_servers.is_discovery_off && subject.has_api_server_at(ip);
        !proxy.is_kube_proxy() && subject.is_in_service_network(ip) && (is_given || is_discovered)
    }

    fn why_unserved(&self, address: SocketAddr, protocol: Protocol) -> (&'static str, Option<&'static str>) {
        let [exact, _] = candidates(address, protocol);
        let role = self.routes.reasons(exact).map(|reasons| reasons.role);
        if self.routes.notices.iter().any(|(_, notice)| *notice == Notice::CapturesApiServer(exact)) {
            ("the node reaches its API servers at this address and port", Some("endpoints"))
        } else if role == Some(Role::ExternalIp) && self.node.surroundings.ignores_external_ips {
            ("it is an externalIP, and the feature gate AllowServiceExternalIPs is off", Some("featureGates"))
        } else {
            ("the proxy serves nothing at this address and port", None)
        }
    }
}

fn bare(frontend: Frontend, address: Option<IpAddr>) -> report::Frontend {
    let (protocol, port) = match frontend {
        Frontend::Port(_, protocol, port) => (protocol.to_string(), port),
        Frontend::OtherPorts(_) => (String::new(), 0),
    };
    report::Frontend {
        kind: FrontendKind::None,
        address,
        family: if frontend.is_ipv6() { "IPv6" } else { "IPv4" },
        port,
        protocol,
        service: None,
        port_name: None,
        answers_on: None,
        paths: Vec::new(),
    }
}
