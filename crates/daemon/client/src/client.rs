//! The handle through which a daemon makes requests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::denials::Denials;
use crate::failure::within;
use crate::identity::Credentials;
use crate::transport::{Body, MAX_SHORT_BODY_LEN, Request};
use crate::{Connection, Failure, Identity, wire};

const WRITE_TIMEOUT: Duration = Duration::from_secs(15);

/// How a daemon uses the API servers.
#[derive(Clone, Debug)]
pub struct Options {
    /// The node's name. Its hash spreads nodes evenly over the servers.
    pub node_name: String,
    /// Whether to discover servers in addition to those that the settings name.
    pub discovers: bool,
    /// The directory in which discovered servers are saved.
    pub state_dir: PathBuf,
    /// The ClusterRole that grants all that the daemon needs. The log recommends it when a request is denied.
    pub cluster_role: &'static str,
    /// An address that this process listens on. It is never used as a server.
    pub own_address: Option<SocketAddr>,
    /// Whether to ask for JSON instead of protobuf.
    pub asks_for_json: bool,
}

/// The labels of the request counter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestCount {
    /// The HTTP status, if there was an response.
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
    /// How often the client has failed over to another server.
    pub failovers: u64,
    /// For how long changes may have been missed. It is zero while every required watch is open on a healthy
    /// server.
    pub data_age: Duration,
    /// The requests made so far.
    pub requests: BTreeMap<RequestCount, u64>,
}

/// A daemon's client for the API servers. Clones share one connection.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub identity: Identity,
    pub options: Options,
    /// The connection that requests use. The pool replaces it.
    pub current: watch::Sender<Option<Arc<Connection>>>,
    /// The addresses of all known servers.
    pub addresses: watch::Sender<BTreeSet<SocketAddr>>,
    /// Signalled when any watch finds that etcd was restored from a backup.
    pub etcd_restores: watch::Sender<()>,
    pub denials: Arc<Denials>,
    pub counts: Mutex<Counts>,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub failovers: u64,
    requests: BTreeMap<RequestCount, u64>,
    /// How many [`StaleGuard`]s exist, and since when there has been at least one.
    stale: Option<(usize, Instant)>,
}

/// Marks the watched data as possibly out of date. [`Statistics::data_age`] grows while any guard exists.
pub(crate) struct StaleGuard(Client);

impl Drop for StaleGuard {
    fn drop(&mut self) {
        let stale = &mut self.0.0.counts.lock().stale;
        *stale = stale.filter(|(count, _)| *count > 1).map(|(count, since)| (count - 1, since));
    }
}

impl Client {
    /// A client with no connection. [`Client::start`] also starts the pool, which provides connections.
    pub(crate) fn new(identity: Identity, options: Options) -> Self {
        Self(Arc::new(Shared {
            identity,
            options,
            current: watch::Sender::default(),
            addresses: watch::Sender::default(),
            etcd_restores: watch::Sender::default(),
            denials: Arc::default(),
            counts: Mutex::default(),
        }))
    }

    /// Waits for an open connection.
    pub async fn connection(&self) -> Arc<Connection> {
        let mut current = self.0.current.subscribe();
        loop {
            let connection = current.borrow_and_update().clone();
            match connection.filter(|connection| connection.is_open()) {
                Some(connection) => return connection,
                None => drop(current.changed().await),
            }
        }
    }

    /// Waits until the current connection meets `condition`.
    pub(crate) async fn wait_for_connection(&self, condition: impl Fn(&Arc<Connection>) -> bool) {
        drop(self.0.current.subscribe().wait_for(|current| current.as_ref().is_some_and(&condition)).await);
    }

    /// The addresses of all known API servers and their load balancers, as they change.
    pub fn server_addresses(&self) -> watch::Receiver<BTreeSet<SocketAddr>> {
        self.0.addresses.subscribe()
    }

    /// The current figures.
    pub fn statistics(&self) -> Statistics {
        let connection = self.0.current.borrow().clone().filter(|it| it.is_open());
        let counts = self.0.counts.lock();
        Statistics {
            server: connection.map(|connection| connection.target.url.to_string()),
            failovers: counts.failovers,
            data_age: counts.stale.map_or(Duration::ZERO, |(_, since)| since.elapsed()),
            requests: counts.requests.clone(),
        }
    }

