//! The RBAC permissions that each daemon needs.

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::Component;

/// Some verbs on one resource, in every namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permission {
    /// The API group, which is empty for the core group.
    pub group: &'static str,
    /// The resource, in the plural.
    pub resource: &'static str,
    /// The name of the only object that is needed, if one is enough.
    pub name: Option<&'static str>,
    /// The verbs.
    pub verbs: &'static [&'static str],
    /// If the permission is optional, the feature that needs it.
    pub optional_for: Option<&'static str>,
}

/// What the IAM agent also needs with `--startup-taint`.
pub const STARTUP_TAINT_PERMISSION: Permission =
    Permission { verbs: &["list", "patch"], ..list_and_watch("", "nodes") };

/// What the IAM agent also needs with `--iam-server-namespace`.
pub const SERVER_LIST_PERMISSION: Permission =
    Permission { name: Some(iam_config::SERVER_NAME), ..list_and_watch("", "configmaps") };

/// What `nodegate iam-server` needs.
pub const IAM_SERVER_PERMISSIONS: &[Permission] = &[
    list_and_watch("", "pods"),
    list_and_watch("", "namespaces"),
    ACCOUNTS,
    API_SERVERS,
    Permission { verbs: &["list", "watch", "patch"], ..SERVER_LIST_PERMISSION },
];

const ACCOUNTS: Permission =
    Permission { optional_for: Some("roles on ServiceAccounts"), ..list_and_watch("", "serviceaccounts") };
const API_SERVERS: Permission =
    Permission { name: Some("kubernetes"), optional_for: Some("discovering other API servers"), ..SLICES };
const EVENTS: Permission = Permission {
    verbs: &["create"],
    optional_for: Some("recording Events"),
    ..list_and_watch("events.k8s.io", "events")
};
const SLICES: Permission = list_and_watch("discovery.k8s.io", "endpointslices");
const PROXY: &[Permission] = &[
    list_and_watch("", "services"),
    list_and_watch("", "nodes"),
    SLICES,
    Permission {
        optional_for: Some("dropping traffic to unallocated ClusterIPs"),
        ..list_and_watch("networking.k8s.io", "servicecidrs")
    },
    EVENTS,
];
const IAM: &[Permission] = &[
    list_and_watch("", "pods"),
    list_and_watch("", "namespaces"),
    ACCOUNTS,
    EVENTS,
    API_SERVERS,
    Permission {
        name: Some(iam_config::CILIUM_CONFIG),
        optional_for: Some("checking Cilium's host routing"),
        ..list_and_watch("", "configmaps")
    },
];

const fn list_and_watch(group: &'static str, resource: &'static str) -> Permission {
    Permission { group, resource, name: None, verbs: &["list", "watch"], optional_for: None }
}

impl Component {
    /// The permissions that it needs, apart from [`STARTUP_TAINT_PERMISSION`] and [`SERVER_LIST_PERMISSION`].
    pub fn permissions(self) -> &'static [Permission] {
        match self {
            Self::Proxy => PROXY,
            Self::Iam => IAM,
        }
    }

    /// The ClusterRole that grants those permissions. The proxy uses the one that Kubernetes ships.
    pub fn cluster_role(self) -> &'static str {
        match self {
            Self::Proxy => "system:node-proxier",
            Self::Iam => self.object_name(),
        }
    }
}

impl Permission {
    /// As a rule of a ClusterRole.
    pub fn rule(&self) -> PolicyRule {
        PolicyRule {
            api_groups: Some(vec![self.group.to_owned()]),
            resources: Some(vec![self.resource.to_owned()]),
            resource_names: self.name.map(|name| vec![name.to_owned()]),
            verbs: self.verbs.iter().map(ToString::to_string).collect(),
            non_resource_urls: None,
        }
    }
}
