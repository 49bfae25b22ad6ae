//! Finds a server that is ready when the current one is not.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::ranking::{Candidate, Role};
use super::{Pool, probe};
use crate::backoff::Backoff;
use crate::identity::Keys;
use crate::race::race;
use crate::transport::{Health, Target};
use crate::{Connection, Failure};

/// A server that has rebuffed probes for this long is not merely starting.
const REBUFF_PATIENCE: Duration = Duration::from_secs(10);

/// A server that could not be used.
pub(super) struct Miss {
    candidate: Candidate,
    failure: Failure,
    /// Present if it answered, though it is not ready.
    connection: Option<Connection>,
}

impl Pool {
    /// Tries every server, again and again, until one is ready. One that answers but is not ready is taken
    /// only in place of one that does not answer.
    pub(super) async fn search(&mut self, failed: Option<&Connection>) -> Connection {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(4));
        let mut first_rebuff = None;
        loop {
            let is_open = failed.is_some_and(|failed| !matches!(failed.health(), Health::Closed(_)));
            let misses = match self.try_all(failed.filter(|_| is_open)).await {
                Ok(connection) => return connection,
                Err(misses) => misses,
            };
            self.complain(&misses);
            if !misses.iter().any(|miss| probe::is_rebuff(&miss.failure)) {
                first_rebuff = None;
            } else if first_rebuff.get_or_insert_with(Instant::now).elapsed() > REBUFF_PATIENCE {
                self.prober.put_up_with_rebuffs();
            }
            let is_answering =
                failed.is_some_and(|failed| !matches!(failed.health(), Health::Silent | Health::Closed(_)));
            let answers = misses.iter().filter(|miss| miss.connection.is_some());
            let pause = answers.map(|miss| miss.failure.retry_after()).min().unwrap_or_default();
            let unready = misses.into_iter().find_map(|miss| Some((miss.connection?, miss.failure)));
            if let Some((connection, failure)) = unready.filter(|_| !is_answering) {
                connection.report_unready(format!("it is not ready: {failure}"));
                return connection;
            }
            sleep(backoff.next().max(pause)).await;
        }
    }

    pub(super) async fn try_all(&self, suspect: Option<&Connection>) -> Result<Connection, Vec<Miss>> {
        self.directory.resolve().await;
        let mut candidates = self.directory.candidates();
        let is_suspect =
            |target: &Target| suspect.is_some_and(|suspect| suspect.target.is_same_server(target));
        candidates.sort_by_key(|it| {
            (it.rank.0 == Role::Guess, is_suspect(&it.target) || self.is_avoided(&it.target))
        });
        let keys = self.client.0.identity.keyring.keys().await;
        race(candidates.into_iter().map(|candidate| self.attempt(candidate, keys.clone())).collect()).await
    }

    async fn attempt(&self, candidate: Candidate, keys: Result<Keys, Failure>) -> Result<Connection, Miss> {
        let opened = async { Connection::open(&self.client.0.identity, &candidate.target, &keys?).await };
        let (failure, connection) = match opened.await {
            Err(failure) => (failure, None),
            Ok(connection) => match self.prober.ask(&connection).await {
                Ok(_) => return Ok(connection),
                Err(failure) => (failure, (connection.health() == Health::Good).then_some(connection)),
            },
        };
        Err(Miss { candidate, failure, connection })
    }

    fn complain(&mut self, misses: &[Miss]) {
        let mut causes = self.directory.problems();
        for Miss { candidate, failure, .. } in
            misses.iter().filter(|miss| miss.candidate.rank.0 != Role::Guess)
        {
            let cause = format!("{}: {failure}", candidate.target);
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
        causes.sort();
        let mut message = format!("No API server is ready; still trying all of them. {}", causes.join("; "));
        if self.directory.has_only_the_in_cluster_address()
            && misses.iter().all(|miss| matches!(miss.failure, Failure::Transport(_)))
        {
            message += ". That address comes from KUBERNETES_SERVICE_HOST and is probably the `kubernetes` ClusterIP, \
                which nothing serves until a proxy runs on this node; pass --api-server with a real address";
        }
        if misses.iter().any(|miss| miss.failure.code() == Some(401)) {
            message = format!("{message}: {}", self.client.0.identity.keyring.explain_refusal());
        }
        if self.repeats.is_due(&message) {
            tracing::error!("{message}");
        }
    }
}
