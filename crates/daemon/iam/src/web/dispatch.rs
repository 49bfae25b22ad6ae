//! Routes a request to its handler, after the rate limit, and records it in the metrics and the log.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, StatusCode, header};
use runtime::server::{Response, not_found, plain_error};
use tokio::time::Instant;

use super::peers::Peer;
use super::pods::{self, truncated};
use super::{container, status_pages};
use crate::agent::Agent;
use crate::denials::Reason;
use crate::metadata::Route;
use crate::status;

/// The largest `Content-Length` that is accepted. No route needs a body, and none is read.
const MAX_BODY_LEN: u64 = 1024;
/// The delay before a 429. Without it the caller would retry at once, and starve other callers of the only thread.
const RATE_LIMIT_DELAY: Duration = Duration::from_millis(100);

/// Answers one request. `destination` is the address that the peer connected to, before any DNAT.
pub async fn handle(agent: &Agent, peer: &Peer, destination: SocketAddr, head: Parts) -> Response {
    let started = Instant::now();
    let (handler, response) = route(agent, peer, destination, &head).await;
    agent.metrics.observe_request(response.status(), &head.method, handler, started.elapsed());
    tracing::debug!(
        req.method = %head.method,
        req.path = truncated(head.uri.path()),
        req.remote = %peer.address,
        res.status = response.status().as_u16(),
        res.duration = started.elapsed().as_secs_f64() * 1000.0,
        "Answered"
    );
    response
}

/// Returns the response, with kube2iam's name for the handler, which is a metric label.
async fn route(
    agent: &Agent,
    peer: &Peer,
    destination: SocketAddr,
    head: &Parts,
) -> (&'static str, Response) {
    let (settings, is_redirected) = (&agent.settings, is_redirected(agent, destination, head));
    let limited = async |page: fn(&Agent) -> Response| {
        check_limits(agent, peer, head, false).await.unwrap_or_else(|| page(agent))
    };
    match head.uri.path() {
        // Probes are never rate-limited, because the kubelet shares its address with every host-network pod.
        "/healthz" => ("healthHandler", status_pages::health(agent)),
        // These pages name other tenants' pods and roles, so they are not served at a metadata address.
        "/readyz" | "/state" | "/metrics" | "/debug/store" if is_redirected => {
            ("reverseProxyHandler", not_found())
        }
        "/readyz" => ("readyHandler", status::readiness(&agent.readiness)),
        "/state" => ("stateHandler", status::state(&agent.readiness, &agent.service)),
        "/metrics" if settings.metrics_port == settings.redirect.port => {
            ("metricsHandler", limited(status_pages::metrics).await)
        }
        "/debug/store" if settings.serves_debug => ("debugStoreHandler", limited(status_pages::store).await),
        container::PATH if let Some(verifier) = &agent.verifier => {
            let response = match check_limits(agent, peer, head, false).await {
                Some(refusal) => refusal,
                // Boxed, so that this large future does not enlarge the task of every connection.
                None => Box::pin(container::handle(agent, verifier, peer.address, head)).await,
            };
            ("containerCredentialsHandler", response)
        }
        path => {
            let route = Route::of(path, &settings.allowed_paths);
            let handler = match route {
                Route::RoleListing => "securityCredentialsHandler",
                Route::Credentials(_) => "roleHandler",
                _ => "reverseProxyHandler",
            };
            let mut response = match check_limits(agent, peer, head, matches!(route, Route::Upstream(_)))
                .await
            {
                Some(refusal) => refusal,
                None => pods::handle(agent, peer, destination, head, route).await.unwrap_or_else(|it| *it),
            };
            response.headers_mut().insert(header::SERVER, HeaderValue::from_static("EC2ws"));
            (handler, response)
        }
    }
}

/// Whether the request was sent to an address that is redirected. After a redirect in eBPF, only the `Host` header shows that.
fn is_redirected(agent: &Agent, destination: SocketAddr, head: &Parts) -> bool {
    let metadata = &agent.settings.redirect.metadata;
    if metadata.contains(&destination) {
        agent.has_seen_redirect.store(true, Ordering::Relaxed);
        return true;
    }
    let host =
        head.headers.get(header::HOST).and_then(|it| iam_config::parse_endpoint(it.to_str().ok()?).ok());
    host.is_some_and(|host| metadata.contains(&host))
        || agent.settings.redirect.container_credentials.contains(&destination)
}

/// Returns the error response if the request exceeds the peer's rate limit or is too large.
async fn check_limits(agent: &Agent, peer: &Peer, head: &Parts, is_forwarded: bool) -> Option<Response> {
    if !peer.try_request(is_forwarded) {
        let cause = "too many requests; reuse credentials, or raise --rate-limit";
        agent.reporter.deny_address(peer.address, Reason::RateLimited, cause);
        tokio::time::sleep(RATE_LIMIT_DELAY).await;
        let mut response = plain_error(StatusCode::TOO_MANY_REQUESTS, cause);
        response.headers_mut().insert(header::RETRY_AFTER, 1.into());
        return Some(response);
    }
    let len = head.headers.get(header::CONTENT_LENGTH).and_then(|len| len.to_str().ok()?.parse().ok());
    (len > Some(MAX_BODY_LEN)).then(|| plain_error(StatusCode::PAYLOAD_TOO_LARGE, "send no body"))
}
