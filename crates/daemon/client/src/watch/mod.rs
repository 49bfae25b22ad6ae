//! Follows one kind of object across restarts, failovers and restores of the control plane.
//!
//! | Step | Next, when it works | Next, when it fails |
//! |---|---|---|
//! | List | Watch | List; from etcd itself if the server is behind |
//! | Verify, after a change of connection or a server error | Watch; List if the revision went back | Verify |
//! | Watch | Watch | List if the version has expired, else Watch |

mod list;

use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::time::Duration;

use api::Object;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::backoff::{Backoff, LogThrottle, between};
use crate::client::StaleGuard;
use crate::denials::Denial;
use crate::transport::Health;
use crate::wire::{Reader, WatchEvent};
use crate::{Client, Connection, Failure};
pub use list::{Consistency, Query};
use list::{RESPONSE_TIMEOUT, decode};

/// A server that sends bookmarks sends one each minute, so after this long without data its watch has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(150);
/// After a longer gap, list again: etcd may have been restored and have passed the last seen revision since.
const MAX_WATCH_GAP: Duration = Duration::from_secs(60);
/// After this many server errors in a row, the pool looks for another server.
const MAX_SERVER_ERRORS: u32 = 4;
/// How many records each [`ListPart`] but the last has.
const PART_LEN: usize = 256;

/// What a watch reports, with each object reduced to a record `R`.
#[derive(Debug)]
pub enum Event<R> {
    /// These are all the objects as of this resource version, and any others are gone.
    Listed(Vec<R>, String),
    /// One object changed. It has no record if it is gone or not wanted.
    Changed(api::ObjectMeta, Option<R>),
    /// Optional objects cannot be listed for now. That does not mean that there are none.
    Unavailable {
        /// Whether RBAC denies it. Any other cause may pass at any moment.
        is_denied: bool,
    },
}

impl<R> Event<R> {
    /// The resource version that the watch has reached with this event, if it is a number.
    pub fn version(&self) -> Option<u64> {
        match self {
            Self::Listed(_, version)
            | Self::Changed(api::ObjectMeta { resource_version: version, .. }, _) => version.parse().ok(),
            Self::Unavailable { .. } => None,
        }
    }
}

/// Some objects of a list that is still arriving.
#[derive(Debug)]
pub struct ListPart<R> {
    /// The objects.
    pub records: Vec<R>,
    /// In the last part, the list's resource version. The parts together then hold all the objects.
    pub version: Option<String>,
}

type ReportPart<R> = Box<dyn FnMut(ListPart<R>) + Send>;

enum Step {
    List(Consistency),
    /// Watch from this resource version.
    Watch(String),
}

impl Client {
    /// Reports the objects that `query` selects, and then each change to them. Never returns. `reduce` turns an
    /// object into the record to keep, or `None` to ignore it. A list is reported whole or not at all.
    pub async fn watch<K: Object, R>(
        self,
        query: Query,
        reduce: impl Fn(&K) -> Option<R>,
        report: impl FnMut(Event<R>),
    ) {
        self.follow(query, reduce, report, None).await;
    }

    /// Like [`watch`](Self::watch), but hands the first list to `report_part` as it arrives. If that list breaks off,
    /// the next one is reported whole.
    pub async fn watch_with_parts<K: Object, R>(
        self,
        query: Query,
        reduce: impl Fn(&K) -> Option<R>,
        report: impl FnMut(Event<R>),
        report_part: impl FnMut(ListPart<R>) + Send + 'static,
    ) {
        self.follow(query, reduce, report, Some(Box::new(report_part))).await;
    }

    async fn follow<K: Object, R>(
        self,
        query: Query,
        reduce: impl Fn(&K) -> Option<R>,
        report: impl FnMut(Event<R>),
        report_part: Option<ReportPart<R>>,
    ) {
        let step = Step::List(query.first_list.clone());
        let selector = query.selects_one().then(|| format!(" ({})", query.fields));
        let name = K::PLURAL.to_owned() + &selector.unwrap_or_default();
        let mut watcher = Watcher {
            etcd_restores: self.0.etcd_restores.subscribe(),
            client: self,
            query,
            name,
            reduce,
            report,
            report_part,
            step,
            verified: Weak::new(),
            last_success: Instant::now(),
            stale: None,
            kind: PhantomData,
        };
        watcher.run().await;
    }
}

