//! The handle through which a daemon makes requests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::access::Denials;
use crate::transport::{Body, Health, Request, Target};
use crate::{Connection, Failure, Identity, pool};

const POST_LIMIT: Duration = Duration::from_secs(15);

/// How a daemon uses the API servers.
#[derive(Clone, Debug)]
pub struct Options {
    /// What sets this node apart, so that nodes spread over the servers.
    pub node_name: String,
    /// Whether to look for servers beyond those that were named.
    pub discovers: bool,
    /// Where discovered servers are remembered.
    pub state_dir: PathBuf,
    /// The ClusterRole that grants all that the daemon needs, to name when something is denied.
    pub cluster_role: &'static str,
    /// An address at which this process itself listens, which is never taken for a server.
    pub own_address: Option<SocketAddr>,
    /// Whether to ask for JSON instead of protobuf.
    pub asks_for_json: bool,
}

/// What requests are counted by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestCount {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    /// The server's `host:port`.
    pub host: String,
    /// The HTTP method.
    pub method: String,
}

/// Figures for metrics.
#[derive(Clone, Debug)]
pub struct Statistics {
    /// The URL of the server in use, if the connection to it is open.
    pub server: Option<String>,
    /// How often a failed server was left for another.
    pub failovers: u64,
    /// For how long changes may have been missed; zero while every watch is open on a server that is well.
    pub data_age: Duration,
    /// The requests made so far.
    pub requests: BTreeMap<RequestCount, u64>,
}

/// A daemon's access to the API servers. Copies share one connection.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub identity: Identity,
    pub options: Options,
    pub current: watch::Sender<Option<Arc<Connection>>>,
    pub addresses: watch::Sender<BTreeSet<SocketAddr>>,
    /// Told when any watch finds that etcd was restored.
    pub restores: watch::Sender<()>,
    pub denials: Denials,
    pub counts: Mutex<Counts>,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub failovers: u64,
    requests: BTreeMap<RequestCount, u64>,
    /// How many reasons there are to doubt the data, and since when there has been one.
    doubts: Option<(usize, Instant)>,
}

/// While one of these lives, the data counts as ageing.
pub(crate) struct Doubt(Client);

impl Drop for Doubt {
    fn drop(&mut self) {
        let doubts = &mut self.0.0.counts.lock().doubts;
        *doubts = doubts.filter(|(count, _)| *count > 1).map(|(count, since)| (count - 1, since));
    }
}

impl Client {
    /// Starts keeping a connection to the best server, on the current Tokio runtime.
    pub fn start(identity: Identity, options: Options) -> Self {
        let client = Self(Arc::new(Shared {
            identity,
            options,
            current: watch::Sender::new(None),
            addresses: watch::Sender::default(),
            restores: watch::Sender::default(),
            denials: Denials::default(),
            counts: Mutex::default(),
        }));
        pool::start(&client);
        client
    }

    /// Waits for an open connection.
    pub async fn connection(&self) -> Arc<Connection> {
        let mut current = self.0.current.subscribe();
        loop {
            let connection = current.borrow_and_update().clone();
            match connection.filter(|connection| !matches!(connection.health(), Health::Closed(_))) {
                Some(connection) => return connection,
                None => drop(current.changed().await),
            }
        }
    }

    /// Waits until another connection has taken the place of `connection`.
    pub(crate) async fn replaced(&self, connection: &Arc<Connection>) {
        let is_other =
            |current: &Option<_>| current.as_ref().is_some_and(|current| !Arc::ptr_eq(current, connection));
        drop(self.0.current.subscribe().wait_for(is_other).await);
    }

    /// Waits until a server other than `target` is in use.
    pub(crate) async fn left(&self, target: &Target) {
        let is_other = |current: &Option<Arc<Connection>>| {
            current.as_ref().is_some_and(|current| !current.target.is_same_server(target))
        };
        drop(self.0.current.subscribe().wait_for(is_other).await);
    }

    /// Follows the addresses of all known API servers, and of any balancer before them.
    pub fn server_addresses(&self) -> watch::Receiver<BTreeSet<SocketAddr>> {
        self.0.addresses.subscribe()
    }

