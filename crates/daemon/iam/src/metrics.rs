//! kube2iam's metrics, and two that nodegate adds.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use http::{Method, StatusCode};
use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry};
use runtime::metrics::{register, register_info};

use crate::version::{BUILD_DATE, COMMIT, VERSION};

const KNOWN_METHODS: [&str; 7] = ["GET", "PUT", "HEAD", "POST", "DELETE", "OPTIONS", "PATCH"];

pub struct Metrics {
    pub registry: Registry,
    requests: HistogramVec,
    sts_calls: HistogramVec,
    cache_hits: IntCounterVec,
    /// The `code` labels that each role has in `sts_calls`, so that its series can be removed.
    codes_by_role: Mutex<HashMap<String, BTreeSet<String>>>,
    pub duplicates: IntCounter,
    pub duplicates_resolved: IntCounter,
    pub unknown_callers: IntCounter,
    pub health: IntGauge,
    pub repairs: IntCounter,
    pub denials: IntCounterVec,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let build = [("version", VERSION), ("build_date", BUILD_DATE), ("commit_hash", COMMIT)];
        register_info(&registry, "kube2iam_info", "The release of nodegate", &build);
        let histogram = |name: &str, help: &str, labels: &[&str]| {
            let buckets = (0..14).map(|power| f64::from(1 << power) / 1000.0).collect();
            register(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets), labels))
        };
        let counter = |name: &str, help: &str| register(&registry, IntCounter::new(name, help));
        let counters = |name: &str, help: &str, label| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), &[label]))
        };
        let health = IntGauge::new("kube2iam_healthcheck_status", "Whether the metadata service answers");
        let (request_labels, sts_labels) = (["code", "method", "handler"], ["code", "role_arn"]);
        Self {
            requests: histogram("kube2iam_http_request_duration_seconds", "Response time", &request_labels),
            sts_calls: histogram("kube2iam_iam_request_duration_seconds", "Time taken by STS", &sts_labels),
            cache_hits: counters("kube2iam_iam_cache_hits_total", "Credential cache hits", "role_arn"),
            codes_by_role: Mutex::default(),
            duplicates: counter("kube2iam_iam_k8s_dup_req_count", "Requests from a duplicate pod IP"),
            duplicates_resolved: counter(
                "kube2iam_iam_k8s_dup_req_success_count",
                "Requests from a duplicate pod IP that were traced to one pod",
            ),
            unknown_callers: counter(
                "kube2iam_iam_k8s_pod_not_in_pod_cache",
                "Requests that arrived before any pod had their address",
            ),
            health: register(&registry, health),
            repairs: counter("nodegate_iam_redirect_repairs_total", "Times that the redirect was repaired"),
            denials: counters("nodegate_iam_denials_total", "Requests that were refused", "reason"),
            registry,
        }
    }

    /// The metrics that a server has too.
    pub fn for_server() -> Self {
        let metrics = Self::new();
        let Self { duplicates, duplicates_resolved, unknown_callers, repairs, health, registry, .. } =
            &metrics;
        for counter in [duplicates, duplicates_resolved, unknown_callers, repairs] {
            drop(registry.unregister(Box::new(counter.clone())));
        }
        drop(registry.unregister(Box::new(health.clone())));
        metrics
    }

    pub fn observe_request(&self, status: StatusCode, method: &Method, handler: &str, took: Duration) {
        // A caller can invent methods, and each would otherwise create a series.
        let method = KNOWN_METHODS.into_iter().find(|known| *known == method).unwrap_or("OTHER");
        self.requests.with_label_values(&[status.as_str(), method, handler]).observe(took.as_secs_f64());
    }

    pub fn observe_sts_call(&self, role: &str, code: &str, took: Duration) {
        self.codes_by_role.lock().entry(role.to_owned()).or_default().insert(code.to_owned());
        self.sts_calls.with_label_values(&[code, role]).observe(took.as_secs_f64());
    }

    pub fn observe_cache_hit(&self, role: &str) {
        self.cache_hits.with_label_values(&[role]).inc();
    }

    /// Removes the series of roles that are no longer in use, because pods' authors choose these labels and could fill memory.
    pub fn retain_roles(&self, is_in_use: impl Fn(&str) -> bool) {
        for (role, codes) in self.codes_by_role.lock().extract_if(|role, _| !is_in_use(role)) {
            drop(self.cache_hits.remove_label_values(&[&role]));
            codes.iter().for_each(|code| drop(self.sts_calls.remove_label_values(&[code, &role])));
        }
    }
}
