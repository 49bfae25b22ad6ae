//! Starts the agent's parts in order, and stops them.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use client::{Client, Kube2iamSources};
use iam_config::{CLUSTER_ROLE, Settings};
use runtime::events::Queue;
use runtime::{ownership, server};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use crate::agent::Agent;
use crate::callers::{Callers, SavedState, StateFile};
use crate::credentials::{Cache, Sts};
use crate::denials::Reporter;
use crate::health::{Condition, Liveness, Readiness};
use crate::metadata::{Tokens, Upstream};
use crate::metrics::Metrics;
use crate::redirect::{Pins, Reconciler};
use crate::roles::Policy;
use crate::sandbox::Sandboxes;
use crate::{Error, node, prefetch, redirect, rollout, web};

/// How long to wait for another agent or for a port, since the previous pod may still be stopping. Exiting at once
/// would leave pods unserved during the kubelet's restart back-off.
const BIND_TIMEOUT: Duration = Duration::from_secs(8);

/// Serves until SIGTERM or SIGINT. The redirect stays installed afterwards.
pub fn run(settings: Settings) -> Result<(), Error> {
    if settings.is_named_kube2iam && settings.roles.restrictions.is_some_and(|it| it.is_by_default) {
        // Fail closed: the kube2iam pod that this one replaces may have deleted its rule as it stopped.
        if settings.redirect.installs_dnat
            && let Err(error) = redirect::init_only(&settings)
        {
            tracing::error!("{error}");
        }
        return Err(Error::RestrictionsNotChosen);
    }
    runtime::run_to_end(async |mut stop| {
        let (agent, listener) = tokio::select! {
            started = start(settings) => started?,
            () = stop.received() => return Ok(()),
        };
        let result = tokio::select! {
            () = web::serve(Arc::clone(&agent), listener, stop.received()) => Ok(()),
            error = rollout::check_running_pods(&agent) => Err(error),
        };
        // Pins go stale once no agent updates them, and whatever runs here next may not know to remove them.
        agent.reconciler.set_pins(Pins::new());
        tracing::info!("Stopped; the guard stays in place, so pods' requests are refused");
        result
    })
}

async fn start(settings: Settings) -> Result<(Arc<Agent>, TcpListener), Error> {
    tracing::info!(version = crate::version::VERSION, "Starting nodegate iam");
    settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let (readiness, metrics) = (Arc::new(Readiness::new()), Arc::new(Metrics::new()));
    acquire_rules(settings.redirect.port).await?;
    // The redirect comes first, so that any failure below leaves pods with no role rather than with the node's.
    let reconciler = Reconciler::start(&settings.redirect, &readiness, &metrics)?;
    // Each pod may open hundreds of connections, so a full node needs more descriptors than the usual 1024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let listener = listen(settings.redirect.port, "--app-port").await?;
    let metrics_listener = match settings.metrics_port {
        port if port == settings.redirect.port => None,
        port => Some(listen(port, "--metrics-port").await?),
    };

    let client = connect(&settings)?;
    let upstream = Arc::new(Upstream::new(settings.upstream));
    let sts = Sts::new(&upstream).await?;
    tokio::spawn(sts.clone().check_once(Arc::clone(&readiness)));
    let file = StateFile::within(&settings.state_dir)?;
    let mut saved = file.load().unwrap_or_else(|cause| {
        tracing::warn!(
            "{cause}. As at a first start, every running pod counts as older than the agent's rules"
        );
        SavedState::default()
    });
    saved.rollout.apply_settings(&settings);
    let node = match settings.node.clone().or_else(|| saved.current_node(&file)) {
        Some(name) => name,
        None => node::find_name(&client, &settings.redirect.host_ips).await.ok_or(Error::UnknownNode)?,
    };
    tracing::info!("Serving the pods of the node {node}");
    let agent = Arc::new(Agent {
        policy: Policy::resolve(&settings.roles, &upstream, &node).await?,
        liveness: Liveness::start(Arc::clone(&upstream), metrics.health.clone()).await,
        callers: Callers::start(&client, &node, &settings.callers, (saved, file), &reconciler, &metrics)?,
        has_seen_redirect: false.into(),
        cache: Cache::new(sts, settings.lifetimes, Arc::clone(&metrics)),
        tokens: Tokens::open(&settings.state_dir)?,
        reporter: Reporter::new(Queue::start(client.clone(), "nodegate-iam", &node), metrics.denials.clone()),
        reconciler,
        upstream,
        client,
        readiness,
        metrics,
        settings,
    });
    tokio::spawn(prefetch::follow_pods(Arc::clone(&agent)));
    tokio::spawn(redirect::watch_coverage(Arc::clone(&agent), Sandboxes::open()?));
    if let Some(listener) = metrics_listener {
        tokio::spawn(web::serve_metrics(Arc::clone(&agent), listener));
    }
    tokio::spawn(finish_start_up(Arc::clone(&agent)));
    Ok((agent, listener))
}

/// Waits until no other agent runs on this node. Waiting for ever would look healthy, since on a shared port the
/// other one answers this one's probes.
async fn acquire_rules(port: u16) -> Result<(), Error> {
    let deadline = tokio::time::Instant::now() + BIND_TIMEOUT;
    while let Err(owner) = ownership::try_acquire("iam", port).await {
        tracing::info!("Waiting for another nodegate IAM agent on this node to stop");
        tokio::time::timeout_at(deadline, owner.stopped()).await.map_err(|_| Error::SecondAgent)?;
    }
    Ok(())
}

/// Waits for the first lists and for readiness, and then removes the start-up taint.
async fn finish_start_up(agent: Arc<Agent>) {
    let node = &agent.policy.node;
    agent.callers.synced().await;
    // When the agent runs as a DaemonSet, the node has at least the agent's own pod.
    if agent.callers.store().pods().next().is_none() {
        tracing::warn!("No pod is on a node named {node}; if there should be, correct --node");
    }
    agent.readiness.report(Condition::Pods, None);
    agent.readiness.ready().await;
    tracing::info!("Ready");
    if let Some(key) = &agent.settings.startup_taint {
        node::remove_taint(&agent.client, node, key).await;
    }
}

/// Listens on all addresses of both IP families.
async fn listen(port: u16, flag: &'static str) -> Result<TcpListener, Error> {
    let (start, is_in_use) = (Instant::now(), |error: &std::io::Error| error.kind() == ErrorKind::AddrInUse);
    loop {
        let result = match server::listen((Ipv6Addr::UNSPECIFIED, port).into(), true) {
            // The kernel may lack IPv6.
            Err(error) if !is_in_use(&error) => server::listen((Ipv4Addr::UNSPECIFIED, port).into(), false),
            result => result,
        };
        if !result.as_ref().is_err_and(is_in_use) || start.elapsed() > BIND_TIMEOUT {
            return result.map_err(|cause| Error::Listen { port, flag, cause });
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn connect(settings: &Settings) -> Result<Client, Error> {
    let iam_config::ApiSettings { kubeconfig, servers, token, is_insecure, .. } = settings.api.clone();
    let identity = Kube2iamSources { kubeconfig, api_servers: servers, token, is_insecure }.resolve()?;
    tracing::info!("Using {}", identity.description());
    let options = client::Options {
        node_name: settings.node.clone().unwrap_or_else(client::host_name),
        discovers: settings.api.discovers_servers,
        state_dir: settings.state_dir.clone(),
        cluster_role: CLUSTER_ROLE,
        own_address: None,
        asks_for_json: false,
    };
    let client = Client::start(identity, options);
    let for_task = client.clone();
    tokio::spawn(async move { for_task.log_identity().await });
    Ok(client)
}
