//! The handlers of the metadata routes, which answer only this node's pods.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use http::header::{CONTENT_TYPE, LAST_MODIFIED};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use iam_config::{NoRole, RoleRequest, TokenRequirement, short_hash};
use jiff::Timestamp;
use runtime::server::{Response, TEXT, not_found, plain_error, respond};

use super::peers::Peer;
use crate::agent::Agent;
use crate::callers::{Caller, IdentifyError};
use crate::denials::Channel::{self, Log, LogAndEvent};
use crate::denials::Reason;
use crate::metadata::{MAX_TOKEN_SECONDS, Route, TOKEN_HEADER, TOKEN_TTL_HEADER};
use crate::service::{Refusal, assume_failure, log_grant};

/// This header marks a request that an HTTP proxy in the pod may have been tricked into making (SSRF).
const FORWARDED_HEADER: &str = "x-forwarded-for";
/// After waiting longer than this for a watch or for STS, the caller is identified again. Its address may have passed to another
/// sandbox meanwhile, which would receive the credentials.
const RECHECK_AFTER: Duration = Duration::from_millis(1);
const MAX_LOGGED_PATH_LEN: usize = 200;

/// The error is the response that refuses the request.
type Result<T = Response> = std::result::Result<T, Box<Response>>;

/// A request whose pod is known.
struct PodRequest<'a> {
    agent: &'a Agent,
    peer: &'a Peer,
    caller: Caller,
    head: &'a Parts,
}

/// The IMDSv2 token in a request.
#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Valid,
    /// The token has expired, belongs to another pod, came from the real service, or was signed with a lost key.
    Unrecognized(&'a HeaderValue),
    Absent,
}

/// Identifies the caller, checks its token, and answers the route.
pub async fn handle(
    agent: &Agent,
    peer: &Peer,
    destination: SocketAddr,
    head: &Parts,
    route: Route,
) -> Result {
    let caller = agent.callers.identify(peer.address).await;
    let caller = caller.or_else(|error| refuse_unidentified(agent, peer.address, &error))?;
    let request = PodRequest { agent, peer, caller, head };
    // Pins cover only traffic to the frontend addresses, so at any other address the source could be spoofed.
    if request.caller.is_pinned && !agent.settings.redirect.frontend_addresses().any(|it| it == destination) {
        let cause = format!(
            "a pod on a bridge cannot be verified at {destination}; ask the metadata address, or --host-ip"
        );
        request.report(Reason::UnconfirmedCaller, LogAndEvent, &cause);
        return refuse(StatusCode::FORBIDDEN, cause);
    }
    let needs_token = !matches!(route, Route::Token { .. });
    let token = if needs_token { request.check_token()? } else { Token::Absent };
    let response = match route {
        Route::Token { is_latest } => request.issue_token(is_latest),
        Route::IamListing => request.role().await.map(|_| text("info\nsecurity-credentials/")),
        Route::IamInfo => request.role().await.map(|role| text(iam_info(&role.arn))),
        Route::RoleListing => {
            request.role().await.map(|it| text(agent.service.policy.base.shorten(&it.arn).to_owned()))
        }
        Route::Credentials(name) => request.credentials(&name, token).await,
        // Boxed, so that this large future does not enlarge the task of every connection.
        Route::Upstream(path) => Box::pin(request.forward(&path, token)).await,
        Route::UserDataOrTags => request.refuse_hidden(LogAndEvent),
        Route::Hidden => request.refuse_hidden(Log),
    }?;
    // Only a successful request shows that the pod relies on its exemption, which its replacement will not have.
    let used_exemption = needs_token && token == Token::Absent && response.status().is_success();
    if used_exemption && agent.settings.tokens == TokenRequirement::NewPods {
        agent.callers.update_rollout(|state| state.tokenless.insert(request.caller.pod.uid.clone()));
    }
    Ok(response)
}

