//! Limits the rate and the concurrency of calls for credentials.

use std::sync::Arc;
use std::time::Duration;

use iam_config::Lifetimes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::types::{Credentials, Request, StsResult, Urgency};
use crate::metrics::Metrics;
use crate::rate_limit::RateLimiter;

/// A server turns away calls that nobody waits for once they would queue for this long. So after a cold start, a pod
/// that asks is not behind thousands of them.
const MAX_BACKGROUND_DELAY: Duration = Duration::from_millis(200);
/// The same for the calls that pods wait for. No SDK waits longer.
const MAX_AWAITED_DELAY: Duration = Duration::from_secs(5);

/// How many calls may be made. A whole account may make about 600 a second in each region.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The interval and the burst.
    pub rate: (Duration, u32),
    /// Each call to STS takes about 50 KiB of memory while it lasts.
    pub concurrency: usize,
}

impl Limits {
    pub const AGENT: Self = Self { rate: (Duration::from_millis(50), 256), concurrency: 64 };

    pub fn of_server(per_second: u32) -> Self {
        Self { rate: (Duration::from_secs(1) / per_second, per_second.div_ceil(3)), concurrency: 256 }
    }
}

/// Where credentials come from: STS, a server, or a test's fake.
pub trait Issuer: Send + Sync + 'static {
    fn assume(
        &self,
        request: &Request,
        lifetime: Duration,
        urgency: Urgency,
    ) -> impl Future<Output = StsResult<Credentials>> + Send;

    /// Called when the last call under way has ended.
    fn on_idle(&self) {}
}

/// An issuer whose calls are limited, and recorded in the metrics.
pub struct Throttled<I> {
    pub issuer: I,
    rate: Mutex<RateLimiter>,
    in_flight: Semaphore,
    concurrency: usize,
    pub lifetimes: Lifetimes,
    pub metrics: Arc<Metrics>,
}

impl<I: Issuer> Throttled<I> {
    pub fn new(
        issuer: I,
        Limits { rate, concurrency }: Limits,
        lifetimes: Lifetimes,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (rate, in_flight) = (Mutex::new(RateLimiter::new(rate)), Semaphore::new(concurrency));
        Self { issuer, rate, in_flight, concurrency, lifetimes, metrics }
    }

    /// Whether one more call would queue for too long.
    pub fn is_busy(&self, urgency: Urgency) -> bool {
        let delay = self.rate.lock().delay();
        match urgency {
            Urgency::Background => delay > MAX_BACKGROUND_DELAY || self.in_flight.available_permits() == 0,
            Urgency::Awaited => delay > MAX_AWAITED_DELAY,
        }
    }

    pub async fn assume(&self, request: &Request, urgency: Urgency) -> StsResult<Credentials> {
        let delay = self.rate.lock().reserve();
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let permit = self.in_flight.acquire().await;
        let started = Instant::now();
        // The SDK's future is large. Unboxed, it would take memory in the refresh task of every idle cache entry.
        let result = Box::pin(self.issuer.assume(request, self.lifetimes.session, urgency)).await;
        let code = result.as_ref().map_or_else(|error| error.code.as_str(), |_| "Success");
        self.metrics.observe_sts_call(&request.role.arn, code, started.elapsed());
        drop(permit);
        if self.in_flight.available_permits() == self.concurrency {
            self.issuer.on_idle();
        }
        result
    }
}
