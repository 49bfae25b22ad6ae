//! Answers an agent: checks its token, and decides for itself whether the pod is that agent's and may have the role.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use iam_config::RoleRequest;
use parking_lot::Mutex;
use runtime::server::{JSON, Response, respond};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::bound_token::{Identity, Verifier};
use crate::callers::Store;
use crate::credentials::{StsError, StsErrorKind};
use crate::denials::{Reason, Reporter};
use crate::health::Readiness;
use crate::metrics::Metrics;
use crate::pod::{Pod, PodRef};
use crate::rate_limit::RateLimiter;
use crate::remote::wire::{CREDENTIALS_PATH, CredentialsRequest, MAX_BODY_LEN, READY_PATH};
use crate::service::{Refusal, Service, log_grant};

/// The interval and the burst of one node's requests. It is above what an agent allows itself.
const NODE_RATE: (Duration, u32) = (Duration::from_millis(20), 512);
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

/// A refusal's status and body.
type Result<T> = std::result::Result<T, (StatusCode, StsError)>;

pub struct Server {
    pub service: Service,
    pub verifier: Verifier,
    /// The namespace and the name of the agents' ServiceAccount.
    pub agent_account: (String, String),
    pub readiness: Arc<Readiness>,
    pub reporter: Reporter,
    pub metrics: Arc<Metrics>,
    pub node_rates: Mutex<HashMap<String, RateLimiter>>,
}

/// The other end of a connection.
pub struct Remote {
    pub address: IpAddr,
    /// The agent's node, once a request has had a valid token.
    pub node: watch::Sender<Option<String>>,
}

/// Why the server does not grant what an agent asks for.
struct Objection {
    reason: Reason,
    /// Whether the server itself may be behind or ahead, so that the agent should keep what it has cached.
    is_transient: bool,
    text: String,
}

impl Server {
    pub async fn handle(&self, remote: &Remote, request: http::Request<Incoming>) -> Response {
        let (started, (head, body)) = (Instant::now(), request.into_parts());
        let response = match self.answer(remote, &head, body).await {
            Ok(body) => respond(StatusCode::OK, JSON, body),
            Err((status, error)) => respond(status, JSON, serde_json::json!(error).to_string()),
        };
        self.metrics.observe_request(response.status(), &head.method, "agentHandler", started.elapsed());
        response
    }

    /// Forgets the cache entries and the rate limits that are no longer in use.
    pub fn evict(&self) {
        self.service.cache.evict_idle();
        self.node_rates.lock().retain(|_, rate| !rate.is_full());
    }

