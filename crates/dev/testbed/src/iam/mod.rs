//! What `nodegate iam` needs around it: STS, a metadata service, RBAC permissions, and Pod objects.
//!
//! Every program started here is given [`metadata_address`], so none falls back on EC2's real one.

mod agent;
mod aws;
mod servers;

use std::net::SocketAddr;

pub use agent::{Agent, grant};
pub use aws::{Aws, StsCall};
use serde_json::{Value, json};
pub use servers::ServerSetUp;

use crate::{Api, Family, Host, Object, ranges};

/// The prefix of every role ARN.
pub const BASE_ARN: &str = "arn:aws:iam::123456789012:role/";
/// The audience of a pod's token for the container-credentials protocol.
pub const POD_AUDIENCE: &str = "pods.eks.amazonaws.com";
/// The path that lists the caller's role. With the role's name added, it gives credentials.
pub const CREDENTIALS: &str = "/latest/meta-data/iam/security-credentials/";

/// Where the stand-in for the metadata service listens.
pub fn metadata_address(family: Family) -> SocketAddr {
    SocketAddr::new(ranges::EXTERNAL.nth(254)[family], 80)
}

/// Where pods ask by the container-credentials protocol, in place of the addresses that EKS uses.
pub fn container_credentials_address(family: Family) -> SocketAddr {
    SocketAddr::new(ranges::EXTERNAL.nth(253)[family], 80)
}

/// Creates a namespace that pods can be put in.
pub fn add_namespace(api: &Api, name: &str) {
    api.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount"}).named("default");
    let answer = api.request("POST", &format!("/api/v1/namespaces/{name}/serviceaccounts"), Some(&account));
    // If a controller manager runs, it may have created the ServiceAccount first.
    assert!(answer.as_ref().is_ok_and(|it| [201, 409].contains(&it.status)), "{answer:?}");
}

/// A Pod that is bound to `node`, and has no address yet.
pub fn pod_object(namespace: &str, name: &str, node: &str, role: Option<&str>) -> Value {
    let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": spec}).named(name).in_namespace(namespace);
    let annotations = role.map_or(json!({}), |role| json!({"iam.amazonaws.com/role": role}));
    pod.with(json!({"metadata": {"annotations": annotations}}))
}

/// The status patch with which a kubelet reports a Pod as running at the addresses of `host`.
pub fn running_at(host: &Host) -> Value {
    let ips = host.ips();
    json!({"status": {"phase": "Running", "podIP": ips.v4, "podIPs": [{"ip": ips.v4}, {"ip": ips.v6}]}})
}