fn refuse_unidentified<T>(agent: &Agent, address: IpAddr, error: &IdentifyError) -> Result<T> {
    let (reason, detail) = match error {
        IdentifyError::Unknown(_, cause) => (Reason::UnknownCaller, cause.as_str()),
        IdentifyError::Ambiguous(..) => (Reason::AmbiguousCaller, "delete the one that no longer runs"),
        IdentifyError::Unconfirmed(_, cause) => (Reason::UnconfirmedCaller, cause.as_str()),
    };
    agent.reporter.deny_address(address, reason, &format!("{error}; {detail}"));
    // To an SDK, 404 means that there is no role, and 503 that it should try again.
    let is_transient = reason == Reason::UnconfirmedCaller;
    refuse(if is_transient { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND }, error)
}

impl<'a> PodRequest<'a> {
    fn report(&self, reason: Reason, channel: Channel, cause: &str) {
        self.agent.reporter.deny_pod(&self.caller.pod, reason, channel, cause);
    }

    fn refuse_hidden(&self, channel: Channel) -> Result {
        let path = truncated(self.head.uri.path());
        self.report(Reason::HiddenPath, channel, &format!("{path} is hidden; see --allow-route"));
        Err(Box::new(not_found()))
    }

    fn issue_token(&self, is_latest: bool) -> Result {
        let headers = &self.head.headers;
        if self.head.method != Method::PUT {
            return refuse(StatusCode::METHOD_NOT_ALLOWED, "a token is asked for with PUT");
        }
        if !is_latest || headers.contains_key(FORWARDED_HEADER) {
            return refuse(StatusCode::FORBIDDEN, "ask at /latest/api/token, and not through a proxy");
        }
        let seconds = headers.get(TOKEN_TTL_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let Some(seconds) = seconds.filter(|seconds| (1..=MAX_TOKEN_SECONDS).contains(seconds)) else {
            let fix = format!("send {TOKEN_TTL_HEADER}, from 1 to {MAX_TOKEN_SECONDS}");
            return refuse(StatusCode::BAD_REQUEST, fix);
        };
        let mut response = text(self.agent.tokens.issue(&self.caller.pod.uid, seconds, Timestamp::now()));
        response.headers_mut().insert(TOKEN_TTL_HEADER, seconds.into());
        Ok(response)
    }

    /// Where tokens are optional, an invalid token is treated like none, because some SDKs never fetch a new one.
    fn check_token(&self) -> Result<Token<'a>> {
        let Self { agent, caller: Caller { pod, .. }, head, .. } = self;
        let token = match head.headers.get(TOKEN_HEADER).filter(|token| !token.is_empty()) {
            Some(token) if agent.tokens.is_valid(token.as_bytes(), &pod.uid, Timestamp::now()) => {
                Token::Valid
            }
            Some(token) => Token::Unrecognized(token),
            None => Token::Absent,
        };
        if token == Token::Valid || !agent.callers.store().rollout.requires_token_of(pod) {
            return Ok(token);
        }
        if token == Token::Absent {
            let cause = "IMDSv2 is required; PUT /latest/api/token first";
            let note = format!("{cause}, as current SDKs do, or see --require-imdsv2");
            self.report(Reason::InvalidToken, LogAndEvent, &note);
            return refuse(StatusCode::UNAUTHORIZED, cause);
        }
        let cause = "the token has expired or is not this pod's; PUT /latest/api/token for a new one";
        self.report(Reason::InvalidToken, Log, cause);
        refuse(StatusCode::UNAUTHORIZED, cause)
    }

