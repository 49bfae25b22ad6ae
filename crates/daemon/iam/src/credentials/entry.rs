//! One cache entry, and the task that refreshes it.

use std::sync::Arc;
use std::time::Duration;

use client::{Backoff, between};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::issuer::{Issuer, Throttled, Ticket};
use super::types::{Credentials, Request, StsError, StsErrorKind, StsResult, Urgency};

/// The first and the longest time for which an error is cached, so that pods' requests cause no new call.
const ERROR_TTL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(8));
/// The first and the longest delay of background retries.
const RETRY_DELAY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// The range of delays after a server was busy. It is wide, so that a whole cluster's retries are spread out.
const BUSY_DELAY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const MIN_REFRESH_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    credentials: Option<Arc<Credentials>>,
    /// The last call's error, and until when it is cached.
    error: Option<(StsError, Instant)>,
}

/// Dropping the entry stops its refresh task.
pub struct Entry {
    state: watch::Receiver<State>,
    /// Wakes the task when a pod needs credentials and none are cached.
    demand: Arc<Notify>,
    task: AbortHandle,
}

impl Entry {
    /// Starts the task, which makes its first call at once.
    pub fn start(issuer: Arc<Throttled<impl Issuer>>, request: Request) -> Self {
        let ((sender, state), demand) = (watch::channel(State::default()), Arc::new(Notify::new()));
        // The call must count as queued before the task first runs, or a burst of requests would all be admitted.
        let ticket = issuer.ticket();
        let task = tokio::spawn(refresh(issuer, ticket, request, sender, Arc::clone(&demand))).abort_handle();
        Self { state, demand, task }
    }

    pub fn cached(&self) -> Option<Arc<Credentials>> {
        self.state.borrow().credentials.clone().filter(|credentials| credentials.is_usable())
    }

    /// Returns a cached error, or else the result of the call that is under way or of a new one.
    pub async fn fetch(&self) -> StsResult<Arc<Credentials>> {
        match self.fetch_once().await {
            // The call that was under way may not have said that a pod waits.
            Err(error) if error.kind == StsErrorKind::Busy => self.fetch_once().await,
            result => result,
        }
    }

    async fn fetch_once(&self) -> StsResult<Arc<Credentials>> {
        let mut state = self.state.clone();
        let error = state.borrow_and_update().error.clone();
        if let Some((error, _)) = error.filter(|(_, until)| Instant::now() < *until) {
            return Err(error);
        }
        // This wakes the task only if it is idle or waits for a permit, so a call that is under way is not followed by a second.
        self.demand.notify_waiters();
        drop(state.changed().await);
        self.cached().ok_or_else(|| match &state.borrow().error {
            Some((error, _)) => error.clone(),
            None => StsError::unavailable("the credentials expired as they arrived; check the node's clock"),
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn refresh(
    issuer: Arc<Throttled<impl Issuer>>,
    mut ticket: Ticket,
    request: Request,
    state: watch::Sender<State>,
    demand: Arc<Notify>,
) {
    let backoffs = || [ERROR_TTL, RETRY_DELAY].map(|(first, limit)| Backoff::new(first, limit));
    let [mut error_ttl, mut retry_delay] = backoffs();
    loop {
        // The entry has one receiver, and each pod that waits has another.
        let mut permit = tokio::select! {
            permit = issuer.background_permit(), if state.receiver_count() == 1 => permit,
            () = demand.notified(), if state.receiver_count() == 1 => None,
            else => None,
        };
        let urgency = if permit.is_some() { Urgency::Background } else { Urgency::Awaited };
        let result = issuer.assume(ticket, &request, urgency).await;
        // A busy server's pause applies to the agent's other background calls too.
        permit.take_if(|_| !result.as_ref().is_err_and(|error| error.kind == StsErrorKind::Busy));
        let delay = match result {
            Ok(credentials) => {
                [error_ttl, retry_delay] = backoffs();
                // `Credentials::advertised_expiration` relies on a refresh within 30% of the lifetime.
                let delay = between(credentials.time_left() / 4, credentials.time_left() * 3 / 10);
                state.send_replace(State { credentials: Some(Arc::new(credentials)), error: None });
                Some(delay.max(MIN_REFRESH_DELAY))
            }
            Err(error) if error.kind == StsErrorKind::Busy && urgency == Urgency::Background => {
                state.send_modify(|state| state.error = Some((error, Instant::now())));
                Some(between(BUSY_DELAY.0, BUSY_DELAY.1))
            }
            Err(error) => {
                let ttl = error_ttl.next().max(issuer.lifetimes.failure);
                let is_transient = matches!(error.kind, StsErrorKind::Unavailable | StsErrorKind::Busy);
                state.send_modify(|state| record_error(state, &request, error, ttl));
                // While credentials are cached no pod's request triggers a call, so the task must retry by itself.
                (is_transient || state.borrow().credentials.is_some()).then(|| retry_delay.next().max(ttl))
            }
        };
        // A permanent error lasts until someone changes the configuration, so it is retried only when a pod asks.
        drop(timeout(delay.unwrap_or(Duration::MAX), demand.notified()).await);
        ticket = issuer.ticket();
    }
}

fn record_error(state: &mut State, request: &Request, error: StsError, ttl: Duration) {
    state.credentials.take_if(|cached| error.kind == StsErrorKind::Denied || !cached.is_usable());
    if state.error.as_ref().is_none_or(|(last, _)| last.code != error.code) {
        let effect = if state.credentials.is_some() { "; serving the cached ones meanwhile" } else { "" };
        tracing::warn!(role = request.role.arn, "Cannot get credentials{effect}: {}", error.explanation);
    }
    state.error = Some((error, Instant::now() + ttl));
}
