//! Tests of the cache over hours, with a paused clock and a fake STS.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use iam_config::{Lifetimes, RoleRequest};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::cache::{Cache, IDLE_TIMEOUT};
use super::issuer::{Issuer, Limits};
use super::types::{Credentials, Request, StsError, StsErrorKind, Urgency};
use crate::metrics::Metrics;

const LATENCY: Duration = Duration::from_millis(400);

#[derive(Clone)]
struct FakeSts {
    calls: Arc<Mutex<Vec<Instant>>>,
    failure: Arc<Mutex<Option<StsError>>>,
    metrics: Arc<Metrics>,
}

impl Issuer for FakeSts {
    async fn assume(
        &self,
        _: &Request,
        lifetime: Duration,
        urgency: Urgency,
    ) -> Result<Credentials, StsError> {
        self.calls.lock().push(Instant::now());
        sleep(LATENCY).await;
        let failure = self.failure.lock().clone();
        let failure = failure.filter(|it| it.kind != StsErrorKind::Busy || urgency == Urgency::Background);
        failure
            .map_or_else(|| Ok(Credentials::new(["id", "secret", "token"], Timestamp::now() + lifetime)), Err)
    }
}

impl FakeSts {
    fn fail(&self, code: &str) {
        *self.failure.lock() = Some(StsError { kind: StsErrorKind::of(code), ..StsError::unavailable("no") });
    }

    fn count(&self) -> usize {
        self.calls.lock().len()
    }
}

fn cache(failure: Duration) -> (Arc<Cache<FakeSts>>, FakeSts) {
    let sts = FakeSts { calls: Arc::default(), failure: Arc::default(), metrics: Arc::new(Metrics::new()) };
    let lifetimes = Lifetimes { session: Duration::from_mins(30), failure };
    (Arc::new(Cache::new(sts.clone(), Limits::AGENT, lifetimes, Arc::clone(&sts.metrics))), sts)
}