    /// The pod's role. The error responses are worded as kube2iam's are; the log and the Event say more.
    async fn role(&self) -> Result<RoleRequest> {
        let Self { agent, peer: Peer { address, .. }, caller: Caller { pod, .. }, .. } = self;
        let refusal = match agent.service.role(pod).await {
            Ok(role) => return Ok(role),
            Err(refusal) => refusal,
        };
        let ((reason, channel), note) = (refusal.reason(), agent.service.explain(&refusal, Some(pod)));
        self.report(reason, channel, &note);
        let message = match &refusal {
            Refusal::NoRole(NoRole::Unnamed | NoRole::Empty(_)) => {
                format!("unable to find role for IP {address}")
            }
            Refusal::NoRole(NoRole::Malformed(cause)) => {
                format!("unable to find role for IP {address}: {cause}")
            }
            Refusal::NoRole(NoRole::Forbidden(arn, ..)) => format!(
                "role requested {arn} not valid for namespace of pod at {address} with namespace {}",
                pod.namespace
            ),
            _ => format!("unable to find role for IP {address}: {note}"),
        };
        refuse(
            if refusal.is_transient() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND },
            message,
        )
    }

    async fn credentials(&self, name: &str, token: Token<'_>) -> Result {
        let started = Instant::now();
        let (agent, pod, address, role) =
            (self.agent, &self.caller.pod, self.peer.address, self.role().await?);
        if token != Token::Valid && self.head.headers.contains_key(FORWARDED_HEADER) {
            let cause = "a request with X-Forwarded-For gets credentials only with an IMDSv2 token";
            self.report(Reason::InvalidToken, LogAndEvent, cause);
            return refuse(StatusCode::UNAUTHORIZED, cause);
        }
        if agent.service.policy.base.expand(name) != role.arn {
            let note = format!("the pod asked for a role other than its own, {}", role.arn);
            self.report(Reason::WrongRole, LogAndEvent, &note);
            return refuse(StatusCode::FORBIDDEN, format!("Invalid role {name}"));
        }
        let request = agent.service.request(pod, role);
        let credentials = agent.service.credentials(pod, &request).await.or_else(|error| {
            self.report(Reason::AssumeRoleFailed, LogAndEvent, &assume_failure(&request, &error));
            refuse(StatusCode::INTERNAL_SERVER_ERROR, error.explanation)
        })?;
        if started.elapsed() > RECHECK_AFTER
            && !agent.callers.identify(address).await.is_ok_and(|caller| caller.pod.uid == pod.uid)
        {
            let error = IdentifyError::Unknown(address, "its pod has gone".to_owned());
            return refuse_unidentified(agent, address, &error);
        }
        log_grant(pod, &request, &credentials, address);
        Ok(text(credentials.document(Timestamp::now())))
    }

    /// Forwards the request to the real service. The agent's own token is added only if the pod sent a valid one, so
    /// that an instance which requires IMDSv2 still requires it of pods.
    async fn forward(&self, path: &str, token: Token<'_>) -> Result {
        if ![Method::GET, Method::HEAD].contains(&self.head.method) {
            return refuse(StatusCode::METHOD_NOT_ALLOWED, "metadata is read with GET");
        }
        let (_permit, upstream) = (self.peer.forwarding.acquire().await, &self.agent.upstream);
        let result = match token {
            Token::Valid => upstream.get(path).await,
            Token::Unrecognized(token) => upstream.get_as_pod(path, Some(token)).await,
            Token::Absent => upstream.get_as_pod(path, None).await,
        };
        let (head, body) = result.or_else(|error| refuse(StatusCode::BAD_GATEWAY, error))?.into_parts();
        let mut response = respond(head.status, TEXT, body);
        for name in [CONTENT_TYPE, LAST_MODIFIED] {
            response.headers_mut().extend(head.headers.get(&name).map(|value| (name, value.clone())));
        }
        Ok(response)
    }
}

fn refuse<T>(status: StatusCode, message: impl std::fmt::Display) -> Result<T> {
    Err(Box::new(plain_error(status, message)))
}

fn text(body: impl Into<bytes::Bytes>) -> Response {
    respond(StatusCode::OK, TEXT, body)
}

/// The start of a path, for the log and for Events.
pub fn truncated(path: &str) -> &str {
    &path[..path.floor_char_boundary(MAX_LOGGED_PATH_LEN)]
}

/// `iam/info` as if the pod's role had an instance profile, because tools read the account ID from it.
fn iam_info(role_arn: &str) -> String {
    let info = serde_json::json!({
        "Code": "Success",
        "LastUpdated": format!("{:.0}", Timestamp::now()),
        "InstanceProfileArn": role_arn.replacen(":role/", ":instance-profile/", 1),
        "InstanceProfileId": format!("AIPA{:017X}", short_hash(role_arn)),
    });
    format!("{info:#}")
}
