//! Removes what the kernel remembers of endpoints that are gone: UDP flows, and clients' affinity.
//!
//! Both take time in proportion to the traffic, so they have a thread of their own.

mod worker;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use netfilter::Family;
use netfilter::nft::Connection;
use parking_lot::{Condvar, Mutex};
use routing::{Frontend, Protocol, Route};

use crate::metrics::Metrics;
use dataplane::{EndpointId, Layout};
use worker::Worker;

/// Takes work from the engine.
#[derive(Clone, Default)]
pub struct Janitor(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// The endpoints on which each UDP frontend's flows may stay, sorted.
    serving: Mutex<HashMap<Frontend, Box<[SocketAddr]>>>,
    /// The endpoints whose clients may stay, for as long as those of all others are to be forgotten.
    kept: Mutex<Option<HashSet<EndpointId>>>,
    backlog: Mutex<Backlog>,
    has_work: Condvar,
}

/// What needs cleaning.
#[derive(Default)]
pub struct Work {
    /// The UDP frontends whose flows may be stale.
    pub frontends: HashSet<Frontend>,
    /// The endpoints whose clients are to be forgotten.
    pub released: HashSet<EndpointId>,
    /// If present, so are the clients of all endpoints but these and those that come later.
    pub only_kept: Option<HashSet<EndpointId>>,
    /// Where NodePorts answer.
    pub layout: Option<Layout>,
}

/// All the [`Work`] that is not done yet.
#[derive(Default)]
struct Backlog {
    frontends: HashSet<Frontend>,
    released: HashSet<EndpointId>,
    /// Whether the kernel may hold clients of endpoints that are not in [`Shared::kept`].
    has_strangers: bool,
    layout: Option<Layout>,
    has_sweep_failed: bool,
}

#[derive(Clone, Copy)]
struct Outcome {
    has_swept: bool,
    has_forgotten: bool,
}

impl Janitor {
    pub fn start(
        connection: Connection,
        families: Vec<Family>,
        metrics: Arc<Metrics>,
    ) -> std::io::Result<Self> {
        let janitor = Self::default();
        let mut worker = Worker { shared: Arc::clone(&janitor.0), connection, families, metrics };
        crate::spawn_thread("janitor", move || worker.run())?;
        Ok(janitor)
    }

    /// Notes a route before it reaches the kernel, so that work under way spares a new endpoint's flows and clients.
    /// Returns whether it is a UDP frontend with flows that may become stale.
    pub fn note_route(&self, frontend: Frontend, route: Option<&Route>) -> bool {
        if let Some(kept) = &mut *self.0.kept.lock() {
            kept.extend(route.into_iter().flat_map(EndpointId::all_of));
        }
        if !matches!(frontend, Frontend::Port(_, Protocol::Udp, _)) {
            return false;
        }
        let mut serving = self.0.serving.lock();
        let Some(route) = route else { return serving.remove(&frontend).is_some() };
        // A new frontend may have flows from before it existed, which nothing translated.
        serving.insert(frontend, route.serving.clone()).is_none_or(|before| {
            before.is_empty() != route.serving.is_empty()
                || before.iter().any(|it| route.serving.binary_search(it).is_err())
        })
    }

    /// All the UDP frontends.
    pub fn frontends(&self) -> Vec<Frontend> {
        self.0.serving.lock().keys().copied().collect()
    }

    pub fn request(&self, work: Work) {
        let mut backlog = self.0.backlog.lock();
        backlog.frontends.extend(work.frontends);
        backlog.released.extend(work.released);
        backlog.layout = work.layout.or(backlog.layout.take());
        if work.only_kept.is_some() {
            backlog.has_strangers = true;
            *self.0.kept.lock() = work.only_kept;
        }
        if !backlog.is_empty() {
            self.0.has_work.notify_one();
        }
    }
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.frontends.is_empty() && self.released.is_empty() && !self.has_strangers
    }
}

impl Shared {
    /// Waits for work, and takes all of it.
    fn take(&self) -> Backlog {
        let mut backlog = self.backlog.lock();
        self.has_work.wait_while(&mut backlog, |backlog| backlog.is_empty());
        std::mem::take(&mut *backlog)
    }

    fn is_stranger(&self, endpoint: EndpointId) -> bool {
        self.kept.lock().as_ref().is_some_and(|kept| !kept.contains(&endpoint))
    }

    /// Puts back the part that failed and no more, since a released endpoint may return and gain new clients.
    fn finish(&self, mut taken: Backlog, outcome: Outcome) {
        let mut backlog = self.backlog.lock();
        if !outcome.has_swept {
            // On a kernel that can never sweep, every frontend that has gone would otherwise be kept for ever.
            if taken.has_sweep_failed {
                let serving = self.serving.lock();
                taken.frontends.retain(|frontend| serving.contains_key(frontend));
            }
            backlog.frontends.extend(taken.frontends);
            backlog.layout = backlog.layout.take().or(taken.layout);
            backlog.has_sweep_failed = true;
        }
        if !outcome.has_forgotten {
            backlog.released.extend(taken.released);
            backlog.has_strangers |= taken.has_strangers;
        }
        if !backlog.has_strangers {
            *self.kept.lock() = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use routing::{Action, Affinity, Basis, Exposure, Forward, FrontendAddress, Selection, ServiceName};

    use super::*;

    const DONE: Outcome = Outcome { has_swept: true, has_forgotten: true };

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
        }));
        let route =
            Route { service: ServiceName::new("shop", "cart"), allowed_sources: None, action, serving };
        let id = EndpointId::all_of(&route)[0];
        (route, id)
    }

    #[test]
    fn only_the_part_that_failed_is_tried_again() {
        for (has_swept, has_forgotten) in [(true, true), (true, false), (false, true), (false, false)] {
            let janitor = Janitor::default();
            janitor.request(Work {
                frontends: [udp(53)].into(),
                released: [sticky(1).1].into(),
                only_kept: Some([].into()),
                layout: Some(Layout::default()),
            });
            janitor.0.finish(janitor.0.take(), Outcome { has_swept, has_forgotten });
            let left = janitor.0.backlog.lock();
            assert_eq!([left.frontends.is_empty(), left.layout.is_none()], [has_swept; 2]);
            assert_eq!([left.released.is_empty(), !left.has_strangers], [has_forgotten; 2]);
            assert_eq!(janitor.0.is_stranger(sticky(2).1), !has_forgotten);
        }
    }

    #[test]
    fn frontends_that_are_gone_do_not_pile_up_while_every_sweep_fails() {
        let janitor = Janitor::default();
        janitor.note_route(udp(53), Some(&sticky(1).0));
        for port in [53, 54, 55] {
            janitor.request(Work { frontends: [udp(port)].into(), ..Work::default() });
            janitor.0.finish(janitor.0.take(), Outcome { has_swept: false, ..DONE });
        }
        assert_eq!(janitor.0.take().frontends, [udp(53)].into());
    }

    #[test]
    fn an_endpoint_that_comes_during_the_search_for_strangers_is_none() {
        let (janitor, [old, new, stranger]) = (Janitor::default(), [1, 2, 3].map(sticky));
        let search = || janitor.request(Work { only_kept: Some([old.1].into()), ..Work::default() });
        search();
        let first = janitor.0.take();
        search();
        janitor.0.finish(first, DONE);
        janitor.note_route(udp(53), Some(&new.0));
        assert_eq!([old.1, new.1, stranger.1].map(|id| janitor.0.is_stranger(id)), [false, false, true]);
    }
}
