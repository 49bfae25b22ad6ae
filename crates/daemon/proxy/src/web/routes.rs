//! The routes of the health port and the metrics port.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use proxy_config::Config;
use routing::{Suspect, Suspects};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::port::{ListenError, Port};
use crate::counter::Pages;
use crate::health::{Answer, Health};
use crate::input::NodeSettings;
use crate::metrics::Metrics;
use crate::node_faults;
use crate::takeover::{Signal, Takeover};
use runtime::server::{self, Connections, Response, TEXT, respond};

const BIND_RETRY: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Routes {
    pub config: watch::Receiver<Arc<Config>>,
    pub node_settings: watch::Receiver<NodeSettings>,
    pub suspects: watch::Receiver<Vec<Suspect>>,
    pub counts: watch::Receiver<Pages>,
    pub client: client::Client,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub takeover: Takeover,
}

impl Routes {
    /// Serves a port from now on, and follows changes of its address.
    pub fn start(&self, port: Port) -> Result<(), ListenError> {
        let config = Arc::clone(&self.config.borrow());
        let first = match port.listen(&config) {
            Err(error) if config.bind_address_hard_fail() => return Err(error),
            first => first.inspect_err(|error| self.takeover.send(Signal::PortTaken(port, error.is_taken()))),
        };
        tokio::spawn(self.clone().keep_serving(port, first));
        Ok(())
    }

    async fn keep_serving(self, port: Port, mut attempt: Result<TcpListener, ListenError>) {
        let (mut changes, mut last_error) = (self.config.clone(), None);
        loop {
            let config = Arc::clone(&changes.borrow());
            match attempt {
                Ok(listener) => {
                    if last_error.take().is_some() {
                        tracing::info!("Listening on {} now", port.address(&config));
                        self.takeover.send(Signal::PortTaken(port, false));
                    }
                    let routes = self.clone();
                    tokio::select! {
                        () = server::serve(listener, Connections::default(), move |path| routes.answer(port, path)) => {}
                        Ok(_) = changes.wait_for(|new| port.address(new) != port.address(&config)) => {}
                    }
                }
                Err(error) => {
                    let message = error.to_string();
                    if last_error.replace(message.clone()).as_ref() != Some(&message) {
                        tracing::error!("Will keep trying, but {message}");
                    }
                    tokio::time::sleep(BIND_RETRY).await;
                }
            }
            attempt = port.listen(&changes.borrow());
        }
    }

    /// The body of `/state`, for `status` and `doctor`, which cannot reach the metrics port on loopback. The route has
    /// no authentication, so it names no object in the cluster.
    fn state(&self) -> serde_json::Value {
        let statistics = self.client.statistics();
        serde_json::json!({
            "pending": self.health.waiting_for(),
            "dataAgeSeconds": statistics.data_age.as_secs_f64(),
            "servicesSetAside": self.metrics.set_aside.get(),
            "suspectEndpoints": self.suspects.borrow().len(),
            "rivalProxy": self.metrics.rival.get() != 0,
            "version": env!("CARGO_PKG_VERSION"),
            "apiServer": statistics.server,
            "pendingRestart": self.metrics.config_pending.get() != 0,
            "invalidConfig": self.metrics.config_invalid.get() != 0,
            "faults": node_faults::current(&self.node_settings.borrow()),
        })
    }

    fn traffic(&self) -> Response {
        let cause = match self.counts.borrow().traffic.clone() {
            body if !body.is_empty() => return respond(StatusCode::OK, server::JSON, body),
            _ if !self.config.borrow().counts_connections() => "the proxy runs with --no-connection-counts",
            _ if self.health.waiting_for().is_empty()
                && !self.node_settings.borrow().layout.counts_connections =>
            {
                "the kernel cannot count; load the module nft_counter, and restart the proxy"
            }
            _ => "the proxy is still starting",
        };
        server::plain_error(StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    fn answer(&self, port: Port, path: &str) -> Response {
        let json = |(is_good, body): Answer| server::health_response(is_good, body.to_string());
        let counted = |counter: &prometheus::IntCounterVec, response: Response| {
            counter.with_label_values(&[response.status().as_str()]).inc();
            response
        };
        match (port, path) {
            (Port::Health, "/healthz") => counted(&self.metrics.healthz, json(self.health.healthz())),
            (Port::Health, "/livez") => counted(&self.metrics.livez, json(self.health.livez())),
            (Port::Health, "/readyz") => json(self.health.readyz()),
            (Port::Health, "/state") => respond(StatusCode::OK, "application/json", self.state().to_string()),
            (Port::Metrics, "/healthz") => respond(StatusCode::OK, TEXT, "ok"),
            (Port::Metrics, "/proxyMode") => respond(StatusCode::OK, TEXT, "nftables"),
            (Port::Metrics, "/metrics") => runtime::metrics::scrape_with(
                &self.metrics.registry,
                &self.client,
                &self.counts.borrow().metrics,
            ),
            (Port::Metrics, "/traffic") => self.traffic(),
            (Port::Metrics, "/suspects") => {
                let report = serde_json::json!(Suspects::new(self.suspects.borrow().clone()));
                respond(StatusCode::OK, "application/json", report.to_string())
            }
            (Port::Metrics, "/config") => {
                respond(StatusCode::OK, "application/json", self.config.borrow().to_json())
            }
            (Port::Metrics, "/configz") => {
                let configz = self.config.borrow().configz(&self.node_settings.borrow().node_addresses);
                respond(StatusCode::OK, "application/json", configz.to_string())
            }
            _ => server::not_found(),
        }
    }
}
