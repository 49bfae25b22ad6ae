//! Finds the route that a connection meets on a node, in the order of the proxy's chains.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use proxy_config::NodePortAddresses;
use routing::{Action, Frontend, FrontendAddress, Notice, Protocol, Role, Route};
use service_model::Service;
use terminal::short_list;

use crate::directory::Directory;
use crate::nodes::{Node, of_family};
use crate::path::RoutedFrontend;
use crate::question::{Origin, Target};
use crate::report::{self, FrontendKind, Path, Verdict};
use crate::routes::{Routes, candidates};
use crate::scope::{Scope, describe_ports};

/// The port of the frontend that stands for all ports of an address on which nothing is served.
pub const EVERY_PORT: u16 = 0;

/// A question as one node sees it.
pub struct View<'a> {
    pub scope: &'a Scope,
    /// The Services that `routes` was made from.
    pub services: &'a [Service],
    pub node: &'a Node,
    pub routes: &'a Routes,
    pub from: Option<Origin>,
}

impl View<'_> {
    pub fn frontends(&self) -> Vec<report::Frontend> {
        let consulted = self.routes.consulted.iter().filter_map(|frontend| match *frontend {
            Frontend::Port(address, protocol, port) => Some((address, protocol, port)),
            Frontend::OtherPorts(_) => None,
        });
        let mut frontends = Vec::new();
        if let Target::Address { ip, port, protocol } = self.scope.target {
            // Without a port, a frontend is shown even if the router refused it, so that the reason is shown too.
            let served = consulted
                .filter(|it| port.is_none() || self.routes.get(Frontend::Port(it.0, it.1, it.2)).is_some());
            let mut ports: BTreeSet<_> = served.map(|(_, protocol, port)| (port, protocol)).collect();
            if ports.is_empty() {
                ports.insert((port.unwrap_or(EVERY_PORT), protocol.unwrap_or(Protocol::Tcp)));
            }
            frontends.extend(
                ports.into_iter().map(|(port, protocol)| self.at_address((ip, port).into(), protocol)),
            );
        } else {
            frontends.extend(consulted.filter_map(|(address, protocol, port)| match address {
                FrontendAddress::Address(ip) => Some(self.at_address((ip, port).into(), protocol)),
                FrontendAddress::NodePort { .. } => {
                    self.routed(Frontend::Port(address, protocol, port), None)
                }
            }));
        }
        frontends.retain(|frontend| !frontend.paths.is_empty());
        frontends
    }

    fn at_address(&self, address: SocketAddr, protocol: Protocol) -> report::Frontend {
        let (ip, [exact, node_port]) = (address.ip(), candidates(address, protocol));
        let reachable = [exact].into_iter().chain(self.answers_node_ports_on(ip).then_some(node_port));
        // The DNAT chains run before the chains that reject.
        let met = reachable
            .filter_map(|frontend| Some((frontend, self.routes.get(frontend)?)))
            .min_by_key(|(_, route)| route.action == Action::Reject);
        met.and_then(|(frontend, _)| self.routed(frontend, Some(ip))).unwrap_or_else(|| {
            let path = self.unrouted(address, protocol);
            self.describe(exact, Some(ip), |_| path.clone())
        })
    }

    fn routed(&self, frontend: Frontend, address: Option<IpAddr>) -> Option<report::Frontend> {
        let (route, reasons) = (self.routes.get(frontend)?, self.routes.router.reasons(frontend)?);
        let (node, service, is_ipv6) = (self.node, self.service_of(route)?, frontend.is_ipv6());
        let directory = Directory::new(service, frontend, &reasons.port_name);
        let routed = RoutedFrontend { node, service, is_ipv6, route, reasons: &reasons, directory };
        Some(report::Frontend {
            kind: match reasons.role {
                Role::ClusterIp => FrontendKind::ClusterIp,
                Role::NodePort => FrontendKind::NodePort,
                Role::LoadBalancer => FrontendKind::LoadBalancer,
                Role::ExternalIp => FrontendKind::ExternalIp,
            },
            service: Some(route.service.to_string()),
            port_name: Some(reasons.port_name.to_string()).filter(|name| !name.is_empty()),
            answers_on: address.is_none().then(|| self.node_port_addresses(is_ipv6)),
            ..self.describe(frontend, address, |origin| routed.follow(origin))
        })
    }

    /// A frontend of no Service, with the path of each client that can reach it.
    fn describe(
        &self,
        frontend: Frontend,
        address: Option<IpAddr>,
        follow: impl Fn(Origin) -> Path,
    ) -> report::Frontend {
        let Frontend::Port(_, protocol, port) = frontend else { return report::Frontend::default() };
        let origins = match self.from {
            Some(Origin::Address(client)) if client.is_ipv6() != frontend.is_ipv6() => &[][..],
            Some(origin) => &[origin],
            None if address.is_some_and(|ip| ip.is_loopback()) => &[Origin::Node],
            None => &Origin::KINDS,
        };
        report::Frontend {
            address,
            family: if frontend.is_ipv6() { "IPv6" } else { "IPv4" },
            port,
            protocol: protocol.to_string(),
            paths: origins.iter().map(|&from| Path { from, ..follow(from) }).collect(),
            ..report::Frontend::default()
        }
    }

    fn service_of(&self, route: &Route) -> Option<&Service> {
        self.services.iter().find(|service| service.name == route.service)
    }

    fn answers_node_ports_on(&self, ip: IpAddr) -> bool {
        let (node, layout) = (self.node, &self.node.layout);
        if ip.is_loopback() {
            let is_from_node = self.from.is_none_or(|origin| node.client(origin, ip.is_ipv6()).is_node);
            return ip.is_ipv4() && layout.localhost_node_ports && is_from_node;
        }
        node.has_address(ip) && layout.has_node_ports_on(ip)
    }

    fn node_port_addresses(&self, is_ipv6: bool) -> String {
        let mut places = Vec::new();
        if let NodePortAddresses::Only { primary, cidrs } = self.node.proxy.config.node_port_addresses()
            && !self.node.has_node_ports_everywhere(is_ipv6)
        {
            places.extend(primary.then(|| "the node's primary address".to_owned()));
            places.extend(of_family(cidrs, is_ipv6).map(|range| format!("node addresses in {range}")));
        }
        if places.is_empty() { "every node address".to_owned() } else { short_list(places) }
    }

    /// What becomes of a connection that meets no route.
    fn unrouted(&self, address: SocketAddr, protocol: Protocol) -> Path {
        let (ip, port, layout) = (address.ip(), address.port(), &self.node.layout);
        let is_own = self.node.has_address(ip);
        let owner = self.routes.get(Frontend::OtherPorts(ip)).and_then(|route| self.service_of(route));
        if let Some(service) = owner.filter(|_| !is_own) {
            let reason =
                format!("{} has this ClusterIP, but only the port {}", service.name, describe_ports(service));
            return self.blocked(
                ip,
                layout.refuses_other_ports,
                Path::new(Verdict::Reject, reason, "spec.ports"),
            );
        }
        if let Some(range) = self.scope.service_cidr_of(ip).filter(|_| !is_own) {
            let reason =
                format!("it is in the ServiceCIDR {range}, but no Service that this proxy carries has it");
            return self.blocked(
                ip,
                layout.drops_unallocated,
                Path::new(Verdict::Drop, reason, "spec.cidrs"),
            );
        }
        let [exact, node_port] = candidates(address, protocol);
        let Some(route) = self.routes.get(node_port) else { return self.unserved(exact) };
        let (obstacle, field) = if ip.is_loopback() {
            (
                "on loopback those answer only the node itself, on IPv4 in iptables mode".to_owned(),
                "localhostNodePorts",
            )
        } else if is_own {
            (format!("those answer only on {}", self.node_port_addresses(ip.is_ipv6())), "nodePortAddresses")
        } else {
            (
                format!("{ip} is not known as this node's address; on a node that has it, it may answer"),
                "status.addresses",
            )
        };
        Path::new(
            Verdict::Untouched,
            format!("{port} is a NodePort of {}, but {obstacle}", route.service),
            field,
        )
    }

    /// `path`, unless the proxy's mode has no rule for it, or nodegate exempts `ip` as an API server's address.
    fn blocked(&self, ip: IpAddr, has_rule: bool, path: Path) -> Path {
        let proxy = &self.node.proxy;
        let is_api_server = self.node.context.api_servers.iter().any(|server| server.ip() == ip)
            || proxy.discovers_api_servers && self.scope.api_servers().any(|server| server == ip);
        let exception = if !has_rule {
            format!("in {} mode there is no rule for that", proxy.config.mode())
        } else if is_api_server && !proxy.is_kube_proxy() && self.scope.service_cidr_of(ip).is_some() {
            "an API server has it too, so nodegate leaves it alone".to_owned()
        } else {
            return path;
        };
        Path { verdict: Verdict::Untouched, reason: format!("{}; {exception}", path.reason), ..path }
    }

    fn unserved(&self, frontend: Frontend) -> Path {
        let role = self.routes.router.reasons(frontend).map(|reasons| reasons.role);
        let (cause, field) =
            if self.routes.notices.iter().any(|it| it.1 == Notice::CapturesApiServer(frontend)) {
                ("the node reaches its API servers at this address and port", Some("endpoints"))
            } else if role == Some(Role::ExternalIp) && self.node.context.ignores_external_ips {
                (
                    "it is an externalIP, and the feature gate AllowServiceExternalIPs is off",
                    Some("featureGates"),
                )
            } else {
                ("the proxy serves nothing at this address and port", None)
            };
        Path::new(Verdict::Untouched, format!("{cause}, so the node routes it like any other"), field)
    }
}
