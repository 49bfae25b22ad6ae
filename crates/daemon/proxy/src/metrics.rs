//! The proxy's metrics: kube-proxy's, with its names, labels and buckets, and nodegate's own under `nodegate_`.

use std::time::Duration;

use jiff::Timestamp;
use netfilter::Family;
use prometheus::{
    Gauge, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry,
};

use runtime::metrics::{register, register_info};

/// The release of kube-proxy whose behaviour nodegate matches.
pub const KUBE_PROXY_VERSION: &str = "v1.34.3";

/// Counts of Service ports with a Local policy and no local endpoint, indexed by family (IPv4, IPv6) and then by
/// traffic policy (internal, external).
pub type Unserved = [[i64; 2]; 2];

const FAMILY: &[&str] = &["ip_family"];

pub struct Metrics {
    pub registry: Registry,
    families: Vec<Family>,
    /// All syncs, full ones and partial ones.
    durations: [HistogramVec; 3],
    programming: HistogramVec,
    last_sync: GaugeVec,
    last_queued: GaugeVec,
    no_local_endpoints: IntGaugeVec,
    sync_failures: Vec<IntCounterVec>,
    cleanup_failures: IntCounterVec,
    conntrack_duration: HistogramVec,
    conntrack_deleted: IntCounterVec,
    longest_transaction: Gauge,
    pub services: Changes,
    pub endpoints: Changes,
    pub healthz: IntCounterVec,
    pub livez: IntCounterVec,
    pub repairs: IntCounter,
    pub comparisons: IntCounter,
    pub unanswered_deleted: IntCounter,
    pub endpoint_health: EndpointHealth,
    pub set_aside: IntGauge,
    pub rival: IntGauge,
    pub config_pending: IntGauge,
    pub config_invalid: IntGauge,
}

pub struct EndpointHealth {
    pub unanswered: IntCounter,
    pub refused: IntCounter,
    pub suspect: IntGauge,
    pub ejected: IntGauge,
}

/// Changes to one kind of object.
pub struct Changes {
    pending: IntGauge,
    total: IntCounter,
}

impl Changes {
    pub fn note(&self, count: usize) {
        self.pending.add(count as i64);
        self.total.inc_by(count as u64);
    }
}

