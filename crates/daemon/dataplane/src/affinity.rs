//! `sessionAffinity: ClientIP`.

use std::net::SocketAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::{Field, Key, Rule, Set, Side, Statement};
use routing::{Affinity, Protocol, Route, Schedule, ServiceName};

use super::sets::{self, CLIENTS};
use super::{round_robin, source_hash, stable_hash};

/// Identifies one endpoint of one Service port in the [`CLIENTS`] sets. The id is the same on every frontend of the
/// port and in every release, so clients keep their endpoints across restarts and upgrades.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId([u32; 2]);

impl EndpointId {
    fn new(service: &ServiceName, affinity: &Affinity, endpoint: SocketAddr) -> Self {
        let hash = stable_hash(format!("{service}:{} {endpoint}", affinity.port_name));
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
        let Some(forward) = route.forward() else { return Vec::new() };
        let Some(affinity) = &forward.affinity else { return Vec::new() };
        let targets = forward.endpoints.targets.iter().chain(forward.local_targets());
        targets.map(|target| Self::new(&route.service, affinity, *target)).collect()
    }
}

/// The rules of a frontend's affinity chain. They send a recorded client to its previous endpoint, and record the scheduler's
/// choice for any other client. If the set of clients is full, no rule matches, and the calling chain picks an
/// endpoint at random and without affinity.
pub fn rules(
    service: &ServiceName,
    (affinity, schedule): (&Affinity, Schedule),
    protocol: Protocol,
    targets: &[SocketAddr],
) -> Vec<Rule> {
    let mut sorted = targets.to_vec();
    sorted.sort_unstable();
    let mut weighted =
        Vec::from_iter(sorted.chunk_by(PartialEq::eq).map(|same| (same[0], same.len() as u32)));
    let timeout = Duration::from_secs(affinity.timeout_seconds.into());
    let rule = |target: SocketAddr, chance: Option<Statement>| {
        let id @ EndpointId([high, low]) = EndpointId::new(service, affinity, target);
        let key = vec![Field::Address(Side::Source), Field::Constant(high), Field::Constant(low)];
        Rule::from([
            chance.unwrap_or_else(|| Statement::Lookup(key.clone(), id.clients())),
            Statement::UpdateSet(key, id.clients(), timeout),
            Statement::L4proto(sets::wire_protocol(protocol)),
            Statement::Dnat(target),
        ])
    };
    let mut rules = Vec::from_iter(weighted.iter().map(|(target, _)| rule(*target, None)));
    if let Schedule::RoundRobin { first } = schedule {
        weighted = round_robin::in_turn(&weighted, first);
    }
    // Each rule takes its endpoint's share of the clients that the rules before it have left.
    let mut remaining = targets.len() as u32;
    for (target, weight) in weighted {
        let chance = match schedule {
            Schedule::RoundRobin { .. } => {
                Statement::Below(Field::Counter { modulus: remaining, offset: 0 }, 1)
            }
            Schedule::SourceHash if remaining > 1 => source_hash::chance(target, remaining),
            _ if weight == 1 => Statement::NumgenOneIn(remaining),
            _ => Statement::Below(Field::Numgen(remaining), weight),
        };
        rules.push(rule(target, Some(chance)));
        remaining -= weight;
    }
    rules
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
