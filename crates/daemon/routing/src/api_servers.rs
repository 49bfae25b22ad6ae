//! Frontends on an address through which the node reaches its API servers.
//!
//! A load balancer's controller may publish the control plane as a Service, so such frontends are served. But if a
//! wrong Service cut the node off from the API servers, the proxy would never see the correction. So these
//! frontends forward only to API servers, and never reject or drop the node's own connections.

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
        let on_port = |port| slice.endpoints().map(move |it| SocketAddr::new(it.address, port));
        let listed: BTreeSet<_> = slice.ports.iter().flat_map(|port| on_port(port.number)).collect();
        // Ignore an empty list: the last server to stop empties it, and the node must still reach that server when
        // it is back.
        !listed.is_empty() && std::mem::replace(&mut self.0, listed) != self.0
    }

    /// The frontends on an API server's own address, or on an address that the proxy uses to reach the servers.
    pub fn frontends<'a>(&'a self, context: &'a NodeContext) -> impl Iterator<Item = Frontend> + 'a {
        let frontend =
            |it: &SocketAddr| Frontend::Port(FrontendAddress::Address(it.ip()), Protocol::Tcp, it.port());
        self.0.union(&context.api_servers).map(frontend)
    }

    /// If `frontend` is one of [`Self::frontends`], the only endpoints that it may lead to.
    pub fn allowed_behind(&self, frontend: Frontend, context: &NodeContext) -> Option<&BTreeSet<SocketAddr>> {
        static NONE: BTreeSet<SocketAddr> = BTreeSet::new();
        let Frontend::Port(FrontendAddress::Address(ip), Protocol::Tcp, port) = frontend else { return None };
        let address = SocketAddr::new(ip, port);
        if self.0.contains(&address) {
            // Never translate a server's own address: it works without DNAT, and failover relies on it reaching
            // that very server.
            Some(&NONE)
        } else {
            context.api_servers.contains(&address).then_some(&self.0)
        }
    }
}
