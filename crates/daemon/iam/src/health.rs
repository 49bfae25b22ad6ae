//! The state behind `/readyz` and `/healthz`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntGauge;
use tokio::sync::watch;

use crate::metadata::{Upstream, UpstreamError};

const POLL_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A condition of readiness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// The nftables rules are installed.
    Redirect,
    /// The policy routing rules are installed.
    RoutingRules,
    /// Pods, namespaces and ServiceAccounts have been listed.
    Pods,
    /// Every pod's requests reach the agent, and none can reach the metadata service.
    Coverage,
    /// Namespace restrictions take no role from a pod that was already running.
    Roles,
    /// No pod that is exempt from IMDSv2 relies on that exemption.
    Tokens,
    /// STS has accepted the node's credentials at least once, or a server the agent's token.
    Sts,
    /// The keys that sign ServiceAccount tokens are known.
    SigningKeys,
    /// The server has told agents of its address and certificates.
    Published,
}

/// The conditions that are not met, each with the reason. A daemon is ready when there is none.
pub struct Readiness(watch::Sender<BTreeMap<Condition, String>>);

impl Readiness {
    /// These conditions start as not met, each for its reason.
    pub fn new<'a>(unmet: impl IntoIterator<Item = (Condition, &'a str)>) -> Self {
        let unmet = unmet.into_iter().map(|(condition, problem)| (condition, problem.to_owned()));
        Self(watch::Sender::new(unmet.collect()))
    }

    /// Records why a condition is not met, or with `None` that it is. A problem is logged when it changes.
    pub fn report(&self, condition: Condition, problem: Option<String>) {
        let has_changed = self.0.send_if_modified(|unmet| match &problem {
            Some(problem) => unmet.insert(condition, problem.clone()).as_ref() != Some(problem),
            None => unmet.remove(&condition).is_some(),
        });
        if let Some(problem) = problem.filter(|_| has_changed) {
            tracing::error!("Not ready: {problem}");
        }
    }

    pub fn problems(&self) -> Vec<String> {
        self.0.borrow().values().cloned().collect()
    }

    /// Waits until every condition is met.
    pub async fn ready(&self) {
        drop(self.0.subscribe().wait_for(BTreeMap::is_empty).await);
    }
}

/// The latest result of asking the metadata service for the instance ID, which is kube2iam's health check.
pub struct Liveness(watch::Receiver<Result<String, UpstreamError>>);

impl Liveness {
    /// Asks once, and then goes on polling in the background.
    pub async fn start(upstream: Arc<Upstream>, gauge: IntGauge) -> Self {
        let (sender, receiver) = watch::channel(poll(&upstream, &gauge, None).await);
        tokio::spawn(async move {
            loop {
                let last_error = sender.borrow().clone().err();
                tokio::time::sleep(if last_error.is_none() { POLL_INTERVAL } else { RETRY_INTERVAL }).await;
                drop(sender.send_replace(poll(&upstream, &gauge, last_error).await));
            }
        });
        Self(receiver)
    }

    pub fn instance_id(&self) -> Result<String, UpstreamError> {
        self.0.borrow().clone()
    }
}

/// Fetches the instance ID, and sets `gauge` to whether that succeeded. Warns of a failure unless it repeats `last`.
async fn poll(
    upstream: &Upstream,
    gauge: &IntGauge,
    last: Option<UpstreamError>,
) -> Result<String, UpstreamError> {
    let result = upstream.text("meta-data/instance-id").await;
    gauge.set(result.is_ok().into());
    if let Some(error) = result.as_ref().err().filter(|error| last.as_ref() != Some(error)) {
        tracing::warn!("Unhealthy: {error}");
    }
    result
}
