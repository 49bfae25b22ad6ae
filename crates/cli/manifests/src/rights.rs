//! What each daemon asks of the API.

use serde_json::{Value, json};

use crate::Component;

/// Some verbs on one resource, in every namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Right {
    /// The API group, which is empty for the core.
    pub group: &'static str,
    /// The resource, in the plural.
    pub resource: &'static str,
    /// The one object that is enough, if there is one.
    pub name: Option<&'static str>,
    /// The verbs.
    pub verbs: &'static [&'static str],
    /// What is lost without it, if the daemon can do without.
    pub optional_for: Option<&'static str>,
}

/// What the IAM agent also needs with `--startup-taint`.
pub const STARTUP_TAINT_RIGHT: Right = Right { verbs: &["list", "patch"], ..follow("", "nodes") };

const EVENTS: Right =
    Right { verbs: &["create"], optional_for: Some("recording Events"), ..follow("events.k8s.io", "events") };
const SLICES: Right = follow("discovery.k8s.io", "endpointslices");
const PROXY: &[Right] = &[
    follow("", "services"),
    follow("", "nodes"),
    SLICES,
    Right {
        optional_for: Some("dropping traffic to unallocated ClusterIPs"),
        ..follow("networking.k8s.io", "servicecidrs")
    },
    EVENTS,
];
const IAM: &[Right] = &[
    follow("", "pods"),
    follow("", "namespaces"),
    EVENTS,
    Right { name: Some("kubernetes"), optional_for: Some("discovering other API servers"), ..SLICES },
    Right {
        name: Some(iam::CILIUM_CONFIG),
        optional_for: Some("checking Cilium's host routing"),
        ..follow("", "configmaps")
    },
];

const fn follow(group: &'static str, resource: &'static str) -> Right {
    Right { group, resource, name: None, verbs: &["list", "watch"], optional_for: None }
}

impl Component {
    /// What it asks of the API, apart from [`STARTUP_TAINT_RIGHT`].
    pub fn rights(self) -> &'static [Right] {
        match self {
            Self::Proxy => PROXY,
            Self::Iam => IAM,
        }
    }

    /// The ClusterRole that grants them. The proxy's is Kubernetes' own.
    pub fn cluster_role(self) -> &'static str {
        match self {
            Self::Proxy => "system:node-proxier",
            Self::Iam => self.object_name(),
        }
    }
}

impl Right {
    /// As a rule of a ClusterRole.
    pub fn rule(&self) -> Value {
        let mut rule = json!({"apiGroups": [self.group], "resources": [self.resource], "verbs": self.verbs});
        if let Some(name) = self.name {
            rule["resourceNames"] = json!([name]);
        }
        rule
    }
}
