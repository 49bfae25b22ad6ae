//! HTTP/1.1 with services other than the API, through the proxies and with the roots that a Go program would use.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::dial::Dialer;
use super::{Proxies, Target};
use crate::identity::{Keys, Source, Trust};
use crate::{Failure, ServerUrl};

const MAX_IDLE_CONNECTIONS: usize = 4;
const MAX_BODY_LEN: usize = 1 << 20;

/// A client for short requests and answers. The caller limits the time that they take.
pub struct Outbound {
    proxies: Proxies,
    /// The machine's roots are read on first use, since plain HTTP needs none.
    trust: OnceLock<Arc<Trust>>,
    idle: Mutex<Vec<(ServerUrl, SendRequest<Full<Bytes>>)>>,
}

impl Outbound {
    /// One that uses no proxy.
    pub fn direct() -> Self {
        Self { proxies: Proxies::None, trust: OnceLock::new(), idle: Mutex::default() }
    }

    /// One that follows `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. A PEM `bundle` replaces the machine's roots.
    pub fn from_environment(bundle: Option<&Path>) -> Result<Self, String> {
        let trust = bundle.map(|path| Trust::nobody().reread(&Source::File(path.to_owned()))).transpose()?;
        let trust = trust.map(Arc::new).map(OnceLock::from).unwrap_or_default();
        Ok(Self { proxies: Proxies::new(None)?, trust, ..Self::direct() })
    }

    /// Sends a request whose URI is absolute.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, Failure> {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let origin = format!("{}://{authority}", request.uri().scheme_str().unwrap_or("https"));
        let url = ServerUrl::parse(&origin, true).map_err(|error| Failure::transport(&error))?;
        let target = Target { address: url.address(), url, is_seed: true };
        let keys = Keys::anonymous(if target.url.is_tls() { self.trust()? } else { Trust::nobody().into() });
        let dialer = Dialer::offering(&["http/1.1"], &self.proxies, &target, &keys)?.forwarding_plain_http();

        let host =
            HeaderValue::from_str(target.url.host_header()).map_err(|error| Failure::transport(&error))?;
        request.headers_mut().entry(HOST).or_insert(host);
        match dialer.forwarder() {
            Some(proxy) => {
                request.headers_mut().extend(proxy.authorization().map(|it| (PROXY_AUTHORIZATION, it)))
            }
            None => {
                *request.uri_mut() =
                    request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default()
            }
        }
        let mut sender = match self.take_idle(&target.url) {
            Some(sender) => sender,
            None => {
                let stream = TokioIo::new(dialer.open().await?.0);
                let (sender, driver) = handshake(stream).await.map_err(|error| Failure::transport(&error))?;
                tokio::spawn(driver);
                sender
            }
        };
        let answer = sender.send_request(request.map(Full::new)).await;
        let (head, body) = answer.map_err(|error| Failure::transport(&error))?.into_parts();
        let body =
            Limited::new(body, MAX_BODY_LEN).collect().await.map_err(|error| Failure::transport(&*error))?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push((target.url, sender));
        }
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    fn take_idle(&self, url: &ServerUrl) -> Option<SendRequest<Full<Bytes>>> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, sender)| !sender.is_closed());
        let position = idle.iter().position(|(known, sender)| known == url && sender.is_ready())?;
        Some(idle.swap_remove(position).1)
    }

    fn trust(&self) -> Result<Arc<Trust>, Failure> {
        if let Some(trust) = self.trust.get() {
            return Ok(Arc::clone(trust));
        }
        let roots =
            Trust::machine().map_err(|_| Failure::Handshake("this machine has no CA certificates".into()))?;
        Ok(Arc::clone(self.trust.get_or_init(|| roots.into())))
    }
}
