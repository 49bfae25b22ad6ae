//! The HTTP side: who may connect, and what each request is answered.

mod peers;
mod pods;
mod server;
mod status_pages;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use client::Client;
use http::header::{CONTENT_LENGTH, HOST};
use http::{Request, StatusCode};
use hyper::body::Incoming;
use peers::Peer;
use runtime::server::{Response, TEXT, not_found, respond};
pub use server::serve;
pub use status_pages::serve_metrics;
use tokio::time::Instant;

use crate::Settings;
use crate::callers::Callers;
use crate::credentials::{Cache, Sts};
use crate::health::Health;
use crate::metadata::{Route, Tokens, Upstream};
use crate::metrics::Metrics;
use crate::redirect::Keeper;
use crate::report::{Reason, Reporter};
use crate::roles::Policy;

/// No request needs a body, and none is read.
const MAX_BODY_LEN: u64 = 1024;
const MAX_LOGGED_PATH_LEN: usize = 200;
/// A caller that is past its limit would otherwise ask again at once, and take the thread from the others.
const REFUSAL_DELAY: Duration = Duration::from_millis(100);

/// All that answering needs.
pub struct Agent {
    pub settings: Settings,
    pub client: Client,
    pub callers: Arc<Callers>,
    pub keeper: Arc<Keeper>,
    /// Whether any request has come by a metadata address.
    pub has_seen_redirect: AtomicBool,
    pub policy: Policy,
    pub cache: Cache<Sts>,
    pub tokens: Tokens,
    pub upstream: Arc<Upstream>,
    pub reporter: Reporter,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
}

/// The two ends of a connection.
struct Origin {
    peer: Arc<Peer>,
    /// What the peer connected to, before any translation.
    destination: SocketAddr,
}

impl Agent {
    async fn answer(&self, origin: &Origin, request: Request<Incoming>) -> Response {
        let (started, (head, _)) = (Instant::now(), request.into_parts());
        let (handler, response) = self.dispatch(origin, &head).await;
        self.metrics.note_request(response.status(), &head.method, handler, started.elapsed());
        tracing::debug!(
            req.method = %head.method,
            req.path = shortened(head.uri.path()),
            req.remote = %origin.peer.address,
            res.status = response.status().as_u16(),
            res.duration = started.elapsed().as_secs_f64() * 1000.0,
            "Answered"
        );
        response
    }

    /// Returns kube2iam's name for the handler too.
    async fn dispatch(&self, origin: &Origin, head: &http::request::Parts) -> (&'static str, Response) {
        let (peer, is_redirected) = (&origin.peer, self.is_redirected(origin, head));
        // The kubelet shares its address with every host-network pod, so probes are never limited.
        let (handler, route) = match head.uri.path() {
            "/healthz" => return ("healthHandler", self.health_page()),
            // These name other tenants' pods and roles.
            "/readyz" | "/state" | "/metrics" | "/debug/store" if is_redirected => {
                return ("reverseProxyHandler", not_found());
            }
            "/readyz" => return ("readyHandler", self.readiness_page()),
            "/state" => return ("stateHandler", self.state_page()),
            "/metrics" if self.settings.metrics_port == self.settings.redirect.port => {
                return (
                    "metricsHandler",
                    self.limit(peer, head, false).await.unwrap_or_else(|| self.metrics_page()),
                );
            }
            "/debug/store" if self.settings.serves_debug => {
                return (
                    "debugStoreHandler",
                    self.limit(peer, head, false).await.unwrap_or_else(|| self.store_page()),
                );
            }
            path => match Route::of(path, &self.settings.allowed_paths) {
                route @ Route::RoleListing => ("securityCredentialsHandler", route),
                route @ Route::Credentials(_) => ("roleHandler", route),
                route => ("reverseProxyHandler", route),
            },
        };
        let mut response = match self.limit(peer, head, matches!(route, Route::Upstream(_))).await {
            Some(refusal) => refusal,
            None => self.answer_pod(origin, head, route).await.unwrap_or_else(|refusal| *refusal),
        };
        response.headers_mut().insert(http::header::SERVER, http::HeaderValue::from_static("EC2ws"));
        (handler, response)
    }

    /// Whether the request was sent to a metadata address. After a redirect in eBPF only its `Host` says so.
    fn is_redirected(&self, origin: &Origin, head: &http::request::Parts) -> bool {
        let metadata = &self.settings.redirect.metadata;
        if metadata.contains(&origin.destination) {
            self.has_seen_redirect.store(true, Ordering::Relaxed);
            return true;
        }
        let host =
            head.headers.get(HOST).and_then(|host| iam_config::parse_endpoint(host.to_str().ok()?).ok());
        host.is_some_and(|host| metadata.contains(&host))
    }

    /// The refusal of a request that is one too many, or too large.
    async fn limit(&self, peer: &Peer, head: &http::request::Parts, is_passed_on: bool) -> Option<Response> {
        if !peer.may_ask(is_passed_on) {
            let cause = "too many requests; reuse credentials, or raise --rate-limit";
            self.reporter.deny_address(peer.address, Reason::RateLimited, cause);
            tokio::time::sleep(REFUSAL_DELAY).await;
            let mut response = plain_error(StatusCode::TOO_MANY_REQUESTS, cause);
            response.headers_mut().insert(http::header::RETRY_AFTER, 1.into());
            return Some(response);
        }
        let body_len =
            head.headers.get(CONTENT_LENGTH).and_then(|len| len.to_str().ok()?.parse::<u64>().ok());
        (body_len > Some(MAX_BODY_LEN)).then(|| plain_error(StatusCode::PAYLOAD_TOO_LARGE, "send no body"))
    }
}

fn plain_error(status: StatusCode, message: impl std::fmt::Display) -> Response {
    respond(status, TEXT, format!("{message}\n"))
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LOGGED_PATH_LEN)]
}
