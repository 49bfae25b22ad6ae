//! The metrics that every daemon has.

use client::{Client, RequestCount, Statistics};
use prometheus::core::Collector;
use prometheus::{Counter, Gauge, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

use crate::server::{Response, respond};

/// Adds a metric to a registry, and returns it.
pub fn register<C: Collector + Clone + 'static>(registry: &Registry, collector: prometheus::Result<C>) -> C {
    let registered =
        collector.and_then(|collector| registry.register(Box::new(collector.clone())).map(|()| collector));
    registered.expect("metric names are fixed, valid and distinct")
}

/// Adds an info metric: a gauge that is always 1, with the information in its labels.
pub fn register_info(registry: &Registry, name: &str, help: &str, labels: &[(&str, &str)]) {
    let opts =
        labels.iter().fold(Opts::new(name, help), |opts, (label, value)| opts.const_label(*label, *value));
    register(registry, IntGauge::with_opts(opts)).set(1);
}

/// The response to `/metrics`: the daemon's own metrics, then those of its API client and of the process.
pub fn scrape(own: &Registry, client: &Client) -> Response {
    scrape_with(own, client, &[])
}

/// The same, followed by metrics that are text already.
pub fn scrape_with(own: &Registry, client: &Client, rendered: &[u8]) -> Response {
    let families = [own.gather(), client_metrics(&client.statistics()).gather(), process_metrics().gather()];
    let text = TextEncoder::new().encode_to_string(&families.concat()).unwrap_or_default();
    respond(
        http::StatusCode::OK,
        "text/plain; version=0.0.4; charset=utf-8",
        [text.as_bytes(), rendered].concat(),
    )
}

fn process_metrics() -> Registry {
    let registry = Registry::new();
    for (name, help, value) in crate::process::samples() {
        let opts = Opts::new(name, help).namespace("process");
        match name.ends_with("_total") {
            true => register(&registry, Counter::with_opts(opts)).inc_by(value),
            false => register(&registry, Gauge::with_opts(opts)).set(value),
        }
    }
    let dropped = IntCounter::new("nodegate_log_lines_dropped_total", "Log lines that were not read in time");
    register(&registry, dropped).inc_by(logging::dropped_lines());
    registry
}

fn client_metrics(client: &Statistics) -> Registry {
    let registry = Registry::new();
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    register_info(&registry, "nodegate_build_info", "The release of nodegate", &version);
    if let Some(server) = &client.server {
        register_info(&registry, "nodegate_api_server_info", "The API server in use", &[("server", server)]);
    }
    let failovers = IntCounter::new("nodegate_api_failovers_total", "Failovers to another API server");
    register(&registry, failovers).inc_by(client.failovers);
    let age = Gauge::new("nodegate_api_data_age_seconds", "For how long changes may have been missed");
    register(&registry, age).set(client.data_age.as_secs_f64());
    let requests = Opts::new("rest_client_requests_total", "Requests to API servers");
    let requests = register(&registry, IntCounterVec::new(requests, &["code", "host", "method"]));
    for (RequestCount { code, host, method }, count) in &client.requests {
        let code = code.map_or("<error>".to_owned(), |code| code.to_string());
        requests.with_label_values(&[&code, host, method]).inc_by(*count);
    }
    registry
}
