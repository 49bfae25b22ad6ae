//! The pages for probes, scrapers and operators. They need no authentication, so none may hold a secret.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::StatusCode;
use runtime::server::{Connections, JSON, Response, health_response, not_found, plain_error, respond};
use serde_json::json;
use tokio::net::TcpListener;

use crate::agent::Agent;

/// Serves `/metrics` on a port of its own.
pub async fn serve_metrics(agent: Arc<Agent>, listener: TcpListener) {
    let handler = move |path: &str| if path == "/metrics" { metrics(&agent) } else { not_found() };
    runtime::server::serve(listener, Connections::default(), handler).await;
}

/// `/healthz`, in kube2iam's format.
pub fn health(agent: &Agent) -> Response {
    let host_ip = agent.settings.redirect.host_ips.first().map(ToString::to_string).unwrap_or_default();
    match agent.liveness.instance_id() {
        Ok(id) => health_response(true, format!("{}\n", json!({"hostIP": host_ip, "instanceId": id}))),
        Err(it) => plain_error(StatusCode::INTERNAL_SERVER_ERROR, format!("Error getting instance id {it}")),
    }
}

/// `/metrics`.
pub fn metrics(agent: &Agent) -> Response {
    runtime::metrics::scrape(&agent.metrics.registry, &agent.client)
}

/// `/debug/store`, in kube2iam's format. An address that several pods show is left out.
pub fn store(agent: &Agent) -> Response {
    let store = agent.callers.store();
    let (mut roles, mut namespaces) = (BTreeMap::new(), BTreeMap::new());
    for pod in store.pods() {
        for address in pod.addresses.iter().filter(|address| store.pods_at(**address).len() == 1) {
            roles.insert(address.to_string(), pod.role.as_deref().unwrap_or_default());
            namespaces.insert(address.to_string(), &pod.namespace);
        }
    }
    let allowed = BTreeMap::from_iter(store.namespaces.iter().map(|(name, it)| (name, it.patterns().ok())));
    let page = json!({"namespaceByIP": namespaces, "rolesByIP": roles, "rolesByNamespace": allowed});
    respond(StatusCode::OK, JSON, page.to_string())
}
