//! Wires the daemon together.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use client::{Client, Kube2iamSources};
use iam_config::{Base, Discoverable, RoleSettings, is_role_arn};
use runtime::events::Queue;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use crate::callers::{Callers, Saved, SavedFile};
use crate::credentials::{Cache, Sts};
use crate::health::{Condition, Health};
use crate::metadata::{Tokens, Upstream};
use crate::metrics::Metrics;
use crate::redirect::{Keeper, Pins};
use crate::report::Reporter;
use crate::roles::Policy;
use crate::sandbox::Sandboxes;
use crate::web::{self, Agent};
use crate::{CLUSTER_ROLE, Error, Settings, VERSION, node, prefetch, redirect, transition};

/// A predecessor may still be stopping. To exit at once would leave pods unserved for the kubelet's back-off.
const PORT_PATIENCE: Duration = Duration::from_secs(8);

/// Serves until it is told to stop. The redirect stays.
pub fn run(settings: Settings) -> Result<(), Error> {
    if settings.is_named_kube2iam && settings.roles.restrictions.is_some_and(|it| it.is_by_default) {
        // The pod that this one replaces may have deleted its rule as it stopped.
        if settings.redirect.installs_dnat
            && let Err(error) = redirect::init_only(&settings)
        {
            tracing::error!("{error}");
        }
        return Err(Error::Undecided);
    }
    runtime::run_to_end(async |mut stop| {
        let (agent, listener) = tokio::select! {
            started = start(settings) => started?,
            () = stop.received() => return Ok(()),
        };
        let outcome = tokio::select! {
            () = web::serve(Arc::clone(&agent), listener, stop.received()) => Ok(()),
            error = transition::follow(Arc::clone(&agent)) => Err(error),
        };
        // Nothing would remove the pin of a port that goes, and a successor may not know of them.
        agent.keeper.set_pins(Pins::new());
        tracing::info!("Stopped; the guard stays in place, so pods' requests are refused");
        outcome
    })
}

async fn start(settings: Settings) -> Result<(Arc<Agent>, TcpListener), Error> {
    tracing::info!(version = VERSION, "Starting nodegate iam");
    settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let (health, metrics) = (Arc::new(Health::new()), Arc::new(Metrics::new()));
    // First, so that whatever fails below leaves pods with no role rather than with the node's.
    let keeper = Keeper::start(settings.redirect.clone(), Arc::clone(&health), Arc::clone(&metrics))?;
    // Connections are limited by pod, and a full node needs more than the customary 1024.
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
    tokio::spawn(await_sts(sts.clone(), Arc::clone(&health)));
    let file = SavedFile::within(&settings.state_dir)?;
    let mut saved = file.load().unwrap_or_else(|cause| {
        tracing::warn!(
            "{cause}. As at a first start, every running pod counts as older than the agent's rules"
        );
        Saved::default()
    });
    saved.transition.begin(&settings);
    let node = match settings.node.clone().or_else(|| saved.current_node(&file)) {
        Some(name) => name,
        None => node::find_name(&client, &settings.redirect.host_ips).await?,
    };
    tracing::info!("Serving the pods of the node {node}");
    let policy = policy(&settings.roles, &upstream, &node).await?;
    health.poll(&upstream, &metrics).await;
    let callers = Callers::start(
        client.clone(),
        &node,
        settings.callers.clone(),
        (saved, file),
        Arc::clone(&keeper),
        Arc::clone(&metrics),
    )?;
    let agent = Arc::new(Agent {
        callers,
        keeper,
        has_seen_redirect: false.into(),
        policy,
        cache: Cache::new(sts, settings.lifetimes, Arc::clone(&metrics)),
        tokens: Tokens::open(&settings.state_dir)?,
        reporter: Reporter::new(Queue::start(client.clone(), "nodegate-iam", &node), Arc::clone(&metrics)),
        upstream,
        client,
        health,
        metrics,
        settings,
    });
    spawn_tasks(&agent, metrics_listener)?;
    Ok((agent, listener))
}

/// A later outage changes nothing: taking the node out of service would not bring STS back.
async fn await_sts(sts: Sts, health: Arc<Health>) {
    sts.reach(|cause| health.report(Condition::Sts, Some(format!("STS cannot be used: {cause}")))).await;
    health.set(Condition::Sts, None);
}