    async fn answer(&self, remote: &Remote, head: &Parts, body: Incoming) -> Result<String> {
        if !self.readiness.problems().is_empty() {
            let text = "the credentials server is not ready; its log says why";
            return Err((StatusCode::SERVICE_UNAVAILABLE, unavailable("ServerNotReady", text)));
        }
        let node = self.authenticate(head).await.map_err(|cause| {
            self.reporter.deny_address(remote.address, Reason::InvalidToken, &cause);
            let text = format!("the credentials server does not accept the agent's token: {cause}");
            (StatusCode::UNAUTHORIZED, unavailable("AgentRefused", &text))
        })?;
        remote.node.send_replace(Some(node.clone()));
        if !self
            .node_rates
            .lock()
            .entry(node.clone())
            .or_insert_with(|| RateLimiter::new(NODE_RATE))
            .try_take()
        {
            self.reporter.deny_address(
                remote.address,
                Reason::RateLimited,
                &format!("too many requests from {node}"),
            );
            return Err(busy());
        }
        let malformed = |status, text| (status, unavailable("BadRequest", text));
        match (&head.method, head.uri.path()) {
            (&Method::GET, READY_PATH) => Ok("{}".to_owned()),
            (&Method::POST, CREDENTIALS_PATH) => {
                let body = timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_LEN).collect()).await;
                let wanted = body.ok().and_then(|it| serde_json::from_slice(&it.ok()?.to_bytes()).ok());
                let wanted =
                    wanted.ok_or_else(|| malformed(StatusCode::BAD_REQUEST, "the request cannot be read"))?;
                self.grant(remote.address, &node, &wanted).await
            }
            _ => Err(malformed(
                StatusCode::NOT_FOUND,
                "the credentials server is older than the agent; upgrade it",
            )),
        }
    }

    /// The node of the agent whose token this is. It comes from the agent's pod, which must still exist.
    async fn authenticate(&self, head: &Parts) -> std::result::Result<String, String> {
        let token = head.headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
        let Identity { pod, service_account } =
            self.verifier.verify(token.unwrap_or_default()).await.map_err(|error| error.to_string())?;
        let (namespace, name) = &self.agent_account;
        if pod.namespace != *namespace || service_account != *name {
            return Err(format!(
                "it is of {}/{service_account}, and only {namespace}/{name} is served; see --agent-service-account",
                pod.namespace
            ));
        }
        let agent = self.service.wait_for(|store| self.service.find(store, &pod), |_| true).await;
        agent.map(|pod| pod.node.clone()).map_err(|refusal| self.service.explain(&refusal, None))
    }

    async fn grant(&self, remote: IpAddr, node: &str, wanted: &CredentialsRequest) -> Result<String> {
        // An agent asks only for what its own watches allow, so any objection may be this server's lag.
        let decision = self.service.wait_for(|store| self.decide(store, node, wanted), |_| true).await;
        let (pod, role) = decision.map_err(|Objection { reason, is_transient, text }| {
            let PodRef { namespace, name, .. } = &wanted.pod;
            let note = format!("the agent of {node} asked for {namespace:.63}/{name:.253}: {text}");
            self.reporter.deny_address(remote, reason, &note);
            let text = format!("the credentials server refuses: {text}");
            match is_transient {
                true => (StatusCode::SERVICE_UNAVAILABLE, unavailable("ServerNotReady", &text)),
                false => (StatusCode::FORBIDDEN, StsError::new(StsErrorKind::Denied, "ServerDenied", &text)),
            }
        })?;
        let request = self.service.request(&pod, role);
        if self.service.cache.is_busy(&request, wanted.urgency) {
            return Err(busy());
        }
        let credentials = self.service.credentials(&pod, &request).await;
        let credentials = credentials.map_err(|error| (StatusCode::BAD_GATEWAY, error))?;
        log_grant(&pod, &request, &credentials, remote);
        Ok(credentials.to_wire())
    }

    fn decide(
        &self,
        store: &Store,
        node: &str,
        wanted: &CredentialsRequest,
    ) -> std::result::Result<(Arc<Pod>, RoleRequest), Objection> {
        let object = |refusal: Refusal, pod: Option<&Pod>| Objection {
            reason: refusal.reason().0,
            is_transient: refusal.is_transient() || !self.service.is_current(),
            text: self.service.explain(&refusal, pod),
        };
        let pod = self.service.find(store, &wanted.pod).map_err(|it| object(it, None))?;
        if pod.node != node {
            return Err(Objection { reason: Reason::WrongNode, ..object(Refusal::UnknownPod, None) });
        }
        let role = self.service.assign(store, &pod).map_err(|it| object(it, Some(&pod)))?;
        if role.arn != wanted.role {
            let text = format!("it gives the pod {}; give the agent and the server the same flags", role.arn);
            // That is normal while a changed flag rolls out.
            return Err(Objection { reason: Reason::WrongRole, is_transient: true, text });
        }
        Ok((pod, role))
    }
}

fn unavailable(code: &str, text: &str) -> StsError {
    StsError::new(StsErrorKind::Unavailable, code, text)
}

fn busy() -> (StatusCode, StsError) {
    let text = "the credentials server has too many requests; try again, or raise its --sts-rate";
    (StatusCode::TOO_MANY_REQUESTS, StsError::new(StsErrorKind::Busy, "Busy", text))
}
