//! The feature gates that have ever mattered to kube-proxy on Linux.

use crate::collections::Gates;
use crate::draft::Draft;
use crate::fields::Field;
use crate::report::excerpt;
use crate::{WarningKind, suggest};

const PREFER_SAME: &str = "PreferSameTrafficDistribution";
const EXTERNAL_IPS: &str = "AllowServiceExternalIPs";
const ALL_BETA: &str = "AllBeta";

/// Followed, or harmless whichever way they are set.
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

const ALWAYS_OFF: &[&str] = &[
    "ComponentFlagz",
    "ComponentStatusz",
    "KubeProxyNFTablesLocalhostNodePorts",
    "ServiceTopology",
    "WatchListClient",
];

/// The gate is beta, and on by default.
pub(crate) fn prefer_same_traffic_distribution(gates: &Gates) -> bool {
    gates.get(PREFER_SAME).or(gates.get(ALL_BETA)).copied().unwrap_or(true)
}

/// The gate is deprecated rather than beta, so `AllBeta` does not reach it.
pub(crate) fn allow_service_external_ips(gates: &Gates) -> bool {
    gates.get(EXTERNAL_IPS).copied().unwrap_or(true)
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
                let advice = suggest::closest(&name, known.iter().copied()).map_or_else(
                    || "it may belong to another component or release".to_owned(),
                    |gate| format!("did you mean {gate}?"),
                );
                (
                    WarningKind::UnknownGate,
                    format!("is not a gate that nodegate knows and is ignored; {advice}"),
                )
            };
            let predicate = format!("has {}={enabled}, which {finding}", excerpt(&name));
            self.warn(
                kind,
                self.origin_of_item(Field::FeatureGates, &name),
                Field::FeatureGates.path(),
                predicate,
            );
        }
    }
}
