//! Wires the proxy together.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use client::{Client, Event, Identity, IdentitySources, Query};
use netfilter::nft::{Change, Connection, Monitor};
use proxy_config::{Config, Invocation};
use tokio::sync::watch;
use tokio::time::{Instant, interval_at};

use crate::engine::{Effects, Engine, Input, Parts, Published, View};
use crate::events::Recorder;
use crate::health::Health;
use crate::janitor::Janitor;
use crate::metrics::Metrics;
use crate::node_name::{self, Sighting};
use crate::takeover::{self, Edit, Takeover};
use crate::web::{HealthPorts, Port, Routes};
use crate::{Error, reload};
use dataplane::{layout, sets};
use host::features::Features;
use host::shared;
use host::sysctls;

/// How often the engine hears whether an API server can be reached.
const CONNECTION_CHECK: Duration = Duration::from_secs(3);

/// Runs the proxy until it is told to stop. The rules stay.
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
    let (configs, published) =
        (watch::Sender::new(Arc::clone(&config)), watch::Sender::new(Published::default()));

    let (for_janitor, for_takeover) = (connection.open_sibling()?, connection.open_sibling()?);
    let monitor = Monitor::open(&[connection.author(), for_janitor.author(), for_takeover.author()])?;
    let families = || features.families.clone();
    let janitor = Janitor::start(for_janitor, families(), Arc::clone(&metrics))?;
    let (takeover, conditions) = Takeover::start(takeover::Parts {
        connection: for_takeover,
        families: families(),
        settings: shared::Settings::new(&config, features.can_reject),
        engine: inputs.clone(),
        events: events.clone(),
        health: Arc::clone(&health),
        metrics: Arc::clone(&metrics),
    })?;
    let (mute, to_engine, to_takeover) = (monitor.mute(), inputs.clone(), takeover.clone());
    crate::spawn_thread("monitor", move || relay_kernel_events(monitor, &to_engine, &to_takeover))?;

    let routes = Routes {
        config: configs.subscribe(),
        published: published.subscribe(),
        client: client.clone(),
        health: Arc::clone(&health),
        metrics: Arc::clone(&metrics),
        takeover: takeover.clone(),
    };
    routes.start(Port::Health)?;
    routes.start(Port::Metrics)?;
    let health_ports = HealthPorts::start(published.subscribe(), Arc::clone(&health), events.clone());

    follow_node(&client, &node_name, &inputs, Arc::clone(&health), events.clone());
    follow_services(&client, node_name, &inputs, !has_rules);
    tokio::spawn(follow_settings(configs.subscribe(), client.clone(), inputs));
    tokio::spawn(reload::follow(invocation, configs, Arc::clone(&metrics)));
    tokio::spawn(async move { client.log_identity().await });
    events.starting();

    let (view, effects) = (View::new(config, conditions), Effects::new(janitor, health_ports, events));
    Ok(Engine::start(
        Parts { view, connection, mute, features, effects, takeover, health, metrics, published },
        inbox,
    )?)
}

fn follow_node(
    client: &Client,
    name: &str,
    inputs: &mpsc::Sender<Input>,
    health: Arc<Health>,
    events: Recorder,
) {
    let (sightings, inputs) = (watch::Sender::new(None), inputs.clone());
    tokio::spawn(node_name::watch_for_mistakes(
        client.clone(),
        name.to_owned(),
        sightings.subscribe(),
        events,
    ));
    let report = move |event| {
        let node: Option<routing::Node> = match event {
            Event::Listed(mut nodes) => nodes.pop(),
            Event::Changed(_, node) => node,
            Event::Unavailable => None,
        };
        health.set_node_eligible(node.as_ref().is_some_and(|node| !node.is_leaving));
        let sighting =
            Some(node.as_ref().map_or(Sighting::Missing, |node| Sighting::Found(node.addresses.clone())));
        sightings.send_if_modified(|known| std::mem::replace(known, sighting) != *known);
        let _ = inputs.send(Input::Node(node));
    };
    tokio::spawn(client.clone().watch(Query::named(name), |node: &api::Node| Some(node.into()), report));
}

