//! The Node that the daemon runs on: its name, and its start-up taint.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use client::{Backoff, Client, Failure, Query};
use serde_json::json;

use crate::{CLUSTER_ROLE, Error};

/// Finds the node's name in the daemon's own pod, waiting for as long as the API cannot say.
pub async fn find_name(client: &Client, host_ips: &[IpAddr]) -> Result<String, Error> {
    let search = || async {
        match by_token(client).await? {
            Some(name) => Ok(Some(name)),
            None => by_address(client, host_ips).await,
        }
    };
    let found = persist("find this node's name", "list pods, or pass --node", search).await;
    found.ok_or_else(|| {
        Error::Discovery(
            "cannot tell which node this is: the identity is not a pod's, and no host-network pod has this \
             machine's address; pass --node, in a pod from spec.nodeName"
                .to_owned(),
        )
    })
}

/// A pod's token names the pod.
async fn by_token(client: &Client) -> Result<Option<String>, Failure> {
    let answer = match client.review_self().await {
        // Servers before 1.28 cannot say.
        Err(failure) if matches!(failure.code(), Some(403..=405)) => return Ok(None),
        outcome => outcome?,
    };
    let extra = |key| {
        answer["status"]["userInfo"]["extra"][format!("authentication.kubernetes.io/{key}")][0].as_str()
    };
    let Some((name, uid)) = extra("pod-name").zip(extra("pod-uid")) else { return Ok(None) };
    let mut node = None;
    let note = |pod: api::Pod| node = node.take().or((pod.metadata.uid == uid).then_some(pod.spec.node_name));
    client.list(&Query::named(name), note).await?;
    Ok(node.filter(|name| !name.is_empty()))
}

/// A pod on the host's network, as ours is, shows the node's address as its own.
async fn by_address(client: &Client, host_ips: &[IpAddr]) -> Result<Option<String>, Failure> {
    let mut nodes = BTreeSet::new();
    let local = client::local_addresses();
    let is_candidate = |it: &&IpAddr| !it.is_loopback() && (host_ips.is_empty() || host_ips.contains(it));
    for address in local.iter().filter(is_candidate) {
        let note = |pod: api::Pod| {
            nodes.extend(
                (pod.spec.host_network && pod.status.phase == "Running").then_some(pod.spec.node_name),
            );
        };
        client.list(&Query::with_field("status.podIP", &address.to_string()), note).await?;
    }
    // A node that had this address before may still be listed, and a guess would serve its pods.
    Ok(nodes.pop_first().filter(|_| nodes.is_empty()))
}

/// Removes every taint with this key, and touches no other.
pub async fn lift_taint(client: &Client, node: &str, key: &str) {
    let attempt = || async {
        let mut taints = None;
        client.list_latest(&Query::named(node), |found: api::Node| taints = Some(found.spec.taints)).await?;
        let taints = taints.ok_or_else(|| Failure::Transport(format!("no Node is named {node}")))?;
        let places = taints.iter().enumerate().rev().filter(|(_, taint)| taint.key == key);
        // Each removal first checks that the list has not shifted since it was read.
        let steps: Vec<_> = (places.map(|(index, _)| format!("/spec/taints/{index}")))
            .flat_map(|at| {
                [
                    json!({"op": "test", "path": format!("{at}/key"), "value": key}),
                    json!({"op": "remove", "path": at}),
                ]
            })
            .collect();
        if !steps.is_empty() {
            client.patch(&format!("/api/v1/nodes/{node}"), &steps.into()).await?;
            tracing::info!("Lifted the taint {key}");
        }
        Ok(())
    };
    persist(&format!("lift the taint {key}"), "list and patch nodes", attempt).await;
}

/// Tries until it works, and logs each new cause of failure.
async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    action: &str,
    rights: &str,
    attempt: impl Fn() -> F,
) -> T {
    let (mut backoff, mut last_cause) =
        (Backoff::new(Duration::from_millis(200), Duration::from_secs(8)), None);
    loop {
        let failure = match attempt().await {
            Ok(value) => return value,
            Err(failure) => failure,
        };
        let mut cause = failure.to_string();
        if failure.code() == Some(403) {
            cause += &format!("; let the ClusterRole {CLUSTER_ROLE} {rights}");
        }
        if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!("Cannot {action}, will try again: {cause}");
        }
        tokio::time::sleep(backoff.next().max(failure.retry_after())).await;
    }
}
