//! The cache over hours, on a paused clock, which no real STS could follow.

use jiff::Timestamp;
use tokio::task::JoinSet;

use super::*;

const LATENCY: Duration = Duration::from_millis(400);

#[derive(Clone, Default)]
struct Scripted {
    calls: Arc<Mutex<Vec<Instant>>>,
    failure: Arc<Mutex<Option<Refusal>>>,
}

impl Issuer for Scripted {
    async fn assume(&self, _: &Assumption, lifetime: Duration) -> Result<Grant, Refusal> {
        self.calls.lock().push(Instant::now());
        sleep(LATENCY).await;
        let failure = self.failure.lock().clone();
        failure.map_or_else(|| Ok(Grant::new(["id", "secret", "token"], Timestamp::now() + lifetime)), Err)
    }
}

impl Scripted {
    fn fail(&self, code: &str) {
        *self.failure.lock() = Some(Refusal { kind: RefusalKind::of(code), ..Refusal::unavailable("no") });
    }

    fn count(&self) -> usize {
        self.calls.lock().len()
    }
}

fn cache(failure: Duration) -> (Arc<Cache<Scripted>>, Scripted) {
    let (sts, lifetimes) = (Scripted::default(), Lifetimes { session: Duration::from_mins(30), failure });
    (Arc::new(Cache::new(sts.clone(), lifetimes, Arc::new(Metrics::new()))), sts)
}

fn role(number: usize) -> Assumption {
    Assumption { arn: format!("role-{number}"), external_id: None, session_name: "session".to_owned() }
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
async fn any_failure_but_a_denial_is_bridged_until_the_credentials_expire() {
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
        let recovers_unasked = cache.slot(&role(0), "pod").unwrap().at_hand().is_some();
        assert_eq!(recovers_unasked, RefusalKind::of(code) == RefusalKind::Unavailable, "{code}");
        assert!(cache.get(&role(0), "pod").await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn a_withdrawn_trust_ends_the_credentials_at_the_next_refresh() {
    let (cache, sts) = cache(Duration::ZERO);
    assert!(cache.get(&role(0), "pod").await.is_ok());
    sts.fail("AccessDenied");
    sleep(Duration::from_mins(20)).await;
    assert_eq!(sts.count(), 2, "a denial is not retried unasked");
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
    cache.keep((0..1000).map(|number| (role(number), "restless")));
    assert!(cache.get(&role(999), "calm").await.is_ok());
    assert_eq!(sts.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn the_nodes_calls_are_paced() {
    let (cache, sts) = cache(Duration::ZERO);
    let uids: Vec<_> = (0..1000).map(|number| number.to_string()).collect();
    cache.keep(uids.iter().enumerate().map(|(number, uid)| (role(number), uid.as_str())));
    sleep(LATENCY / 2).await;
    assert_eq!(sts.count(), MAX_CALLS_AT_ONCE);
    sleep(Duration::from_millis(9810)).await;
    assert_eq!(sts.count(), 256 + 10 * 20);
}

#[tokio::test(start_paused = true)]
async fn a_role_that_no_pod_wants_is_dropped_with_its_metrics() {
    let (cache, sts) = cache(Duration::ZERO);
    let has_series =
        || cache.source.metrics.registry.gather().iter().any(|it| it.name().contains("iam_request"));
    cache.keep([(role(0), "pod")]);
    sleep(LINGER).await;
    assert!(has_series());
    cache.keep([]);
    sleep(Duration::from_hours(1)).await;
    assert_eq!((sts.count(), has_series()), (1, false));
}
