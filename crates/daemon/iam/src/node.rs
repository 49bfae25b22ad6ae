//! The Node that the agent runs on: its name, and its start-up taint.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use client::{Backoff, Client, Failure, Query};
use iam_config::CLUSTER_ROLE;
use serde::Deserialize;
use serde_json::json;

/// The part of a SelfSubjectReview that names the pod to which the token is bound.
#[derive(Deserialize)]
struct SelfSubjectReview {
    status: ReviewStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReviewStatus {
    user_info: UserInfo,
}

#[derive(Deserialize)]
struct UserInfo {
    extra: HashMap<String, Vec<String>>,
}

/// Finds the node's name in the agent's own pod. It retries for as long as requests fail.
pub async fn find_name(client: &Client, host_ips: &[IpAddr]) -> Option<String> {
    let search = || async {
        match name_by_token(client).await? {
            Some(name) => Ok(Some(name)),
            None => name_by_address(client, host_ips).await,
        }
    };
    retry("find this node's name", "list pods, or pass --node", search).await
}

/// A ServiceAccount token that is bound to a pod carries that pod's name and UID.
async fn name_by_token(client: &Client) -> Result<Option<String>, Failure> {
    let review = match client.review_self().await {
        // Servers before 1.28 have no SelfSubjectReview.
        Err(failure) if matches!(failure.code(), Some(403..=405)) => return Ok(None),
        result => SelfSubjectReview::deserialize(result?).ok(),
    };
    let extra = review.map(|review| review.status.user_info.extra).unwrap_or_default();
    let claim = |key| extra.get(&format!("authentication.kubernetes.io/{key}"))?.first();
    let Some((name, uid)) = claim("pod-name").zip(claim("pod-uid")) else { return Ok(None) };
    let mut node = None;
    let visit =
        |pod: api::Pod| node = node.take().or((pod.metadata.uid == *uid).then_some(pod.spec.node_name));
    client.list(&Query::named(name), visit).await?;
    Ok(node.filter(|name| !name.is_empty()))
}

/// The status of a host-network pod, such as the agent's, shows the node's address as the pod's IP.
async fn name_by_address(client: &Client, host_ips: &[IpAddr]) -> Result<Option<String>, Failure> {
    let mut nodes = BTreeSet::new();
    let is_candidate = |it: &IpAddr| !it.is_loopback() && (host_ips.is_empty() || host_ips.contains(it));
    for address in client::local_addresses().into_iter().filter(is_candidate) {
        let visit = |api::Pod { spec, status, .. }| {
            nodes.extend((spec.host_network && status.phase == "Running").then_some(spec.node_name));
        };
        client.list(&Query::with_field("status.podIP", &address.to_string()), visit).await?;
    }
    // Several names are no answer. An old node with this address may still be listed, and a guess might pick it.
    Ok(nodes.pop_first().filter(|_| nodes.is_empty()))
}

/// Removes every taint with this key from the node, and touches no other.
pub async fn remove_taint(client: &Client, node: &str, key: &str) {
    let attempt = || async {
        let mut taints = None;
        client.list_latest(&Query::named(node), |found: api::Node| taints = Some(found.spec.taints)).await?;
        let taints = taints.ok_or_else(|| Failure::Transport(format!("no Node is named {node}")))?;
        let mut patch = Vec::new();
        for (index, _) in taints.iter().enumerate().rev().filter(|(_, taint)| taint.key == key) {
            // The `test` fails the patch if the list has shifted since it was read.
            patch.push(json!({"op": "test", "path": format!("/spec/taints/{index}/key"), "value": key}));
            patch.push(json!({"op": "remove", "path": format!("/spec/taints/{index}")}));
        }
        if !patch.is_empty() {
            client.patch(&format!("/api/v1/nodes/{node}"), &patch.into()).await?;
            tracing::info!("Removed the taint {key}");
        }
        Ok(())
    };
    retry(&format!("remove the taint {key}"), "list and patch nodes", attempt).await;
}

/// Calls `attempt` until it succeeds, and logs each new error. After a 403 the log names `permissions` as the fix.
async fn retry<T, F>(action: &str, permissions: &str, attempt: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(8));
    let mut last_cause = String::new();
    loop {
        let failure = match attempt().await {
            Ok(value) => return value,
            Err(failure) => failure,
        };
        let cause = match failure.code() {
            Some(403) => format!("{failure}; let the ClusterRole {CLUSTER_ROLE} {permissions}"),
            _ => failure.to_string(),
        };
        if cause != last_cause {
            tracing::warn!("Cannot {action}, will try again: {cause}");
            last_cause = cause;
        }
        tokio::time::sleep(backoff.next().max(failure.retry_after())).await;
    }
}
