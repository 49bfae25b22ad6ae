//! Finds the unanswered TCP and SCTP connections to Services, and deletes those that lead to no endpoint.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use netfilter::Error;
use netfilter::conntrack::{self, Flow, Scope};
use routing::{Frontend, ServiceName};

use super::lead::{self, Lead, Path};
use crate::input::Inputs;

/// An entry must stay unanswered for this long. Its answer may be on the way, even from an endpoint that has just left.
const GRACE: Duration = Duration::from_millis(200);
/// The most entries of each kind that one search deals with, so that a flood cannot keep the engine busy.
const SAMPLE_SIZE: usize = 2000;

/// A connection that waits for a current endpoint.
pub struct Waiting {
    pub service: ServiceName,
    pub frontend: Frontend,
    pub flow: Flow,
    /// Whether no earlier search has returned it.
    pub is_new: bool,
}

#[derive(Default)]
pub struct Search {
    /// The entries that were returned, and still exist.
    known_ids: HashSet<u32>,
    /// The time spent in walks through the conntrack table, which the caller resets.
    pub busy: Duration,
    /// How many entries were deleted, which the caller resets.
    pub deleted: u64,
}

impl Search {
    pub fn run(&mut self, engine: &Inputs) -> Result<Vec<Waiting>, Error> {
        let flows = self.sample()?;
        let leads = lead::look_up(engine, flows.iter().map(path).collect());
        let by_id =
            HashMap::<_, _>::from_iter(flows.iter().filter_map(|it| Some((it.id, leads.get(&path(it))?))));
        let mut waiting = Vec::new();
        if !by_id.is_empty() {
            std::thread::sleep(GRACE);
            self.delete(|flow| match by_id.get(&flow.id) {
                Some(Lead::Endpoint(service, frontend)) => {
                    waiting.push(Waiting {
                        service: service.clone(),
                        frontend: *frontend,
                        flow: *flow,
                        is_new: false,
                    });
                    false
                }
                lead => lead.is_some(),
            })?;
        }
        waiting.iter_mut().for_each(|it| it.is_new = self.known_ids.insert(it.flow.id));
        Ok(waiting)
    }

    /// Deletes the entries that are still unanswered and that `is_stale` picks.
    pub fn delete(&mut self, is_stale: impl FnMut(&Flow) -> bool) -> Result<(), Error> {
        let start = Instant::now();
        self.deleted += conntrack::delete_flows(Scope::Unanswered, is_stale)?;
        self.busy += start.elapsed();
        Ok(())
    }

    /// Translated entries are sampled apart, so that a port scan does not crowd them out.
    fn sample(&mut self) -> Result<Vec<Flow>, Error> {
        let (start, previous) = (Instant::now(), std::mem::take(&mut self.known_ids));
        let mut samples: [(Vec<Flow>, usize); 2] = Default::default();
        conntrack::list_flows(Scope::Unanswered, |flow| {
            self.known_ids.extend(previous.get(&flow.id));
            let (sample, seen) = &mut samples[usize::from(flow.server != flow.destination)];
            *seen += 1;
            if sample.len() < SAMPLE_SIZE {
                sample.push(flow);
            } else if let Some(replaced) = sample.get_mut(fastrand::usize(..*seen)) {
                *replaced = flow;
            }
        })?;
        self.busy += start.elapsed();
        Ok(samples.map(|(sample, _)| sample).concat())
    }
}

fn path(flow: &Flow) -> Path {
    Path { protocol: flow.protocol, destination: flow.destination, server: flow.server }
}
