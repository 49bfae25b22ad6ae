//! An agent's cache and its client of the servers, without a node, so that one process can stand for hundreds of agents.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use iam_config::{Lifetimes, RoleRequest};
use tokio::sync::watch;

use super::directory;
use super::servers::Servers;
use crate::credentials::{Cache, Issuer, Limits, Request, Urgency};
use crate::metrics::Metrics;
pub use crate::pod::PodRef;
use crate::source::Source;

/// One simulated agent. It needs a tokio runtime.
pub struct SimulatedAgent {
    cache: Cache<Source>,
}

impl SimulatedAgent {
    /// `entries` is the data of the servers' ConfigMap.
    pub fn new(node: &str, token_file: PathBuf, entries: &BTreeMap<String, String>) -> Self {
        let directory = directory::parse(entries);
        let source = Source::Servers(Servers::new(node, token_file, watch::channel(directory).1));
        let lifetimes = Lifetimes { session: Duration::ZERO, failure: Duration::ZERO };
        Self { cache: Cache::new(source, Limits::AGENT_WITH_SERVERS, lifetimes, Arc::new(Metrics::new())) }
    }

    /// Fetches ahead for these pods, each with its role's ARN, as an agent does every 10 s.
    pub fn prefetch(&self, pods: &[(PodRef, String)]) {
        self.cache.prefetch(pods.iter().map(|(pod, arn)| (request(pod, arn), pod.uid.as_str())));
    }

    /// Gets credentials for a pod that waits for them. The error is what the pod would be told.
    pub async fn ask(&self, pod: &PodRef, arn: &str) -> Result<(), String> {
        self.cache.get(&request(pod, arn), &pod.uid).await.map(drop).map_err(|error| error.explanation)
    }

    /// Like [`ask`](Self::ask), but with one call that bypasses the cache and its retries.
    pub async fn ask_server(&self, pod: &PodRef, arn: &str) -> Result<(), String> {
        let request = request(pod, arn);
        let result = self.cache.issuer().assume(&request, Duration::ZERO, Urgency::Awaited).await;
        result.map(drop).map_err(|error| error.explanation)
    }

    /// Whether the pod would be answered from the cache.
    pub fn has_credentials(&self, pod: &PodRef, arn: &str) -> bool {
        self.cache.entry(&request(pod, arn), &pod.uid).is_some_and(|entry| entry.cached().is_some())
    }
}

fn request(pod: &PodRef, arn: &str) -> Request {
    Request { role: RoleRequest { arn: arn.to_owned(), ..RoleRequest::default() }, pod: Some(pod.clone()) }
}
