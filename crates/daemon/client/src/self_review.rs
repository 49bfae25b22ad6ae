//! Asks the API server which user it authenticates this daemon as.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use crate::denials::is_node;
use crate::{Backoff, Client, Failure};

const ADMINISTRATOR_GROUPS: [&str; 2] = ["system:masters", "kubeadm:cluster-admins"];

#[derive(Default, Deserialize)]
struct SelfSubjectReview {
    status: ReviewStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReviewStatus {
    user_info: UserInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
    groups: Vec<String>,
}

impl Client {
    /// Creates a SelfSubjectReview, and returns the response. Servers before 1.28 do not have that API.
    pub async fn review_self(&self) -> Result<serde_json::Value, Failure> {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        self.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &review).await
    }

    /// Logs the authenticated user, if the server tells. Warns if that is an administrator or a kubelet.
    pub async fn log_identity(&self) {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
        let review = loop {
            match self.review_self().await {
                Ok(review) => break SelfSubjectReview::deserialize(review).unwrap_or_default(),
                Err(failure) if matches!(failure.code(), Some(400 | 403..=415)) => {
                    return tracing::info!(
                        "The API server does not say who we are, which is harmless: {failure}"
                    );
                }
                Err(failure) => tokio::time::sleep(backoff.next().max(failure.retry_after())).await,
            }
        };
        let UserInfo { username, groups } = review.status.user_info;
        tracing::info!(groups = groups.join(","), "Authenticated as {username}");
        let owner = match groups.iter().any(|group| ADMINISTRATOR_GROUPS.contains(&group.as_str())) {
            true => "an administrator's",
            false if is_node(&username) => "a kubelet's",
            false => return,
        };
        let role = self.0.options.cluster_role;
        tracing::warn!(
            "{username} is {owner} identity; give this daemon its own ServiceAccount, bound to {role}"
        );
    }
}
