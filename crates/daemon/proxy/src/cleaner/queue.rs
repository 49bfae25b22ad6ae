//! The work queue between the engine and the cleaner's thread. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use dataplane::{EndpointId, Layout};
use parking_lot::{Condvar, Mutex};
use routing::{Frontend, Protocol, Route};

/// The state that the engine and the cleaner's thread share.
#[derive(Default)]
pub struct Cleaner {
    /// The endpoints on which each UDP frontend's flows may stay, sorted.
    pub(super) serving: Mutex<HashMap<Frontend, Box<[SocketAddr]>>>,
    /// Every endpoint with session affinity. It is kept only during a search for the entries of unknown endpoints.
    known: Mutex<Option<HashSet<EndpointId>>>,
    backlog: Mutex<Backlog>,
    has_work: Condvar,
}

/// A request from the engine.
#[derive(Default)]
pub struct Work {
    /// The UDP frontends whose flows may be stale.
    pub frontends: HashSet<Frontend>,
    /// The endpoints whose affinity entries are to be deleted.
    pub released: HashSet<EndpointId>,
    /// If present, also delete the affinity entries of every endpoint that is neither in this set nor added later.
    pub known_endpoints: Option<HashSet<EndpointId>>,
    /// The layout, which says on which addresses NodePorts answer.
    pub layout: Option<Layout>,
}

/// All the [`Work`] that is not done yet.
#[derive(Default)]
pub struct Backlog {
    pub frontends: HashSet<Frontend>,
    pub released: HashSet<EndpointId>,
    /// Whether to delete the affinity entries of every endpoint that is not in [`Cleaner::known`].
    pub checks_all_clients: bool,
    pub layout: Option<Layout>,
    /// Whether the last attempt to delete conntrack entries failed.
    has_failed_before: bool,
}

/// Which parts of a [`Backlog`] succeeded.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub flows_deleted: bool,
    pub clients_deleted: bool,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.frontends.is_empty() && self.released.is_empty() && !self.checks_all_clients
    }
}

impl Cleaner {
    /// Records a route before it reaches the kernel, so that a clean-up in progress does not delete the entries of
    /// a new endpoint. Returns whether the frontend is UDP and the change may make its flows stale.
    pub fn note_route(&self, frontend: Frontend, route: Option<&Route>) -> bool {
        if let Some(known) = &mut *self.known.lock() {
            known.extend(route.into_iter().flat_map(EndpointId::all_of));
        }
        if !matches!(frontend, Frontend::Port(_, Protocol::Udp, _)) {
            return false;
        }
        let mut serving = self.serving.lock();
        let Some(route) = route else { return serving.remove(&frontend).is_some() };
        // A new frontend counts too: it may have untranslated flows from before it existed.
        serving.insert(frontend, route.serving.clone()).is_none_or(|before| {
            before.is_empty() != route.serving.is_empty()
                || before.iter().any(|it| route.serving.binary_search(it).is_err())
        })
    }

    /// All the UDP frontends.
    pub fn frontends(&self) -> Vec<Frontend> {
        self.serving.lock().keys().copied().collect()
    }

    pub fn request(&self, work: Work) {
        let mut backlog = self.backlog.lock();
        backlog.frontends.extend(work.frontends);
        backlog.released.extend(work.released);
        backlog.layout = work.layout.or(backlog.layout.take());
        if work.known_endpoints.is_some() {
            backlog.checks_all_clients = true;
            *self.known.lock() = work.known_endpoints;
        }
        if !backlog.is_empty() {
            self.has_work.notify_one();
        }
    }

    /// Waits for work, and takes all of it.
    pub(super) fn take(&self) -> Backlog {
        let mut backlog = self.backlog.lock();
        self.has_work.wait_while(&mut backlog, |backlog| backlog.is_empty());
        std::mem::take(&mut *backlog)
    }

    pub(super) fn is_unknown(&self, endpoint: EndpointId) -> bool {
        self.known.lock().as_ref().is_some_and(|known| !known.contains(&endpoint))
    }

