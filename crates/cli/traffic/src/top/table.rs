//! Sums the nodes' counts into rates. The JSON is version 1, which docs/reference/top.md describes: a field may be added,
//! but not changed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use routing::traffic::{Counts, Outcome};
use serde::Serialize;
use terminal::short_list;

use crate::names::Names;
use crate::wire::NodeTraffic;

/// The most Services whose EndpointSlices are read for one table.
const MAX_NAMED_SERVICES: usize = 10;

/// What a table is narrowed to.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Scope {
    pub namespace: Option<String>,
    pub service: Option<String>,
    pub node: Option<String>,
}

/// The rates at one moment. Serialize it for JSON, or [`write`](Self::write) it for a person.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Table {
    version: u32,
    time: String,
    pub(super) scope: Scope,
    pub(super) nodes_running: usize,
    pub(super) nodes_asked: usize,
    pub(super) nodes_answered: usize,
    pub(super) services: Vec<Row>,
    /// These two are empty unless the table is narrowed.
    pub(super) nodes: Vec<Row>,
    pub(super) endpoints: Vec<EndpointRow>,
    pub(super) not_checked: Vec<String>,
}

/// A Service or a node.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Serialize)]
pub struct EndpointRow {
    pub service: String,
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<String>,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rates {
    /// `None` for an endpoint, unless the table is of one Service.
    pub connections_per_second: Option<f64>,
    pub failures_per_second: f64,
    pub outcomes: BTreeMap<Outcome, f64>,
}

impl Rates {
    fn add(&mut self, counts: Counts, seconds: f64) {
        for (outcome, rate) in counts.iter().map(|(outcome, count)| (outcome, count as f64 / seconds)) {
            *self.outcomes.entry(outcome).or_default() += rate;
            if Outcome::VERDICTS.contains(&outcome) {
                *self.connections_per_second.get_or_insert_default() += rate;
            }
            if outcome != Outcome::Forwarded {
                self.failures_per_second += rate;
            }
        }
    }

    /// The most failures come first, and then the most connections.
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        let key = |it: &Self| (it.failures_per_second, it.connections_per_second);
        key(other).partial_cmp(&key(self)).unwrap_or(std::cmp::Ordering::Equal)
    }
}

fn rows(by_name: BTreeMap<&str, Rates>) -> Vec<Row> {
    let mut rows = Vec::from_iter(by_name.into_iter().map(|(name, mut rates)| {
        rates.connections_per_second.get_or_insert_default();
        Row { name: name.to_owned(), rates }
    }));
    rows.sort_by(|one, other| one.rates.order(&other.rates));
    rows
}

impl Table {
    pub(super) fn new(
        scope: Scope,
        nodes_running: usize,
        answers: &BTreeMap<String, Result<NodeTraffic, String>>,
    ) -> Self {
        let (mut services, mut nodes) = (BTreeMap::<_, Rates>::new(), BTreeMap::<_, Rates>::new());
        let (mut endpoints, mut gaps) = (BTreeMap::<_, Rates>::new(), BTreeMap::<&str, Vec<_>>::new());
        for (node, answer) in answers {
            let mut note_gap = |cause| gaps.entry(cause).or_default().push(node);
            let NodeTraffic { traffic, omitted, spread } = match answer {
                Ok(answer) if answer.traffic.seconds > 0.0 || answer.traffic.frontends.is_empty() => answer,
                Ok(_) => {
                    note_gap("the proxy has only just started");
                    continue;
                }
                Err(cause) => {
                    note_gap(cause);
                    continue;
                }
            };
            scope.service.iter().for_each(|service| _ = services.entry(service.as_str()).or_default());
            let of_node = nodes.entry(node.as_str()).or_default();
            for frontend in &traffic.frontends {
                of_node.add(frontend.recent, traffic.seconds);
                services.entry(&frontend.service).or_default().add(frontend.recent, traffic.seconds);
            }
            for it in &traffic.endpoints {
                endpoints.entry((&it.service, it.endpoint)).or_default().add(it.recent, traffic.seconds);
            }
            match (&scope.service, spread) {
                (Some(service), Some(spread)) => spread.endpoints.iter().for_each(|(endpoint, count)| {
                    endpoints
                        .entry((service, *endpoint))
                        .or_default()
                        .add(Counts::of(Outcome::Forwarded, *count), spread.seconds);
                }),
                (Some(_), None) => note_gap(
                    "which endpoints get connections is unknown, since conntrack's events are off or too many",
                ),
                (None, _) => {}
            }
            if *omitted > 0 {
                note_gap(
                    "the quietest Services are left out, since more than 2,000 addresses and ports are in use",
                );
            }
        }
        let endpoint_row = |((service, address), rates): ((&String, _), _)| EndpointRow {
            service: service.clone(),
            address,
            pod: None,
            node: None,
            rates,
        };
        // The two figures are not from quite the same seconds, but each failure was a connection.
        for rates in endpoints.values_mut().filter(|_| scope.service.is_some()) {
            rates.connections_per_second =
                Some(rates.connections_per_second.unwrap_or(0.0).max(rates.failures_per_second));
        }
        let is_narrowed = scope != Scope::default();
        let mut endpoints = Vec::from_iter(endpoints.into_iter().filter(|_| is_narrowed).map(endpoint_row));
        endpoints.sort_by(|one, other| one.rates.order(&other.rates));
        Self {
            version: 1,
            time: format!("{:.0}", jiff::Timestamp::now()),
            nodes_running,
            nodes_asked: answers.len(),
            nodes_answered: nodes.len(),
            services: rows(services),
            nodes: if is_narrowed { rows(nodes) } else { Vec::new() },
            endpoints,
            not_checked: gaps
                .iter()
                .map(|(cause, nodes)| format!("On {}, {cause}", short_list(nodes)))
                .collect(),
            scope,
        }
    }

