//! The credential cache, with one entry for each distinct AssumeRole request.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use iam_config::Lifetimes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::entry::Entry;
use super::issuer::{Issuer, Limits, Throttled};
use super::types::{Credentials, Request, StsError, StsResult, Urgency};
use crate::metrics::Metrics;
use crate::rate_limit::RateLimiter;

/// The interval and the burst at which one pod may create entries. Without this limit, a pod that keeps changing its
/// annotations could use up the node's rate of calls to STS.
const POD_RATE: (Duration, u32) = (Duration::from_secs(10), 5);
/// For how long an entry outlives its last pod, so that the next run of a Job finds it.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Cache<I> {
    issuer: Arc<Throttled<I>>,
    /// Each entry with the time at which a pod last needed it.
    entries: Mutex<HashMap<Request, (Arc<Entry>, Instant)>>,
    /// [`POD_RATE`], by pod UID.
    pod_rates: Mutex<HashMap<String, RateLimiter>>,
}

impl<I: Issuer> Cache<I> {
    pub fn new(issuer: I, limits: Limits, lifetimes: Lifetimes, metrics: Arc<Metrics>) -> Self {
        let issuer = Arc::new(Throttled::new(issuer, limits, lifetimes, metrics));
        Self { issuer, entries: Mutex::default(), pod_rates: Mutex::default() }
    }

    pub fn issuer(&self) -> &I {
        &self.issuer.issuer
    }

    /// Whether the request needs a new call, and that would queue for too long.
    pub fn is_busy(&self, request: &Request, urgency: Urgency) -> bool {
        !self.entries.lock().contains_key(request) && self.issuer.is_busy(urgency)
    }

    /// Credentials for the pod with this UID.
    pub async fn get(&self, request: &Request, uid: &str) -> StsResult<Arc<Credentials>> {
        let entry = self.entry(request, uid).ok_or_else(|| {
            StsError::unavailable("the pod's role or external ID changes too often; try again in 10s")
        })?;
        let Some(credentials) = entry.cached() else { return entry.fetch().await };
        self.issuer.metrics.observe_cache_hit(&request.role.arn);
        Ok(credentials)
    }

    /// Starts fetching credentials for these requests, each with its pod's UID, and evicts idle entries.
    pub fn prefetch<'a>(&self, needed: impl IntoIterator<Item = (Request, &'a str)>) {
        needed.into_iter().for_each(|(request, uid)| drop(self.entry(&request, uid)));
        self.evict_idle();
    }

    /// Drops the entries that no pod has needed lately, with their metrics.
    pub fn evict_idle(&self) {
        let mut entries = self.entries.lock();
        entries.retain(|_, (_, needed_at)| needed_at.elapsed() < IDLE_TIMEOUT);
        self.pod_rates.lock().retain(|_, rate| !rate.is_full());
        let roles: HashSet<_> = entries.keys().map(|request| request.role.arn.as_str()).collect();
        self.issuer.metrics.retain_roles(|role| roles.contains(role));
    }

    /// Finds or creates the entry. `None` if the pod has created too many lately.
    pub fn entry(&self, request: &Request, uid: &str) -> Option<Arc<Entry>> {
        let (mut entries, mut pod_rates) = (self.entries.lock(), self.pod_rates.lock());
        if let Some((entry, needed_at)) = entries.get_mut(request) {
            *needed_at = Instant::now();
            return Some(Arc::clone(entry));
        }
        pod_rates.entry(uid.to_owned()).or_insert_with(|| RateLimiter::new(POD_RATE)).try_take().then(|| {
            let entry = Arc::new(Entry::start(Arc::clone(&self.issuer), request.clone()));
            entries.insert(request.clone(), (Arc::clone(&entry), Instant::now()));
            entry
        })
    }
}
