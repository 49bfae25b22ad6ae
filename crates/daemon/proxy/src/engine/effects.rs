//! What a sync brings about besides rules: clean-up, health-check ports and Events.

use std::collections::{BTreeSet, HashMap, HashSet};

use routing::{Frontend, HealthCheck, Notice, Router, ServiceName, Update};

use crate::events::Recorder;
use crate::janitor::{Janitor, Work};
use crate::web::HealthPorts;

/// One Service can have a conflict on every port. The first few say enough.
const MAX_NOTICES: usize = 3;

/// Gathers effects as updates pass, and releases them once the kernel has the rules.
pub struct Effects {
    janitor: Janitor,
    health_ports: HealthPorts,
    events: Recorder,
    stale: HashSet<Frontend>,
    checks: HashMap<ServiceName, Vec<HealthCheck>>,
    /// What each Service has been told, or is about to be.
    notices: HashMap<ServiceName, Vec<Notice>>,
    untold: Vec<(ServiceName, Notice)>,
    /// For each Service that has any, how many internal and external frontends of IPv4 and IPv6 lack local endpoints.
    unserved: HashMap<ServiceName, Unserved>,
    pub unserved_total: Unserved,
}

/// Counts of Service ports with a Local policy and no local endpoint: by family, then internal and external.
pub type Unserved = [[i64; 2]; 2];

impl Effects {
    pub fn new(janitor: Janitor, health_ports: HealthPorts, events: Recorder) -> Self {
        Self {
            janitor,
            health_ports,
            events,
            stale: HashSet::new(),
            checks: HashMap::new(),
            notices: HashMap::new(),
            untold: Vec::new(),
            unserved: HashMap::new(),
            unserved_total: Unserved::default(),
        }
    }

    pub fn note(&mut self, update: &Update) {
        let service = &update.service;
        for (frontend, route) in &update.routes {
            if self.janitor.note_route(*frontend, route.as_ref()) {
                self.stale.insert(*frontend);
            }
        }
        if !update.health_checks.is_empty()
            || self.checks.contains_key(service)
            || self.health_ports.serves(service)
        {
            self.checks.insert(service.clone(), update.health_checks.clone());
        }
        let (told, notices) =
            (self.notices.remove(service).unwrap_or_default(), update.notices.iter().take(MAX_NOTICES));
        self.untold
            .extend(notices.clone().filter(|it| !told.contains(it)).map(|it| (service.clone(), it.clone())));
        if !update.notices.is_empty() {
            self.notices.insert(service.clone(), notices.cloned().collect());
        }
        self.count_unserved(update);
    }

    fn count_unserved(&mut self, update: &Update) {
        let (old, new) =
            (self.unserved.remove(&update.service).unwrap_or_default(), update.without_local_endpoints);
        let new = new.map(|family| family.map(i64::from));
        for (total, change) in self
            .unserved_total
            .as_flattened_mut()
            .iter_mut()
            .zip(new.as_flattened().iter().zip(old.as_flattened()))
        {
            *total += change.0 - change.1;
        }
        if new != Unserved::default() {
            self.unserved.insert(update.service.clone(), new);
        }
    }

    /// After a reconciliation or a change of layout, any flow may be stale.
    pub fn doubt_all_flows(&mut self, vanished: Vec<Frontend>) {
        self.stale.extend(self.janitor.frontends().into_iter().chain(vanished));
    }

    /// Returns whether the health-check ports changed.
    pub fn release(&mut self, router: &Router, work: Work) -> bool {
        self.janitor.request(Work { frontends: std::mem::take(&mut self.stale), ..work });
        for (service, notice) in std::mem::take(&mut self.untold) {
            self.warn(router, &service, notice.reason(), &notice.to_string());
        }
        self.health_ports.update(std::mem::take(&mut self.checks))
    }

    pub fn health_ports(&self) -> [BTreeSet<u16>; 2] {
        self.health_ports.numbers()
    }

    pub fn warn(&self, router: &Router, service: &ServiceName, reason: &str, note: &str) {
        self.events.warn_of_service(
            service,
            router.service(service).map_or("", routing::Service::uid),
            reason,
            note,
        );
    }
}