impl Metrics {
    pub fn new(families: &[Family], mode: proxy_config::Mode) -> Self {
        let registry = &Registry::new();
        let version = KUBE_PROXY_VERSION;
        let release = [
            ("git_version", version),
            ("major", "1"),
            ("minor", version.split('.').nth(1).unwrap_or_default()),
        ];
        let help = "The release of kube-proxy that this stands in for";
        register_info(registry, "kubernetes_build_info", help, &release);
        let upstream = |name: &str, help: &str| Opts::new(format!("kubeproxy_{name}"), help);
        let rules = |name: &str, help: &str| upstream(&format!("sync_proxy_rules_{name}"), help);
        let histogram = |name: &str, help: &str, buckets: Vec<f64>| {
            let opts = HistogramOpts::from(upstream(name, help)).buckets(buckets);
            register(registry, HistogramVec::new(opts, FAMILY))
        };
        let duration = |name: &str, help| {
            histogram(name, help, (0..15).map(|power| 0.001 * f64::from(1 << power)).collect())
        };
        let counters = |opts, labels| register(registry, IntCounterVec::new(opts, labels));
        let counter = |opts| register(registry, IntCounter::with_opts(opts));
        let gauge = |opts| register(registry, IntGauge::with_opts(opts));
        let timestamp = |name, help| register(registry, GaugeVec::new(rules(name, help), FAMILY));
        let changes = |kind: &str| Changes {
            pending: gauge(rules(&format!("{kind}_changes_pending"), "Changes not yet applied")),
            total: counter(rules(&format!("{kind}_changes_total"), "Changes received")),
        };
        let no_local_endpoints =
            rules("no_local_endpoints_total", "Service ports with a Local policy and no local endpoint");
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30)).map(f64::from);
        // Also export the failure counter of kube-proxy's iptables mode when that is configured, so that existing
        // alerts keep working.
        let failures = ["nftables_sync", "iptables_restore"]
            .into_iter()
            .take(if mode == proxy_config::Mode::Nftables { 1 } else { 2 });
        let help = "TCP connections that an endpoint did not answer or refused";
        let endpoint_failures = counters(Opts::new("nodegate_endpoint_failures_total", help), &["outcome"]);
        Self {
            families: families.into(),
            durations: [
                duration("sync_proxy_rules_duration_seconds", "Time that a sync took"),
                duration(
                    "sync_full_proxy_rules_duration_seconds",
                    "Time that a comparison of all rules took",
                ),
                duration("sync_partial_proxy_rules_duration_seconds", "Time that applying changes took"),
            ],
            programming: histogram(
                "network_programming_duration_seconds",
                "Time from a change of a pod or Service until the rules had it",
                [0.0, 0.25, 0.5].into_iter().chain(seconds).collect(),
            ),
            last_sync: timestamp("last_timestamp_seconds", "When a sync last succeeded"),
            last_queued: timestamp("last_queued_timestamp_seconds", "When a sync was last needed"),
            no_local_endpoints: register(
                registry,
                IntGaugeVec::new(no_local_endpoints, &["ip_family", "traffic_policy"]),
            ),
            sync_failures: failures
                .map(|name| counters(rules(&format!("{name}_failures_total"), "Syncs that failed"), FAMILY))
                .collect(),
            cleanup_failures: counters(
                rules("nftables_cleanup_failures_total", "Removals of old rules that failed"),
                FAMILY,
            ),
            conntrack_duration: duration(
                "conntrack_reconciler_sync_duration_seconds",
                "Time that removing stale UDP flows took",
            ),
            conntrack_deleted: counters(
                upstream("conntrack_reconciler_deleted_entries_total", "Stale UDP flows removed"),
                FAMILY,
            ),
            longest_transaction: register(
                registry,
                Gauge::new("nodegate_longest_transaction_seconds", "The longest nftables transaction so far"),
            ),
            services: changes("service"),
            endpoints: changes("endpoint"),
            healthz: counters(upstream("proxy_healthz_total", "Answers of /healthz"), &["code"]),
            livez: counters(upstream("proxy_livez_total", "Answers of /livez"), &["code"]),
            repairs: counter(Opts::new(
                "nodegate_repairs_total",
                "Times that rules changed by others were repaired",
            )),
            comparisons: counter(Opts::new(
                "nodegate_table_comparisons_total",
                "Times that all rules were read again in the background",
            )),
            unanswered_deleted: counter(Opts::new(
                "nodegate_unanswered_connections_deleted_total",
                "Conntrack entries of unanswered TCP and SCTP connections that were removed, so that they try afresh",
            )),
            endpoint_health: EndpointHealth {
                unanswered: endpoint_failures.with_label_values(&["unanswered"]),
                refused: endpoint_failures.with_label_values(&["refused"]),
                suspect: gauge(Opts::new(
                    "nodegate_suspect_endpoints",
                    "Endpoints that fail clients and the node's probe",
                )),
                ejected: gauge(Opts::new(
                    "nodegate_ejected_endpoints",
                    "Endpoints that some or all clients avoid",
                )),
            },
            set_aside: gauge(Opts::new(
                "nodegate_services_set_aside",
                "Services whose rules the kernel refuses",
            )),
            rival: gauge(Opts::new(
                "nodegate_rival_proxy",
                "1 while another proxy seems to run on this node",
            )),
            config_pending: gauge(Opts::new(
                "nodegate_config_pending_restart",
                "1 if the configuration file has changes that wait for a restart",
            )),
            config_invalid: gauge(Opts::new(
                "nodegate_config_invalid",
                "1 if the configuration file has become invalid",
            )),
            registry: registry.clone(),
        }
    }

    /// One sync covers both families, so each gets the same figures.
    fn labels(&self) -> impl Iterator<Item = [&'static str; 1]> {
        self.families.iter().map(|family| [family.label()])
    }

    pub fn note_queued(&self) {
        let now = Timestamp::now().as_duration().as_secs_f64();
        self.labels().for_each(|family| self.last_queued.with_label_values(&family).set(now));
    }

    pub fn note_sync(
        &self,
        is_full: bool,
        duration: Duration,
        longest_transaction: Duration,
        unserved: Unserved,
        triggers: impl Iterator<Item = (Timestamp, bool)>,
    ) {
        let now = Timestamp::now();
        for family in &self.families {
            let labels = [family.label()];
            for histogram in [&self.durations[0], &self.durations[if is_full { 1 } else { 2 }]] {
                histogram.with_label_values(&labels).observe(duration.as_secs_f64());
            }
            self.last_sync.with_label_values(&labels).set(now.as_duration().as_secs_f64());
            for (policy, count) in ["internal", "external"].into_iter().zip(unserved[family.choose(0, 1)]) {
                self.no_local_endpoints.with_label_values(&[labels[0], policy]).set(count);
            }
        }
        for (trigger, is_ipv6) in triggers {
            let family = if is_ipv6 { Family::Ipv6 } else { Family::Ipv4 };
            self.programming
                .with_label_values(&[family.label()])
                .observe(now.duration_since(trigger).as_secs_f64());
        }
        self.longest_transaction.set(self.longest_transaction.get().max(longest_transaction.as_secs_f64()));
        self.services.pending.set(0);
        self.endpoints.pending.set(0);
    }

    pub fn note_sync_failure(&self) {
        for family in self.labels() {
            self.sync_failures.iter().for_each(|counter| counter.with_label_values(&family).inc());
        }
    }

    pub fn note_cleanup_failure(&self, family: Family) {
        self.cleanup_failures.with_label_values(&[family.label()]).inc();
    }

    pub fn note_conntrack_cleanup(&self, family: Family, deleted: u64, duration: Duration) {
        self.conntrack_deleted.with_label_values(&[family.label()]).inc_by(deleted);
        self.conntrack_duration.with_label_values(&[family.label()]).observe(duration.as_secs_f64());
    }
}
