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

use crate::backoff::{Backoff, Repeats, between};
use crate::client::Doubt;
use crate::transport::Health;
use crate::wire::{Frame, WatchReader};
use crate::{Client, Connection, Failure};
pub use list::Query;
use list::{ANSWER_LIMIT, Freshness, decode};

/// Bookmarks come each minute, so a server that sent them and then nothing for this long has stalled.
const STALL_LIMIT: Duration = Duration::from_secs(150);
/// After being away this long, etcd may have been restored and have passed our revision again.
const LONG_ABSENCE: Duration = Duration::from_secs(60);
/// After this many server errors in a row, another server is tried.
const ERRORS_BEFORE_LEAVING: u32 = 4;

/// What a watch reports, with each object reduced to a record `R`.
#[derive(Debug)]
pub enum Event<R> {
    /// These are all the objects, and any others are gone.
    Listed(Vec<R>),
    /// One object changed. It has no record if it is gone or not wanted.
    Changed(api::ObjectMeta, Option<R>),
    /// Optional objects cannot be listed for now.
    Unavailable,
}

enum Step {
    List(Freshness),
    Watch(String),
}

impl Client {
    /// Reports the objects that `query` selects, and each change to them, for ever. `reduce` keeps what
    /// is wanted of one. A list is reported whole or not at all.
    pub async fn watch<K: Object, R>(
        self,
        query: Query,
        reduce: impl Fn(&K) -> Option<R>,
        report: impl FnMut(Event<R>),
    ) {
        let step = Step::List(if query.may_start_stale { Freshness::Any } else { Freshness::Latest });
        let name = if query.names_one() {
            format!("{} ({})", K::PLURAL, query.fields)
        } else {
            K::PLURAL.to_owned()
        };
        let (verified, left_at, kind) = (Weak::new(), Instant::now(), PhantomData);
        let (restores, client, doubt) = (self.0.restores.subscribe(), self, None);
        let mut watcher =
            Watcher { client, query, name, reduce, report, step, verified, left_at, restores, doubt, kind };
        watcher.run().await;
    }
}

struct Watcher<K, Reduce, Report> {
    client: Client,
    query: Query,
    name: String,
    reduce: Reduce,
    report: Report,
    step: Step,
    /// The connection whose server is known not to be behind our version.
    verified: Weak<Connection>,
    /// When a list or watch last worked.
    left_at: Instant,
    restores: watch::Receiver<()>,
    doubt: Option<Doubt>,
    kind: PhantomData<fn(K)>,
}

