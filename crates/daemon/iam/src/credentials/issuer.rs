//! Limits the rate and the concurrency of calls for credentials.

use std::sync::Arc;
use std::time::Duration;

use iam_config::Lifetimes;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};

use super::types::{Credentials, Request, StsResult, Urgency};
use crate::metrics::Metrics;
use crate::rate_limit::RateLimiter;

/// A server turns away calls that nobody waits for once they would queue for this long. So after a cold start, a pod
/// that asks is not behind thousands of them.
const MAX_BACKGROUND_DELAY: Duration = Duration::from_millis(200);
/// The same for the calls that pods wait for. No SDK waits longer.
const MAX_AWAITED_DELAY: Duration = Duration::from_secs(5);

const UNLIMITED: usize = Semaphore::MAX_PERMITS;

/// How many calls may be made. A whole account may make about 600 a second in each region.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The interval and the burst.
    pub rate: (Duration, u32),
    /// Each call to STS takes about 50 KiB of memory while it lasts.
    pub concurrency: usize,
    /// How many of those may be calls that no pod waits for.
    pub background: usize,
}

impl Limits {
    pub const AGENT: Self =
        Self { rate: (Duration::from_millis(50), 256), concurrency: 64, background: UNLIMITED };
    /// If all agents of a cluster fetched ahead for all their pods at once, a server could not even refuse them in time.
    pub const AGENT_WITH_SERVERS: Self = Self { background: 2, ..Self::AGENT };

    pub fn of_server(per_second: u32) -> Self {
        Self {
            rate: (Duration::from_secs(1) / per_second, per_second.div_ceil(3)),
            concurrency: 256,
            background: UNLIMITED,
        }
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

/// A place in the queue of calls. The queue's length is the number of these.
pub struct Ticket(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

/// An issuer whose calls are limited, and recorded in the metrics.
pub struct Throttled<I> {
    pub issuer: I,
    limits: Limits,
    tickets: Arc<()>,
    /// The call at the head of the queue holds this lock. If calls reserved their times ahead instead, a stall of the
    /// process would release many at once.
    rate: Mutex<RateLimiter>,
    in_flight: Semaphore,
    background: Semaphore,
    pub lifetimes: Lifetimes,
    pub metrics: Arc<Metrics>,
}

impl<I: Issuer> Throttled<I> {
    pub fn new(issuer: I, limits: Limits, lifetimes: Lifetimes, metrics: Arc<Metrics>) -> Self {
        let (rate, tickets) = (Mutex::new(RateLimiter::new(limits.rate)), Arc::new(()));
        let [in_flight, background] = [limits.concurrency, limits.background].map(Semaphore::new);
        Self { issuer, limits, tickets, rate, in_flight, background, lifetimes, metrics }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(Arc::clone(&self.tickets))
    }

    /// Whether one more call would queue for too long.
    pub fn is_busy(&self, urgency: Urgency) -> bool {
        let delay = self
            .limits
            .rate
            .0
            .saturating_mul(Arc::strong_count(&self.tickets).try_into().unwrap_or(u32::MAX));
        match urgency {
            Urgency::Background => delay > MAX_BACKGROUND_DELAY.max(self.limits.rate.0),
            Urgency::Awaited => delay > MAX_AWAITED_DELAY,
        }
    }

    /// Waits until a call that no pod waits for may be made.
    pub async fn background_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.background.acquire().await.ok()
    }

    pub async fn assume(
        &self,
        ticket: Ticket,
        request: &Request,
        urgency: Urgency,
    ) -> StsResult<Credentials> {
        let mut rate = self.rate.lock().await;
        let permit = self.in_flight.acquire().await;
        let delay = rate.reserve();
        if !delay.is_zero() {
            sleep(delay).await;
        }
        drop((rate, ticket));
        let started = Instant::now();
        // The SDK's future is large. Unboxed, it would take memory in the refresh task of every idle cache entry.
        let result = Box::pin(self.issuer.assume(request, self.lifetimes.session, urgency)).await;
        let code = result.as_ref().map_or_else(|error| error.code.as_str(), |_| "Success");
        self.metrics.observe_sts_call(&request.role.arn, code, started.elapsed());
        drop(permit);
        if self.in_flight.available_permits() == self.limits.concurrency {
            self.issuer.on_idle();
        }
        result
    }
}