    /// The current figures.
    pub fn statistics(&self) -> Statistics {
        let connection =
            self.0.current.borrow().clone().filter(|it| !matches!(it.health(), Health::Closed(_)));
        let counts = self.0.counts.lock();
        Statistics {
            server: connection.map(|connection| connection.target.url.to_string()),
            failovers: counts.failovers,
            data_age: counts.doubts.map_or(Duration::ZERO, |(_, since)| since.elapsed()),
            requests: counts.requests.clone(),
        }
    }

    pub(crate) fn doubt(&self) -> Doubt {
        self.0.counts.lock().doubts.get_or_insert_with(|| (0, Instant::now())).0 += 1;
        Doubt(self.clone())
    }

    /// Creates an object, once a server can be reached, and returns the answer.
    pub async fn post(&self, path: &str, object: &serde_json::Value) -> Result<serde_json::Value, Failure> {
        let request = Request::send(Method::POST, path, "application/json", object);
        let answer = self.fetch(&*self.connection().await, &request, POST_LIMIT).await?;
        serde_json::from_slice(&answer).map_err(|error| Failure::Malformed(error.to_string()))
    }

    /// Changes an object by a JSON Patch, once a server can be reached.
    pub async fn patch(&self, path: &str, steps: &serde_json::Value) -> Result<(), Failure> {
        let request = Request::send(Method::PATCH, path, "application/json-patch+json", steps);
        self.fetch(&*self.connection().await, &request, POST_LIMIT).await.map(drop)
    }

    /// Makes a request whose answer is short.
    pub(crate) async fn fetch(
        &self,
        connection: &Connection,
        request: &Request,
        limit: Duration,
    ) -> Result<Vec<u8>, Failure> {
        within(limit, self.send(connection, request, limit).await?.start()).await
    }

    /// Makes a request, and again at once if other credentials are at hand after a 401. `limit` is for
    /// the server alone, since a credential plugin may take longer.
    pub(crate) async fn send(
        &self,
        connection: &Connection,
        request: &Request,
        limit: Duration,
    ) -> Result<Body, Failure> {
        let keyring = &self.0.identity.keyring;
        let mut keys = keyring.keys().await?;
        // The token that was read, a newer one, and the last that was accepted.
        let mut attempts = 3;
        loop {
            let outcome = within(limit, self.exchange(connection, request, &keys)).await;
            let is_refused = outcome.as_ref().is_err_and(|failure| failure.code() == Some(401));
            if is_refused || outcome.is_ok() {
                keyring.note(&keys, !is_refused).await;
            }
            if !is_refused {
                return outcome;
            }
            let sent = std::mem::replace(&mut keys, keyring.keys().await?);
            attempts -= 1;
            if !keys.has_same_certificate(&connection.keys) {
                connection.close("the client certificate was renewed");
            } else if keys.token != sent.token && attempts > 0 {
                continue;
            }
            return outcome;
        }
    }

    async fn exchange(
        &self,
        connection: &Connection,
        request: &Request,
        keys: &crate::identity::Keys,
    ) -> Result<Body, Failure> {
        let accept = request.accept.or(self.0.options.asks_for_json.then_some("application/json, */*"));
        let answer = connection.send(&Request { accept, ..request.clone() }, keys).await;
        let code = answer.as_ref().ok().map(|answer| answer.status().as_u16());
        let count = RequestCount {
            code,
            host: connection.target.url.authority(),
            method: request.method.to_string(),
        };
        *self.0.counts.lock().requests.entry(count).or_default() += 1;
        tracing::debug!(server = %connection.target, path = request.path, code, "Request");
        // With no answer at all, it is of no use for the next request either.
        let (head, body) = answer.inspect_err(|failure| connection.close(&failure.to_string()))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let body = body.start().await.unwrap_or_default();
        Err(Failure::from_answer(head.status.as_u16(), head.headers.get(http::header::RETRY_AFTER), &body))
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    timeout(limit, work)
        .await
        .unwrap_or_else(|_| Err(Failure::Transport(format!("no answer within {limit:?}"))))
}
