//! The metadata routes, which only this node's pods are answered on.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{CONTENT_TYPE, LAST_MODIFIED};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use iam_config::{AllowedRoles, TokenRequirement};
use jiff::Timestamp;
use runtime::server::{Response, TEXT, not_found, respond};

use super::{Agent, Origin, Peer, plain_error, shortened};
use crate::callers::{Caller, Pod, Unidentified};
use crate::credentials::Assumption;
use crate::metadata::{MAX_TOKEN_SECONDS, Route, TOKEN_HEADER, TOKEN_TTL_HEADER};
use crate::report::Reason;
use crate::roles::NoRole;

/// It marks a request that a proxy in the pod may have been tricked into making.
const FORWARDED_HEADER: &str = "x-forwarded-for";
/// After a longer wait for STS, the caller's address may be another sandbox's, which would receive the answer.
const HANDOVER_TIME: Duration = Duration::from_millis(1);

/// An error is the answer that refuses.
type Outcome<T = Response> = Result<T, Box<Response>>;

fn refuse<T>(status: StatusCode, message: impl std::fmt::Display) -> Outcome<T> {
    Err(Box::new(plain_error(status, message)))
}

fn text(body: impl Into<bytes::Bytes>) -> Response {
    respond(StatusCode::OK, TEXT, body)
}

/// A request whose pod is known.
struct Call<'a> {
    agent: &'a Agent,
    peer: &'a Peer,
    pod: Arc<Pod>,
    allowed_roles: Option<Arc<AllowedRoles>>,
    head: &'a Parts,
}

/// The IMDSv2 token in a request.
#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Valid,
    /// It has expired, is another pod's, or was issued by the real service or under a key that is lost.
    Foreign(&'a HeaderValue),
    Absent,
}

impl Agent {
    pub(super) async fn answer_pod(&self, origin: &Origin, head: &Parts, route: Route) -> Outcome {
        let Origin { peer, destination } = origin;
        let caller = self.callers.identify(peer.address).await;
        let Caller { pod, allowed_roles, is_pinned } =
            caller.or_else(|why| self.refuse_stranger(peer.address, &why))?;
        if is_pinned && !self.settings.redirect.frontend_addresses().any(|it| it == *destination) {
            let cause = format!(
                "a pod on a bridge cannot be verified at {destination}; ask the metadata address, or --host-ip"
            );
            self.reporter.deny_pod(&pod, Reason::UnconfirmedCaller, &cause);
            return refuse(StatusCode::FORBIDDEN, cause);
        }
        let call = Call { agent: self, peer, pod, allowed_roles, head };
        let needs_token = !matches!(route, Route::Token { .. });
        let token = if needs_token { call.check_token()? } else { Token::Absent };
        let hidden = || format!("{} is hidden; see --allow-route", shortened(head.uri.path()));
        let answer = match route {
            Route::Token { is_latest } => call.token(is_latest),
            Route::IamListing => call.role().map(|_| text("info\nsecurity-credentials/")),
            Route::IamInfo => call.role().map(|role| text(profile_of(&role.arn))),
            Route::RoleListing => {
                call.role().map(|role| text(self.policy.base.shorten(&role.arn).to_owned()))
            }
            Route::Credentials(name) => call.credentials(&name, token).await,
            Route::Upstream(path) => Box::pin(call.pass_on(&path, token)).await,
            Route::Withheld => {
                call.report(Reason::HiddenPath, &hidden());
                Err(Box::new(not_found()))
            }
            Route::Hidden => {
                call.report_quietly(Reason::HiddenPath, &hidden());
                Err(Box::new(not_found()))
            }
        }?;
        // Only what is served now would be lost to the pod's successor.
        let was_spared = needs_token && token == Token::Absent && answer.status().is_success();
        if was_spared && self.settings.tokens == TokenRequirement::NewPods {
            self.callers.edit(|store| store.transition.note_tokenless(&call.pod));
        }
        Ok(answer)
    }

