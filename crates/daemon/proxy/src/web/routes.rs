//! The health port and the metrics port.

use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use proxy_config::Config;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::Error;
use crate::engine::Published;
use crate::health::{Health, Verdict};
use crate::metrics::Metrics;
use crate::takeover::Takeover;
use runtime::server::{self, Connections, Response, TEXT, respond};

const BIND_RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Health,
    Metrics,
}

impl Port {
    fn address(self, config: &Config) -> SocketAddr {
        if self == Self::Health { config.health_address() } else { config.metrics_address() }
    }

    /// As in Go, either wildcard means both families.
    fn listen(self, config: &Config) -> std::io::Result<TcpListener> {
        let address = self.address(config);
        match address
            .ip()
            .is_unspecified()
            .then(|| server::listen((Ipv6Addr::UNSPECIFIED, address.port()).into(), true))
        {
            Some(Ok(listener)) => Ok(listener),
            Some(Err(error)) if error.kind() == ErrorKind::AddrInUse => Err(error),
            _ => server::listen(address, false),
        }
    }

    /// Whether another process listens there.
    pub fn is_taken(self, config: &Config) -> bool {
        std::net::TcpListener::bind(self.address(config))
            .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    }

    fn complaint(self, config: &Config, error: &std::io::Error) -> String {
        let field = if self == Self::Health { "healthzBindAddress" } else { "metricsBindAddress" };
        let is_taken = error.kind() == ErrorKind::AddrInUse;
        let mend =
            if is_taken { "stop the other proxy that is probably running here, or change" } else { "check" };
        format!("cannot listen on {}: {error}; {mend} {field}", self.address(config))
    }
}

#[derive(Clone)]
pub struct Routes {
    pub config: watch::Receiver<Arc<Config>>,
    pub published: watch::Receiver<Published>,
    pub client: client::Client,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub takeover: Takeover,
}

impl Routes {
    /// Serves a port from now on, and follows changes of its address.
    pub fn start(&self, port: Port) -> Result<(), Error> {
        let config = Arc::clone(&self.config.borrow());
        let first = port.listen(&config);
        if let Err(error) = &first {
            if config.bind_address_hard_fail() {
                return Err(Error::Unsuitable(port.complaint(&config, error)));
            }
            self.takeover.note_port(port, error.kind() == ErrorKind::AddrInUse);
        }
        tokio::spawn(self.clone().keep_serving(port, first));
        Ok(())
    }

    async fn keep_serving(self, port: Port, mut attempt: std::io::Result<TcpListener>) {
        let (mut changes, mut last_complaint) = (self.config.clone(), None);
        loop {
            let config = Arc::clone(&changes.borrow());
            match attempt {
                Ok(listener) => {
                    if last_complaint.take().is_some() {
                        tracing::info!("Listening on {} now", port.address(&config));
                        self.takeover.note_port(port, false);
                    }
                    let routes = self.clone();
                    tokio::select! {
                        () = server::serve(listener, Connections::default(), move |path| routes.answer(port, path)) => {}
                        Ok(_) = changes.wait_for(|new| port.address(new) != port.address(&config)) => {}
                    }
                }
                Err(error) => {
                    let complaint = port.complaint(&config, &error);
                    if last_complaint.replace(complaint.clone()).as_ref() != Some(&complaint) {
                        tracing::error!("Will keep trying, but {complaint}");
                    }
                    tokio::time::sleep(BIND_RETRY).await;
                }
            }
            attempt = port.listen(&changes.borrow());
        }
    }

    /// For `doctor`, which cannot reach the metrics on loopback. It names nothing in the cluster.
    fn state(&self) -> serde_json::Value {
        let (is_ready, readiness) = self.health.readiness();
        serde_json::json!({
            "pending": if is_ready { serde_json::json!([]) } else { readiness["waitingFor"].clone() },
            "dataAgeSeconds": self.client.statistics().data_age.as_secs_f64(),
            "servicesSetAside": self.metrics.set_aside.get(),
            "rivalProxy": self.metrics.rival.get() != 0,
        })
    }

    fn answer(&self, port: Port, path: &str) -> Response {
        let verdict = |(is_good, body): Verdict| server::verdict(is_good, body.to_string());
        let counted = |counter: &prometheus::IntCounterVec, response: Response| {
            counter.with_label_values(&[response.status().as_str()]).inc();
            response
        };
        match (port, path) {
            (Port::Health, "/healthz") => counted(&self.metrics.healthz, verdict(self.health.fitness())),
            (Port::Health, "/livez") => counted(&self.metrics.livez, verdict(self.health.liveness())),
            (Port::Health, "/readyz") => verdict(self.health.readiness()),
            (Port::Health, "/state") => respond(StatusCode::OK, "application/json", self.state().to_string()),
            (Port::Metrics, "/healthz") => respond(StatusCode::OK, TEXT, "ok"),
            (Port::Metrics, "/proxyMode") => respond(StatusCode::OK, TEXT, "nftables"),
            (Port::Metrics, "/metrics") => runtime::metrics::scrape(&self.metrics.registry, &self.client),
            (Port::Metrics, "/configz") => {
                let configz = self.config.borrow().configz(&self.published.borrow().node_addresses);
                respond(StatusCode::OK, "application/json", configz.to_string())
            }
            _ => server::not_found(),
        }
    }
}
