//! Probes the endpoints that fail their clients, reports them, and has the engine eject them.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use netfilter::{Errno, Protocol};
use routing::traffic::{Counts, Outcome};
use routing::{EjectedFor, Ejection, Fault, ServiceName, Suspect};
use tokio::sync::watch;

use super::controls;
use super::lead::{self, Lead, Path};
use super::probe::{Probes, Reply};
use super::search::Waiting;
use super::suspects::{Endpoint, Failure, Suspects};
use crate::counter::{Counter, EndpointFailure};
use crate::events::Recorder;
use crate::input::{Input, Inputs};
use crate::metrics::Metrics;

/// How many other endpoints are probed beside a silent one, to learn whether the node is allowed in.
const CONTROLS: usize = 2;

pub struct EndpointHealth {
    ejects: bool,
    engine: Inputs,
    events: Recorder,
    metrics: Arc<Metrics>,
    counter: Counter,
    report: watch::Sender<Vec<Suspect>>,
    suspects: Suspects,
    /// What the engine was last told.
    ejections: HashMap<ServiceName, Vec<Ejection>>,
    /// Those of them that the limits allow.
    in_force: HashMap<ServiceName, BTreeSet<Ejection>>,
}

impl EndpointHealth {
    pub fn new(
        ejects: bool,
        engine: Inputs,
        events: Recorder,
        metrics: Arc<Metrics>,
        counter: Counter,
        report: watch::Sender<Vec<Suspect>>,
    ) -> Self {
        Self {
            ejects,
            engine,
            events,
            metrics,
            counter,
            report,
            suspects: Suspects::default(),
            ejections: HashMap::new(),
            in_force: HashMap::new(),
        }
    }

    /// Call this about once a second, with the failures that were found meanwhile.
    pub fn update(&mut self, waiting: &[Waiting], refusals: &HashMap<Path, u64>) {
        self.note_failures(waiting, refusals);
        self.suspects.expire(Instant::now());
        let due = self.suspects.due(Instant::now());
        let has_news = !due.is_empty();
        if has_news && let Err(error) = self.probe(due) {
            tracing::debug!("Will probe the suspect endpoints again: {error}");
        }
        let wanted = if self.ejects { self.suspects.eject(Instant::now()) } else { HashMap::new() };
        // Each message also renews the ejections' lease.
        if !wanted.is_empty() || !self.ejections.is_empty() {
            self.engine.send(Input::Ejections(wanted.clone()));
        }
        // The engine computes whole routes for this, so it is not asked every second.
        if std::mem::replace(&mut self.ejections, wanted) != self.ejections || has_news {
            self.in_force = self.ejections_in_force();
        }
        self.publish();
    }

    /// Whether a connection should try another endpoint.
    pub fn is_ejected(&self, Waiting { service, flow, .. }: &Waiting) -> bool {
        let applies = |it: &Ejection| {
            it.endpoint == flow.server && it.client.is_none_or(|client| client == flow.client)
        };
        flow.protocol == Protocol::Tcp
            && self.in_force.get(service).is_some_and(|all| all.iter().any(applies))
    }

    fn note_failures(&mut self, waiting: &[Waiting], refusals: &HashMap<Path, u64>) {
        let now = Instant::now();
        let count_failure = |service: &ServiceName, frontend, endpoint, counts| {
            self.counter.note_failure(EndpointFailure {
                service: service.clone(),
                frontend,
                endpoint,
                counts,
            });
        };
        for Waiting { service, frontend, flow, .. } in
            waiting.iter().filter(|it| it.is_new && it.flow.protocol == Protocol::Tcp)
        {
            self.metrics.endpoint_health.unanswered.inc();
            count_failure(service, *frontend, flow.server, Counts::of(Outcome::EndpointUnanswered, 1));
            self.suspects.note_failure((service.clone(), flow.server), Failure::Unanswered(flow.client), now);
        }
        let leads = lead::look_up(&self.engine, refusals.keys().copied().collect());
        for (path, count) in refusals {
            if let Some(Lead::Endpoint(service, frontend)) = leads.get(path) {
                self.metrics.endpoint_health.refused.inc_by(*count);
                count_failure(service, *frontend, path.server, Counts::of(Outcome::EndpointRefused, *count));
                self.suspects.note_failure((service.clone(), path.server), Failure::Refused(*count), now);
            }
        }
    }

