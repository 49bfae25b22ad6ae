//! The feature gates that have ever mattered to kube-proxy on Linux.

use crate::config::Config;
use crate::draft::Draft;
use crate::fields::Field;
use crate::report::excerpt;
use crate::{WarningKind, suggest};

const PREFER_SAME: &str = "PreferSameTrafficDistribution";
const EXTERNAL_IPS: &str = "AllowServiceExternalIPs";
const ALL_BETA: &str = "AllBeta";

/// The gates that nodegate follows, or that make no difference to it.
const EITHER_WAY: &[&str] = &[
    PREFER_SAME,
    EXTERNAL_IPS,
    ALL_BETA,
    "AllAlpha",
    "ContextualLogging",
    "KubeProxyIPVS",
    "LoggingAlphaOptions",
    "LoggingBetaOptions",
    "NFTablesNetlink",
];

/// The features that nodegate cannot turn off.
const ALWAYS_ON: &[&str] = &[
    "EndpointSlice",
    "EndpointSliceProxying",
    "EndpointSliceTerminatingCondition",
    "IPv6DualStack",
    "KubeProxyDrainingTerminatingNodes",
    "LoadBalancerIPMode",
    "MinimizeIPTablesRestore",
    "MultiCIDRServiceAllocator",
    "NFTablesProxyMode",
    "ProxyTerminatingEndpoints",
    "SCTPSupport",
    "ServiceInternalTrafficPolicy",
    "ServiceTrafficDistribution",
    "SupportIPVSProxyMode",
    "TopologyAwareHints",
];

/// The features that nodegate does not have.
const ALWAYS_OFF: &[&str] = &[
    "ComponentFlagz",
    "ComponentStatusz",
    "KubeProxyNFTablesLocalhostNodePorts",
    "ServiceTopology",
    "WatchListClient",
];

impl Config {
    /// The `PreferSameTrafficDistribution` gate: whether endpoints' hints for nodes are followed.
    /// The gate is beta, and on by default.
    pub fn prefer_same_traffic_distribution(&self) -> bool {
        let gates = &self.fields.feature_gates;
        gates.get(PREFER_SAME).or(gates.get(ALL_BETA)).copied().unwrap_or(true)
    }

    /// The `AllowServiceExternalIPs` gate: whether Services' `externalIPs` are served.
    /// The gate is deprecated rather than beta, so `AllBeta` does not affect it.
    pub fn allow_service_external_ips(&self) -> bool {
        self.fields.feature_gates.get(EXTERNAL_IPS).copied().unwrap_or(true)
    }
}

impl Draft {
    pub(crate) fn warn_about_gates(&mut self) {
        let known = [EITHER_WAY, ALWAYS_ON, ALWAYS_OFF].concat();
        for (name, enabled) in self.fields.feature_gates.clone() {
            let (fixed, state) = if enabled { (ALWAYS_OFF, "off") } else { (ALWAYS_ON, "on") };
            let (kind, finding) = if fixed.contains(&name.as_str()) {
                (WarningKind::Unhonoured, format!("nodegate cannot honour: that feature is always {state}"))
            } else if known.contains(&name.as_str()) {
                continue;
            } else {
                let meant =
                    suggest::closest(&name, known.iter().copied()).map(|it| format!("did you mean {it}?"));
                let advice = meant.as_deref().unwrap_or("it may belong to another component or release");
                let finding = format!("is not a gate that nodegate knows and is ignored; {advice}");
                (WarningKind::UnknownGate, finding)
            };
            let predicate = format!("has {}={enabled}, which {finding}", excerpt(&name));
            let origin = self.origin_of_item(Field::FeatureGates, &name);
            self.warn(kind, origin, Field::FeatureGates.path(), predicate);
        }
    }
}
