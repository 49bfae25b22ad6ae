//! Chooses among a port's endpoints.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::NodeContext;
use crate::service::Port;
use crate::slice::{Endpoint, Slice};

/// The most endpoints that one frontend spreads connections over. Past it, those with the lowest addresses are used.
pub const MAX_ENDPOINTS: usize = 16_384;

/// Endpoints to spread new connections over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The endpoints. Routing returns them sorted; the data plane reorders its copy by slot. Each is listed once,
    /// unless the router was given [loads](crate::Router::set_loads) and it is to get a larger share.
    pub targets: Box<[SocketAddr]>,
    /// Why these endpoints were chosen.
    pub basis: Basis,
}

/// Why endpoints were chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// They are ready.
    Ready,
    /// They are ready and hinted for this node.
    NodeHint,
    /// They are ready and hinted for this node's zone.
    ZoneHint,
    /// None is ready, so these are the ones, if any, that still serve while they terminate.
    Terminating,
}

/// The endpoints of one port in one family, each once, sorted.
pub(crate) struct Candidates<'a>(Vec<(SocketAddr, Endpoint<'a>)>);

impl<'a> Candidates<'a> {
    /// All endpoints, whatever their conditions.
    pub fn all(slices: &'a [Slice], port: &Port, is_ipv6: bool) -> Self {
        Self::new(slices, port, is_ipv6, |_| true)
    }

    /// The endpoints that are ready or serving, which are the only ones that can be selected.
    pub fn usable(slices: &'a [Slice], port: &Port, is_ipv6: bool) -> Self {
        Self::new(slices, port, is_ipv6, |endpoint| endpoint.ready || endpoint.serving)
    }

    fn new(
        slices: &'a [Slice],
        port: &Port,
        is_ipv6: bool,
        is_wanted: impl Fn(&Endpoint<'_>) -> bool,
    ) -> Self {
        let mut all = Vec::new();
        for slice in slices.iter().filter(|slice| slice.is_ipv6() == is_ipv6) {
            if let Some(target) =
                slice.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol)
            {
                let wanted = slice.endpoints().filter(&is_wanted);
                all.extend(wanted.map(|it| (SocketAddr::new(it.address, target.number), it)));
            }
        }
        // An endpoint is in two slices while it moves between them, or when its address is reused. Keep the
        // healthier copy.
        all.sort_by_key(|(target, it)| (*target, !it.ready, !it.serving, it.terminating, !it.is_local));
        all.dedup_by_key(|(target, _)| *target);
        Self(all)
    }

    /// The candidates that are in `targets`.
    pub fn among(&self, targets: &BTreeSet<SocketAddr>) -> Self {
        Self(self.0.iter().filter(|(target, _)| targets.contains(target)).copied().collect())
    }

    /// The endpoints for a Cluster policy, whatever their hints.
    pub fn without_hints(&self) -> Selection {
        self.ready_or_terminating(|_| true)
    }

    /// The endpoints for a Cluster policy.
    pub fn cluster(&self, context: &NodeContext) -> Selection {
        let ready = || self.0.iter().map(|(_, endpoint)| endpoint).filter(|endpoint| endpoint.ready);
        // Hints count only when every ready endpoint has them, since they are added one slice at a time.
        let is_for_node = |endpoint: &Endpoint<'_>| endpoint.is_for_this_node == Some(true);
        if !context.ignores_node_hints
            && ready().all(|it| it.is_for_this_node.is_some())
            && ready().any(is_for_node)
        {
            return self.select(Basis::NodeHint, |endpoint| endpoint.ready && is_for_node(endpoint));
        }
        let is_for_zone = |endpoint: &Endpoint<'_>| endpoint.is_for_zone(context);
        if ready().all(|endpoint| !endpoint.for_zones.is_empty()) && ready().any(is_for_zone) {
            return self.select(Basis::ZoneHint, |endpoint| endpoint.ready && is_for_zone(endpoint));
        }
        self.without_hints()
    }

    /// The endpoints for a Local policy.
    pub fn local(&self) -> Selection {
        self.ready_or_terminating(|endpoint| endpoint.is_local)
    }

    /// The endpoints that can still answer an existing flow.
    pub fn serving(&self) -> Box<[SocketAddr]> {
        self.matching(|endpoint| endpoint.serving || endpoint.ready).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(SocketAddr, Endpoint<'a>)> {
        self.0.iter()
    }

    pub fn get(&self, target: SocketAddr) -> Option<&Endpoint<'a>> {
        self.0.binary_search_by_key(&target, |(target, _)| *target).ok().map(|index| &self.0[index].1)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn exceed_limit(&self) -> bool {
        self.matching(|endpoint| endpoint.ready).nth(MAX_ENDPOINTS).is_some()
    }

    fn ready_or_terminating(&self, is_eligible: impl Fn(&Endpoint<'_>) -> bool) -> Selection {
        let ready = self.select(Basis::Ready, |endpoint| is_eligible(endpoint) && endpoint.ready);
        if !ready.targets.is_empty() {
            return ready;
        }
        self.select(Basis::Terminating, |endpoint| {
            is_eligible(endpoint) && endpoint.serving && endpoint.terminating
        })
    }

    fn select(&self, basis: Basis, is_wanted: impl Fn(&Endpoint<'_>) -> bool) -> Selection {
        Selection { targets: self.matching(is_wanted).take(MAX_ENDPOINTS).collect(), basis }
    }

    fn matching(&self, is_wanted: impl Fn(&Endpoint<'_>) -> bool) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().filter(move |(_, endpoint)| is_wanted(endpoint)).map(|(target, _)| *target)
    }
}
