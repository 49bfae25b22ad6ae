//! Starts the agent's parts in order, and stops them.

use std::sync::Arc;

use client::Client;
use iam_config::{CLUSTER_ROLE, POD_TOKEN_AUDIENCE, Policy, ServerAccess, Settings};
use runtime::events::Queue;
use runtime::ownership;
use tokio::net::TcpListener;

use crate::agent::Agent;
use crate::bound_token::Verifier;
use crate::callers::{Callers, SavedState, StateFile};
use crate::credentials::{Cache, Limits, Sts};
use crate::denials::Reporter;
use crate::health::{Condition, Liveness, Readiness};
use crate::metadata::{Tokens, Upstream};
use crate::metrics::Metrics;
use crate::redirect::{Pins, Reconciler};
use crate::remote::{Servers, directory};
use crate::sandbox::Sandboxes;
use crate::service::Service;
use crate::source::Source;
use crate::start_up::{self, BIND_TIMEOUT, listen};
use crate::{Error, node, prefetch, redirect, roles, rollout, web};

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
    let (readiness, metrics) = (Arc::new(initial_readiness(&settings)), Arc::new(Metrics::new()));
    acquire_rules(settings.redirect.port).await?;
    // The redirect comes first, so that any failure below leaves pods with no role rather than with the node's.
    let reconciler = Reconciler::start(&settings.redirect, &readiness, &metrics)?;
    start_up::raise_descriptor_limit();
    let listener = listen(settings.redirect.port, "--app-port").await?;
    let metrics_listener = match settings.metrics_port {
        port if port == settings.redirect.port => None,
        port => Some(listen(port, "--metrics-port").await?),
    };

    let client =
        start_up::connect(&settings.api, settings.node.as_deref(), &settings.state_dir, CLUSTER_ROLE)?;
    let upstream = Arc::new(Upstream::new(settings.upstream));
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
    let policy = roles::resolve_policy(&settings.roles, &upstream).await?;
    let source = start_source(&settings, &policy, &upstream, &client, &node, &readiness).await?;
    let liveness = Liveness::start(Arc::clone(&upstream), metrics.health.clone()).await;
    let callers = Callers::start(&client, &node, &settings.callers, (saved, file), &reconciler, &metrics)?;
    let verifier = (!settings.redirect.container_credentials.is_empty()).then(|| {
        let file = Some(settings.state_dir.join("signing-keys.json"));
        Verifier::start(client.clone(), POD_TOKEN_AUDIENCE, file, Arc::clone(&readiness))
    });
    let limits = if settings.servers.is_some() { Limits::AGENT_WITH_SERVERS } else { Limits::AGENT };
    let agent = Arc::new(Agent {
        service: Service {
            policy,
            cache: Cache::new(source, limits, settings.lifetimes, Arc::clone(&metrics)),
            settings: settings.callers.clone(),
            client: client.clone(),
            store: callers.changes(),
        },
        has_seen_redirect: false.into(),
        tokens: Tokens::open(&settings.state_dir)?,
        reporter: Reporter::new(Queue::start(client.clone(), "nodegate-iam", &node), metrics.denials.clone()),
        node,
        liveness,
        callers,
        verifier,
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

fn initial_readiness(settings: &Settings) -> Readiness {
    let issuer = match settings.servers {
        Some(_) => "no credentials server has answered yet",
        None => "STS has not answered yet",
    };
    let unmet = [
        (Condition::Pods, "pods and namespaces have not been listed yet"),
        (Condition::Coverage, "the pods' interfaces have not been checked yet"),
        (Condition::Roles, "the pods' roles have not been checked yet"),
        (Condition::Sts, issuer),
    ];
    let keys = (Condition::SigningKeys, "the keys that sign tokens have not been fetched yet");
    Readiness::new(
        unmet.into_iter().chain((!settings.redirect.container_credentials.is_empty()).then_some(keys)),
    )
}

/// With servers, the agent has no STS client at all, and never reads the node's own credentials.
async fn start_source(
    settings: &Settings,
    policy: &Policy,
    upstream: &Upstream,
    client: &Client,
    node: &str,
    readiness: &Arc<Readiness>,
) -> Result<Source, Error> {
    let Some(ServerAccess { namespace, token_file }) = &settings.servers else {
        let sts = Sts::new(upstream, policy.hub_arn()).await?;
        tokio::spawn(sts.clone().check_once(Arc::clone(readiness)));
        return Ok(Source::Sts(sts));
    };
    let directory = directory::watch(client, namespace, Some(settings.state_dir.join("iam-servers.json")));
    let servers = Servers::new(node, token_file.clone(), directory);
    tokio::spawn(servers.clone().check_once(Arc::clone(readiness)));
    Ok(Source::Servers(servers))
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
    let node = &agent.node;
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
