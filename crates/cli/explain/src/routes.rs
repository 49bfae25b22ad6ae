//! One node's routes, from the proxy's own router.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use routing::{Frontend, FrontendAddress, Notice, Protocol, Route, Router, ServiceName};
use service_model::{Service, Slice};

use crate::nodes::Node;
use crate::question::Target;
use crate::scope::Scope;

/// The most frontends that are explained, and that one call of `on-node routes` reads.
pub const MAX_FRONTENDS: usize = 128;

#[derive(Default)]
pub struct Routes {
    pub router: Router,
    routes: BTreeMap<Frontend, Route>,
    /// The frontends that the answer depends on, whether or not they have a route.
    pub consulted: Vec<Frontend>,
    /// How many further frontends the target has.
    pub beyond_limit: usize,
    pub notices: Vec<(ServiceName, Notice)>,
}

impl Routes {
    /// `services` are the scope's own, or a copy of them with fewer endpoints.
    pub fn new(scope: &Scope, services: &[Service], node: &Node) -> Self {
        let mut this =
            Self { router: router_of(services, &scope.api_server_slices, node), ..Self::default() };
        for update in this.router.updates() {
            if scope.asked().iter().any(|service| service.name == update.service) {
                let claimed = BTreeSet::from_iter(
                    update.routes.iter().map(|it| it.0).chain(update.lost.iter().copied()),
                );
                this.consulted.extend(claimed.into_iter().filter(|it| scope.includes(*it)));
                this.notices
                    .extend(update.notices.into_iter().map(|notice| (update.service.clone(), notice)));
            }
            this.routes
                .extend(update.routes.into_iter().filter_map(|(frontend, route)| Some((frontend, route?))));
        }
        if let Target::Address { ip, port, protocol } = scope.target {
            if let Some(port) = port {
                let protocols =
                    Protocol::ALL.into_iter().filter(|it| protocol.is_none_or(|asked| asked == *it));
                this.consulted = protocols.flat_map(|it| candidates(SocketAddr::new(ip, port), it)).collect();
            }
            this.consulted.push(Frontend::OtherPorts(ip));
        }
        // ClusterIPs and NodePorts come first, so that the limit cuts off external addresses instead.
        let is_cluster_ip = |ip| scope.asked().iter().flat_map(Service::cluster_ips).any(|it| it == ip);
        this.consulted.sort_by_cached_key(|frontend| match *frontend {
            Frontend::OtherPorts(_) => 0,
            Frontend::Port(FrontendAddress::Address(ip), ..) if is_cluster_ip(ip) => 1,
            Frontend::Port(FrontendAddress::NodePort { .. }, ..) => 2,
            Frontend::Port(..) => 3,
        });
        this.beyond_limit = this.consulted.len().saturating_sub(MAX_FRONTENDS);
        this.consulted.truncate(MAX_FRONTENDS);
        this
    }

    pub fn get(&self, frontend: Frontend) -> Option<&Route> {
        self.routes.get(&frontend)
    }
}

/// The router of `node`, before its first updates.
pub fn router_of(services: &[Service], api_server_slices: &[Slice], node: &Node) -> Router {
    let (mut router, slices) =
        (Router::default(), services.iter().flat_map(|it| &it.slices).chain(api_server_slices));
    router.set_node_context(node.context.clone());
    router.replace_services(services.iter().filter_map(|it| routing::Service::new(&it.object)).collect());
    router.replace_slices(slices.filter_map(|it| routing::Slice::new(&it.object, &node.name)).collect());
    router
}

/// The frontends that a connection to `address` can meet: that very address, and the NodePort of that number.
pub fn candidates(address: SocketAddr, protocol: Protocol) -> [Frontend; 2] {
    [FrontendAddress::Address(address.ip()), FrontendAddress::NodePort { is_ipv6: address.is_ipv6() }]
        .map(|frontend_address| Frontend::Port(frontend_address, protocol, address.port()))
}
