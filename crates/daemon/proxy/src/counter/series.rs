//! Keeps `nodegate_service_connections_total` within its limit of series.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use prometheus::{IntCounterVec, Opts, Registry, TextEncoder};
use routing::ServiceName;
use routing::traffic::{Counts, Outcome};
use runtime::metrics::register;

/// The namespace and name of the series that sum the rest. No object can have it.
const OTHER: &str = "_other";

pub struct Series {
    limit: usize,
    /// A series stays until its Service is deleted, since one that came and went would spoil `rate()`.
    named: HashSet<(ServiceName, Outcome)>,
    /// The connections that had no series, since this process started.
    other: Counts,
}

impl Series {
    pub fn new(limit: usize) -> Self {
        Self { limit, named: HashSet::new(), other: Counts::default() }
    }

    /// Returns the metric's text. `rises` are the connections since the last call.
    pub fn update(
        &mut self,
        totals: &HashMap<ServiceName, Counts>,
        rises: &HashMap<ServiceName, Counts>,
    ) -> String {
        self.named.retain(|(service, _)| totals.contains_key(service));
        self.admit(totals);
        for (service, counts) in rises.iter().filter(|(service, _)| totals.contains_key(service)) {
            let unnamed =
                counts.iter().filter(|(outcome, _)| !self.named.contains(&(service.clone(), *outcome)));
            self.other += unnamed.map(|(outcome, count)| Counts::of(outcome, count)).sum();
        }
        let registry = Registry::new();
        let opts = Opts::new(
            "nodegate_service_connections_total",
            "New connections to each Service, by their outcome",
        );
        let metric =
            register(&registry, IntCounterVec::new(opts, &["service_namespace", "service_name", "outcome"]));
        let named = self
            .named
            .iter()
            .map(|(service, outcome)| (service.parts(), *outcome, totals[service][*outcome]));
        let other = self.other.iter().map(|(outcome, count)| ((OTHER, OTHER), outcome, count));
        for ((namespace, name), outcome, count) in named.chain(other) {
            metric.with_label_values(&[namespace, name, outcome.label()]).inc_by(count);
        }
        TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default()
    }

    /// Names the largest counts first. A quarter of the room is kept for failures, and for the `forwarded` series that
    /// give their share.
    fn admit(&mut self, totals: &HashMap<ServiceName, Counts>) {
        if self.named.len() >= self.limit {
            return;
        }
        let mut waiting = Vec::new();
        for (service, counts) in totals {
            let is_healthy = !counts.has_failures();
            let unnamed =
                counts.iter().filter(|(outcome, _)| !self.named.contains(&(service.clone(), *outcome)));
            waiting.extend(unnamed.map(|(outcome, count)| (is_healthy, Reverse(count), service, outcome)));
        }
        waiting.sort_unstable();
        for (is_healthy, _, service, outcome) in waiting {
            if self.named.len() + if is_healthy { self.limit / 4 } else { 0 } < self.limit {
                self.named.insert((service.clone(), outcome));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(all: &[(&str, Outcome, u64)]) -> HashMap<ServiceName, Counts> {
        all.iter()
            .map(|(name, outcome, count)| (ServiceName::new("shop", name), Counts::of(*outcome, *count)))
            .collect()
    }

    /// The name and the value of each series.
    fn shown(text: &str) -> Vec<String> {
        let series = text.lines().filter(|line| !line.starts_with('#'));
        let mut shown =
            Vec::from_iter(series.map(|line| {
                format!("{} {}", line.split('"').nth(3).unwrap(), line.rsplit(' ').next().unwrap())
            }));
        shown.sort();
        shown
    }

    #[test]
    fn the_rest_is_summed_and_a_failure_still_finds_room() {
        let mut series = Series::new(4);
        let mut totals = counts(
            &[("a", 9), ("b", 8), ("c", 7), ("d", 2), ("e", 1)].map(|it| (it.0, Outcome::Forwarded, it.1)),
        );
        assert_eq!(shown(&series.update(&totals, &totals)), ["_other 3", "a 9", "b 8", "c 7"]);
        let failures = counts(&[("f", Outcome::NoEndpoints, 1)]);
        totals.extend(failures.clone());
        assert_eq!(shown(&series.update(&totals, &failures)), ["_other 3", "a 9", "b 8", "c 7", "f 1"]);
    }

    #[test]
    fn a_deleted_service_makes_room_and_the_sum_never_falls() {
        let mut series = Series::new(1);
        let mut totals = counts(&[("a", Outcome::Forwarded, 9), ("b", Outcome::Forwarded, 2)]);
        series.update(&totals, &totals);
        totals.remove(&ServiceName::new("shop", "a"));
        assert_eq!(shown(&series.update(&totals, &HashMap::new())), ["_other 2", "b 2"]);
    }
}
