//! Credentials for roles: fetched once for all who want the same, and kept fresh while any pod does.

mod grant;
mod http;
mod slot;
mod sts;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

pub use grant::{Assumption, Grant, Refusal, RefusalKind};
use iam_config::Lifetimes;
use parking_lot::Mutex;
use slot::Slot;
pub use sts::Sts;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::limit::Allowance;
use crate::metrics::Metrics;

/// The spacing and burst of the node's calls. An account has about 600 a second in each region.
const NODE_CALLS: (Duration, u32) = (Duration::from_millis(50), 256);
/// Each call takes about 50 KiB while it lasts.
const MAX_CALLS_AT_ONCE: usize = 64;
/// The spacing and burst of new assumptions for one pod, which could otherwise spend that by rewriting its annotations.
const POD_CHANGES: (Duration, u32) = (Duration::from_secs(10), 5);
/// For how long credentials outlive their last pod, for the next run of a Job.
const LINGER: Duration = Duration::from_secs(120);

/// What turns an assumption into credentials.
pub trait Issuer: Send + Sync + 'static {
    fn assume(
        &self,
        assumption: &Assumption,
        lifetime: Duration,
    ) -> impl Future<Output = Result<Grant, Refusal>> + Send;
}

/// An issuer whose calls are paced and counted.
pub struct Source<I> {
    issuer: I,
    lifetimes: Lifetimes,
    calls: Mutex<Allowance>,
    in_flight: Semaphore,
    metrics: Arc<Metrics>,
}

impl<I: Issuer> Source<I> {
    async fn call(&self, assumption: &Assumption) -> Result<Grant, Refusal> {
        let turn = self.calls.lock().reserve();
        if !turn.is_zero() {
            sleep(turn).await;
        }
        let place = self.in_flight.acquire().await;
        let started = Instant::now();
        // The SDK's future is large, and each idle slot would otherwise hold room for one.
        let outcome = Box::pin(self.issuer.assume(assumption, self.lifetimes.session)).await;
        let code = outcome.as_ref().map_or_else(|refusal| refusal.code.as_str(), |_| "Success");
        self.metrics.note_sts_call(&assumption.arn, code, started.elapsed());
        drop(place);
        // Connections' buffers would otherwise take over the pages that a burst of calls has used, and keep them.
        if self.in_flight.available_permits() == MAX_CALLS_AT_ONCE {
            runtime::trim_heap();
        }
        outcome
    }
}

pub struct Cache<I> {
    source: Arc<Source<I>>,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// Each with the time that it was last wanted.
    slots: HashMap<Assumption, (Arc<Slot>, Instant)>,
    /// By UID.
    pod_changes: HashMap<String, Allowance>,
}

impl<I: Issuer> Cache<I> {
    pub fn new(issuer: I, lifetimes: Lifetimes, metrics: Arc<Metrics>) -> Self {
        let calls = Mutex::new(Allowance::new(NODE_CALLS.0, NODE_CALLS.1));
        let source =
            Source { issuer, lifetimes, calls, in_flight: Semaphore::new(MAX_CALLS_AT_ONCE), metrics };
        Self { source: Arc::new(source), contents: Mutex::default() }
    }

    /// Credentials for the pod with this UID.
    pub async fn get(&self, assumption: &Assumption, uid: &str) -> Result<Arc<Grant>, Refusal> {
        let slot = self.slot(assumption, uid).ok_or_else(|| {
            Refusal::unavailable("the pod's role or external ID changes too often; try again in 10s")
        })?;
        match slot.at_hand() {
            Some(grant) => {
                self.source.metrics.note_cache_hit(&assumption.arn);
                Ok(grant)
            }
            None => slot.fetch().await,
        }
    }

    /// Starts fetching what these pods will ask for, and drops what none has wanted for a while.
    pub fn keep<'a>(&self, wanted: impl IntoIterator<Item = (Assumption, &'a str)>) {
        wanted.into_iter().for_each(|(assumption, uid)| drop(self.slot(&assumption, uid)));
        let contents = &mut *self.contents.lock();
        contents.slots.retain(|_, (_, wanted_at)| wanted_at.elapsed() < LINGER);
        contents.pod_changes.retain(|_, allowance| !allowance.is_unused());
        let roles: HashSet<_> = contents.slots.keys().map(|assumption| assumption.arn.as_str()).collect();
        self.source.metrics.retain_roles(|role| roles.contains(role));
    }

    fn slot(&self, assumption: &Assumption, uid: &str) -> Option<Arc<Slot>> {
        let contents = &mut *self.contents.lock();
        if let Some((slot, wanted_at)) = contents.slots.get_mut(assumption) {
            *wanted_at = Instant::now();
            return Some(Arc::clone(slot));
        }
        let changes = contents.pod_changes.entry(uid.to_owned());
        changes.or_insert_with(|| Allowance::new(POD_CHANGES.0, POD_CHANGES.1)).try_take().then(|| {
            let slot = Arc::new(Slot::open(Arc::clone(&self.source), assumption.clone()));
            contents.slots.insert(assumption.clone(), (Arc::clone(&slot), Instant::now()));
            slot
        })
    }
}
