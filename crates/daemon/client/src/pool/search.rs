//! Finds a server that is ready when the current one is not.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::ranking::{Candidate, Role};
use super::{Pool, probe};
use crate::backoff::Backoff;
use crate::identity::Credentials;
use crate::race::race;
use crate::transport::{Health, Target};
use crate::{Connection, Failure};

/// A starting server answers 401 or 403 for a moment. After this long, the identity probably has no access to
/// `/readyz`.
const AUTH_ERROR_GRACE: Duration = Duration::from_secs(10);

/// A server that could not be used.
pub(super) struct FailedAttempt {
    candidate: Candidate,
    failure: Failure,
    /// The open connection, if the server responded but is not ready.
    connection: Option<Connection>,
}

impl Pool {
    /// Tries all servers until one is ready. A server that responds but is not ready is accepted only if `failed`,
    /// the current connection, does not respond at all.
    pub(super) async fn search(&mut self, failed: Option<&Connection>) -> Connection {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(4));
        let mut first_auth_error = None;
        loop {
            let attempts = match self.try_all(failed.filter(|failed| failed.is_open())).await {
                Ok(connection) => return connection,
                Err(attempts) => attempts,
            };
            self.log_failure(&attempts);
            if !attempts.iter().any(|attempt| probe::is_auth_error(&attempt.failure)) {
                first_auth_error = None;
            } else if first_auth_error.get_or_insert_with(Instant::now).elapsed() > AUTH_ERROR_GRACE {
                self.prober.tolerate_auth_errors();
            }
            let is_responding = failed.is_some_and(|failed| {
                !matches!(failed.health.get(), Health::Unresponsive | Health::Closed(_))
            });
            let responses = attempts.iter().filter(|attempt| attempt.connection.is_some());
            let delay = responses.map(|attempt| attempt.failure.retry_after()).min().unwrap_or_default();
            let unready =
                attempts.into_iter().find_map(|attempt| Some((attempt.connection?, attempt.failure)));
            if let Some((connection, failure)) = unready.filter(|_| !is_responding) {
                connection.health.set(Health::Unready(format!("it is not ready: {failure}")));
                return connection;
            }
            sleep(backoff.next().max(delay)).await;
        }
    }

    /// Races all servers once, in order of preference. `failed` and any avoided server go after the other known ones.
    pub(super) async fn try_all(
        &self,
        failed: Option<&Connection>,
    ) -> Result<Connection, Vec<FailedAttempt>> {
        self.servers.resolve().await;
        let mut candidates = self.servers.candidates();
        let is_failed = |target: &Target| failed.is_some_and(|failed| failed.target.is_same_server(target));
        candidates.sort_by_key(|it| {
            (it.rank.0 == Role::Guess, is_failed(&it.target) || self.is_avoided(&it.target))
        });
        let credentials = self.client.0.identity.credentials.get().await;
        race(candidates.into_iter().map(|candidate| self.attempt(candidate, credentials.clone())).collect())
            .await
    }

    async fn attempt(
        &self,
        candidate: Candidate,
        credentials: Result<Credentials, Failure>,
    ) -> Result<Connection, FailedAttempt> {
        let opened =
            async { Connection::open(&self.client.0.identity, &candidate.target, &credentials?).await };
        let (failure, connection) = match opened.await {
            Err(failure) => (failure, None),
            Ok(connection) => match self.prober.probe(&connection).await {
                Ok(_) => return Ok(connection),
                Err(failure) => (failure, (connection.health.get() == Health::Good).then_some(connection)),
            },
        };
        Err(FailedAttempt { candidate, failure, connection })
    }

    fn log_failure(&mut self, attempts: &[FailedAttempt]) {
        let known = attempts.iter().filter(|attempt| attempt.candidate.rank.0 != Role::Guess);
        let mut causes = self.servers.lookup_errors();
        causes.extend(known.map(|attempt| format!("{}: {}", attempt.candidate.target, attempt.failure)));
        causes.sort();
        causes.dedup();
        let mut message = format!("No API server is ready; still trying all of them. {}", causes.join("; "));
        if self.servers.has_only_the_in_cluster_address()
            && attempts.iter().all(|attempt| matches!(attempt.failure, Failure::Transport(_)))
        {
            message += ". That address comes from KUBERNETES_SERVICE_HOST and is probably the `kubernetes` ClusterIP, \
                which nothing serves until a proxy runs on this node; pass --api-server with a real address";
        }
        if attempts.iter().any(|attempt| attempt.failure.code() == Some(401)) {
            message = format!("{message}: {}", self.client.0.identity.credentials.explain_unauthorized());
        }
        if self.throttle.allows(&message) {
            tracing::error!("{message}");
        }
    }
}
