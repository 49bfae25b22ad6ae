//! Wires the proxy together.

use std::sync::Arc;

use client::{Client, Consistency, Identity, IdentitySources};
use dataplane::Versions;
use host::features::Features;
use host::{shared, sysctls};
use netfilter::Family;
use netfilter::nft::Connection;
use netfilter::route::Routing;
use proxy_config::{Config, Invocation};
use tokio::sync::watch;

use crate::counter::{self, Counter, Pages};
use crate::engine::{self, Effects, Reader, View};
use crate::events::Recorder;
use crate::health::Health;
use crate::input::{Inputs, NodeSettings};
use crate::loads::LoadCounter;
use crate::metrics::Metrics;
use crate::sweeper::{self, Sweeper};
use crate::watches::{follow_node, follow_services, follow_settings, list_system_services};
use crate::web::{HealthPorts, Port, Routes};
use crate::{Error, cleaner, monitor, node_faults, node_name, ownership, reload, takeover, thread};

/// Runs the proxy until it gets a signal to stop. Its rules stay in the kernel.
pub fn run(invocation: Invocation, config: Config) -> Result<(), Error> {
    runtime::run_to_end(async |mut stop| {
        tokio::select! {
            Err(error) = start(invocation, Arc::new(config)) => Err(error),
            () = stop.received() => Ok(()),
        }
    })?;
    tracing::info!("Stopped; the rules stay in place");
    Ok(())
}

async fn start(invocation: Invocation, config: Arc<Config>) -> Result<(), Error> {
    let node_name = node_name::resolve(&config)?;
    let identity = Identity::resolve(&IdentitySources {
        kubeconfig: config.kubeconfig().map(Into::into),
        master: invocation.master.clone().filter(|master| !master.is_empty()),
        api_servers: invocation.api_servers.clone(),
    })?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = node_name, mode = %config.mode(), scheduler = %config.scheduler(), "Starting the nodegate proxy");
    tracing::info!("Using {}", identity.description());

    let mut connection = Connection::open()?;
    let features = Features::probe(|trial| connection.check(trial))?;

    let options = client::Options {
        node_name: node_name.clone(),
        discovers: invocation.api_discovery,
        state_dir: invocation.state_dir.clone(),
        cluster_role: "system:node-proxier",
        own_address: None,
        asks_for_json: config.asks_for_json(),
    };
    let client = Client::start(identity, options);
    let events = Recorder::start(client.clone(), &node_name);
    ownership::acquire(&config, &events).await;

    let first_lists = first_lists(&mut connection, &features.families)?;
    let service_networks = dataplane::read_service_networks(&mut connection, &features.families)?;
    sysctls::apply_conntrack(&config);
    sysctls::apply_to_process(&config);
    let (health, metrics) =
        (Arc::new(Health::default()), Arc::new(Metrics::new(&features.families, config.mode())));
    let (inputs, inbox) = Inputs::channel(Arc::clone(&health));
    let (configs, node_settings) =
        (watch::Sender::new(Arc::clone(&config)), watch::Sender::new(NodeSettings::default()));

    let (for_cleaner, for_takeover) = (connection.open_sibling()?, connection.open_sibling()?);
    let for_counter = connection.open_sibling()?;
    let monitor =
        monitor::open(&[&connection, &for_cleaner, &for_takeover, &for_counter].map(Connection::author))?;
    let families = || features.families.clone();
    let cleaner = cleaner::start(for_cleaner, families(), Arc::clone(&metrics))?;
    let counts = watch::Sender::new(Pages::default());
    let counter = Counter::start(counter::Parts {
        connection: for_counter,
        families: families(),
        is_on: config.counts_connections() && features.can_count,
        max_series: config.max_connection_series(),
        engine: inputs.clone(),
        pages: counts.clone(),
    })?;
    let suspects = watch::Sender::new(Vec::new());
    let sweeper = Sweeper::start(sweeper::Parts {
        connection: connection.open_sibling()?,
        families: families(),
        mode: config.endpoint_health(),
        engine: inputs.clone(),
        events: events.clone(),
        metrics: Arc::clone(&metrics),
        suspects: suspects.clone(),
        counter: counter.clone(),
    })?;
    let loads = LoadCounter::start(inputs.clone())?;
    let reader = Reader::start(connection.open_sibling()?, families(), inputs.clone())?;
    let (takeover, host_state) = takeover::start(takeover::Parts {
        connection: for_takeover,
        routing: Routing::open()?,
        families: families(),
        settings: shared::Settings::new(&config, features.can_reject),
        engine: inputs.clone(),
        events: events.clone(),
        health: Arc::clone(&health),
        metrics: Arc::clone(&metrics),
        node_settings: node_settings.subscribe(),
        config: configs.subscribe(),
    })?;
    let mute = monitor::start(monitor, inputs.clone(), takeover.clone())?;

    let routes = Routes {
        config: configs.subscribe(),
        node_settings: node_settings.subscribe(),
        suspects: suspects.subscribe(),
        counts: counts.subscribe(),
        client: client.clone(),
        health: Arc::clone(&health),
        metrics: Arc::clone(&metrics),
        takeover: takeover.clone(),
    };
    routes.start(Port::Health)?;
    routes.start(Port::Metrics)?;
    let health_ports = HealthPorts::start(node_settings.subscribe(), Arc::clone(&health), events.clone());

    follow_node(&client, &node_name, &inputs, Arc::clone(&health), events.clone());
    if matches!(first_lists, [Consistency::Any, _]) {
        tokio::spawn(list_system_services(client.clone(), node_name.clone(), inputs.clone()));
    }
    follow_services(&client, node_name, &inputs, first_lists);
    tokio::spawn(follow_settings(configs.subscribe(), client.clone(), inputs));
    let reload_metrics = Arc::clone(&metrics);
    thread::spawn("reload", move || reload::follow(invocation, configs, reload_metrics))?;
    tokio::spawn(node_faults::warn_of_node_ports(node_settings.subscribe(), events.clone()));
    tokio::spawn(async move { client.log_identity().await });
    events.starting();

    let view = View::new(config, host_state, &features, service_networks);
    let (effects, families) = (Effects::new(cleaner, loads, health_ports, events), features.families);
    let parts = engine::Parts {
        view,
        connection,
        mute,
        reader,
        families,
        effects,
        takeover,
        sweeper,
        counter,
        health,
        metrics,
        node_settings,
    };
    Ok(engine::start(parts, inbox)?)
}

/// How recent the first lists of Services and of slices must be, so as to be no older than the rules in the kernel.
fn first_lists(connection: &mut Connection, families: &[Family]) -> Result<[Consistency; 2], Error> {
    let versions = families.first().map(|first| Versions::read(connection, *first)).transpose()?.flatten();
    Ok(match versions {
        Some(Versions { services, slices }) => {
            [services, slices].map(|it| Consistency::AtLeast(it.to_string()))
        }
        None if dataplane::has_services(connection, families)? => [Consistency::Latest, Consistency::Latest],
        None => [Consistency::Any, Consistency::Any],
    })
}
