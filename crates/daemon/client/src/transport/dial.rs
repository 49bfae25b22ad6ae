//! Opens a stream to a server: name resolution, TCP, any proxy, and TLS.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kubeconfig::ServerUrl;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::proxies::{Protocol, Proxies, ProxyUrl};
use super::{Stream, tunnel};
use crate::failure::{Failure, within};
use crate::identity::{Credentials, Verifier, client_config};
use crate::race::race;

/// This is long because the resolver waits 5 s for a silent name server, and does so again for each search domain.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for each address. It allows for one lost SYN. It is short because some load balancers drop a connection
/// that they route back to the node that made it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
/// Every API server's certificate has this name, and a kubelet cannot get a certificate with it.
const API_SERVER_NAME: &str = "kubernetes.default.svc";

/// One address of an API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub url: ServerUrl,
    /// `None` if the name is resolved later, by the [`Dialer`] or by a proxy.
    pub address: Option<SocketAddr>,
    /// Whether the settings name the server. Any other server must prove that it is an API server.
    pub is_seed: bool,
}

impl Target {
    pub fn seed(url: ServerUrl) -> Self {
        Self { address: url.address(), url, is_seed: true }
    }

    pub fn discovered(address: SocketAddr) -> Self {
        Self { url: ServerUrl::of(address), address: Some(address), is_seed: false }
    }

    /// Whether both have the same address or, without one, the same URL.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.address == other.address && (self.address.is_some() || self.url == other.url)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address.filter(|_| self.url.address().is_none()) {
            Some(resolved) => write!(f, "{} ({})", self.url, resolved.ip()),
            None => write!(f, "{}", self.url),
        }
    }
}

/// Opens streams to one server. Later streams resume the first one's TLS session, which saves the server a signature.
pub(super) struct Dialer {
    url: ServerUrl,
    proxy: Option<ProxyUrl>,
    /// Whether requests are sent to the proxy for it to forward, and not through a tunnel.
    is_forwarded: bool,
    /// The addresses of the proxy, or else of the server. They are resolved once, so a slow resolver delays only the
    /// first stream.
    addresses: OnceCell<Vec<SocketAddr>>,
    credentials: Credentials,
    /// `None` for plain HTTP.
    tls: Option<Tls>,
}

impl Dialer {
    pub fn new(
        proxies: &Proxies,
        target: &Target,
        credentials: &Credentials,
        offers_http2: bool,
    ) -> Result<Self, Failure> {
        if !target.is_seed && !matches!(*credentials.verifier, Verifier::ClusterCa(_)) {
            return Err(Failure::Handshake(
                "it was discovered, and no authority is named to verify it".into(),
            ));
        }
        let url = target.url.clone();
        let name = if target.is_seed { url.host() } else { API_SERVER_NAME };
        let protocols: &[_] = if offers_http2 { &["h2", "http/1.1"] } else { &["http/1.1"] };
        let proxy = proxies.for_server(&url).cloned();
        Ok(Self {
            tls: url.is_tls().then(|| Tls::new(credentials, name, protocols)).transpose()?,
            // Plain HTTP is forwarded, because proxies commonly allow CONNECT only to HTTPS ports.
            is_forwarded: !url.is_tls()
                && proxy.as_ref().is_some_and(|proxy| proxy.protocol != Protocol::Socks5),
            addresses: OnceCell::new_with(
                target.address.filter(|_| proxy.is_none()).map(|address| vec![address]),
            ),
            credentials: credentials.clone(),
            proxy,
            url,
        })
    }

    /// Asks any proxy for a tunnel, even for plain HTTP.
    pub fn always_tunnelling(self) -> Self {
        Self { is_forwarded: false, ..self }
    }

    /// The proxy that streams end at, if it forwards requests and opens no tunnel.
    pub fn forward_proxy(&self) -> Option<&ProxyUrl> {
        self.proxy.as_ref().filter(|_| self.is_forwarded)
    }

