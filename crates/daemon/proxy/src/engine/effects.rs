//! The side effects of a sync: conntrack clean-up, health-check ports, Events and metrics.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use host::shared::Settings;
use proxy_config::Config;
use routing::{Frontend, HealthCheck, Notice, Router, ServiceName, Update};

use crate::cleaner::{Cleaner, Work};
use crate::events::Recorder;
use crate::loads::LoadCounter;
use crate::metrics::Unserved;
use crate::web::HealthPorts;

/// The most notices reported for one Service. It could have a conflict on every port, and the first few say enough.
const MAX_NOTICES: usize = 3;

/// Collects the side effects of each update, and carries them out once the kernel has the rules.
pub struct Effects {
    cleaner: Arc<Cleaner>,
    loads: Arc<LoadCounter>,
    health_ports: HealthPorts,
    events: Recorder,
    /// The UDP frontends that may have stale conntrack entries.
    stale: HashSet<Frontend>,
    /// The health-check ports of the Services that changed.
    checks: HashMap<ServiceName, Vec<HealthCheck>>,
    /// Each Service's current notices, kept so that each is reported only once.
    notices: HashMap<ServiceName, Vec<Notice>>,
    unreported: Vec<(ServiceName, Notice)>,
    /// The counts of each Service that has any port without a local endpoint under a Local policy.
    unserved: HashMap<ServiceName, Unserved>,
    /// The sum of `unserved`.
    pub unserved_total: Unserved,
    /// For each pending slice change, when its cause happened and whether it is for IPv6.
    pub triggers: Vec<(jiff::Timestamp, bool)>,
    /// What [`Self::new_shared_settings`] last returned.
    shared_settings: Option<Settings>,
}

impl Effects {
    pub fn new(
        cleaner: Arc<Cleaner>,
        loads: Arc<LoadCounter>,
        health_ports: HealthPorts,
        events: Recorder,
    ) -> Self {
        Self {
            cleaner,
            loads,
            health_ports,
            events,
            stale: HashSet::new(),
            checks: HashMap::new(),
            notices: HashMap::new(),
            unreported: Vec::new(),
            unserved: HashMap::new(),
            unserved_total: Unserved::default(),
            triggers: Vec::new(),
            shared_settings: None,
        }
    }

    pub fn note(&mut self, update: &Update) {
        let service = &update.service;
        for (frontend, route) in &update.routes {
            self.loads.note_route(*frontend, route.as_ref());
            if self.cleaner.note_route(*frontend, route.as_ref()) {
                self.stale.insert(*frontend);
            }
        }
        if !update.health_checks.is_empty()
            || self.checks.contains_key(service)
            || self.health_ports.serves(service)
        {
            self.checks.insert(service.clone(), update.health_checks.clone());
        }
        let (reported, notices) =
            (self.notices.remove(service).unwrap_or_default(), update.notices.iter().take(MAX_NOTICES));
        self.unreported.extend(
            notices.clone().filter(|it| !reported.contains(it)).map(|it| (service.clone(), it.clone())),
        );
        if !update.notices.is_empty() {
            self.notices.insert(service.clone(), notices.cloned().collect());
        }
        self.count_unserved(update);
    }

    fn count_unserved(&mut self, update: &Update) {
        let old = self.unserved.remove(&update.service).unwrap_or_default();
        let new = update.without_local_endpoints.map(|family| family.map(i64::from));
        for (index, total) in self.unserved_total.as_flattened_mut().iter_mut().enumerate() {
            *total += new.as_flattened()[index] - old.as_flattened()[index];
        }
        if new != Unserved::default() {
            self.unserved.insert(update.service.clone(), new);
        }
    }

    /// Has the flows of every UDP frontend and of `removed_udp` checked. After a full sync or a new layout, any may
    /// be stale.
    pub fn recheck_all_flows(&mut self, removed_udp: Vec<Frontend>) {
        self.stale.extend(self.cleaner.frontends().into_iter().chain(removed_udp));
    }

    /// Carries out the collected effects. Returns whether the set of health-check ports changed.
    pub fn release(&mut self, router: &Router, work: Work) -> bool {
        self.cleaner.request(Work { frontends: std::mem::take(&mut self.stale), ..work });
        for (service, notice) in std::mem::take(&mut self.unreported) {
            self.warn(router, &service, notice.reason(), &notice.to_string());
        }
        self.health_ports.update(std::mem::take(&mut self.checks))
    }

    /// The settings for the shared rules, if they have changed since the last call.
    pub fn new_shared_settings(&mut self, config: &Config, can_reject: bool) -> Option<Settings> {
        let health_ports = Some(self.health_ports.numbers());
        let new = Some(Settings { health_ports, ..Settings::new(config, can_reject) });
        if std::mem::replace(&mut self.shared_settings, new.clone()) == new { None } else { new }
    }

    /// Logs a warning about a Service, and posts it as an Event.
    pub fn warn(&self, router: &Router, service: &ServiceName, reason: &str, note: &str) {
        let uid = router.service(service).map_or("", routing::Service::uid);
        self.events.warn_of_service(service, uid, reason, note);
    }
}
