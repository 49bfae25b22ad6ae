//! The routes that were last written to the kernel, stored compactly.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use routing::{
    Action, AddressList, Basis, Exposure, Forward, Frontend, Route, Schedule, Selection, ServiceName,
};

use crate::frontend_chain;
use crate::support::Support;

/// The route of each frontend, with its endpoints in slot order.
#[derive(Default)]
pub struct Record {
    ports: HashMap<Frontend, StoredRoute>,
    /// The [`Frontend::OtherPorts`]. They all reject, so the address is enough.
    cluster_ips: HashSet<IpAddr>,
    /// How many routes need each field of [`Support`].
    supported: [usize; 3],
}

enum StoredRoute {
    /// [`Exposure::Internal`] with no other feature, as most routes are. The values are the endpoints' ports.
    Internal(ServiceName, AddressList<u16>, Schedule),
    /// The same for [`Exposure::External`].
    External(ServiceName, AddressList<u16>, Schedule),
    Other(Box<Route>),
}

impl Record {
    /// Records a route, apart from what only explains it or serves UDP flows.
    pub fn insert(&mut self, frontend: Frontend, mut route: Route) {
        if let Frontend::OtherPorts(address) = frontend {
            return self.cluster_ips.extend([address]);
        }
        self.uncount(frontend);
        self.count(&route, 1);
        route.serving = Box::default();
        let plain = match &route.action {
            Action::Forward(forward)
                if forward.affinity.is_none()
                    && forward.ejections.is_empty()
                    && route.allowed_sources.is_none() =>
            {
                let targets = forward.endpoints.targets.iter().map(|target| (target.ip(), target.port()));
                Some((&forward.exposure, AddressList::new(frontend.is_ipv6(), targets), forward.schedule))
            }
            _ => None,
        };
        let stored = match plain {
            Some((Exposure::Internal, targets, schedule)) => {
                StoredRoute::Internal(route.service, targets, schedule)
            }
            Some((Exposure::External, targets, schedule)) => {
                StoredRoute::External(route.service, targets, schedule)
            }
            _ => StoredRoute::Other(route.into()),
        };
        self.ports.insert(frontend, stored);
    }

    fn count(&mut self, route: &Route, change: isize) {
        let Support { round_robin, source_hash, ejection } = Support::needed_by(route);
        for (count, is_needed) in self.supported.iter_mut().zip([round_robin, source_hash, ejection]) {
            *count = count.saturating_add_signed(change * isize::from(is_needed));
        }
    }

    fn uncount(&mut self, frontend: Frontend) {
        if let Some(old) = (self.supported != [0; 3]).then(|| self.route(frontend)).flatten() {
            self.count(&old, -1);
        }
    }

    /// What the routes need.
    pub fn support(&self) -> Support {
        let [round_robin, source_hash, ejection] = self.supported.map(|count| count > 0);
        Support { round_robin, source_hash, ejection }
    }

    pub fn remove(&mut self, frontend: Frontend) {
        self.uncount(frontend);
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

    /// The Service of a [`Frontend::Port`].
    pub fn service(&self, frontend: Frontend) -> Option<&ServiceName> {
        Some(match self.ports.get(&frontend)? {
            StoredRoute::Internal(service, ..) | StoredRoute::External(service, ..) => service,
            StoredRoute::Other(route) => &route.service,
        })
    }

    /// The route of a [`Frontend::Port`].
    pub fn route(&self, frontend: Frontend) -> Option<Route> {
        let (service, targets, exposure, schedule) = match self.ports.get(&frontend)? {
            StoredRoute::Internal(service, targets, schedule) => {
                (service, targets, Exposure::Internal, *schedule)
            }
            StoredRoute::External(service, targets, schedule) => {
                (service, targets, Exposure::External, *schedule)
            }
            StoredRoute::Other(route) => return Some(Route::clone(route)),
        };
        let endpoints =
            Selection { targets: targets.iter().map(SocketAddr::from).collect(), basis: Basis::Ready };
        let action = Action::Forward(Box::new(Forward {
            endpoints,
            exposure,
            affinity: None,
            schedule,
            ejections: [].into(),
        }));
        Some(Route { service: service.clone(), allowed_sources: None, action, serving: Box::default() })
    }

    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.ports.keys().copied().chain(self.cluster_ips.iter().copied().map(Frontend::OtherPorts))
    }

    /// The routes that have session affinity.
    pub fn with_affinity(&self) -> impl Iterator<Item = &Route> {
        self.ports.values().filter_map(|stored| match stored {
            StoredRoute::Other(route) if route.forward()?.affinity.is_some() => Some(&**route),
            _ => None,
        })
    }

    /// The names of the frontends' own chains in one family.
    pub fn chain_names(&self, is_ipv6: bool) -> impl Iterator<Item = String> {
        let may_have_chains = |stored: &StoredRoute| match stored {
            StoredRoute::Internal(.., schedule) | StoredRoute::External(.., schedule) => {
                matches!(schedule, Schedule::RoundRobin { .. })
            }
            StoredRoute::Other(_) => true,
        };
        let candidates =
            self.ports.iter().filter(move |(it, stored)| it.is_ipv6() == is_ipv6 && may_have_chains(stored));
        candidates.filter_map(|(it, _)| Some(frontend_chain::names(*it, &self.route(*it)?))).flatten()
    }
}
