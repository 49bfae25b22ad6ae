//! Opens a verified stream to an API server.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::proxies::{Protocol, Proxies, ProxyUrl};
use super::{Stream, tunnel};
use crate::identity::{Keys, Trust, client_config};
use crate::race::race;
use crate::{Failure, ServerUrl};

/// The resolver waits 5 s for a silent name server, and again for each search domain.
const LOOKUP_LIMIT: Duration = Duration::from_secs(60);
/// For each address. Long enough for one lost SYN, and short because a balancer may drop a flow that it sends
/// back to its caller.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(8);
/// Every API server's certificate has this name, and no kubelet's can.
const API_SERVER_NAME: &str = "kubernetes.default.svc";

/// One way to reach an API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub url: ServerUrl,
    /// Absent when a proxy resolves the name.
    pub address: Option<SocketAddr>,
    /// Whether the operator named it. Any other address must prove that it is an API server.
    pub is_seed: bool,
}

impl Target {
    pub fn discovered(address: SocketAddr) -> Self {
        Self { url: ServerUrl::of(address), address: Some(address), is_seed: false }
    }

    /// Whether both lead to the same listener.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.address == other.address && (self.address.is_some() || self.url == other.url)
    }

    fn name_to_verify(&self, keys: &Keys) -> Result<ServerName<'static>, Failure> {
        if !self.is_seed && !matches!(*keys.trust, Trust::Cluster { .. }) {
            return Err(Failure::Handshake(
                "it was discovered, and no authority is named to verify it".into(),
            ));
        }
        name_or(keys, if self.is_seed { self.url.host() } else { API_SERVER_NAME })
    }
}

fn name_or(keys: &Keys, host: &str) -> Result<ServerName<'static>, Failure> {
    keys.server_name.clone().map_or_else(|| name_of(host), Ok)
}

fn name_of(host: &str) -> Result<ServerName<'static>, Failure> {
    host.to_owned().try_into().map_err(|error| Failure::transport(&error))
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address.filter(|_| self.url.address().is_none()) {
            Some(resolved) => write!(f, "{} ({})", self.url, resolved.ip()),
            None => write!(f, "{}", self.url),
        }
    }
}

/// Opens streams to one server. Later ones resume the first one's TLS session, which spares the server a signature.
pub(super) struct Dialer {
    target: Target,
    proxy: Option<ProxyUrl>,
    /// Whether the proxy is given the requests themselves, and not asked for a tunnel.
    is_forwarded: bool,
    /// Those of the proxy, or else of the server. Looked up once, so that a slow resolver delays no request.
    addresses: OnceCell<Vec<SocketAddr>>,
    keys: Keys,
    /// Absent for plain HTTP.
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

impl Dialer {
    pub fn new(proxies: &Proxies, target: &Target, keys: &Keys) -> Result<Self, Failure> {
        // client-go's switch for a front whose HTTP/2 is broken.
        let is_http2_off = std::env::var_os("DISABLE_HTTP2").is_some_and(|value| !value.is_empty());
        let protocols: &[_] = if is_http2_off { &["http/1.1"] } else { &["h2", "http/1.1"] };
        Ok(Self::offering(protocols, proxies, target, keys)?.forwarding_plain_http())
    }

    /// Proxies commonly allow tunnels only to the ports of HTTPS.
    pub fn forwarding_plain_http(self) -> Self {
        let is_http_proxy = self.proxy.as_ref().is_some_and(|proxy| proxy.protocol != Protocol::Socks5);
        Self { is_forwarded: is_http_proxy && !self.target.url.is_tls(), ..self }
    }

    pub fn offering(
        protocols: &[&str],
        proxies: &Proxies,
        target: &Target,
        keys: &Keys,
    ) -> Result<Self, Failure> {
        let tls = || -> Result<_, Failure> {
            let mut config = config_of(keys)?;
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
            Ok((Arc::new(config), target.name_to_verify(keys)?))
        };
        let proxy = proxies.for_server(&target.url).cloned();
        let known = target.address.filter(|_| proxy.is_none()).map(|address| vec![address]);
        Ok(Self {
            target: target.clone(),
            proxy,
            is_forwarded: false,
            addresses: OnceCell::new_with(known),
            keys: keys.clone(),
            tls: target.url.is_tls().then(tls).transpose()?,
        })
    }

    /// The proxy that requests must be addressed to, if its streams are not tunnels.
    pub fn forwarder(&self) -> Option<&ProxyUrl> {
        self.proxy.as_ref().filter(|_| self.is_forwarded)
    }