fn spawn_tasks(agent: &Arc<Agent>, metrics_listener: Option<TcpListener>) -> Result<(), Error> {
    let Agent { health, upstream, metrics, .. } = &**agent;
    tokio::spawn(prefetch::follow_pods(Arc::clone(agent)));
    tokio::spawn(Arc::clone(health).keep_polling(Arc::clone(upstream), Arc::clone(metrics)));
    tokio::spawn(redirect::watch_coverage(Arc::clone(agent), Sandboxes::open()?));
    if let Some(listener) = metrics_listener {
        tokio::spawn(web::serve_metrics(Arc::clone(agent), listener));
    }
    let agent = Arc::clone(agent);
    tokio::spawn(async move {
        agent.callers.synced().await;
        // In a DaemonSet there is at least the daemon's own.
        if agent.callers.changes().borrow().pods().next().is_none() {
            tracing::warn!(
                "No pod is on a node named {}; if there should be, correct --node",
                agent.policy.node
            );
        }
        agent.health.set(Condition::Pods, None);
        agent.health.ready().await;
        tracing::info!("Ready");
        if let Some(key) = &agent.settings.startup_taint {
            node::lift_taint(&agent.client, &agent.policy.node, key).await;
        }
    });
    Ok(())
}

async fn listen(port: u16, flag: &'static str) -> Result<TcpListener, Error> {
    let (start, is_taken) = (Instant::now(), |error: &std::io::Error| error.kind() == ErrorKind::AddrInUse);
    loop {
        let outcome = match runtime::server::listen((Ipv6Addr::UNSPECIFIED, port).into(), true) {
            // The kernel may lack IPv6.
            Err(error) if !is_taken(&error) => {
                runtime::server::listen((Ipv4Addr::UNSPECIFIED, port).into(), false)
            }
            outcome => outcome,
        };
        if !outcome.as_ref().is_err_and(is_taken) || start.elapsed() > PORT_PATIENCE {
            return outcome.map_err(|cause| Error::Listen { port, flag, cause });
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn connect(settings: &Settings) -> Result<Client, Error> {
    let api = &settings.api;
    let sources = Kube2iamSources {
        kubeconfig: api.kubeconfig.clone(),
        api_servers: api.servers.clone(),
        token: api.token.clone(),
        is_insecure: api.is_insecure,
    };
    let identity = sources.resolve()?;
    tracing::info!("Using {}", identity.description());
    let options = client::Options {
        node_name: settings.node.clone().unwrap_or_else(client::host_name),
        discovers: api.discovers_servers,
        state_dir: settings.state_dir.clone(),
        cluster_role: CLUSTER_ROLE,
        own_address: None,
        asks_for_json: false,
    };
    let client = Client::start(identity, options);
    let to_identify = client.clone();
    tokio::spawn(async move { to_identify.log_identity().await });
    Ok(client)
}

async fn policy(settings: &RoleSettings, upstream: &Upstream, node: &str) -> Result<Policy, Error> {
    let base = match &settings.base {
        Discoverable::Given(base) => base.clone(),
        Discoverable::Discover => {
            let info = upstream.discover("meta-data/iam/info", "--base-role-arn").await?;
            let info: serde_json::Value = serde_json::from_str(&info).unwrap_or_default();
            Base::of_instance_profile(info["InstanceProfileArn"].as_str().unwrap_or_default()).map_err(
                |cause| {
                    Error::Discovery(format!("cannot discover the base ARN: {cause}; set --base-role-arn"))
                },
            )?
        }
    };
    let default = match &settings.default {
        Discoverable::Given(name) => name.clone(),
        Discoverable::Discover => {
            let listing = upstream.discover("meta-data/iam/security-credentials/", "--default-role").await?;
            tracing::warn!(
                "With --auto-discover-default-role, every pod can have the node's role, and through it any role \
                 that trusts the node. It also works only if that role trusts itself. Prefer a role for each \
                 component"
            );
            listing.lines().next().map(str::to_owned)
        }
    };
    let default_arn = default.map(|name| base.expand(&name));
    if let Some(arn) = default_arn.as_ref().filter(|arn| !is_role_arn(arn)) {
        let problem =
            format!("--default-role: {arn:?} is not a role's ARN; write one, or add --base-role-arn");
        return Err(Error::Flags(vec![problem]));
    }
    if settings.restrictions.is_none() {
        tracing::warn!(
            "With --namespace-restrictions=false, whoever can create a pod can have any role that trusts the node"
        );
    }
    tracing::info!(base = base.as_str(), default = default_arn, "Resolved the roles");
    Ok(Policy {
        base,
        default_arn,
        restrictions: settings.restrictions,
        naming: settings.naming,
        node: node.into(),
    })
}