    fn probe(&mut self, mut due: Vec<Endpoint>) -> Result<(), Errno> {
        let Some(mut controls) = controls::find(&self.engine, due.clone()) else { return Ok(()) };
        due.extract_if(.., |it| !controls.contains_key(it)).for_each(|it| _ = self.suspects.remove(&it));
        let mut probes = Probes::default();
        probes.send(due.iter().map(|(_, address)| *address))?;
        controls.retain(|(_, address), _| probes.reply(*address).is_none());
        for ((service, _), others) in &mut controls {
            others.retain(|address| !self.suspects.contains(&(service.clone(), *address)));
            others.truncate(CONTROLS);
        }
        // One lost packet must not convict, so the silent ones get a second probe.
        let again = controls.iter().flat_map(|((_, own), others)| others.iter().chain([own]));
        probes.send(BTreeSet::from_iter(again.copied()))?;
        let is_accepted = |address: &SocketAddr| probes.reply(*address) == Some(Reply::Accepted);
        for endpoint @ (service, address) in &due {
            if is_accepted(address) {
                if self.suspects.remove(endpoint).is_some_and(|record| record.fault.is_some()) {
                    tracing::info!("Service {service}: endpoint {address} answers again");
                }
                continue;
            }
            let is_node_admitted =
                controls.get(endpoint).is_some_and(|others| others.iter().any(is_accepted));
            if let Some(fault) =
                self.suspects.note_probe(endpoint, probes.reply(*address), is_node_admitted, Instant::now())
            {
                self.warn(endpoint, fault);
            }
        }
        Ok(())
    }

    fn warn(&self, (service, address): &Endpoint, fault: Fault) {
        let name = service.clone();
        let uid = self
            .engine
            .ask(move |routes| routes.router.service(&name).map(|it| it.uid().to_owned()))
            .flatten();
        let note = format!(
            "endpoint {address} {fault}; check {}. `nodegate explain {service}` names the pod",
            fault.what_to_check()
        );
        self.events.warn_of_service(service, &uid.unwrap_or_default(), "EndpointSuspect", &note);
    }

    /// Updates `/suspects` and the metrics, and logs each change of an ejection.
    fn publish(&self) {
        let suspects = Vec::from_iter(self.suspects.iter().filter_map(|((service, address), record)| {
            let own = self.in_force.get(service).into_iter().flatten().filter(|it| it.endpoint == *address);
            let scope = |it: &Ejection| {
                if it.client.is_none() { EjectedFor::AllClients } else { EjectedFor::SomeClients }
            };
            Some(Suspect {
                service: service.to_string(),
                endpoint: *address,
                fault: record.fault?,
                failed_connections: record.failed_connections,
                ejected_for: own.map(scope).max().unwrap_or(EjectedFor::Nobody),
            })
        }));
        let previous = self.report.send_replace(suspects.clone());
        let previous = HashMap::<_, _>::from_iter(
            previous.iter().map(|it| ((&it.service, it.endpoint), it.ejected_for)),
        );
        for Suspect { service, endpoint, ejected_for, .. } in &suspects {
            if ejected_for != previous.get(&(service, *endpoint)).unwrap_or(&EjectedFor::Nobody) {
                tracing::info!("Service {service}: endpoint {endpoint} is now {ejected_for}");
            }
        }
        let metrics = &self.metrics.endpoint_health;
        metrics.suspect.set(suspects.len() as i64);
        metrics.ejected.set(suspects.iter().filter(|it| it.ejected_for != EjectedFor::Nobody).count() as i64);
    }

    fn ejections_in_force(&self) -> HashMap<ServiceName, BTreeSet<Ejection>> {
        let services = Vec::from_iter(self.ejections.keys().cloned());
        if services.is_empty() {
            return HashMap::new();
        }
        let in_force = self.engine.ask(move |routes| {
            services.into_iter().map(|name| (name.clone(), routes.router.ejections_in_force(&name))).collect()
        });
        in_force.unwrap_or_default()
    }
}
