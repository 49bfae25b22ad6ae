//! One node's routes, from the proxy's own router.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use routing::{Frontend, FrontendAddress, Notice, Protocol, Reasons, Route, Router, ServiceName};

use crate::Target;
use crate::nodes::Node;
use crate::question::PROTOCOLS;
use crate::subject::Subject;

/// The most frontends of one Service that are explained, and that one call of `on-node routes` reads.
pub const MAX_FRONTENDS: usize = 128;

pub struct Routes {
    router: Router,
    routes: BTreeMap<Frontend, Route>,
    /// The frontends that the answer rests on, whether or not they have a route.
    pub consulted: Vec<Frontend>,
    /// How many more the Service has.
    pub beyond_limit: usize,
    pub notices: Vec<(ServiceName, Notice)>,
}

impl Routes {
    pub fn new(subject: &Subject, node: &Node<'_>) -> Self {
        let mut router = Router::default();
        router.set_node_context(node.surroundings.clone());
        router.replace_services(
            subject.services.iter().filter_map(|it| routing::Service::new(&it.object)).collect(),
        );
        router.replace_slices(
            subject
                .slices()
                .chain(&subject.api_server_slices)
                .filter_map(|it| routing::Slice::new(&it.object, &node.name))
                .collect(),
        );
        let (mut routes, mut consulted, mut notices) = (BTreeMap::new(), Vec::new(), Vec::new());
        for update in router.updates() {
            if subject.asked().iter().any(|service| service.name == update.service) {
                consulted.extend(update.routes.iter().map(|(frontend, _)| *frontend));
                notices.extend(update.notices.into_iter().map(|notice| (update.service.clone(), notice)));
            }
            routes.extend(update.routes.into_iter().filter_map(|(frontend, route)| Some((frontend, route?))));
        }
        if let Target::Address(address, protocol) = subject.target {
            let protocols = PROTOCOLS.into_iter().filter(|it| protocol.is_none_or(|asked| asked == *it));
            let ports = protocols.flat_map(|it| candidates(address, it));
            consulted = ports.chain([Frontend::OtherPorts(address.ip())]).collect();
        }
        // What the API server allocated comes first, so that the limit spares it.
        let is_cluster_ip =
            |ip| subject.asked().iter().any(|service| service.cluster_ips().any(|it| it == ip));
        consulted.sort_by_key(|frontend| match *frontend {
            Frontend::OtherPorts(_) => 0,
            Frontend::Port(FrontendAddress::Address(ip), ..) if is_cluster_ip(ip) => 1,
            Frontend::Port(FrontendAddress::NodePort { .. }, ..) => 2,
            Frontend::Port(..) => 3,
        });
        let beyond_limit = consulted.len().saturating_sub(MAX_FRONTENDS);
        consulted.truncate(MAX_FRONTENDS);
        Self { router, routes, consulted, beyond_limit, notices }
    }

    pub fn get(&self, frontend: Frontend) -> Option<&Route> {
        self.routes.get(&frontend)
    }

    pub fn reasons(&self, frontend: Frontend) -> Option<Reasons> {
        self.router.reasons(frontend)
    }
}

/// The frontend of that very address, and the NodePort of that number.
pub fn candidates(address: SocketAddr, protocol: Protocol) -> [Frontend; 2] {
    [FrontendAddress::Address(address.ip()), FrontendAddress::NodePort { is_ipv6: address.is_ipv6() }]
        .map(|entrance| Frontend::Port(entrance, protocol, address.port()))
}