impl<K: Object, R, Reduce: Fn(&K) -> Option<R>, Report: FnMut(Event<R>)> Watcher<K, Reduce, Report> {
    async fn run(&mut self) {
        let longest_pause = Duration::from_secs(if self.query.optional_for.is_some() { 300 } else { 8 });
        let new_backoff = || Backoff::new(Duration::from_millis(200), longest_pause);
        let (mut backoff, mut server_errors, mut repeats) = (new_backoff(), 0, Repeats::default());
        let is_unserved = OnceCell::new();
        loop {
            self.start_doubting();
            let (connection, started) = (self.client.connection().await, Instant::now());
            if self.restores.borrow_and_update().has_changed() {
                self.step = Step::List(Freshness::Latest);
            }
            let (verb, outcome) = match &self.step {
                Step::List(freshness) => ("list", self.list(&connection, freshness.clone()).await),
                Step::Watch(_) if !Weak::ptr_eq(&self.verified, &Arc::downgrade(&connection)) => {
                    ("list", self.verify(&connection).await)
                }
                Step::Watch(_) => ("watch", self.follow(&connection).await),
            };
            self.start_doubting();
            let has_lasted = verb == "watch" && self.left_at > started + Duration::from_secs(1);
            if has_lasted {
                (backoff, server_errors) = (new_backoff(), 0);
            }
            let mut failure = match outcome {
                Ok(()) if verb == "list" || has_lasted => continue,
                Ok(()) => None,
                Err(failure) => Some(failure),
            };
            let client = &self.client;
            if let Some(Failure::Refused { code: code @ 403, .. }) = &mut failure
                && self.query.optional_for.is_some()
                && *is_unserved.get_or_init(|| client.lacks::<K>(&connection)).await
            {
                *code = 404;
            }
            if let Some(failure) = &failure {
                self.recover(failure);
                self.complain(verb, failure, &connection, &mut repeats);
                if is_server_fault(failure) {
                    // Behind a balancer that ends TLS, the server may change while the connection stays.
                    self.verified = Weak::new();
                }
                if is_server_fault(failure) && self.query.optional_for.is_none() {
                    server_errors += 1;
                    if server_errors % ERRORS_BEFORE_LEAVING == 0 {
                        connection
                            .report_useless(format!("it keeps failing to {verb} {}: {failure}", self.name));
                    }
                }
            }
            // A pause that the server asked for holds until it is left, and is spread so that nodes return apart.
            let asked = failure.as_ref().map_or(Duration::ZERO, Failure::retry_after);
            let _ = timeout(between(asked, asked * 5 / 4), self.client.left(&connection.target)).await;
            tokio::select! {
                () = sleep(backoff.next().saturating_sub(asked)) => {}
                () = self.client.replaced(&connection) => {}
                () = self.client.0.denials.lifted.notified() => {}
            }
        }
    }

    fn start_doubting(&mut self) {
        if self.doubt.is_none() && self.query.optional_for.is_none() {
            self.doubt = Some(self.client.doubt());
        }
    }

    async fn list(&mut self, connection: &Arc<Connection>, freshness: Freshness) -> Result<(), Failure> {
        let (mut records, reduce) = (Vec::new(), &self.reduce);
        let listing = self
            .client
            .list_at(connection, &self.query, &freshness, |object| records.extend(reduce(&object)));
        let version = match listing.await {
            Err(Failure::Refused { is_behind: true, .. }) if matches!(freshness, Freshness::AtLeast(_)) => {
                self.step = Step::List(Freshness::Latest);
                return Ok(());
            }
            outcome => outcome?,
        };
        tracing::debug!(count = records.len(), version, "Listed {}", self.name);
        (self.report)(Event::Listed(records));
        (self.step, self.verified, self.left_at) =
            (Step::Watch(version), Arc::downgrade(connection), Instant::now());
        Ok(())
    }

    /// A watch from a revision that etcd has not reached is accepted and stays silent, so ask for the current
    /// one. That read goes to etcd's quorum: a server that merely lags gives the true figure too.
    async fn verify(&mut self, connection: &Arc<Connection>) -> Result<(), Failure> {
        let one_object =
            Query { namespace: K::IS_NAMESPACED.then_some("default"), ..Query::named("kubernetes") };
        let query = if self.query.names_one() { &self.query } else { &one_object };
        let current = self.client.list_at::<K>(connection, query, &Freshness::LatestUnpaged, drop).await?;
        let Step::Watch(seen) = &self.step else { return Ok(()) };
        if current.parse::<u64>().is_ok_and(|current| seen.parse().is_ok_and(|seen: u64| current < seen)) {
            tracing::warn!(
                "The cluster's revision went back from {seen} to {current}, as after an etcd restore; listing everything again"
            );
            // The revision may already have passed the version that another watch holds.
            self.client.0.restores.send_replace(());
        } else if self.left_at.elapsed() > LONG_ABSENCE {
            self.step = Step::List(Freshness::Latest);
        }
        self.verified = Arc::downgrade(connection);
        Ok(())
    }

