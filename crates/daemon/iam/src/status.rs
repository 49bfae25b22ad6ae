//! The status pages that the agent and the server share. They need no authentication, so none may hold a secret.

use http::StatusCode;
use runtime::server::{JSON, Response, health_response, respond};
use serde_json::json;

use crate::health::Readiness;
use crate::service::Service;

/// `/readyz`.
pub fn readiness(readiness: &Readiness) -> Response {
    let pending = readiness.problems();
    let page = json!({"ready": pending.is_empty(), "pending": pending});
    health_response(pending.is_empty(), format!("{page}\n"))
}

/// `/state`, which `nodegate status`, `doctor` and `explain` read. The proxy's page has the first four fields too.
pub fn state(readiness: &Readiness, service: &Service) -> Response {
    let statistics = service.client.statistics();
    let page = json!({
        "pending": readiness.problems(),
        "dataAgeSeconds": statistics.data_age.as_secs_f64(),
        "version": env!("CARGO_PKG_VERSION"),
        "apiServer": statistics.server,
        "baseArn": service.policy.base.as_str(),
        "defaultRole": service.policy.default_arn,
        "principal": service.cache.issuer().principal(),
        "readsServiceAccounts": !service.store.borrow().accounts.is_unread(),
    });
    respond(StatusCode::OK, JSON, page.to_string())
}
