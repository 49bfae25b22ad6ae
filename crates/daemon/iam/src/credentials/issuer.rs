//! Limits the rate and the concurrency of the node's calls to STS.

use std::sync::Arc;
use std::time::Duration;

use iam_config::Lifetimes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::types::{Credentials, RoleRequest, StsResult};
use crate::metrics::Metrics;
use crate::rate_limit::RateLimiter;

/// The interval and the burst of this node's calls. A whole account may make about 600 a second in each region.
const NODE_RATE: (Duration, u32) = (Duration::from_millis(50), 256);
/// Each call takes about 50 KiB of memory while it lasts.
pub const MAX_CONCURRENT_CALLS: usize = 64;

/// AssumeRole. Tests replace STS with a fake.
pub trait Issuer: Send + Sync + 'static {
    fn assume(
        &self,
        role: &RoleRequest,
        ttl: Duration,
    ) -> impl Future<Output = StsResult<Credentials>> + Send;
}

/// An issuer whose calls are limited, and recorded in the metrics.
pub struct Throttled<I> {
    issuer: I,
    rate: Mutex<RateLimiter>,
    in_flight: Semaphore,
    pub lifetimes: Lifetimes,
    pub metrics: Arc<Metrics>,
}

impl<I: Issuer> Throttled<I> {
    pub fn new(issuer: I, lifetimes: Lifetimes, metrics: Arc<Metrics>) -> Self {
        let rate = Mutex::new(RateLimiter::new(NODE_RATE));
        Self { issuer, rate, in_flight: Semaphore::new(MAX_CONCURRENT_CALLS), lifetimes, metrics }
    }

    pub async fn assume(&self, request: &RoleRequest) -> StsResult<Credentials> {
        let delay = self.rate.lock().reserve();
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let permit = self.in_flight.acquire().await;
        let started = Instant::now();
        // The SDK's future is large. Unboxed, it would take memory in the refresh task of every idle cache entry.
        let result = Box::pin(self.issuer.assume(request, self.lifetimes.session)).await;
        let code = result.as_ref().map_or_else(|error| error.code.as_str(), |_| "Success");
        self.metrics.observe_sts_call(&request.arn, code, started.elapsed());
        drop(permit);
        // Trim as soon as a burst of calls ends. Otherwise connection buffers reuse its pages and keep them resident.
        if self.in_flight.available_permits() == MAX_CONCURRENT_CALLS {
            runtime::trim_heap();
        }
        result
    }
}
