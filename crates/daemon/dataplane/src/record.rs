//! The routes that were last written to the kernel, stored compactly.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use routing::{Action, AddressList, Basis, Exposure, Forward, Frontend, Route, Selection, ServiceName};

/// The route of each frontend, with its endpoints in slot order.
#[derive(Default)]
pub struct Record {
    ports: HashMap<Frontend, StoredRoute>,
    /// The [`Frontend::OtherPorts`]. They all reject, so the address is enough.
    cluster_ips: HashSet<IpAddr>,
}

enum StoredRoute {
    /// [`Exposure::Internal`] with no other feature, as most routes are. The values are the endpoints' ports.
    Internal(ServiceName, AddressList<u16>),
    /// The same for [`Exposure::External`].
    External(ServiceName, AddressList<u16>),
    Other(Box<Route>),
}

impl Record {
    /// Records a route, apart from what only explains it or serves UDP flows.
    pub fn insert(&mut self, frontend: Frontend, mut route: Route) {
        if let Frontend::OtherPorts(address) = frontend {
            return self.cluster_ips.extend([address]);
        }
        route.serving = Box::default();
        let plain = match &route.action {
            Action::Forward(forward) if forward.affinity.is_none() && route.allowed_sources.is_none() => {
                let targets = forward.endpoints.targets.iter().map(|target| (target.ip(), target.port()));
                Some((&forward.exposure, AddressList::new(frontend.is_ipv6(), targets)))
            }
            _ => None,
        };
        let stored = match plain {
            Some((Exposure::Internal, targets)) => StoredRoute::Internal(route.service, targets),
            Some((Exposure::External, targets)) => StoredRoute::External(route.service, targets),
            _ => StoredRoute::Other(route.into()),
        };
        self.ports.insert(frontend, stored);
    }

    pub fn remove(&mut self, frontend: Frontend) {
        match frontend {
            Frontend::OtherPorts(address) => _ = self.cluster_ips.remove(&address),
            Frontend::Port(..) => _ = self.ports.remove(&frontend),
        }
    }

    pub fn contains(&self, frontend: Frontend) -> bool {
        match frontend {
            Frontend::OtherPorts(address) => self.cluster_ips.contains(&address),
            Frontend::Port(..) => self.ports.contains_key(&frontend),
        }
    }

    /// The route of a [`Frontend::Port`].
    pub fn route(&self, frontend: Frontend) -> Option<Route> {
        let (service, targets, exposure) = match self.ports.get(&frontend)? {
            StoredRoute::Internal(service, targets) => (service, targets, Exposure::Internal),
            StoredRoute::External(service, targets) => (service, targets, Exposure::External),
            StoredRoute::Other(route) => return Some(Route::clone(route)),
        };
        let endpoints =
            Selection { targets: targets.iter().map(SocketAddr::from).collect(), basis: Basis::Ready };
        let action = Action::Forward(Box::new(Forward { endpoints, exposure, affinity: None }));
        Some(Route { service: service.clone(), allowed_sources: None, action, serving: Box::default() })
    }

    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.ports.keys().copied().chain(self.cluster_ips.iter().copied().map(Frontend::OtherPorts))
    }

    /// The routes that have session affinity.
    pub fn with_affinity(&self) -> impl Iterator<Item = (Frontend, &Route)> {
        self.ports.iter().filter_map(|(frontend, stored)| match stored {
            StoredRoute::Other(route) if has_affinity(route) => Some((*frontend, &**route)),
            _ => None,
        })
    }
}

pub fn has_affinity(route: &Route) -> bool {
    matches!(&route.action, Action::Forward(forward) if forward.affinity.is_some())
}