struct Watcher<K, R, Reduce, Report> {
    client: Client,
    query: Query,
    /// What the log calls this watch.
    name: String,
    reduce: Reduce,
    report: Report,
    /// `None` once any list has been reported, in whole or in part.
    report_part: Option<ReportPart<R>>,
    step: Step,
    /// The connection whose server is known to have reached this watch's resource version.
    verified: Weak<Connection>,
    /// When a list or watch last worked.
    last_success: Instant,
    etcd_restores: watch::Receiver<()>,
    /// Held while a required watch is not open.
    stale: Option<StaleGuard>,
    kind: PhantomData<fn(K)>,
}

impl<K: Object, R, Reduce: Fn(&K) -> Option<R>, Report: FnMut(Event<R>)> Watcher<K, R, Reduce, Report> {
    async fn run(&mut self) {
        let (mut backoff, mut server_errors, mut throttle) = (self.new_backoff(), 0, LogThrottle::default());
        let is_kind_missing = OnceCell::new();
        loop {
            self.mark_stale();
            let (connection, started) = (self.client.connection().await, Instant::now());
            if self.etcd_restores.borrow_and_update().has_changed() {
                self.step = Step::List(Consistency::Latest);
            }
            let (verb, result) = match &self.step {
                Step::List(consistency) => ("list", self.list(&connection, consistency.clone()).await),
                Step::Watch(_) if !Weak::ptr_eq(&self.verified, &Arc::downgrade(&connection)) => {
                    ("list", self.verify(&connection).await)
                }
                Step::Watch(_) => ("watch", self.watch(&connection).await),
            };
            self.mark_stale();
            let was_stable = verb == "watch" && self.last_success > started + Duration::from_secs(1);
            if was_stable {
                (backoff, server_errors) = (self.new_backoff(), 0);
            }
            let mut failure = match result {
                Ok(()) if verb == "list" || was_stable => continue,
                Ok(()) => None,
                Err(failure) => Some(failure),
            };
            // A cluster without an optional kind answers 403. Treat that as 404, since no RBAC binding would help.
            let client = &self.client;
            if let Some(Failure::Refused { code: code @ 403, .. }) = &mut failure
                && self.query.optional_for.is_some()
                && *is_kind_missing.get_or_init(|| client.lacks_kind::<K>(&connection)).await
            {
                *code = 404;
            }
            if let Some(failure) = &failure {
                self.recover(failure, &connection);
                self.log_failure(verb, failure, &connection, &mut throttle);
                if is_server_error(failure) {
                    // Behind a load balancer that terminates TLS, the server may change while the connection stays
                    // open.
                    self.verified = Weak::new();
                }
                if is_server_error(failure) && self.query.optional_for.is_none() {
                    server_errors += 1;
                    if server_errors % MAX_SERVER_ERRORS == 0 {
                        let reason = format!("it keeps failing to {verb} {}: {failure}", self.name);
                        connection.health.set(Health::Failing(reason));
                    }
                }
            }
            // Honour `Retry-After` unless the pool moves to another server. The jitter keeps nodes from retrying
            // together.
            let retry_after = failure.as_ref().map_or(Duration::ZERO, Failure::retry_after);
            let moved = self.client.wait_for_connection(|new| !new.target.is_same_server(&connection.target));
            let _ = timeout(between(retry_after, retry_after * 5 / 4), moved).await;
            tokio::select! {
                () = sleep(backoff.next().saturating_sub(retry_after)) => {}
                () = self.client.wait_for_connection(|new| !Arc::ptr_eq(new, &connection)) => {}
                () = self.client.0.denials.granted.notified() => {}
            }
        }
    }