fn role(number: usize) -> Request {
    Request { role: RoleRequest { arn: format!("role-{number}"), ..RoleRequest::default() }, pod: None }
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_share_one_call() {
    let (cache, sts) = cache(Duration::ZERO);
    let ask = |cache: Arc<Cache<_>>| async move { cache.get(&role(0), "pod").await.is_ok() };
    let requests: JoinSet<_> = (0..50).map(|_| ask(Arc::clone(&cache))).collect();
    assert_eq!(requests.join_all().await, [true; 50]);
    sleep(Duration::from_mins(1)).await;
    assert_eq!(sts.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn over_twenty_minutes_always_remain_and_refreshes_drift_apart() {
    let (cache, sts) = cache(Duration::ZERO);
    for _ in 0..300 {
        assert!(cache.get(&role(0), "pod").await.unwrap().time_left() > Duration::from_mins(20));
        sleep(Duration::from_secs(20)).await;
    }
    let gaps: HashSet<_> = sts.calls.lock().windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
    assert!(gaps.len() > 1 && gaps.iter().all(|gap| *gap > 440), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn cached_credentials_are_served_through_any_error_but_a_denial() {
    for code in ["UnknownError", "Throttling", "ExpiredToken", "ValidationError", "RegionDisabledException"] {
        let (cache, sts) = cache(Duration::ZERO);
        assert!(cache.get(&role(0), "pod").await.is_ok());
        sts.fail(code);
        sleep(Duration::from_mins(29)).await;
        assert!(cache.get(&role(0), "pod").await.is_ok());
        sleep(Duration::from_mins(1)).await;
        assert!(cache.get(&role(0), "pod").await.is_err());
        sts.failure.lock().take();
        sleep(Duration::from_secs(61)).await;
        let recovers_in_background = cache.entry(&role(0), "pod").unwrap().cached().is_some();
        assert_eq!(recovers_in_background, StsErrorKind::of(code) == StsErrorKind::Unavailable, "{code}");
        assert!(cache.get(&role(0), "pod").await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn a_withdrawn_trust_ends_the_credentials_at_the_next_refresh() {
    let (cache, sts) = cache(Duration::ZERO);
    assert!(cache.get(&role(0), "pod").await.is_ok());
    sts.fail("AccessDenied");
    sleep(Duration::from_mins(20)).await;
    assert_eq!(sts.count(), 2, "a denial is not retried in the background");
    assert!(cache.get(&role(0), "pod").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_denied_pod_that_keeps_asking_causes_few_calls() {
    for (error_ttl, calls) in [(0, 5..20), (40, 2..3)] {
        let (cache, sts) = cache(Duration::from_secs(error_ttl));
        sts.fail("AccessDenied");
        for _ in 0..6000 {
            assert!(cache.get(&role(0), "pod").await.is_err());
            sleep(Duration::from_millis(10)).await;
        }
        assert!(calls.contains(&sts.count()), "{}", sts.count());
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_keeps_changing_its_role_harms_no_other() {
    let (cache, sts) = cache(Duration::ZERO);
    cache.prefetch((0..1000).map(|number| (role(number), "changing")));
    assert!(cache.get(&role(999), "stable").await.is_ok());
    assert_eq!(sts.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn the_nodes_calls_are_rate_limited() {
    let (cache, sts) = cache(Duration::ZERO);
    let uids: Vec<_> = (0..1000).map(|number| number.to_string()).collect();
    cache.prefetch(uids.iter().enumerate().map(|(number, uid)| (role(number), uid.as_str())));
    sleep(LATENCY / 2).await;
    assert_eq!(sts.count(), Limits::AGENT.concurrency);
    sleep(Duration::from_millis(9810)).await;
    assert_eq!(sts.count(), 256 + 10 * 20);
}

#[tokio::test(start_paused = true)]
async fn a_role_that_no_pod_wants_is_dropped_with_its_metrics() {
    let (cache, sts) = cache(Duration::ZERO);
    let has_series = || sts.metrics.registry.gather().iter().any(|it| it.name().contains("iam_request"));
    cache.prefetch([(role(0), "pod")]);
    sleep(IDLE_TIMEOUT).await;
    assert!(has_series());
    cache.prefetch([]);
    sleep(Duration::from_hours(1)).await;
    assert_eq!((sts.count(), has_series()), (1, false));
}

fn cache_with(limits: Limits) -> (Cache<FakeSts>, FakeSts) {
    let (_, sts) = cache(Duration::ZERO);
    let lifetimes = Lifetimes { session: Duration::from_hours(1), failure: Duration::from_secs(40) };
    (Cache::new(sts.clone(), limits, lifetimes, Arc::clone(&sts.metrics)), sts)
}

#[tokio::test(start_paused = true)]
async fn a_busy_server_delays_only_what_no_pod_waits_for() {
    let (cache, sts) = cache_with(Limits::AGENT_WITH_SERVERS);
    *sts.failure.lock() = Some(StsError::new(StsErrorKind::Busy, "Busy", "no"));
    let uids = Vec::from_iter((0..30).map(|number| number.to_string()));
    cache.prefetch(uids.iter().enumerate().map(|(number, uid)| (role(number), uid.as_str())));
    sleep(LATENCY / 2).await;
    // The first has a call under way, and the last waits for a permit.
    for (number, wait) in [(0, LATENCY * 3 / 2), (29, LATENCY), (30, LATENCY)] {
        let started = Instant::now();
        assert!(cache.get(&role(number), "waiting").await.is_ok());
        assert_eq!(started.elapsed(), wait);
    }
    assert!(sts.count() < 12, "the others have paused");
    sts.failure.lock().take();
    sleep(Duration::from_secs(20)).await;
    assert!((0..30).all(|number| cache.entry(&role(number), "idle").unwrap().cached().is_some()));
}

#[tokio::test(start_paused = true)]
async fn a_server_keeps_room_for_pods_that_wait_and_keeps_its_rate_after_a_stall() {
    let (cache, sts) = cache_with(Limits::of_server(100));
    let mut admitted = [0, 0];
    for (count, urgency) in admitted.iter_mut().zip([Urgency::Background, Urgency::Awaited]) {
        for number in (0..2000).filter(|number| !cache.is_busy(&role(*number), urgency)) {
            *count += 1;
            cache.entry(&role(number), &number.to_string());
        }
    }
    assert_eq!(admitted, [20, 500], "those are the calls of 200 ms and of 5 s");
    sleep(Duration::from_millis(1)).await;
    let before = sts.count();
    tokio::time::advance(Duration::from_secs(10)).await;
    sleep(Duration::from_millis(1)).await;
    assert_eq!([before, sts.count() - before], [34, 35], "each is a burst");
}