    /// Returns the stream, and whether the server chose HTTP/2.
    pub async fn open(&self) -> Result<(Stream, bool), Failure> {
        let stream = match &self.proxy {
            Some(proxy) => self.through(proxy).await.map_err(|failure| {
                Failure::Transport(format!("through the proxy {}:{}: {failure}", proxy.host, proxy.port))
            })?,
            None => self.tcp(self.target.url.host(), self.target.url.port()).await?,
        };
        let Some((config, name)) = self.tls.clone() else { return Ok((stream, false)) };
        let stream = tls(stream, config, name).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), is_http2))
    }

    async fn through(&self, proxy: &ProxyUrl) -> Result<Stream, Failure> {
        let stream = match proxy.protocol {
            Protocol::Https => Box::new(self.tls_to(proxy).await?),
            Protocol::Http | Protocol::Socks5 => self.tcp(&proxy.host, proxy.port).await?,
        };
        if self.is_forwarded {
            return Ok(stream);
        }
        let tunnelled = handshake(tunnel::open(stream, proxy, &self.target.url)).await?;
        tunnelled.map_err(|error| Failure::transport(&*error))
    }

    /// Go applies the server's TLS settings to the proxy too. Failing those, the machine's roots may vouch for it.
    async fn tls_to(&self, proxy: &ProxyUrl) -> Result<TlsStream<Stream>, Failure> {
        let attempt = async |config, name| tls(self.tcp(&proxy.host, proxy.port).await?, config, name).await;
        let by_machine = async || {
            let config = client_config(Trust::machine().map_err(Failure::Transport)?.into(), None);
            attempt(config.map_err(|error| Failure::transport(&error))?, name_of(&proxy.host)?).await
        };
        if self.tls.is_none() {
            return by_machine().await;
        }
        match attempt(config_of(&self.keys)?, name_or(&self.keys, &proxy.host)?).await {
            Err(refusal @ Failure::Handshake(_)) => by_machine().await.or(Err(refusal)),
            outcome => outcome,
        }
    }

    async fn tcp(&self, host: &str, port: u16) -> Result<Stream, Failure> {
        let addresses = self.addresses.get_or_try_init(|| look_up(host, port)).await?;
        race(addresses.iter().copied().map(connect).collect()).await.map_err(|mut causes| {
            causes.dedup();
            Failure::Transport(causes.join("; "))
        })
    }
}

fn config_of(keys: &Keys) -> Result<ClientConfig, Failure> {
    client_config(Arc::clone(&keys.trust), keys.certificate.clone())
        .map_err(|error| Failure::transport(&error))
}

async fn look_up(host: &str, port: u16) -> Result<Vec<SocketAddr>, Failure> {
    let cause = match timeout(LOOKUP_LIMIT, tokio::net::lookup_host((host, port))).await {
        Ok(Ok(addresses)) => return Ok(addresses.collect()),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("the resolver gave no answer within {LOOKUP_LIMIT:?}"),
    };
    Err(Failure::Transport(format!("cannot resolve the name: {cause}")))
}

async fn connect(address: SocketAddr) -> Result<Stream, String> {
    let connect = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        // HTTP/1.1 has no pings, so only this ends a watch whose peer has vanished.
        let pause = Duration::from_secs(5);
        let keepalive = socket2::TcpKeepalive::new().with_time(pause).with_interval(pause).with_retries(5);
        socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        std::io::Result::Ok(stream)
    };
    match timeout(CONNECT_LIMIT, connect).await {
        Ok(Ok(stream)) => Ok(Box::new(stream)),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("no answer within {CONNECT_LIMIT:?}")),
    }
}

async fn handshake<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    let late = |_| Failure::Transport(format!("it did not finish the handshake within {HANDSHAKE_LIMIT:?}"));
    timeout(HANDSHAKE_LIMIT, work).await.map_err(late)
}

async fn tls(
    stream: Stream,
    config: impl Into<Arc<ClientConfig>>,
    name: ServerName<'static>,
) -> Result<TlsStream<Stream>, Failure> {
    handshake(TlsConnector::from(config.into()).connect(name, stream)).await?.map_err(|error| {
        Failure::Handshake(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            None => return Failure::transport(&error),
            Some(rustls::Error::InvalidCertificate(CertificateError::Other(reason))) => reason.to_string(),
            Some(rustls::Error::InvalidMessage(_)) => {
                "it does not speak TLS; check the port, and the scheme of the URL".to_owned()
            }
            Some(_) => format!(
                "the TLS handshake failed: {error}; it takes TLS 1.2 or 1.3 with AES-GCM or ChaCha20, and any client \
                 certificate that the server demands"
            ),
        })
    })
}
