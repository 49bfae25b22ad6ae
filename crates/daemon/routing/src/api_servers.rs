//! Frontends on an address through which the node reaches its API servers.
//!
//! A load balancer's controller may publish the control plane as a Service, so such a frontend is served. But a
//! node that it cut off could never hear of a correction. So it leads only to API servers, and never refuses or
//! drops the node's own connections.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::{Frontend, FrontendAddress, NodeContext, Protocol, Slice};

/// The EndpointSlice in which API servers list themselves.
const SLICE: &str = "default/kubernetes";

/// Where the API servers themselves listen.
#[derive(Default)]
pub(crate) struct ApiServers(BTreeSet<SocketAddr>);

impl ApiServers {
    /// Takes the servers from `slice` if it is the one that lists them. Returns whether they changed.
    pub fn follow(&mut self, slice: &Slice) -> bool {
        if slice.name.text() != SLICE {
            return false;
        }
        let on_port = |port| slice.endpoints.iter().map(move |it| SocketAddr::new(it.address, port));
        let listed: BTreeSet<_> = slice.ports.iter().flat_map(|port| on_port(port.number)).collect();
        // The last server to stop empties the list, and the node must still reach it when it is back.
        !listed.is_empty() && std::mem::replace(&mut self.0, listed) != self.0
    }

    /// The frontends on a server's address, or on one that the proxy was given for them.
    pub fn frontends<'a>(&'a self, surroundings: &'a NodeContext) -> impl Iterator<Item = Frontend> + 'a {
        let frontend =
            |it: &SocketAddr| Frontend::Port(FrontendAddress::Address(it.ip()), Protocol::Tcp, it.port());
        self.0.union(&surroundings.api_servers).map(frontend)
    }

    /// If `frontend` is one of [`Self::frontends`], the only endpoints that it may lead to.
    pub fn allowed_behind(
        &self,
        frontend: Frontend,
        surroundings: &NodeContext,
    ) -> Option<&BTreeSet<SocketAddr>> {
        static NONE: BTreeSet<SocketAddr> = BTreeSet::new();
        let Frontend::Port(FrontendAddress::Address(ip), Protocol::Tcp, port) = frontend else { return None };
        let address = SocketAddr::new(ip, port);
        if self.0.contains(&address) {
            // A server's own address works untranslated, and failover relies on it reaching that very server.
            Some(&NONE)
        } else {
            surroundings.api_servers.contains(&address).then_some(&self.0)
        }
    }
}
