//! `sessionAffinity: ClientIP`, the only feature that needs a chain for each frontend.

use std::net::SocketAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::{Chain, Field, Key, Rule, Set, Side, Statement};
use routing::{Action, Affinity, Exposure, Frontend, FrontendAddress, Protocol, Route, ServiceName};

use super::sets::{self, CLIENTS};

/// What the name of each affinity chain starts with.
pub const PREFIX: &str = "affinity/";

/// Identifies one endpoint of one Service port in the [`CLIENTS`] sets. The id is the same on every frontend of the
/// port and in every release, so clients keep their endpoints across restarts and upgrades.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId([u32; 2]);

impl EndpointId {
    fn new(service: &ServiceName, affinity: &Affinity, endpoint: SocketAddr) -> Self {
        let hash = stable_hash(&format!("{service}:{} {endpoint}", affinity.port_name));
        Self([(hash >> 32) as u32, hash as u32])
    }

    /// The set that records this endpoint's clients.
    pub fn clients(self) -> &'static Set {
        &CLIENTS[self.0[1] as usize % CLIENTS.len()]
    }

    /// Reads the id from the key of an element of a [`CLIENTS`] set.
    pub fn in_key(family: Family, key: &Key) -> Option<Self> {
        let mut fields = key.read();
        fields.address(family)?;
        Some(Self([fields.number()?, fields.number()?]))
    }

    /// The ids of all of a route's endpoints. Empty if the route has no session affinity.
    pub fn all_of(route: &Route) -> Vec<Self> {
        let Action::Forward(forward) = &route.action else { return Vec::new() };
        let Some(affinity) = &forward.affinity else { return Vec::new() };
        let local =
            if let Exposure::ExternalLocal(local) = &forward.exposure { &*local.targets } else { &[] };
        forward
            .endpoints
            .targets
            .iter()
            .chain(local)
            .map(|target| Self::new(&route.service, affinity, *target))
            .collect()
    }
}

/// FNV-1a, for values that must be the same on every node and in every release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// The name of a frontend's affinity chain. `is_local` selects the one for `externalTrafficPolicy: Local`.
pub fn chain_name(address: FrontendAddress, protocol: Protocol, port: u16, is_local: bool) -> String {
    let place = match address {
        FrontendAddress::Address(address) => address.to_string().replace(':', "-"),
        FrontendAddress::NodePort { .. } => "nodeport".to_owned(),
    };
    format!(
        "{PREFIX}{place}/{}/{port}{}",
        sets::wire_protocol(protocol),
        if is_local { "/local" } else { "" }
    )
}

/// The names of the chains of a route that has session affinity.
pub fn chain_names(frontend: Frontend, route: &Route) -> Vec<String> {
    let (Frontend::Port(address, protocol, port), Action::Forward(forward)) = (frontend, &route.action)
    else {
        return Vec::new();
    };
    let local = if let Exposure::ExternalLocal(local) = &forward.exposure { &*local.targets } else { &[] };
    let pools = [(&*forward.endpoints.targets, false), (local, true)].into_iter();
    let in_use = pools.filter(|(targets, _)| !targets.is_empty());
    in_use.map(|(_, is_local)| chain_name(address, protocol, port, is_local)).collect()
}

/// The inverse of [`chain_name`].
pub fn frontend_of_chain(family: Family, name: &str) -> Option<Frontend> {
    let ["affinity", place, protocol, port, ..] = name.split('/').collect::<Vec<_>>()[..] else {
        return None;
    };
    let address = match place {
        "nodeport" => FrontendAddress::NodePort { is_ipv6: family == Family::Ipv6 },
        _ => FrontendAddress::Address(place.replace('-', ":").parse().ok()?),
    };
    let protocol = Protocol::ALL.into_iter().find(|it| sets::wire_protocol(*it).to_string() == protocol)?;
    Some(Frontend::Port(address, protocol, port.parse().ok()?)).filter(|it| sets::family(*it) == family)
}

/// Builds a frontend's affinity chain. It sends a recorded client to its previous endpoint, and records a random
/// endpoint for any other client. If the set of clients is full, no rule matches, and the calling chain picks an
/// endpoint without affinity.
pub fn chain(
    name: String,
    service: &ServiceName,
    affinity: &Affinity,
    protocol: Protocol,
    targets: &[SocketAddr],
) -> Chain {
    let mut targets = targets.to_vec();
    targets.sort_unstable();
    let timeout = Duration::from_secs(affinity.timeout_seconds.into());
    let (mut known, mut new) = (Vec::new(), Vec::new());
    for (target, remaining) in targets.iter().zip((1..=targets.len() as u32).rev()) {
        let id @ EndpointId([high, low]) = EndpointId::new(service, affinity, *target);
        let key = vec![Field::Address(Side::Source), Field::Constant(high), Field::Constant(low)];
        let rule = |condition| {
            let update = Statement::UpdateSet(key.clone(), id.clients(), timeout);
            Rule::from([
                condition,
                update,
                Statement::L4proto(sets::wire_protocol(protocol)),
                Statement::Dnat(*target),
            ])
        };
        known.push(rule(Statement::Lookup(key.clone(), id.clients())));
        new.push(rule(Statement::NumgenOneIn(remaining)));
    }
    known.append(&mut new);
    Chain { name, hook: None, rules: known }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_never_change_since_the_kernel_holds_them_across_upgrades() {
        let affinity = Affinity { port_name: "http".into(), timeout_seconds: 1 };
        let id =
            EndpointId::new(&ServiceName::new("shop", "cart"), &affinity, "198.18.0.1:80".parse().unwrap());
        assert_eq!(id, EndpointId([0x8545ec82, 0x2c31900e]));
    }
}
