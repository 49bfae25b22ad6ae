//! Asks the engine where connections lead, since it has the routes.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use netfilter::Protocol;
use routing::{Frontend, ServiceName};

use crate::input::Inputs;

/// What a client connected to, and where that went.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Path {
    pub protocol: Protocol,
    pub destination: SocketAddr,
    pub server: SocketAddr,
}

/// Where a connection to a frontend leads.
pub enum Lead {
    /// To a current endpoint of this Service, through this frontend.
    Endpoint(ServiceName, Frontend),
    /// To one that has gone, or to the frontend itself.
    Stale,
}

/// The leads of those `paths` that begin at a frontend. None are known while the engine has no routes.
pub fn look_up(engine: &Inputs, paths: HashSet<Path>) -> HashMap<Path, Lead> {
    if paths.is_empty() {
        return HashMap::new();
    }
    let own_addresses = HashSet::<_>::from_iter(client::local_addresses());
    let leads = engine.ask(move |routes| {
        let mut known = HashMap::new();
        let lead = |path: Path| {
            let frontend = routes.frontend_at(path.protocol, path.destination, &own_addresses)?;
            let (service, endpoints) =
                known.entry(frontend).or_insert_with(|| routes.dataplane.endpoints(frontend)).as_ref()?;
            let is_current = endpoints.binary_search(&path.server).is_ok();
            Some((path, if is_current { Lead::Endpoint(service.clone(), frontend) } else { Lead::Stale }))
        };
        paths.into_iter().filter_map(lead).collect()
    });
    leads.unwrap_or_default()
}
