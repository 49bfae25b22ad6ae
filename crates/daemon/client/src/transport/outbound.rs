//! HTTP/1.1 to services other than the API, with the proxies and root CAs that a Go program would use.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use kubeconfig::ServerUrl;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::dial::Dialer;
use super::{Proxies, Target, http1};
use crate::Failure;
use crate::identity::{Credentials, Source, Verifier};

const MAX_IDLE_CONNECTIONS: usize = 4;
const MAX_BODY_LEN: usize = 1 << 20;

/// A client for short requests and responses. The caller sets the timeout.
pub struct Outbound {
    proxies: Proxies,
    /// The system's roots are loaded on first use, since plain HTTP needs none.
    verifier: OnceCell<Arc<Verifier>>,
    idle: Mutex<Vec<(ServerUrl, http1::Sender)>>,
}

impl Outbound {
    /// A client that uses no proxy.
    pub fn direct() -> Self {
        Self { proxies: Proxies::None, verifier: OnceCell::new(), idle: Mutex::default() }
    }

    /// A client that follows `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. A PEM `bundle` replaces the system's roots.
    pub fn from_environment(bundle: Option<&Path>) -> anyhow::Result<Self> {
        let verifier =
            bundle.map(|path| Verifier::default().reload(&Source::File(path.to_owned()))).transpose()?;
        Ok(Self {
            proxies: Proxies::new(None)?,
            verifier: OnceCell::new_with(verifier.map(Arc::new)),
            ..Self::direct()
        })
    }

    /// Sends a request whose URI is absolute.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Failure> {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let url = ServerUrl::parse(authority, request.uri().scheme_str() != Some("http"));
        let target = Target::seed(url.map_err(Failure::transport)?);
        let mut credentials = Credentials::default();
        if target.url.is_tls() {
            let roots =
                self.verifier.get_or_try_init(|| async { Verifier::system_roots().map(Arc::new) }).await;
            credentials.verifier =
                roots.map_err(|_| Failure::Handshake("this machine has no CA certificates".into()))?.clone();
        }
        let dialer = Dialer::new(&self.proxies, &target, &credentials, false)?;
        let mut sender = match self.take_idle(&target.url) {
            Some(sender) => sender,
            None => http1::start(dialer.open().await?.0).await?,
        };
        let (head, body) = http1::send(&mut sender, request, dialer.forward_proxy()).await?.into_parts();
        let body = Limited::new(body, MAX_BODY_LEN).collect().await.map_err(Failure::transport)?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push((target.url, sender));
        }
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    fn take_idle(&self, url: &ServerUrl) -> Option<http1::Sender> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, sender)| !sender.is_closed());
        let position = idle.iter().position(|(known, sender)| known == url && sender.is_ready())?;
        Some(idle.swap_remove(position).1)
    }
}
