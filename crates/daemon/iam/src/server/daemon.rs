//! Starts the server's parts in order, and stops them.

use std::sync::Arc;
use std::time::Duration;

use client::{Client, Query};
use iam_config::{CallerSettings, SERVER_NAME, ServerSettings};
use runtime::events::Queue;
use runtime::server::{Connections, not_found};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::handler::Server;
use super::listener;
use super::publisher::Publisher;
use crate::bound_token::Verifier;
use crate::callers::{Store, start_store};
use crate::credentials::{Cache, Limits, Sts};
use crate::denials::Reporter;
use crate::health::{Condition, Readiness};
use crate::metadata::Upstream;
use crate::metrics::Metrics;
use crate::pod::Pod;
use crate::service::Service;
use crate::source::Source;
use crate::{Error, roles, start_up, status};

const EVICTION_INTERVAL: Duration = Duration::from_secs(10);

/// Serves agents until SIGTERM or SIGINT.
pub fn run_server(settings: &ServerSettings) -> Result<(), Error> {
    runtime::run_to_end(async |mut stop| {
        let (server, listener) = tokio::select! {
            started = start(settings) => started?,
            () = stop.received() => return Ok(()),
        };
        let mut publisher = Publisher::new(&server.service.client, settings)?;
        let (tls, mut result) = (publisher.tls(), Ok(()));
        let publish_until_stopped = async {
            tokio::select! {
                failure = publisher.run(&server.readiness) => result = failure,
                () = stop.received() => {}
            }
            publisher.withdraw().await;
        };
        listener::serve(Arc::clone(&server), listener, tls, publish_until_stopped).await;
        tracing::info!("Stopped");
        result
    })
}

async fn start(settings: &ServerSettings) -> Result<(Arc<Server>, TcpListener), Error> {
    tracing::info!(version = crate::version::VERSION, "Starting nodegate iam-server");
    let readiness = Arc::new(Readiness::new([
        (Condition::Pods, "pods, namespaces and ServiceAccounts have not been listed yet"),
        (Condition::Sts, "STS has not answered yet"),
        (Condition::SigningKeys, "the keys that sign tokens have not been fetched yet"),
        (Condition::Published, "agents have not been told of this server yet"),
    ]));
    start_up::raise_descriptor_limit();
    let listener = start_up::listen(settings.port, "--listen-port").await?;
    let status_listener = start_up::listen(settings.status_port, "--status-port").await?;
    let client = start_up::connect(&settings.api, Some(&settings.node), &settings.state_dir, SERVER_NAME)?;
    let (upstream, metrics) = (Upstream::new(settings.upstream), Arc::new(Metrics::for_server()));
    let policy = roles::resolve_policy(&settings.roles, &upstream).await?;
    let sts = Sts::new(&upstream, policy.hub_arn()).await?;
    tokio::spawn(sts.clone().check_once(Arc::clone(&readiness)));
    let limits = Limits::of_server(settings.sts_rate);
    let server = Arc::new(Server {
        verifier: Verifier::start(client.clone(), SERVER_NAME, None, Arc::clone(&readiness)),
        reporter: Reporter::new(
            Queue::start(client.clone(), SERVER_NAME, &settings.node),
            metrics.denials.clone(),
        ),
        service: Service {
            cache: Cache::new(Source::StsOnServer(sts), limits, settings.lifetimes, Arc::clone(&metrics)),
            store: watch_cluster(&client, &settings.callers),
            settings: settings.callers.clone(),
            policy,
            client,
        },
        agent_account: (settings.namespace.clone(), settings.agent_account.clone()),
        node_rates: Default::default(),
        readiness,
        metrics,
    });
    tokio::spawn(serve_status(Arc::clone(&server), status_listener));
    tokio::spawn(maintain(Arc::clone(&server)));
    Ok((server, listener))
}

/// A store of every pod that has a node. Their addresses and starts are left out, since only names are asked for.
fn watch_cluster(client: &Client, settings: &CallerSettings) -> watch::Receiver<Store> {
    let (store, keys) = (start_store(client, settings), settings.keys.clone());
    let reduce = move |pod: &api::Pod| {
        let pod = Arc::into_inner(Pod::from_api(pod, &keys).filter(|it| !it.node.is_empty())?)?;
        Some(Arc::new(Pod { addresses: Vec::new(), started_at: None, is_running: false, ..pod }))
    };
    let changes = store.subscribe();
    let on_event = move |event| _ = store.send_if_modified(|store| store.apply_to_pods(event));
    tokio::spawn(client.clone().watch(Query::default(), reduce, on_event));
    changes
}

async fn maintain(server: Arc<Server>) {
    drop(server.service.store.clone().wait_for(Store::is_synced).await);
    server.readiness.report(Condition::Pods, None);
    server.readiness.ready().await;
    tracing::info!("Ready");
    loop {
        tokio::time::sleep(EVICTION_INTERVAL).await;
        server.evict();
    }
}

async fn serve_status(server: Arc<Server>, listener: TcpListener) {
    let handler = move |path: &str| match path {
        "/readyz" => status::readiness(&server.readiness),
        "/state" => status::state(&server.readiness, &server.service),
        "/metrics" => runtime::metrics::scrape(&server.metrics.registry, &server.service.client),
        _ => not_found(),
    };
    runtime::server::serve(listener, Connections::default(), handler).await;
}