    async fn follow(&mut self, connection: &Arc<Connection>) -> Result<(), Failure> {
        let Step::Watch(version) = &self.step else { return Ok(()) };
        let lifetime = between(Duration::from_secs(300), Duration::from_secs(600));
        let seconds = lifetime.as_secs().to_string();
        let request = self.query.request::<K>(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ]);
        let (client, mut restores) = (self.client.clone(), self.restores.clone());
        let mut body = client.send(connection, &request, ANSWER_LIMIT).await?;
        client.note_access(&self.name);
        self.doubt = None;
        let (mut reader, mut patience) = (WatchReader::new(body.encoding), lifetime + ANSWER_LIMIT);
        let read = async {
            loop {
                let Ok(piece) = timeout(patience, body.next()).await else {
                    let stall =
                        format!("its watch of {} sent nothing for {}s", self.name, patience.as_secs());
                    connection.report_useless(stall.clone());
                    return Err(Failure::Transport(stall));
                };
                let Some(piece) = piece? else { return Ok(()) };
                reader.push(&piece);
                while let Some(frame) = reader.next()? {
                    if matches!(frame, Frame::Bookmark(_)) {
                        patience = STALL_LIMIT;
                    }
                    self.apply(frame)?;
                }
            }
        };
        let outcome = tokio::select! {
            outcome = read => outcome,
            () = client.replaced(connection) => Ok(()),
            _ = restores.changed() => Ok(()),
        };
        self.left_at = Instant::now();
        outcome
    }

    fn apply(&mut self, frame: Frame) -> Result<(), Failure> {
        let (Frame::Changed(object) | Frame::Deleted(object) | Frame::Bookmark(object)) = &frame;
        let metadata = object.names()?;
        if !metadata.resource_version.is_empty() {
            self.step = Step::Watch(metadata.resource_version.clone());
        }
        match frame {
            Frame::Changed(object) => {
                (self.report)(Event::Changed(
                    metadata,
                    decode(&object).and_then(|object| (self.reduce)(&object)),
                ));
            }
            Frame::Deleted(_) => (self.report)(Event::Changed(metadata, None)),
            Frame::Bookmark(_) => {}
        }
        Ok(())
    }

    fn recover(&mut self, failure: &Failure) {
        let is_expired = failure.code() == Some(410);
        self.step = Step::List(match &self.step {
            Step::Watch(version) if is_expired || matches!(failure, Failure::Malformed(_)) => {
                Freshness::AtLeast(version.clone())
            }
            Step::List(Freshness::Latest) if is_expired => Freshness::LatestUnpaged,
            Step::List(_) if is_expired => Freshness::Latest,
            Step::List(_) if self.query.optional_for.is_some() => return (self.report)(Event::Unavailable),
            _ => return,
        });
    }

    fn complain(&self, verb: &str, failure: &Failure, connection: &Connection, repeats: &mut Repeats) {
        let cause = match (failure.code(), self.query.optional_for) {
            // A server that is starting denies everything until it has read the roles.
            (Some(403), _) if matches!(connection.health(), Health::Unready(_)) => return,
            (Some(403), optional_for) => {
                return self.client.note_denial(
                    &self.name,
                    format!("{verb} {}", K::PLURAL),
                    optional_for,
                    failure,
                );
            }
            (Some(404), Some(loss)) => {
                return tracing::debug!("This cluster has no {}, so going on without {loss}", K::PLURAL);
            }
            (Some(410), _) => return tracing::debug!("Listing {} again: {failure}", self.name),
            // The pool reports a lost server, once for all watches.
            (None, _) if connection.health() != Health::Good => return,
            (Some(401), _) => format!("{failure}: {}", self.client.0.identity.keyring.explain_refusal()),
            _ => failure.to_string(),
        };
        if repeats.is_due(&cause) {
            tracing::warn!(server = %connection.target, "Cannot {verb} {}, will try again: {cause}", self.name);
        }
    }
}

/// Whether another server might do better.
fn is_server_fault(failure: &Failure) -> bool {
    !matches!(failure, Failure::Credentials(_) | Failure::Refused { code: ..500, .. })
}
