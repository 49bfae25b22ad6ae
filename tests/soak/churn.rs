//! A seeded stream of changes, written through whichever API server has no fault injected.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use testbed::{Api, Object, Service, eventually};

use crate::services::{self, Resizing};
use crate::topology::{CHANGING_PORT, Topology, set_endpoints, slices};

pub const PAUSE: Duration = Duration::from_millis(60);
/// At most so many transient Services exist at once, so the proxy has no reason to grow.
const MAX_TRANSIENTS: usize = 24;

pub struct Churn<'a> {
    topology: &'a Topology,
    resizing: Vec<Resizing>,
    state: Mutex<State>,
}

struct State {
    random: Rng,
    server: usize,
    transients: [Option<Service>; MAX_TRANSIENTS],
    only_resizes: bool,
    steps: usize,
    created: usize,
}

impl<'a> Churn<'a> {
    pub fn new(topology: &'a Topology, resizing: Vec<Resizing>, random: Rng) -> Self {
        let state = State {
            random,
            server: 0,
            transients: Default::default(),
            only_resizes: false,
            steps: 0,
            created: 0,
        };
        Self { topology, resizing, state: Mutex::new(state) }
    }

    /// Changes the endpoint count of one Service, and creates, changes or deletes a transient one.
    pub fn step(&self) {
        let State { random, server, transients, only_resizes, steps, created } = &mut *self.state();
        let api = self.topology.server(*server).api();
        let resizing = &self.resizing[*steps % self.resizing.len()];
        set_endpoints(api, &resizing.service, CHANGING_PORT, &resizing.next_endpoints(self.topology, random));
        *steps += 1;
        if *only_resizes {
            return;
        }

        let slot = &mut transients[random.usize(..MAX_TRANSIENTS)];
        let service = match (slot.take(), random.u8(..4)) {
            (None, _) => {
                // A name is never used again, so that memory leaked for each name accumulates.
                *created += 1;
                api.create(services::transient(&format!("transient-{created}"), random))
            }
            (Some(service), 0 | 1) => return remove(api, &service, random.bool()),
            (Some(service), 2) if !service.cluster_ips().is_empty() => api.apply(toggle_affinity(service)),
            (Some(service), _) => service,
        };
        set_endpoints(api, &service, CHANGING_PORT, &services::transient_endpoints(self.topology, random));
        *slot = Some(service);
    }

    /// Sends later changes through this API server. Returns once no write through another is in progress.
    pub fn write_through(&self, server: usize) {
        self.state().server = server;
    }

    pub fn api(&self) -> &'a Api {
        self.topology.server(self.state().server).api()
    }

    pub fn let_run(&self, steps: usize) {
        let enough = self.state().steps + steps;
        eventually("the churn goes on", || (self.state().steps >= enough).then_some(()).ok_or(()));
    }

    pub fn resizing_only(&self, work: impl FnOnce()) {
        self.state().only_resizes = true;
        work();
        self.state().only_resizes = false;
    }

    pub fn paused(&self, work: impl FnOnce()) {
        let _lock = self.state();
        work();
    }

    pub fn remove_transients(&self) {
        let api = self.api();
        for service in self.state().transients.iter_mut().filter_map(Option::take) {
            remove(api, &service, true);
        }
    }

    pub fn summary(&self) -> String {
        let state = self.state();
        format!("Churn: {} resizings, and {} Services that came and went", state.steps, state.created)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no earlier panic")
    }
}

fn toggle_affinity(service: Service) -> Service {
    match service.json()["spec"]["sessionAffinity"].as_str() {
        Some("ClientIP") => service.spec(json!({"sessionAffinity": "None", "sessionAffinityConfig": null})),
        _ => service.affinity(30),
    }
}

fn remove(api: &Api, service: &Service, slices_first: bool) {
    if !slices_first {
        api.delete(service);
    }
    slices(service, CHANGING_PORT).iter().for_each(|slice| api.delete(slice));
    if slices_first {
        api.delete(service);
    }
}
