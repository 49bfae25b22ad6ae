//! The pages for probes, scrapers and operators. None holds a secret, and anyone who can reach the port may read them.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::StatusCode;
use runtime::server::{Connections, Response, not_found, respond, verdict};
use serde_json::json;
use tokio::net::TcpListener;

use super::{Agent, plain_error};

const JSON: &str = "application/json";

/// Serves `/metrics` on a port of its own.
pub async fn serve_metrics(agent: Arc<Agent>, listener: TcpListener) {
    let answer = move |path: &str| if path == "/metrics" { agent.metrics_page() } else { not_found() };
    runtime::server::serve(listener, Connections::default(), answer).await;
}

impl Agent {
    pub(super) fn health_page(&self) -> Response {
        let host_ip = self.settings.redirect.host_ips.first().map(ToString::to_string).unwrap_or_default();
        match self.health.instance_id() {
            Ok(id) => {
                respond(StatusCode::OK, JSON, format!("{}\n", json!({"hostIP": host_ip, "instanceId": id})))
            }
            Err(cause) => {
                plain_error(StatusCode::INTERNAL_SERVER_ERROR, format!("Error getting instance id {cause}"))
            }
        }
    }

    pub(super) fn readiness_page(&self) -> Response {
        let pending = self.health.problems();
        verdict(pending.is_empty(), format!("{}\n", json!({"ready": pending.is_empty(), "pending": pending})))
    }

    /// For `doctor`, in the same shape as the proxy's.
    pub(super) fn state_page(&self) -> Response {
        let age = self.client.statistics().data_age.as_secs_f64();
        respond(
            StatusCode::OK,
            JSON,
            json!({"pending": self.health.problems(), "dataAgeSeconds": age}).to_string(),
        )
    }

    pub(super) fn metrics_page(&self) -> Response {
        runtime::metrics::scrape(&self.metrics.registry, &self.client)
    }

    pub(super) fn store_page(&self) -> Response {
        let changes = self.callers.changes();
        let store = changes.borrow();
        let (mut roles, mut namespaces) = (BTreeMap::new(), BTreeMap::new());
        for pod in store.pods() {
            for address in pod.addresses.iter().filter(|address| store.holders(**address).len() == 1) {
                roles.insert(address.to_string(), pod.role.as_deref().unwrap_or_default());
                namespaces.insert(address.to_string(), &pod.namespace);
            }
        }
        let allowed: BTreeMap<_, _> =
            store.namespaces.iter().map(|(name, it)| (name, it.patterns().ok())).collect();
        let page = json!({"namespaceByIP": namespaces, "rolesByIP": roles, "rolesByNamespace": allowed});
        respond(StatusCode::OK, JSON, page.to_string())
    }
}
