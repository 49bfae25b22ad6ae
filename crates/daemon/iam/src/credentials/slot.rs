//! Keeps the credentials of one assumption fresh.

use std::sync::Arc;
use std::time::Duration;

use client::{Backoff, between};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use super::{Assumption, Grant, Issuer, Refusal, RefusalKind, Source};

/// After a failure, pods' requests cause no new call for this long at first, and for up to this long later.
const HOLD: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(8));
/// Likewise for the retries that nobody asks for.
const RETRY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

#[derive(Default)]
struct State {
    grant: Option<Arc<Grant>>,
    /// The last call's failure, and until when it is repeated.
    refusal: Option<(Refusal, Instant)>,
}

/// Dropping it ends the refreshing.
pub struct Slot {
    state: watch::Receiver<State>,
    demand: Arc<Notify>,
    task: AbortHandle,
}

impl Slot {
    /// Makes the first call at once.
    pub fn open(source: Arc<Source<impl Issuer>>, assumption: Assumption) -> Self {
        let ((publisher, state), demand) = (watch::channel(State::default()), Arc::new(Notify::new()));
        let task = tokio::spawn(refresh(source, assumption, publisher, Arc::clone(&demand))).abort_handle();
        Self { state, demand, task }
    }

    pub fn at_hand(&self) -> Option<Arc<Grant>> {
        self.state.borrow().grant.clone().filter(|grant| grant.is_usable())
    }

    /// The outcome of the call that is under way, or of a new one, unless a failure still holds.
    pub async fn fetch(&self) -> Result<Arc<Grant>, Refusal> {
        let mut state = self.state.clone();
        let refusal = state.borrow_and_update().refusal.clone();
        if let Some((refusal, _)) = refusal.filter(|(_, until)| Instant::now() < *until) {
            return Err(refusal);
        }
        // Only an idle task hears this, so a call that is under way is not followed by another.
        self.demand.notify_waiters();
        drop(state.changed().await);
        self.at_hand().ok_or_else(|| match &state.borrow().refusal {
            Some((refusal, _)) => refusal.clone(),
            None => Refusal::unavailable("the credentials expired as they arrived; check the node's clock"),
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn refresh(
    source: Arc<Source<impl Issuer>>,
    assumption: Assumption,
    state: watch::Sender<State>,
    demand: Arc<Notify>,
) {
    let backoffs = || [HOLD, RETRY].map(|(first, limit)| Backoff::new(first, limit));
    let [mut hold, mut retry] = backoffs();
    loop {
        let pause = match source.call(&assumption).await {
            Ok(grant) => {
                [hold, retry] = backoffs();
                // The advertised expiry counts on seven tenths of the life always remaining.
                let pause = between(grant.time_left() / 4, grant.time_left() * 3 / 10).max(HOLD.0);
                state.send_replace(State { grant: Some(Arc::new(grant)), refusal: None });
                Some(pause)
            }
            Err(refusal) => {
                let held = hold.next().max(source.lifetimes.failure);
                let is_passing = refusal.kind == RefusalKind::Unavailable;
                state.send_modify(|state| note_refusal(state, &assumption, refusal, held));
                // While keys are at hand, no request would cause another call.
                (is_passing || state.borrow().grant.is_some()).then(|| retry.next().max(held))
            }
        };
        let asked = demand.notified();
        match pause {
            Some(pause) => tokio::select! {
                () = asked => {}
                () = sleep(pause) => {}
            },
            // Such a refusal stands until someone changes something, so only a pod's request tries again.
            None => asked.await,
        }
    }
}

fn note_refusal(state: &mut State, assumption: &Assumption, refusal: Refusal, held: Duration) {
    state.grant.take_if(|grant| refusal.kind == RefusalKind::Denied || !grant.is_usable());
    if state.refusal.as_ref().is_none_or(|(last, _)| last.code != refusal.code) {
        let effect = if state.grant.is_some() { "; serving those at hand meanwhile" } else { "" };
        tracing::warn!(role = assumption.arn, "Cannot get credentials{effect}: {}", refusal.explanation);
    }
    state.refusal = Some((refusal, Instant::now() + held));
}