    fn refuse_stranger<T>(&self, address: IpAddr, why: &Unidentified) -> Outcome<T> {
        let (reason, detail) = match why {
            Unidentified::Unknown(_, cause) => (Reason::UnknownCaller, cause.as_str()),
            Unidentified::Ambiguous(..) => (Reason::AmbiguousCaller, "delete the one that no longer runs"),
            Unidentified::Unconfirmed(_, cause) => (Reason::UnconfirmedCaller, cause.as_str()),
        };
        self.reporter.deny_address(address, reason, &format!("{why}; {detail}"));
        // To an SDK, 404 means that there is no role, and 503 that it should try again.
        let is_passing = reason == Reason::UnconfirmedCaller;
        refuse(if is_passing { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND }, why)
    }
}

impl<'a> Call<'a> {
    fn report(&self, reason: Reason, cause: &str) {
        self.agent.reporter.deny_pod(&self.pod, reason, cause);
    }

    fn report_quietly(&self, reason: Reason, cause: &str) {
        self.agent.reporter.deny_pod_quietly(&self.pod, reason, cause);
    }

    fn token(&self, is_latest: bool) -> Outcome {
        let headers = &self.head.headers;
        if self.head.method != Method::PUT {
            return refuse(StatusCode::METHOD_NOT_ALLOWED, "a token is asked for with PUT");
        }
        if !is_latest || headers.contains_key(FORWARDED_HEADER) {
            return refuse(StatusCode::FORBIDDEN, "ask at /latest/api/token, and not through a proxy");
        }
        let seconds = headers.get(TOKEN_TTL_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let Some(seconds) = seconds.filter(|seconds| (1..=MAX_TOKEN_SECONDS).contains(seconds)) else {
            return refuse(
                StatusCode::BAD_REQUEST,
                format!("send {TOKEN_TTL_HEADER}, from 1 to {MAX_TOKEN_SECONDS}"),
            );
        };
        let mut response = text(self.agent.tokens.issue(&self.pod.uid, seconds, Timestamp::now()));
        response.headers_mut().insert(TOKEN_TTL_HEADER, seconds.into());
        Ok(response)
    }

    /// Where none is required, a token that is not valid counts for as much as none. Some SDKs never fetch another.
    fn check_token(&self) -> Outcome<Token<'a>> {
        let Self { agent, pod, head, .. } = self;
        let token = match head.headers.get(TOKEN_HEADER).filter(|token| !token.is_empty()) {
            Some(token) if agent.tokens.is_valid(token.as_bytes(), &pod.uid, Timestamp::now()) => {
                return Ok(Token::Valid);
            }
            Some(token) => Token::Foreign(token),
            None => Token::Absent,
        };
        if !agent.callers.changes().borrow().transition.requires_token_of(pod) {
            return Ok(token);
        }
        let fault = if token == Token::Absent {
            let fault = "IMDSv2 is required; PUT /latest/api/token first";
            self.report(
                Reason::InvalidToken,
                &format!("{fault}, as current SDKs do, or see --require-imdsv2"),
            );
            fault
        } else {
            let fault = "the token has expired or is not this pod's; PUT /latest/api/token for a new one";
            self.report_quietly(Reason::InvalidToken, fault);
            fault
        };
        refuse(StatusCode::UNAUTHORIZED, fault)
    }

    /// The answers are in kube2iam's words; the log and the Event say more.
    fn role(&self) -> Outcome<Assumption> {
        let Self { agent, peer: Peer { address, .. }, pod, .. } = self;
        let (keys, namespace) = (&agent.settings.callers.keys, &pod.namespace);
        let answer = match agent.policy.assign(pod, self.allowed_roles.as_deref()) {
            Ok(assumption) => return Ok(assumption),
            Err(NoRole::Unnamed) => {
                self.report_quietly(
                    Reason::NoRole,
                    &format!("the pod has no role; name one in its annotation {}", keys.role),
                );
                format!("unable to find role for IP {address}")
            }
            Err(NoRole::Malformed(fault)) => {
                self.report(
                    Reason::InvalidAnnotation,
                    &format!("the pod's annotations cannot be used: {fault}"),
                );
                format!("unable to find role for IP {address}: {fault}")
            }
            Err(NoRole::Forbidden { arn, objection }) => {
                let key = objection.annotation(&keys.allowed_roles);
                let cause = format!(
                    "{arn} is not allowed: the annotation {key} of the namespace {namespace} {objection}"
                );
                self.report(Reason::RoleNotAllowed, &cause);
                format!(
                    "role requested {arn} not valid for namespace of pod at {address} with namespace {namespace}"
                )
            }
        };
        refuse(StatusCode::NOT_FOUND, answer)
    }

