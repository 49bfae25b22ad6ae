//! The chains that belong to one frontend, and their names.
//!
//! Only session affinity, `round-robin` and ejections need one. Writing it makes the kernel validate all the others.

use netfilter::Family;
use routing::{Forward, Frontend, FrontendAddress, Protocol, Route, Schedule};

use crate::sets;

/// What a frontend's chain is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Affinity,
    RoundRobin,
    /// It comes before any chain of the other kinds.
    Ejection,
}

impl Kind {
    /// The kind of the lasting chain for a selection of `count` of the endpoints of `forward`.
    pub fn needed(forward: &Forward, count: usize) -> Option<Self> {
        match (&forward.affinity, forward.schedule) {
            (Some(_), _) => (count > 0).then_some(Self::Affinity),
            (None, Schedule::RoundRobin { .. }) => (count > 1).then_some(Self::RoundRobin),
            (None, _) => None,
        }
    }

    /// The kind of the chain with this name, if it is a frontend's.
    pub fn of_chain(name: &str) -> Option<Self> {
        let (prefix, _) = name.split_once('/')?;
        [Self::Affinity, Self::RoundRobin, Self::Ejection].into_iter().find(|kind| kind.prefix() == prefix)
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Affinity => "affinity",
            Self::RoundRobin => "round-robin",
            Self::Ejection => "ejection",
        }
    }

    /// The name of a frontend's chain. `is_local` selects the one for `externalTrafficPolicy: Local`.
    pub fn chain_name(
        self,
        address: FrontendAddress,
        protocol: Protocol,
        port: u16,
        is_local: bool,
    ) -> String {
        let place = match address {
            FrontendAddress::Address(address) => address.to_string().replace(':', "-"),
            FrontendAddress::NodePort { .. } => "nodeport".to_owned(),
        };
        let (protocol, pool) = (sets::wire_protocol(protocol), if is_local { "/local" } else { "" });
        format!("{}/{place}/{protocol}/{port}{pool}", self.prefix())
    }
}

/// Whether the route needs any such chain.
pub fn is_needed(route: &Route) -> bool {
    route.forward().is_some_and(|forward| Kind::needed(forward, forward.largest_selection()).is_some())
}

/// The names of a route's chains.
pub fn names(frontend: Frontend, route: &Route) -> Vec<String> {
    let (Frontend::Port(address, protocol, port), Some(forward)) = (frontend, route.forward()) else {
        return Vec::new();
    };
    let of_pool = |is_local| {
        let targets = forward.targets(is_local);
        let ejection = (!forward.remainders(targets).is_empty()).then_some(Kind::Ejection);
        let kinds = Kind::needed(forward, targets.len()).into_iter().chain(ejection);
        kinds.map(move |kind| kind.chain_name(address, protocol, port, is_local))
    };
    [false, true].into_iter().flat_map(of_pool).collect()
}

/// The inverse of [`Kind::chain_name`].
pub fn frontend_of(family: Family, name: &str) -> Option<Frontend> {
    Kind::of_chain(name)?;
    let [_, place, protocol, port, ..] = name.split('/').collect::<Vec<_>>()[..] else { return None };
    let address = match place {
        "nodeport" => FrontendAddress::NodePort { is_ipv6: family == Family::Ipv6 },
        _ => FrontendAddress::Address(place.replace('-', ":").parse().ok()?),
    };
    let protocol = Protocol::ALL.into_iter().find(|it| sets::wire_protocol(*it).to_string() == protocol)?;
    Some(Frontend::Port(address, protocol, port.parse().ok()?)).filter(|it| sets::family(*it) == family)
}
