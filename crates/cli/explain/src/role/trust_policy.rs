//! The trust policy that a role needs.

use iam_config::RoleRequest;
use serde_json::{Map, Value, json};

/// The tags that all pods of a workload share.
const STABLE_TAGS: [&str; 4] =
    ["eks-cluster-arn", "eks-cluster-name", "kubernetes-namespace", "kubernetes-service-account"];

/// Lets `principal` make this call. The conditions hold for every pod of the same ServiceAccount.
pub fn trust_policy(principal: &str, request: &RoleRequest) -> Value {
    let tags = request.tags.iter().filter(|(key, _)| STABLE_TAGS.contains(&&**key));
    let tags = tags.map(|(key, value)| (format!("aws:RequestTag/{key}"), json!(value)));
    let external_id = request.external_id.as_ref().map(|id| ("sts:ExternalId".to_owned(), json!(id)));
    let conditions = Map::from_iter(external_id.into_iter().chain(tags));
    let allow = |action: Value| json!({"Effect": "Allow", "Principal": {"AWS": principal}, "Action": action});
    let mut statements = vec![allow("sts:AssumeRole".into())];
    if !conditions.is_empty() {
        statements[0]["Condition"] = json!({"StringEquals": conditions});
    }
    // These grant nothing by themselves, and AWS checks them without some of the keys that the conditions name.
    let extras = [
        (!request.tags.is_empty(), "sts:TagSession"),
        (request.source_identity.is_some(), "sts:SetSourceIdentity"),
    ];
    let extras =
        Vec::from_iter(extras.into_iter().filter(|(is_needed, _)| *is_needed).map(|(_, action)| action));
    statements.extend((!extras.is_empty()).then(|| allow(json!(extras))));
    json!({"Version": "2012-10-17", "Statement": statements})
}