    async fn credentials(&self, name: &str, token: Token<'_>) -> Outcome {
        let (Self { agent, pod, .. }, role) = (self, self.role()?);
        if token != Token::Valid && self.head.headers.contains_key(FORWARDED_HEADER) {
            let fault = "a request with X-Forwarded-For gets credentials only with an IMDSv2 token";
            self.report(Reason::InvalidToken, fault);
            return refuse(StatusCode::UNAUTHORIZED, fault);
        }
        if agent.policy.base.expand(name) != role.arn {
            self.report(
                Reason::WrongRole,
                &format!("the pod asked for a role other than its own, {}", role.arn),
            );
            return refuse(StatusCode::FORBIDDEN, format!("Invalid role {name}"));
        }
        let asked_at = Instant::now();
        let grant = agent.cache.get(&role, &pod.uid).await.or_else(|refusal| {
            self.report(
                Reason::AssumeRoleFailed,
                &format!("cannot assume {}: {}", role.arn, refusal.explanation),
            );
            refuse(StatusCode::INTERNAL_SERVER_ERROR, refusal.explanation)
        })?;
        if asked_at.elapsed() > HANDOVER_TIME {
            let address = self.peer.address;
            if !agent.callers.identify(address).await.is_ok_and(|caller| caller.pod.uid == pod.uid) {
                return agent.refuse_stranger(
                    address,
                    &Unidentified::Unknown(address, "its pod has gone".to_owned()),
                );
            }
        }
        if grant.note_recipient(&pod.uid) {
            tracing::info!(
                ns.name = pod.namespace,
                pod.name = pod.name,
                pod.uid = pod.uid,
                pod.iam.role = role.arn,
                req.remote = %self.peer.address,
                session = role.session_name,
                expires = %grant.expiration,
                "Granted credentials"
            );
        }
        Ok(text(grant.document(Timestamp::now())))
    }

    /// Our own token goes with it only for a pod that has one, so that an instance which requires them still does.
    async fn pass_on(&self, path: &str, token: Token<'_>) -> Outcome {
        if ![Method::GET, Method::HEAD].contains(&self.head.method) {
            return refuse(StatusCode::METHOD_NOT_ALLOWED, "metadata is read with GET");
        }
        let (_share, upstream) = (self.peer.passing_on.acquire().await, &self.agent.upstream);
        let answer = match token {
            Token::Valid => upstream.get(path).await,
            Token::Foreign(token) => upstream.get_as_pod(path, Some(token)).await,
            Token::Absent => upstream.get_as_pod(path, None).await,
        };
        let answer = answer.or_else(|cause| refuse(StatusCode::BAD_GATEWAY, cause))?;
        let mut response = respond(answer.status(), TEXT, answer.body().clone());
        for name in [CONTENT_TYPE, LAST_MODIFIED] {
            response.headers_mut().extend(answer.headers().get(&name).map(|value| (name, value.clone())));
        }
        Ok(response)
    }
}

/// `iam/info` as if the pod's role had an instance profile, since tools read the account from it.
fn profile_of(role_arn: &str) -> String {
    let info = serde_json::json!({
        "Code": "Success",
        "LastUpdated": format!("{:.0}", Timestamp::now()),
        "InstanceProfileArn": role_arn.replacen(":role/", ":instance-profile/", 1),
        "InstanceProfileId": format!("AIPA{:017X}", crate::short_hash(role_arn)),
    });
    format!("{info:#}")
}
