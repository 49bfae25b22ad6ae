//! What `/healthz` and `/readyz` report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::metadata::Upstream;
use crate::metrics::Metrics;

const POLL_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Something that must hold before pods are sent to this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Redirect,
    Lock,
    Pods,
    Coverage,
    Roles,
    Tokens,
    Sts,
}

pub struct Health {
    unmet: watch::Sender<BTreeMap<Condition, String>>,
    /// The metadata service's last answer.
    instance_id: Mutex<Result<String, String>>,
}

impl Health {
    pub fn new() -> Self {
        let unmet = [
            (Condition::Pods, "pods and namespaces have not been listed yet"),
            (Condition::Coverage, "the pods' interfaces have not been checked yet"),
            (Condition::Roles, "the pods' roles have not been checked yet"),
            (Condition::Sts, "STS has not answered yet"),
        ];
        let unmet = unmet.map(|(condition, problem)| (condition, problem.to_owned()));
        Self {
            unmet: watch::Sender::new(unmet.into()),
            instance_id: Mutex::new(Err("not asked yet".to_owned())),
        }
    }

    /// Notes why a condition is unmet, or that it is met. Returns whether that is news.
    pub fn set(&self, condition: Condition, problem: Option<String>) -> bool {
        self.unmet.send_if_modified(|unmet| match problem {
            Some(problem) => unmet.insert(condition, problem.clone()) != Some(problem),
            None => unmet.remove(&condition).is_some(),
        })
    }

    /// Likewise, and logs a new problem.
    pub fn report(&self, condition: Condition, problem: Option<String>) {
        if let (true, Some(problem)) = (self.set(condition, problem.clone()), problem) {
            tracing::error!("Not ready: {problem}");
        }
    }

    pub fn problems(&self) -> Vec<String> {
        self.unmet.borrow().values().cloned().collect()
    }

    pub async fn ready(&self) {
        drop(self.unmet.subscribe().wait_for(BTreeMap::is_empty).await);
    }

    pub fn instance_id(&self) -> Result<String, String> {
        self.instance_id.lock().clone()
    }

    /// Asks the metadata service for the instance's ID once.
    pub async fn poll(&self, upstream: &Upstream, metrics: &Metrics) {
        let outcome = upstream.text("meta-data/instance-id").await;
        metrics.health.set(outcome.is_ok().into());
        let last = std::mem::replace(&mut *self.instance_id.lock(), outcome.clone());
        if let (true, Err(cause)) = (last != outcome, outcome) {
            tracing::warn!("Unhealthy: {cause}");
        }
    }

    pub async fn keep_polling(self: Arc<Self>, upstream: Arc<Upstream>, metrics: Arc<Metrics>) {
        loop {
            tokio::time::sleep(if self.instance_id().is_ok() { POLL_INTERVAL } else { RETRY_INTERVAL }).await;
            self.poll(&upstream, &metrics).await;
        }
    }
}
