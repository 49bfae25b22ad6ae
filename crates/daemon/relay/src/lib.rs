//! A node-local port in front of the API servers.
//!
//! The relay passes TLS through unopened, so it needs no credentials and can run before the kubelet has any.

mod deployment;
mod pipe;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use client::{Client, Identity, IdentitySources};
use prometheus::{IntGauge, Registry};
use runtime::server::{self, Connections};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use deployment::{Deployment, deployment};

/// Further clients wait until one leaves. Two descriptors each stay under the usual limit of 1024.
const MAX_CLIENTS: usize = 480;
const DEFAULT_STATE_DIR: &str = "/var/lib/nodegate";

/// The relay's flags.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// An API server; repeat it or separate with commas
    #[arg(
        long = "api-server",
        value_name = "URL",
        value_delimiter = ',',
        required_unless_present = "kubeconfig"
    )]
    pub api_servers: Vec<String>,
    /// Where clients connect
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7443")]
    pub listen: SocketAddr,
    /// Credentials with which to discover further API servers
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Use only the API servers that are named
    #[arg(long)]
    pub no_api_discovery: bool,
    /// Where discovered API servers are remembered
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    /// Serve /livez, /readyz and /metrics here
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub status_address: Option<SocketAddr>,
    /// How much to log; 2 adds each request
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value_t = 0)]
    pub verbosity: u32,
}

/// Why the relay cannot run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A server's URL or the kubeconfig cannot be used.
    #[error(transparent)]
    Identity(#[from] client::IdentityError),
    /// A flag's value cannot be used.
    #[error("{0}")]
    Usage(String),
    /// The runtime could not be started.
    #[error("cannot start: {0}; check the limit on open files")]
    Resources(#[from] std::io::Error),
}

/// Runs the relay until it is told to stop.
pub fn run(options: &Options) -> Result<(), Error> {
    runtime::run_until_stopped(|| start(options))
}

fn start(options: &Options) -> Result<(), Error> {
    let api_servers = options.api_servers.clone();
    let identity = match options.kubeconfig.clone() {
        kubeconfig @ Some(_) => {
            Identity::resolve(&IdentitySources { kubeconfig, master: None, api_servers })?
        }
        None => Identity::for_probes(&api_servers)?,
    };
    if identity.servers().all(|server| server.address() == Some(options.listen)) {
        return Err(Error::Usage(
            "the only API server named is the relay itself; pass --api-server".to_owned(),
        ));
    }
    let listen = |flag, address| {
        server::listen(address, true).map_err(|error| {
            Error::Usage(format!("cannot listen on {address}: {error}; choose another with {flag}"))
        })
    };
    let listener = listen("--listen", options.listen)?;
    tracing::info!("Relaying {} to the API servers, using {}", options.listen, identity.description());
    if !options.listen.ip().is_loopback() {
        tracing::warn!(
            "{} is not loopback, so others can reach the API servers through this node",
            options.listen
        );
    }
    let client = Client::start(
        // Clients' connections are made directly, so that is the path to probe.
        identity.without_proxies(),
        client::Options {
            node_name: client::host_name(),
            discovers: options.kubeconfig.is_some() && !options.no_api_discovery,
            state_dir: options.state_dir.clone(),
            cluster_role: "system:node-proxier",
            own_address: Some(options.listen),
            asks_for_json: false,
        },
    );
    let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
    if let Some(address) = options.status_address {
        tokio::spawn(serve_status(listen("--status-address", address)?, client.clone(), Arc::clone(&seats)));
    }
    tokio::spawn(accept(listener, client, seats));
    Ok(())
}

async fn accept(listener: TcpListener, client: Client, seats: Arc<Semaphore>) {
    while let Ok(seat) = Arc::clone(&seats).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if seats.available_permits() == 0 {
            tracing::warn!("{MAX_CLIENTS} clients are connected, which is the limit; further ones wait");
        }
        let client = client.clone();
        tokio::spawn(async move {
            pipe::relay(stream, &client).await;
            drop(seat);
        });
    }
}

async fn serve_status(listener: TcpListener, client: Client, seats: Arc<Semaphore>) {
    let registry = Registry::new();
    let clients = runtime::metrics::register(
        &registry,
        IntGauge::new("nodegate_relay_clients", "Connections being relayed"),
    );
    let answer = move |path: &str| match path {
        "/livez" => server::verdict(true, r#"{"healthy":true}"#.to_owned()),
        "/readyz" => {
            let is_ready = client.statistics().server.is_some();
            server::verdict(is_ready, serde_json::json!({ "ready": is_ready }).to_string())
        }
        "/metrics" => {
            // One seat is held for the next client.
            clients.set((MAX_CLIENTS - seats.available_permits()).saturating_sub(1) as i64);
            runtime::metrics::scrape(&registry, &client)
        }
        _ => server::not_found(),
    };
    server::serve(listener, Connections::default(), answer).await;
}