    /// Adds the pod and the node of the endpoints of the first few Services.
    pub(super) fn name_endpoints(&mut self, names: &mut Names) {
        let mut named = BTreeSet::new();
        for row in &mut self.endpoints {
            if named.len() < MAX_NAMED_SERVICES {
                named.insert(row.service.clone());
            }
            if named.contains(&row.service) {
                let backend = names.backend(&row.service, row.address.ip()).unwrap_or_default();
                (row.pod, row.node) = (backend.pod, backend.node);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use terminal::Page;

    use super::*;

    fn answer(seconds: f64, frontends: &[(&str, serde_json::Value)]) -> Result<NodeTraffic, String> {
        let entry = |(service, recent): &(_, _)| json!({"service": service, "frontend": "", "total": {}, "recent": recent});
        let frontends = Vec::from_iter(frontends.iter().map(entry));
        let line =
            json!({"version": 1, "seconds": seconds, "frontends": frontends, "endpoints": [], "omitted": 0});
        Ok(serde_json::from_value(line).unwrap())
    }

    fn three_of_many() -> Table {
        let answers = [
            ("a", answer(10.0, &[("shop/web", json!({"forwarded": 30, "endpoint_refused": 10}))])),
            (
                "b",
                answer(
                    5.0,
                    &[
                        ("shop/web", json!({"no_local_endpoints": 5})),
                        ("\u{1b}[2J", json!({"forwarded": 500})),
                    ],
                ),
            ),
            ("c", Err("no answer".to_owned())),
        ];
        Table::new(Scope::default(), 5000, &answers.map(|(node, answer)| (node.to_owned(), answer)).into())
    }

    #[test]
    fn rates_are_summed_over_nodes_and_a_refusal_is_one_connection() {
        let outcomes = json!({"forwarded": 3.0, "no_local_endpoints": 1.0, "endpoint_refused": 1.0});
        let web = json!({"name": "shop/web", "connectionsPerSecond": 4.0, "failuresPerSecond": 2.0, "outcomes": outcomes});
        assert_eq!(json!(three_of_many().services[0]), web);
    }

    #[test]
    fn without_any_answer_it_does_not_say_that_there_are_no_connections() {
        let scope = Scope { service: Some("shop/web".to_owned()), ..Scope::default() };
        let table = Table::new(scope, 1, &[("a".to_owned(), Err("no answer".to_owned()))].into());
        let text = Page::of(|page| table.write(None, page)).to_plain();
        assert!(text.contains("No node gives its counts.") && !text.contains("CONN/S"), "{text}");
    }

    #[test]
    fn the_text_tells_of_a_sample_and_of_a_silent_node_and_escapes_names() {
        let text = Page::of(|page| three_of_many().write(None, page))
            .to_plain()
            .replace("\n ", "")
            .replace("  ", " ");
        for phrase in ["on 2 of 5000 nodes", "This is a sample", "On c, no answer", "\\u{1b}[2J"] {
            assert!(text.contains(phrase), "{phrase}: {text}");
        }
    }
}