    fn new_backoff(&self) -> Backoff {
        let max_delay = Duration::from_secs(if self.query.optional_for.is_some() { 300 } else { 8 });
        Backoff::new(Duration::from_millis(200), max_delay)
    }

    fn mark_stale(&mut self) {
        if self.stale.is_none() && self.query.optional_for.is_none() {
            self.stale = Some(self.client.stale_guard());
        }
    }

    async fn list(&mut self, connection: &Arc<Connection>, consistency: Consistency) -> Result<(), Failure> {
        let (mut records, mut parts_sent, reduce) = (Vec::new(), 0, &self.reduce);
        let visit = |object| {
            records.extend(reduce(&object));
            if let Some(report_part) = self.report_part.as_mut().filter(|_| records.len() == PART_LEN) {
                report_part(ListPart { records: std::mem::take(&mut records), version: None });
                parts_sent += 1;
            }
        };
        let listing = self.client.list_at(connection, &self.query, &consistency, visit).await;
        let report_part = self.report_part.take_if(|_| listing.is_ok() || parts_sent > 0);
        let version = match listing {
            // This server has not yet reached the version that another one gave.
            Err(failure)
                if failure.has_cause("ResourceVersionTooLarge")
                    && matches!(consistency, Consistency::AtLeast(_)) =>
            {
                self.step = Step::List(Consistency::Latest);
                return Ok(());
            }
            result => result?,
        };
        self.query.optional_for.take_if(|_| self.query.is_required_once_listed);
        tracing::debug!(count = parts_sent * PART_LEN + records.len(), version, "Listed {}", self.name);
        match report_part {
            Some(mut report_part) => report_part(ListPart { records, version: Some(version.clone()) }),
            None => (self.report)(Event::Listed(records, version.clone())),
        }
        (self.step, self.verified, self.last_success) =
            (Step::Watch(version), Arc::downgrade(connection), Instant::now());
        Ok(())
    }

    /// Detects an etcd restore. The server accepts a watch from a revision that etcd has not reached, and sends
    /// nothing on it. So this compares the last seen revision with that of a consistent read, which is correct even
    /// on a server whose cache lags.
    async fn verify(&mut self, connection: &Arc<Connection>) -> Result<(), Failure> {
        let one_object =
            Query { namespace: K::IS_NAMESPACED.then(|| "default".into()), ..Query::named("kubernetes") };
        let query = if self.query.selects_one() { &self.query } else { &one_object };
        let current = self.client.list_at::<K>(connection, query, &Consistency::LatestUnpaged, drop).await?;
        let Step::Watch(seen) = &self.step else { return Ok(()) };
        if current.parse::<u64>().is_ok_and(|current| seen.parse().is_ok_and(|seen: u64| current < seen)) {
            tracing::warn!(
                "The cluster's revision went back from {seen} to {current}, as after an etcd restore; listing everything again"
            );
            // Make every watch list again. Another watch may not notice the restore, if etcd has already passed its
            // revision.
            self.client.0.etcd_restores.send_replace(());
        } else if self.last_success.elapsed() > MAX_WATCH_GAP {
            // Every node does this at once after an outage, so spare etcd.
            self.step = Step::List(Consistency::AtLeast(seen.clone()));
        }
        self.verified = Arc::downgrade(connection);
        Ok(())
    }