/// A cached list may be older than the rules in the kernel, so it is used only when there are none.
fn follow_services(client: &Client, node_name: String, inputs: &mpsc::Sender<Input>, may_start_stale: bool) {
    fn forward<R>(
        inputs: &mpsc::Sender<Input>,
        wrap: fn(Event<R>) -> Input,
    ) -> impl FnMut(Event<R>) + use<R> {
        let inputs = inputs.clone();
        move |event| drop(inputs.send(wrap(event)))
    }
    let labels = routing::SKIPPED_LABELS.map(|label| format!("!{label}")).join(",");
    let query = Query { labels, may_start_stale, ..Query::default() };
    let slice = move |slice: &api::EndpointSlice| routing::Slice::new(slice, &node_name);
    tokio::spawn(client.clone().watch(query.clone(), slice, forward(inputs, Input::Slices)));
    // Servers before 1.31 cannot select on spec.clusterIP, so headless Services are skipped here.
    tokio::spawn(client.clone().watch(query, routing::Service::new, forward(inputs, Input::Services)));
    let networks = |cidr: &api::ServiceCidr| {
        Some((
            cidr.metadata.name.clone(),
            cidr.spec.cidrs.iter().filter_map(|text| api::parse_network(text)).collect(),
        ))
    };
    let query =
        Query { optional_for: Some("dropping traffic to unallocated ClusterIPs"), ..Query::default() };
    tokio::spawn(client.clone().watch(query, networks, forward(inputs, Input::Networks)));
}

async fn follow_settings(
    mut configs: watch::Receiver<Arc<Config>>,
    client: Client,
    inputs: mpsc::Sender<Input>,
) {
    let mut servers = client.server_addresses();
    servers.mark_changed();
    let mut checks = interval_at(Instant::now() + CONNECTION_CHECK, CONNECTION_CHECK);
    let mut was_connected = true;
    loop {
        let input = tokio::select! {
            Ok(()) = servers.changed() => Input::ApiServers(servers.borrow_and_update().clone()),
            Ok(()) = configs.changed() => {
                let config = Arc::clone(&configs.borrow_and_update());
                logging::init(config.logging());
                sysctls::apply_conntrack(&config);
                sysctls::apply_to_process(&config);
                Input::Config(config)
            }
            _ = checks.tick() => {
                let is_connected = client.statistics().server.is_some();
                if std::mem::replace(&mut was_connected, is_connected) == is_connected {
                    continue;
                }
                Input::Connected(is_connected)
            }
        };
        let _ = inputs.send(input);
    }
}

fn relay_kernel_events(mut monitor: Monitor, engine: &mpsc::Sender<Input>, takeover: &Takeover) {
    loop {
        let drift = match monitor.wait() {
            Ok(Change::Committed { tables, chains, process, .. }) => {
                let ours = tables.iter().find(|table| **table == sets::table(table.family));
                if shared::may_affect_shared_rules(&tables, &chains) {
                    takeover.note_edit(Edit {
                        process: Some(process.clone()),
                        looks_like_kube_proxy: shared::looks_like_kube_proxy(&tables, &chains),
                        touches_our_tables: ours.is_some(),
                    });
                }
                ours.map(|table| format!("{process} changed the table {table}"))
            }
            Ok(Change::Overflow) => {
                takeover.note_edit(Edit::UNKNOWN);
                Some("they differed after more changes to nftables than could be followed".to_owned())
            }
            Err(error) => {
                std::thread::sleep(Duration::from_secs(1));
                Some(error.to_string())
            }
        };
        if drift.is_some_and(|cause| engine.send(Input::Drift(cause)).is_err()) {
            return;
        }
    }
}
