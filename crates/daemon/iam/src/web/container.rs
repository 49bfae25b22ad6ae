//! The container-credentials protocol of EKS Pod Identity. The pod is the one that its token names, whatever address
//! it asks from.

use std::net::IpAddr;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Method, StatusCode};
use jiff::Timestamp;
use runtime::server::{JSON, Response, respond};

use crate::agent::Agent;
use crate::bound_token::{TokenError, Verifier};
use crate::denials::{Channel, Reason};
use crate::service::{Refusal, assume_failure, log_grant};

pub const PATH: &str = "/v1/credentials";

/// The status, the code and the message of a refusal.
type Error = (StatusCode, Reason, String);

pub async fn handle(agent: &Agent, verifier: &Verifier, remote: IpAddr, head: &Parts) -> Response {
    if head.method != Method::GET {
        return refusal(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", "credentials are read with GET");
    }
    match credentials(agent, verifier, remote, head).await {
        Ok(document) => respond(StatusCode::OK, JSON, document),
        Err((status, reason, message)) => refusal(status, &format!("{reason:?}"), &message),
    }
}

async fn credentials(
    agent: &Agent,
    verifier: &Verifier,
    remote: IpAddr,
    head: &Parts,
) -> Result<String, Error> {
    let (service, reporter) = (&agent.service, &agent.reporter);
    // SDKs send the token file's content as it is, with no scheme.
    let token = head.headers.get(AUTHORIZATION).map(|it| it.as_bytes().trim_ascii()).unwrap_or_default();
    let identity = verifier.verify(token).await.map_err(|error| {
        reporter.deny_address(remote, Reason::InvalidToken, &error.to_string());
        let status = match error {
            TokenError::Malformed => StatusCode::BAD_REQUEST,
            TokenError::NoKeys => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNAUTHORIZED,
        };
        (status, Reason::InvalidToken, error.to_string())
    })?;
    let pod =
        service.wait_for(|store| service.find(store, &identity.pod), |_| true).await.map_err(|refusal| {
            let (reason, cause) = (refusal.reason().0, service.explain(&refusal, None));
            reporter.deny_address(
                remote,
                reason,
                &format!("{}/{}: {cause}", identity.pod.namespace, identity.pod.name),
            );
            (status_of(&refusal), reason, cause)
        })?;
    let role = service.role(&pod).await.map_err(|refusal| {
        let ((reason, channel), cause) = (refusal.reason(), service.explain(&refusal, Some(&pod)));
        reporter.deny_pod(&pod, reason, channel, &cause);
        (status_of(&refusal), reason, cause)
    })?;
    let request = service.request(&pod, role);
    let credentials = service.credentials(&pod, &request).await.map_err(|error| {
        let note = assume_failure(&request, &error);
        reporter.deny_pod(&pod, Reason::AssumeRoleFailed, Channel::LogAndEvent, &note);
        (StatusCode::INTERNAL_SERVER_ERROR, Reason::AssumeRoleFailed, note)
    })?;
    log_grant(&pod, &request, &credentials, remote);
    Ok(credentials.container_document(&request.role.arn, Timestamp::now()))
}

fn status_of(refusal: &Refusal) -> StatusCode {
    match refusal {
        _ if refusal.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
        Refusal::UnknownPod => StatusCode::UNAUTHORIZED,
        _ => StatusCode::FORBIDDEN,
    }
}

/// Some SDKs show these two fields to the user.
fn refusal(status: StatusCode, code: &str, message: &str) -> Response {
    respond(status, JSON, format!("{}\n", serde_json::json!({"Code": code, "Message": message})))
}
