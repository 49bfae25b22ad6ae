//! Wires the daemon together.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::Client;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use status::events::Queue;
use tokio::net::TcpListener;

use crate::callers::{Callers, Namespaces};
use crate::credentials::{Cache, Sts};
use crate::health::{Condition, Health};
use crate::metadata::{Tokens, Upstream};
use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::roles::{Base, Choice, PatternFormat, Policy, RoleSettings, is_role};
use crate::web::{self, Agent};
use crate::{CLUSTER_ROLE, Error, Settings, VERSION, node, prefetch, redirect};

/// A predecessor may still be stopping. To exit at once would leave pods unserved for the kubelet's back-off.
const PORT_PATIENCE: Duration = Duration::from_secs(8);

/// Serves until it is told to stop. The redirect stays.
pub fn run(settings: Settings) -> Result<(), Error> {
    status::run_to_end(async |mut stop| {
        let (agent, listener) = tokio::select! {
            started = start(settings) => started?,
            () = stop.received() => return Ok(()),
        };
        web::serve(agent, listener, stop.received()).await;
        tracing::info!("Stopped; any redirect stays in place, so pods' requests are refused");
        Ok(())
    })
}

async fn start(settings: Settings) -> Result<(Arc<Agent>, TcpListener), Error> {
    tracing::info!(version = VERSION, "Starting nodegate iam");
    let (health, metrics) = (Arc::new(Health::new()), Arc::new(Metrics::new()));
    // First, so that whatever fails below leaves pods with no role rather than with the node's.
    if settings.keeps_redirect {
        redirect::keep(settings.redirect.clone(), Arc::clone(&health), Arc::clone(&metrics))?;
    } else {
        tracing::warn!(
            "Without --iptables, pods get the node's own role unless something else redirects them"
        );
    }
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
    let node = match &settings.node {
        Some(name) => name.clone(),
        None => node::find_name(&client, &settings.redirect.host_ips).await?,
    };
    tracing::info!("Serving the pods of the node {node}");
    let policy = policy(&settings.roles, &upstream, &node).await?;
    let namespaces = match (settings.roles.restrictions, settings.serves_debug) {
        (Some(_), _) => Namespaces::Needed,
        (None, true) => Namespaces::ForDebugging,
        (None, false) => Namespaces::Ignored,
    };
    let (keys, patience) = (settings.keys.clone(), settings.patience);
    let callers = Callers::start(client.clone(), &node, keys, patience, namespaces, Arc::clone(&metrics));
    health.poll(&upstream, &metrics).await;
    let agent = Arc::new(Agent {
        callers: Arc::new(callers),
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
    spawn_tasks(&agent, metrics_listener);
    Ok((agent, listener))
}

fn spawn_tasks(agent: &Arc<Agent>, metrics_listener: Option<TcpListener>) {
    let Agent { settings, callers, health, upstream, metrics, .. } = &**agent;
    tokio::spawn(prefetch::follow_pods(Arc::clone(agent)));
    tokio::spawn(Arc::clone(health).keep_polling(Arc::clone(upstream), Arc::clone(metrics)));
    if settings.keeps_redirect {
        health.set(Condition::Coverage, Some("the pods' interfaces have not been checked yet".to_owned()));
        tokio::spawn(redirect::watch_coverage(
            settings.redirect.clone(),
            Arc::clone(callers),
            Arc::clone(health),
        ));
    }
    if let Some(listener) = metrics_listener {
        tokio::spawn(web::serve_metrics(Arc::clone(agent), listener));
    }
    let agent = Arc::clone(agent);
    tokio::spawn(async move {
        agent.callers.synced().await;
        agent.health.set(Condition::Pods, None);
        agent.health.ready().await;
        tracing::info!("Ready");
        if let Some(key) = &agent.settings.startup_taint {
            node::lift_taint(&agent.client, &agent.policy.node, key).await;
        }
    });
}

async fn listen(port: u16, flag: &'static str) -> Result<TcpListener, Error> {
    let (start, is_taken) = (Instant::now(), |error: &std::io::Error| error.kind() == ErrorKind::AddrInUse);
    loop {
        let outcome = match status::server::listen((Ipv6Addr::UNSPECIFIED, port).into(), true) {
            // The kernel may lack IPv6.
            Err(error) if !is_taken(&error) => {
                status::server::listen((Ipv4Addr::UNSPECIFIED, port).into(), false)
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
    let identity = settings.identity.resolve()?;
    tracing::info!("Using {}", identity.description());
    let options = cluster::Options {
        node_name: settings.node.clone().unwrap_or_else(cluster::host_name),
        discovers: settings.discovers_api_servers,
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
        Choice::Given(base) => base.clone(),
        Choice::Discover => {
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
        Choice::Given(name) => name.clone(),
        Choice::Discover => {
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
    if let Some(arn) = default_arn.as_ref().filter(|arn| !is_role(arn)) {
        let problem =
            format!("--default-role: {arn:?} is not a role's ARN; write one, or add --base-role-arn");
        return Err(Error::Flags(vec![problem]));
    }
    if settings.restrictions == Some(PatternFormat::Regexp) {
        tracing::warn!(
            "Allowed roles are unanchored regular expressions, so app also admits app-admin; prefer \
             --namespace-restriction-format=regexp-anchored"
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