    async fn watch(&mut self, connection: &Arc<Connection>) -> Result<(), Failure> {
        let Step::Watch(version) = &self.step else { return Ok(()) };
        let lifetime = between(Duration::from_secs(300), Duration::from_secs(600));
        let seconds = lifetime.as_secs().to_string();
        let request = self.query.request::<K>(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ]);
        let (client, mut etcd_restores) = (self.client.clone(), self.etcd_restores.clone());
        let mut body = client.send(connection, &request, RESPONSE_TIMEOUT).await?;
        client.0.denials.remove(&self.name);
        self.stale = None;
        let (mut reader, mut idle_timeout) = (Reader::new(body.encoding), lifetime + RESPONSE_TIMEOUT);
        let read = async {
            loop {
                let Ok(chunk) = timeout(idle_timeout, body.next()).await else {
                    let stall =
                        format!("its watch of {} sent nothing for {}s", self.name, idle_timeout.as_secs());
                    connection.health.set(Health::Failing(stall.clone()));
                    return Err(Failure::Transport(stall));
                };
                let Some(chunk) = chunk? else { return Ok(()) };
                reader.push(&chunk);
                while let Some(event) = reader.next_event()? {
                    if matches!(event, WatchEvent::Bookmark(_)) {
                        idle_timeout = STALL_TIMEOUT;
                    }
                    self.apply(event)?;
                }
            }
        };
        let result = tokio::select! {
            result = read => result,
            () = client.wait_for_connection(|new| !Arc::ptr_eq(new, connection)) => Ok(()),
            _ = etcd_restores.changed() => Ok(()),
        };
        self.last_success = Instant::now();
        result
    }

    fn apply(&mut self, event: WatchEvent) -> Result<(), Failure> {
        let (WatchEvent::Changed(object) | WatchEvent::Deleted(object) | WatchEvent::Bookmark(object)) =
            &event;
        let metadata = object.names()?;
        if !metadata.resource_version.is_empty() {
            self.step = Step::Watch(metadata.resource_version.clone());
        }
        match event {
            WatchEvent::Changed(object) => {
                let record = decode(&object).and_then(|object| (self.reduce)(&object));
                (self.report)(Event::Changed(metadata, record));
            }
            WatchEvent::Deleted(_) => (self.report)(Event::Changed(metadata, None)),
            WatchEvent::Bookmark(_) => {}
        }
        Ok(())
    }

    /// Chooses the next step after a failure.
    fn recover(&mut self, failure: &Failure, connection: &Connection) {
        let is_expired = failure.code() == Some(410);
        self.step = Step::List(match &self.step {
            Step::Watch(version) if is_expired || matches!(failure, Failure::Malformed(_)) => {
                Consistency::AtLeast(version.clone())
            }
            Step::List(Consistency::Latest) if is_expired => Consistency::LatestUnpaged,
            Step::List(_) if is_expired => Consistency::Latest,
            Step::List(_) if self.query.optional_for.is_some() => {
                let lacks_kind = failure.code() == Some(404);
                return (self.report)(if lacks_kind {
                    Event::Listed(Vec::new(), String::new())
                } else {
                    Event::Unavailable { is_denied: failure.code() == Some(403) && !is_starting(connection) }
                });
            }
            _ => return,
        });
    }

    fn log_failure(
        &self,
        verb: &str,
        failure: &Failure,
        connection: &Connection,
        throttle: &mut LogThrottle,
    ) {
        let cause = match (failure.code(), self.query.optional_for) {
            (Some(403), _) if is_starting(connection) => return,
            (Some(403), optional_for) => {
                let denial = Denial::new(format!("{verb} {}", K::PLURAL), optional_for, failure);
                return self.client.0.denials.add(&self.name, denial, self.client.0.options.cluster_role);
            }
            (Some(404), Some(feature)) => {
                return tracing::debug!("This cluster has no {}, so going on without {feature}", K::PLURAL);
            }
            (Some(410), _) => return tracing::debug!("Listing {} again: {failure}", self.name),
            // The pool reports a lost server, once for all watches.
            (None, _) if connection.health.get() != Health::Good => return,
            (Some(401), _) => {
                format!("{failure}: {}", self.client.0.identity.credentials.explain_unauthorized())
            }
            _ => failure.to_string(),
        };
        if throttle.allows(&cause) {
            tracing::warn!(server = %connection.target, "Cannot {verb} {}, will try again: {cause}", self.name);
        }
    }
}

/// A starting server denies every request until it has loaded the RBAC roles.
fn is_starting(connection: &Connection) -> bool {
    matches!(connection.health.get(), Health::Unready(_))
}

/// Whether the failure may be particular to this server, so that another could succeed.
fn is_server_error(failure: &Failure) -> bool {
    !matches!(failure, Failure::Credentials(_) | Failure::Refused { code: ..500, .. })
}
