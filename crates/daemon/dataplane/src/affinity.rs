//! ClientIP affinity: the one feature that needs a chain for each frontend.

use std::net::SocketAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::{Chain, Field, Key, Rule, Set, Side, Statement};
use routing::{Action, Affinity, Exposure, FrontendAddress, Protocol, Route, ServiceName};

use super::sets::{self, CLIENTS};

/// Stands for one endpoint of one Service port in the set of clients. It is the same on every frontend of that
/// port and in every release, so a restart or an upgrade keeps each client where it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId([u32; 2]);

impl EndpointId {
    fn new(service: &ServiceName, affinity: &Affinity, endpoint: SocketAddr) -> Self {
        let hash = crate::stable_hash(&format!("{service}:{} {endpoint}", affinity.port_name));
        Self([(hash >> 32) as u32, hash as u32])
    }

    /// The set that holds its clients.
    pub fn clients(self) -> &'static Set {
        &CLIENTS[self.0[1] as usize % CLIENTS.len()]
    }

    /// The endpoint that a key in the set of clients is about.
    pub fn in_key(family: Family, key: &Key) -> Option<Self> {
        let mut fields = key.read();
        fields.address(family)?;
        Some(Self([fields.number()?, fields.number()?]))
    }

    /// Those of all the endpoints that a route's clients can keep to.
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

pub fn chain_name(entrance: FrontendAddress, protocol: Protocol, port: u16, is_local: bool) -> String {
    let place = match entrance {
        FrontendAddress::Address(address) => address.to_string().replace(':', "-"),
        FrontendAddress::NodePort { .. } => "nodeport".to_owned(),
    };
    format!(
        "affinity/{place}/{}/{port}{}",
        sets::wire_protocol(protocol),
        if is_local { "/local" } else { "" }
    )
}

/// Sends a known client where it went before, and any other to a random endpoint, which it notes. If there is no
/// room to note it, every rule fails and the caller picks an endpoint without affinity.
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
            let remember = Statement::Remember(key.clone(), id.clients(), timeout);
            Rule::from([
                condition,
                remember,
                Statement::Protocol(sets::wire_protocol(protocol)),
                Statement::Translate(*target),
            ])
        };
        known.push(rule(Statement::In(key.clone(), id.clients())));
        new.push(rule(Statement::OneIn(remaining)));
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
