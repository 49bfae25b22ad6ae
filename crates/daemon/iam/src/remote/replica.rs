//! An agent's connection to one server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use iam_config::SERVER_NAME;
use parking_lot::Mutex;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::directory::Entry;
use super::wire::ALPN;

/// For TCP and TLS together. It allows for one lost SYN, and the next server is tried long before it ends.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// While a request is open, a silent server is pinged after this long, and given up after as long again.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// For how long a server that has failed is tried last.
const PENALTY: Duration = Duration::from_secs(30);

type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Sender = SendRequest<Full<Bytes>>;

pub struct Replica {
    /// The name of its node.
    pub name: String,
    pub entry: Entry,
    /// The open connection, or the last failure to open one with its time. The lock is held while connecting, so
    /// that concurrent requests share one attempt.
    connection: tokio::sync::Mutex<Option<Result<Sender, (Instant, String)>>>,
    failed_at: Mutex<Option<Instant>>,
}

impl Replica {
    pub fn new(name: &str, entry: &Entry) -> Self {
        Self { name: name.to_owned(), entry: entry.clone(), connection: None.into(), failed_at: None.into() }
    }

    pub fn is_connected(&self) -> bool {
        self.connection.try_lock().is_ok_and(|it| matches!(&*it, Some(Ok(sender)) if !sender.is_closed()))
    }

    pub fn has_failed(&self) -> bool {
        self.failed_at.lock().is_some_and(|time| time.elapsed() < PENALTY)
    }

    pub fn set_failed(&self, has_failed: bool) {
        *self.failed_at.lock() = has_failed.then(Instant::now);
    }

    /// The open connection, or a new one.
    pub async fn connect(&self) -> Result<Sender, String> {
        let (asked_at, mut connection) = (Instant::now(), self.connection.lock().await);
        match &*connection {
            Some(Ok(sender)) if !sender.is_closed() => return Ok(sender.clone()),
            Some(Err((time, cause))) if *time >= asked_at => return Err(cause.clone()),
            _ => {}
        }
        let attempt = async |address: SocketAddr| match timeout(CONNECT_TIMEOUT, self.open(address)).await {
            Ok(result) => result.map_err(|error| format!("{address}: {error}")),
            Err(_) => Err(format!("{address}: no answer within {CONNECT_TIMEOUT:?}")),
        };
        let attempts = Vec::from_iter(self.entry.addresses.clone().into_iter().map(attempt));
        let result = client::race(attempts).await.map_err(|causes| causes.join("; "));
        *connection = Some(result.clone().map_err(|cause| (Instant::now(), cause)));
        result.inspect_err(|_| self.set_failed(true))
    }

    /// Trusts the entry's own certificates and nothing else.
    async fn open(&self, address: SocketAddr) -> Result<Sender, BoxError> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut roots = RootCertStore::empty();
        for certificate in &self.entry.certificates {
            roots.add(BASE64_STANDARD.decode(certificate)?.into())?;
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?;
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![ALPN.to_vec()];
        let stream = TlsConnector::from(Arc::new(config)).connect(SERVER_NAME.try_into()?, stream).await?;
        let mut builder = Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_INTERVAL);
        let (sender, driver) = builder.handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(sender)
    }
}
