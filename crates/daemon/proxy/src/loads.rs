//! The thread that counts open connections, for the scheduler `least-connections`. It sleeps while no Service uses that.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dataplane::sets;
use netfilter::conntrack::{self, Flow, Scope};
use parking_lot::{Condvar, Mutex};
use routing::{Frontend, Load, Route, Schedule, ServiceName};

use crate::input::{Input, Inputs};

const PERIOD: Duration = Duration::from_secs(1);
/// The pause after a count is at least this many times as long as the count, which reads the whole conntrack table.
const PAUSE_FACTOR: u32 = 20;

/// The frontends whose connections are counted.
#[derive(Default)]
pub struct LoadCounter {
    frontends: Mutex<HashMap<Frontend, ServiceName>>,
    has_frontends: Condvar,
}

impl LoadCounter {
    pub fn start(engine: Inputs) -> std::io::Result<Arc<Self>> {
        let counter = Arc::<Self>::default();
        let shared = Arc::clone(&counter);
        crate::thread::spawn("loads", move || shared.run(&engine))?;
        Ok(counter)
    }

    pub fn note_route(&self, frontend: Frontend, route: Option<&Route>) {
        let has_choice = |route: &&Route| {
            route
                .forward()
                .is_some_and(|it| it.schedule == Schedule::LeastConnections && it.largest_selection() > 1)
        };
        let mut frontends = self.frontends.lock();
        if let Some(route) = route.filter(has_choice) {
            frontends.insert(frontend, route.service.clone());
            self.has_frontends.notify_one();
        } else if !frontends.is_empty() {
            frontends.remove(&frontend);
        }
    }

    fn run(&self, engine: &Inputs) {
        let (mut sent, mut known_ids, mut has_warned) = (HashMap::new(), HashSet::new(), false);
        loop {
            // The last counts must be withdrawn first.
            self.has_frontends
                .wait_while(&mut self.frontends.lock(), |all| all.is_empty() && sent.is_empty());
            let start = Instant::now();
            let loads = self.count(&mut known_ids).unwrap_or_else(|error| {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "least-connections chooses at random while this lasts: {error}. The kernel needs \
                         CONFIG_NF_CT_NETLINK (module nf_conntrack_netlink)"
                    );
                }
                HashMap::new()
            });
            if loads != sent {
                sent.clone_from(&loads);
                engine.send(Input::Loads(loads));
            }
            std::thread::sleep(PERIOD.max(start.elapsed() * PAUSE_FACTOR));
        }
    }

    /// `known_ids` are the connections of the previous count, and become those of this one.
    fn count(&self, known_ids: &mut HashSet<u32>) -> Result<HashMap<ServiceName, Load>, netfilter::Error> {
        let (mut loads, previous) = (HashMap::<_, Load>::new(), std::mem::take(known_ids));
        conntrack::list_flows(Scope::Translated, |flow| {
            if let Some((service, Frontend::Port(_, protocol, _))) = self.service_of_open(&flow) {
                let connections =
                    loads.entry(service).or_default().entry((protocol, flow.server)).or_default();
                connections.open += 1;
                connections.recent += u32::from(!previous.contains(&flow.id));
                known_ids.insert(flow.id);
            }
        })?;
        Ok(loads)
    }

    /// Another Service's port may be taken for a NodePort of the same number. That does no harm, since only a
    /// Service's own endpoints are weighed.
    fn service_of_open(&self, flow: &Flow) -> Option<(ServiceName, Frontend)> {
        let candidates = sets::candidates(flow.protocol, flow.destination).filter(|_| !flow.is_closed)?;
        let frontends = self.frontends.lock();
        candidates.into_iter().find_map(|it| Some((frontends.get(&it)?.clone(), it)))
    }
}