    /// Requeues only the parts that failed. Repeating a part that succeeded would be wrong, since a released
    /// endpoint may have come back and gained new clients.
    pub(super) fn finish(&self, mut taken: Backlog, outcome: Outcome) {
        let mut backlog = self.backlog.lock();
        if !outcome.flows_deleted {
            // If deleting keeps failing, as on a kernel without ctnetlink, forget removed frontends, or they would
            // pile up for ever.
            if taken.has_failed_before {
                let serving = self.serving.lock();
                taken.frontends.retain(|frontend| serving.contains_key(frontend));
            }
            backlog.frontends.extend(taken.frontends);
            backlog.layout = backlog.layout.take().or(taken.layout);
            backlog.has_failed_before = true;
        }
        if !outcome.clients_deleted {
            backlog.released.extend(taken.released);
            backlog.checks_all_clients |= taken.checks_all_clients;
        }
        if !backlog.checks_all_clients {
            *self.known.lock() = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use routing::{Action, Affinity, Basis, Exposure, Forward, FrontendAddress, Selection, ServiceName};

    use super::*;

    const DONE: Outcome = Outcome { flows_deleted: true, clients_deleted: true };

    fn udp(port: u16) -> Frontend {
        Frontend::Port(FrontendAddress::NodePort { is_ipv6: false }, Protocol::Udp, port)
    }

    /// A route with affinity to one endpoint, and that endpoint's id.
    fn sticky(pod: u8) -> (Route, EndpointId) {
        let serving: Box<[SocketAddr]> = [([198, 18, 0, pod], 53).into()].into();
        let action = Action::Forward(Box::new(Forward {
            endpoints: Selection { targets: serving.clone(), basis: Basis::Ready },
            exposure: Exposure::Internal,
            affinity: Some(Affinity { port_name: "dns".into(), timeout_seconds: 60 }),
            ejections: [].into(),
            schedule: routing::Schedule::Random,
        }));
        let route =
            Route { service: ServiceName::new("shop", "cart"), allowed_sources: None, action, serving };
        let id = EndpointId::all_of(&route)[0];
        (route, id)
    }

    #[test]
    fn only_the_part_that_failed_is_tried_again() {
        for (flows_deleted, clients_deleted) in [(true, true), (true, false), (false, true), (false, false)] {
            let cleaner = Cleaner::default();
            cleaner.request(Work {
                frontends: [udp(53)].into(),
                released: [sticky(1).1].into(),
                known_endpoints: Some([].into()),
                layout: Some(Layout::default()),
            });
            cleaner.finish(cleaner.take(), Outcome { flows_deleted, clients_deleted });
            let left = cleaner.backlog.lock();
            assert_eq!([left.frontends.is_empty(), left.layout.is_none()], [flows_deleted; 2]);
            assert_eq!([left.released.is_empty(), !left.checks_all_clients], [clients_deleted; 2]);
            assert_eq!(cleaner.is_unknown(sticky(2).1), !clients_deleted);
        }
    }

    #[test]
    fn removed_frontends_do_not_pile_up_while_deleting_flows_keeps_failing() {
        let cleaner = Cleaner::default();
        cleaner.note_route(udp(53), Some(&sticky(1).0));
        for port in [53, 54, 55] {
            cleaner.request(Work { frontends: [udp(port)].into(), ..Work::default() });
            cleaner.finish(cleaner.take(), Outcome { flows_deleted: false, ..DONE });
        }
        assert_eq!(cleaner.take().frontends, [udp(53)].into());
    }

    #[test]
    fn an_endpoint_that_is_added_during_the_search_for_unknown_ones_is_known() {
        let (cleaner, [old, new, unknown]) = (Cleaner::default(), [1, 2, 3].map(sticky));
        let search = || cleaner.request(Work { known_endpoints: Some([old.1].into()), ..Work::default() });
        search();
        let first = cleaner.take();
        search();
        cleaner.finish(first, DONE);
        cleaner.note_route(udp(53), Some(&new.0));
        assert_eq!([old.1, new.1, unknown.1].map(|id| cleaner.is_unknown(id)), [false, false, true]);
    }
}