    pub(crate) fn stale_guard(&self) -> StaleGuard {
        self.0.counts.lock().stale.get_or_insert_with(|| (0, Instant::now())).0 += 1;
        StaleGuard(self.clone())
    }

    /// Waits for a connection, creates an object, and returns the response.
    pub async fn post(&self, path: &str, object: &serde_json::Value) -> Result<serde_json::Value, Failure> {
        let request = Request::json(Method::POST, path, "application/json", object);
        let response = self.fetch(&*self.connection().await, &request, WRITE_TIMEOUT).await?;
        serde_json::from_slice(&response).map_err(Failure::malformed)
    }

    /// Waits for a connection, and applies a JSON Patch to an object.
    pub async fn patch(&self, path: &str, operations: &serde_json::Value) -> Result<(), Failure> {
        let request = Request::json(Method::PATCH, path, "application/json-patch+json", operations);
        self.fetch(&*self.connection().await, &request, WRITE_TIMEOUT).await.map(drop)
    }

    /// Waits for a connection, and applies a JSON merge patch to an object.
    pub async fn merge(&self, path: &str, patch: &serde_json::Value) -> Result<(), Failure> {
        let request = Request::json(Method::PATCH, path, "application/merge-patch+json", patch);
        self.send(&*self.connection().await, &request, WRITE_TIMEOUT).await.map(drop)
    }

    /// Waits for a connection, and reads a short JSON document that is not a Kubernetes object.
    pub async fn get<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let request = Request { accept: Some("application/json, */*"), ..Request::get(path) };
        let response = self.fetch(&*self.connection().await, &request, WRITE_TIMEOUT).await?;
        serde_json::from_slice(&response).map_err(Failure::malformed)
    }

    /// Makes a request and reads its response, which should be short.
    pub(crate) async fn fetch(
        &self,
        connection: &Connection,
        request: &Request,
        timeout: Duration,
    ) -> Result<Vec<u8>, Failure> {
        within(timeout, self.send(connection, request, timeout).await?.read_up_to(MAX_SHORT_BODY_LEN)).await
    }

    /// Makes a request. After a 401, repeats it at once if another token is available. `timeout` does not cover the
    /// exec plugin, which may take longer.
    pub(crate) async fn send(
        &self,
        connection: &Connection,
        request: &Request,
        timeout: Duration,
    ) -> Result<Body, Failure> {
        let store = &self.0.identity.credentials;
        let mut credentials = store.get().await?;
        // At most three tokens can differ: the one read first, a newer one, and the last accepted one.
        let mut attempts = 3;
        loop {
            let result = within(timeout, self.send_once(connection, request, &credentials)).await;
            let is_unauthorized = result.as_ref().is_err_and(|failure| failure.code() == Some(401));
            if is_unauthorized || result.is_ok() {
                store.record(&credentials, !is_unauthorized).await;
            }
            if !is_unauthorized {
                return result;
            }
            let sent = std::mem::replace(&mut credentials, store.get().await?);
            attempts -= 1;
            if !credentials.has_same_certificate(&connection.credentials) {
                connection.close("the client certificate was renewed");
            } else if credentials.token != sent.token && attempts > 0 {
                continue;
            }
            return result;
        }
    }

    async fn send_once(
        &self,
        connection: &Connection,
        request: &Request,
        credentials: &Credentials,
    ) -> Result<Body, Failure> {
        let accept = request.accept.or(self.0.options.asks_for_json.then_some("application/json, */*"));
        let response = connection.send(&Request { accept, ..request.clone() }, credentials).await;
        let code = response.as_ref().ok().map(|response| response.status().as_u16());
        let (host, method) = (connection.target.url.authority(), request.method.to_string());
        *self.0.counts.lock().requests.entry(RequestCount { code, host, method }).or_default() += 1;
        tracing::debug!(server = %connection.target, path = request.path, code, "Request");
        // A connection that gave no response at all would fail the next request too.
        let (head, body) =
            response.inspect_err(|failure| connection.close(&failure.to_string()))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let body = body.read_up_to(MAX_SHORT_BODY_LEN).await.unwrap_or_default();
        Err(wire::refusal(head.status.as_u16(), &head.headers, &body))
    }
}
