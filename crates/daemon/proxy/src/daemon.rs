//! Wires the proxy together.

use std::sync::{Arc, mpsc};

use client::{Client, Identity, IdentitySources};
use dataplane::{layout, sets};
use host::features::Features;
use host::{shared, sysctls};
use netfilter::nft::{Connection, Monitor};
use proxy_config::{Config, Invocation};
use tokio::sync::watch;

use crate::engine::{self, Effects, View};
use crate::events::Recorder;
use crate::health::Health;
use crate::input::NodeSettings;
use crate::metrics::Metrics;
use crate::watches::{follow_node, follow_services, follow_settings};
use crate::web::{HealthPorts, Port, Routes};
use crate::{Error, cleaner, monitor, node_faults, node_name, reload, takeover};

/// Runs the proxy until it gets a signal to stop. Its rules stay in the kernel.
pub fn run(invocation: Invocation, config: Config) -> Result<(), Error> {
    runtime::run_until_stopped(|| start(invocation, Arc::new(config)))?;
    tracing::info!("Stopped; the rules stay in place");
    Ok(())
}

fn start(invocation: Invocation, config: Arc<Config>) -> Result<(), Error> {
    let node_name = node_name::resolve(&config)?;
    let identity = Identity::resolve(&IdentitySources {
        kubeconfig: config.kubeconfig().map(Into::into),
        master: invocation.master.clone().filter(|master| !master.is_empty()),
        api_servers: invocation.api_servers.clone(),
    })?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = node_name, mode = %config.mode(), "Starting the nodegate proxy");
    tracing::info!("Using {}", identity.description());

    let mut connection = Connection::open()?;
    let features = Features::probe(|trial| connection.check(trial))?;
    let mut has_rules = false;
    for family in &features.families {
        has_rules |= connection.has_chain(&sets::table(*family), layout::SERVICES_CHAIN)?;
    }
    sysctls::apply_conntrack(&config);
    sysctls::apply_to_process(&config);

    let options = client::Options {
        node_name: node_name.clone(),
        discovers: invocation.api_discovery,
        state_dir: invocation.state_dir.clone(),
        cluster_role: "system:node-proxier",
        own_address: None,
        asks_for_json: config.asks_for_json(),
    };
    let client = Client::start(identity, options);
    let (inputs, inbox) = mpsc::channel();
    let events = Recorder::start(client.clone(), &node_name);
    let (health, metrics) =
        (Arc::new(Health::default()), Arc::new(Metrics::new(&features.families, config.mode())));
    let (configs, node_settings) =
        (watch::Sender::new(Arc::clone(&config)), watch::Sender::new(NodeSettings::default()));

    let (for_cleaner, for_takeover) = (connection.open_sibling()?, connection.open_sibling()?);
    let monitor = Monitor::open(&[connection.author(), for_cleaner.author(), for_takeover.author()])?;
    let families = || features.families.clone();
    let cleaner = cleaner::start(for_cleaner, families(), Arc::clone(&metrics))?;
    let (takeover, host_state) = takeover::start(takeover::Parts {
        connection: for_takeover,
        families: families(),
        settings: shared::Settings::new(&config, features.can_reject),
        engine: inputs.clone(),
        events: events.clone(),
        health: Arc::clone(&health),
        metrics: Arc::clone(&metrics),
    })?;
    let mute = monitor.mute();
    monitor::start(monitor, inputs.clone(), takeover.clone())?;

    let routes = Routes {
        config: configs.subscribe(),
        node_settings: node_settings.subscribe(),
        client: client.clone(),
        health: Arc::clone(&health),
        metrics: Arc::clone(&metrics),
        takeover: takeover.clone(),
    };
    routes.start(Port::Health)?;
    routes.start(Port::Metrics)?;
    let health_ports = HealthPorts::start(node_settings.subscribe(), Arc::clone(&health), events.clone());

    follow_node(&client, &node_name, &inputs, Arc::clone(&health), events.clone());
    follow_services(&client, node_name, &inputs, !has_rules);
    tokio::spawn(follow_settings(configs.subscribe(), client.clone(), inputs));
    tokio::spawn(reload::follow(invocation, configs, Arc::clone(&metrics)));
    tokio::spawn(node_faults::warn_of_node_ports(node_settings.subscribe(), events.clone()));
    tokio::spawn(async move { client.log_identity().await });
    events.starting();

    let view = View::new(config, host_state, features.can_reject);
    let (effects, families) = (Effects::new(cleaner, health_ports, events), features.families);
    let parts =
        engine::Parts { view, connection, mute, families, effects, takeover, health, metrics, node_settings };
    Ok(engine::start(parts, inbox)?)
}
