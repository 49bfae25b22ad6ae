//! Takes endpoints that do not answer out of a selection, within limits.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::{Action, Ejection, Forward, Frontend, Protocol, Route};

/// The most clients of one frontend that have ejections of their own.
pub const MAX_EJECTING_CLIENTS: usize = 16;
/// The limit on the sum of [`cost`] in one Service.
const MAX_COST: usize = 50_000;

/// What ejections leave of a selection.
#[derive(Debug, PartialEq, Eq)]
pub struct Remainder {
    /// The client that this is for. `None` for all that have no remainder of their own.
    pub client: Option<IpAddr>,
    /// The endpoints that it may use, sorted.
    pub targets: Vec<SocketAddr>,
}

impl Forward {
    /// What its ejections leave of `targets`, first for single clients. Nobody loses more than half of the endpoints.
    pub fn remainders(&self, targets: &[SocketAddr]) -> Vec<Remainder> {
        if self.ejections.is_empty() {
            return Vec::new();
        }
        let distinct = BTreeSet::from_iter(targets.iter().copied());
        let mut by_client = BTreeMap::<_, Vec<_>>::new();
        for ejection in self.ejections.iter().filter(|it| distinct.contains(&it.endpoint)) {
            by_client.entry(ejection.client).or_default().push(ejection.endpoint);
        }
        let mut for_all = by_client.remove(&None).unwrap_or_default();
        let limit = distinct.len() / 2;
        for_all.truncate(limit);
        let remainder = |client, ejected: &[SocketAddr]| {
            let mut targets = Vec::from_iter(targets.iter().copied().filter(|it| !ejected.contains(it)));
            targets.sort_unstable();
            Remainder { client, targets }
        };
        let of_client = |(client, own): (_, Vec<SocketAddr>)| {
            let further = own.into_iter().filter(|it| !for_all.contains(it));
            let ejected = Vec::from_iter(for_all.iter().copied().chain(further).take(limit));
            (ejected.len() > for_all.len()).then(|| remainder(client, &ejected))
        };
        let shared = (!for_all.is_empty()).then(|| remainder(None, &for_all));
        by_client.into_iter().filter_map(of_client).take(MAX_EJECTING_CLIENTS).chain(shared).collect()
    }

    /// Those of its ejections that the limits allow in either of its selections.
    pub(crate) fn ejections_in_force(&self) -> Vec<Ejection> {
        let mut in_force = Vec::new();
        for targets in [false, true].map(|is_local| self.targets(is_local)) {
            for Remainder { client, targets: left } in self.remainders(targets) {
                let is_out = |it: &&Ejection| {
                    it.client == client && targets.contains(&it.endpoint) && !left.contains(&it.endpoint)
                };
                in_force.extend(self.ejections.iter().filter(is_out));
            }
        }
        in_force
    }
}

/// About how many elements, or as costly parts of rules, the kernel needs for the remainders.
fn cost(forward: &Forward) -> usize {
    let remainders = [false, true].map(|is_local| forward.remainders(forward.targets(is_local)));
    remainders.iter().flatten().map(|it| 100 + 8 * it.targets.len()).sum()
}

/// Gives `wanted` to each TCP route in which they have an effect, as far as the Service's limit allows.
pub(crate) fn eject(routes: &mut BTreeMap<Frontend, Route>, wanted: &[Ejection]) {
    let mut total = 0;
    for (frontend, route) in routes {
        if let (Frontend::Port(_, Protocol::Tcp, _), Action::Forward(forward)) = (frontend, &mut route.action)
        {
            forward.ejections = wanted.into();
            let cost = cost(forward);
            total += cost;
            if cost == 0 || total > MAX_COST {
                forward.ejections = Box::default();
            }
        }
        if total > MAX_COST {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Basis, Exposure, Schedule, Selection};

    /// Endpoints are known by their ports, and clients by their last byte, with 0 for all.
    fn left(targets: &[u16], ejections: &[(u8, u16)]) -> Vec<(u8, Vec<u16>)> {
        let endpoint = |port: &u16| SocketAddr::from(([198, 18, 0, 1], *port));
        let client = |number: u8| (number > 0).then(|| IpAddr::from([198, 18, 1, number]));
        let forward = Forward {
            endpoints: Selection { targets: targets.iter().map(endpoint).collect(), basis: Basis::Ready },
            exposure: Exposure::Internal,
            affinity: None,
            schedule: Schedule::Random,
            ejections: ejections
                .iter()
                .map(|(of, port)| Ejection { client: client(*of), endpoint: endpoint(port) })
                .collect(),
        };
        let numbered = |it: Remainder| {
            (
                (0..=255).find(|number| client(*number) == it.client).unwrap(),
                it.targets.iter().map(SocketAddr::port).collect(),
            )
        };
        forward.remainders(&forward.endpoints.targets).into_iter().map(numbered).collect()
    }

    #[test]
    fn the_last_endpoint_stays_and_so_do_half_of_them() {
        assert_eq!(left(&[1], &[(0, 1), (7, 1)]), []);
        assert_eq!(left(&[1, 2], &[(0, 2), (0, 1)]), [(0, vec![1])]);
        assert_eq!(left(&[1, 2, 3], &[(0, 1), (0, 2), (7, 3)]), [(0, vec![2, 3])]);
    }

    #[test]
    fn a_client_adds_its_own_ejections_to_those_of_all() {
        assert_eq!(
            left(&[4, 3, 2, 1], &[(7, 2), (7, 3), (0, 1), (8, 1)]),
            [(7, vec![3, 4]), (0, vec![2, 3, 4])]
        );
    }

    #[test]
    fn weights_are_kept_and_do_not_count_as_endpoints() {
        assert_eq!(left(&[1, 1, 1, 2, 2, 3], &[(0, 9), (0, 3), (0, 2)]), [(0, vec![1, 1, 1, 2, 2])]);
    }

    #[test]
    fn the_number_of_single_clients_is_limited() {
        let ejections = Vec::from_iter((1..100).map(|client| (client, 1)));
        assert_eq!(left(&[1, 2], &ejections).len(), MAX_EJECTING_CLIENTS);
    }
}