    /// Returns the stream, and whether the server chose HTTP/2.
    pub async fn open(&self) -> Result<(Stream, bool), Failure> {
        let stream = match &self.proxy {
            Some(proxy) => self.open_through(proxy).await.map_err(|failure| {
                Failure::Transport(format!("through the proxy {}:{}: {failure}", proxy.host, proxy.port))
            })?,
            None => self.open_tcp(self.url.host(), self.url.port()).await?,
        };
        let Some(tls) = &self.tls else { return Ok((stream, false)) };
        let stream = tls.handshake(stream).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), is_http2))
    }

    async fn open_through(&self, proxy: &ProxyUrl) -> Result<Stream, Failure> {
        let stream = match proxy.protocol {
            Protocol::Https => Box::new(self.open_tls_to(proxy).await?),
            Protocol::Http | Protocol::Socks5 => self.open_tcp(&proxy.host, proxy.port).await?,
        };
        if self.is_forwarded {
            return Ok(stream);
        }
        within(HANDSHAKE_TIMEOUT, async {
            tunnel::open(stream, proxy, &self.url).await.map_err(Failure::transport)
        })
        .await
    }

    /// Like Go, verifies an HTTPS proxy with the server's TLS settings. If that fails, tries the system's roots.
    async fn open_tls_to(&self, proxy: &ProxyUrl) -> Result<TlsStream<Stream>, Failure> {
        let attempt = async |credentials: &Credentials| {
            Tls::new(credentials, &proxy.host, &[])?
                .handshake(self.open_tcp(&proxy.host, proxy.port).await?)
                .await
        };
        let with_system_roots = async || {
            let verifier = Verifier::system_roots().map_err(Failure::transport)?.into();
            attempt(&Credentials { verifier, ..Credentials::default() }).await
        };
        if self.tls.is_none() {
            return with_system_roots().await;
        }
        match attempt(&self.credentials).await {
            Err(refusal @ Failure::Handshake(_)) => with_system_roots().await.or(Err(refusal)),
            result => result,
        }
    }

    async fn open_tcp(&self, host: &str, port: u16) -> Result<Stream, Failure> {
        let lookup = async {
            tokio::net::lookup_host((host, port)).await.map(Vec::from_iter).map_err(Failure::transport)
        };
        let addresses = self.addresses.get_or_try_init(|| within(LOOKUP_TIMEOUT, lookup)).await;
        let addresses =
            addresses.map_err(|failure| Failure::Transport(format!("cannot resolve the name: {failure}")))?;
        let attempt = |&address| {
            within(CONNECT_TIMEOUT, async move { connect(address).await.map_err(Failure::transport) })
        };
        race(addresses.iter().map(attempt).collect()).await.map_err(|failures| {
            let mut causes: Vec<_> = failures.iter().map(Failure::to_string).collect();
            causes.dedup();
            Failure::Transport(causes.join("; "))
        })
    }
}

async fn connect(address: SocketAddr) -> std::io::Result<Stream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    // HTTP/1.1 has no pings, so only TCP keepalive ends a watch whose server has vanished.
    let interval = Duration::from_secs(5);
    let keepalive = socket2::TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(5);
    socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    Ok(Box::new(stream))
}

/// The TLS settings for one peer.
struct Tls {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl Tls {
    /// Verifies the peer as `host`, unless the credentials have a `tls-server-name`. `protocols` are offered by ALPN.
    fn new(credentials: &Credentials, host: &str, protocols: &[&str]) -> Result<Self, Failure> {
        let Credentials { verifier, certificate, server_name, .. } = credentials.clone();
        let mut config = client_config(verifier, certificate).map_err(Failure::transport)?;
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let name = server_name.map_or_else(|| host.to_owned().try_into(), Ok).map_err(Failure::transport)?;
        Ok(Self { config: config.into(), name })
    }

    async fn handshake(&self, stream: Stream) -> Result<TlsStream<Stream>, Failure> {
        let handshake = TlsConnector::from(Arc::clone(&self.config)).connect(self.name.clone(), stream);
        let late =
            |_| Failure::Transport(format!("it did not finish the handshake within {HANDSHAKE_TIMEOUT:?}"));
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(late)?.map_err(|error| {
            Failure::Handshake(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                None => return Failure::transport(error),
                Some(rustls::Error::InvalidCertificate(CertificateError::Other(reason))) => reason.to_string(),
                Some(rustls::Error::InvalidMessage(_)) => {
                    "it does not speak TLS; check the port, and the scheme of the URL".to_owned()
                }
                Some(_) => format!(
                    "the TLS handshake failed: {error}; check that the server offers TLS 1.2 or 1.3 with AES-GCM or \
                     ChaCha20 (CBC cipher suites are not supported), and whether it requires a client certificate"
                ),
            })
        })
    }
}
