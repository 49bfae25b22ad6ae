//! A node-local TCP proxy in front of the API servers, which fails over between them.
//!
//! The relay does not terminate TLS, so it needs no credentials and can run before the kubelet has any.

mod deployment;
mod forward;
mod options;

use std::net::SocketAddr;
use std::sync::Arc;

use client::{Client, Identity, IdentitySources};
pub use deployment::{Deployment, DeploymentError, deployment};
pub use options::Options;
use prometheus::{IntGauge, Registry};
use runtime::server::{self, Connections};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Further clients wait in the listen backlog. Each takes two descriptors, so this stays under the usual limit of 1024.
const MAX_CLIENTS: usize = 480;

/// Why the relay cannot run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error(transparent)]
    Identity(#[from] client::IdentityError),
    #[error("the only API server named is the relay itself; pass --api-server")]
    RelaysToItself,
    #[error("cannot listen on {address}: {cause}; choose another with {flag}")]
    Listen { address: SocketAddr, flag: &'static str, cause: std::io::Error },
    #[error("cannot start: {0}; check the limit on open files")]
    Resources(#[from] std::io::Error),
}

/// Runs the relay until SIGTERM or SIGINT.
pub fn run(options: &Options) -> Result<(), Error> {
    runtime::run_until_stopped(|| start(options))
}

fn start(options: &Options) -> Result<(), Error> {
    let (address, api_servers) = (options.listen, options.api_servers.clone());
    let identity = match options.kubeconfig.clone() {
        None => Identity::for_probes(&api_servers)?,
        kubeconfig => Identity::resolve(&IdentitySources { kubeconfig, master: None, api_servers })?,
    };
    if identity.servers().all(|server| server.address() == Some(address)) {
        return Err(Error::RelaysToItself);
    }
    let listen =
        |flag, address| server::listen(address, true).map_err(|cause| Error::Listen { address, flag, cause });
    let listener = listen("--listen", address)?;
    tracing::info!("Relaying {address} to the API servers, using {}", identity.description());
    if !address.ip().is_loopback() {
        tracing::warn!("{address} is not loopback, so others can reach the API servers through this node");
    }
    let client = Client::start(
        // Relayed connections use no HTTP proxy, so the health probes must not use one either.
        identity.without_proxies(),
        client::Options {
            node_name: client::host_name(),
            discovers: options.kubeconfig.is_some() && !options.no_api_discovery,
            state_dir: options.state_dir.clone(),
            cluster_role: "system:node-proxier",
            own_address: Some(address),
            asks_for_json: false,
        },
    );
    let clients = IntGauge::new("nodegate_relay_clients", "Connections being relayed");
    let registry = Registry::new();
    let clients = runtime::metrics::register(&registry, clients);
    if let Some(address) = options.status_address {
        let listener = listen("--status-address", address)?;
        tokio::spawn(serve_status(listener, client.clone(), registry, clients.clone()));
    }
    tokio::spawn(accept_clients(listener, client, clients));
    Ok(())
}

fn is_full(clients: &IntGauge) -> bool {
    clients.get() >= MAX_CLIENTS as i64
}

async fn accept_clients(listener: TcpListener, client: Client, clients: IntGauge) {
    let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let (stream, _) = server::accept(&listener).await;
        clients.inc();
        if is_full(&clients) {
            tracing::warn!("{MAX_CLIENTS} clients are connected, which is the limit; further ones wait");
        }
        let (client, clients) = (client.clone(), clients.clone());
        tokio::spawn(async move {
            forward::forward(stream, &client).await;
            clients.dec();
            drop(permit);
        });
    }
}

async fn serve_status(listener: TcpListener, client: Client, registry: Registry, clients: IntGauge) {
    let handler = move |path: &str| match path {
        "/livez" => server::health_response(true, r#"{"healthy":true}"#.to_owned()),
        "/readyz" => {
            let is_ready = client.statistics().server.is_some() && !is_full(&clients);
            server::health_response(is_ready, serde_json::json!({ "ready": is_ready }).to_string())
        }
        "/metrics" => runtime::metrics::scrape(&registry, &client),
        _ => server::not_found(),
    };
    server::serve(listener, Connections::default(), handler).await;
}
