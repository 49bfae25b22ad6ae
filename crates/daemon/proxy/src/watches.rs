//! The async tasks that feed the engine: watches on the API server, and changes of configuration and connectivity.

use std::sync::Arc;
use std::time::Duration;

use client::{Client, Consistency, Event, Query};
use host::sysctls;
use proxy_config::Config;
use tokio::sync::watch;
use tokio::time::{Instant, interval_at};

use crate::events::Recorder;
use crate::health::Health;
use crate::input::{Input, Inputs};
use crate::node_name::{self, NodeLookup};

/// How often to check whether the client is connected to an API server.
const CONNECTION_CHECK: Duration = Duration::from_secs(3);

/// Watches this machine's Node.
pub fn follow_node(client: &Client, name: &str, inputs: &Inputs, health: Arc<Health>, events: Recorder) {
    let (lookups, inputs) = (watch::Sender::new(None), inputs.clone());
    tokio::spawn(node_name::warn_of_mismatch(client.clone(), name.to_owned(), lookups.subscribe(), events));
    let report = move |event| {
        let node: Option<routing::Node> = match event {
            Event::Listed(mut nodes, _) => nodes.pop(),
            Event::Changed(_, node) => node,
            Event::Unavailable { .. } => None,
        };
        health.set_node_eligible(node.as_ref().is_some_and(|node| !node.is_leaving));
        let lookup =
            Some(node.as_ref().map_or(NodeLookup::Missing, |node| NodeLookup::Found(node.addresses.clone())));
        lookups.send_if_modified(|known| std::mem::replace(known, lookup) != *known);
        inputs.send(Input::Node(node));
    };
    tokio::spawn(client.clone().watch(Query::named(name), |node: &api::Node| Some(node.into()), report));
}

/// Watches Services, EndpointSlices and ServiceCIDRs. The first lists of the first two are as recent as `first_lists` says.
pub fn follow_services(client: &Client, node_name: String, inputs: &Inputs, first_lists: [Consistency; 2]) {
    fn forward<M>(inputs: &Inputs, wrap: fn(M) -> Input) -> impl FnMut(M) + use<M> {
        let inputs = inputs.clone();
        move |message| inputs.send(wrap(message))
    }
    let [services, slices] = first_lists.map(|first_list| Query { first_list, ..handled_objects() });
    let slice = move |slice: &api::EndpointSlice| routing::Slice::new(slice, &node_name);
    let (events, parts) = (forward(inputs, Input::Slices), forward(inputs, Input::SlicePart));
    tokio::spawn(client.clone().watch_with_parts(slices, slice, events, parts));
    // Servers before 1.31 cannot select on spec.clusterIP, so headless Services are skipped here.
    let (events, parts) = (forward(inputs, Input::Services), forward(inputs, Input::ServicePart));
    tokio::spawn(client.clone().watch_with_parts(services, routing::Service::new, events, parts));
    let networks = |cidr: &api::ServiceCidr| {
        let networks = cidr.spec.cidrs.iter().filter_map(|text| api::parse_network(text));
        Some((cidr.metadata.name.clone(), networks.collect()))
    };
    let query =
        Query { optional_for: Some("dropping traffic to unallocated ClusterIPs"), ..Query::default() };
    tokio::spawn(client.clone().watch(query, networks, forward(inputs, Input::ServiceCidrs)));
}

fn handled_objects() -> Query {
    Query { labels: routing::SKIPPED_LABELS.map(|label| format!("!{label}")).join(","), ..Query::default() }
}

/// Lists the `kubernetes` Service and those of `kube-system` once, so that a node without rules can reach the API and
/// DNS before the lists of a large cluster have arrived. After a failure, they wait for those lists.
pub async fn list_system_services(client: Client, node_name: String, inputs: Inputs) {
    let list = async |namespace: &str, fields: &str| {
        let query =
            Query { namespace: Some(namespace.into()), fields: fields.to_owned(), ..handled_objects() };
        let (mut services, mut slices) = (Vec::new(), Vec::new());
        let outcome = tokio::try_join!(
            client.list(&query, |service| services.extend(routing::Service::new(&service))),
            client.list(&query, |slice| slices.extend(routing::Slice::new(&slice, &node_name))),
        );
        match outcome {
            Ok(_) => inputs.send(Input::SystemServices(services, slices)),
            Err(failure) => {
                tracing::debug!("Cannot list the Services of {namespace} separately: {failure}")
            }
        }
    };
    tokio::join!(list("default", "metadata.name=kubernetes"), list("kube-system", ""));
}

/// Forwards changes of the configuration, of the API servers' addresses, and of whether any server is reachable.
pub async fn follow_settings(mut configs: watch::Receiver<Arc<Config>>, client: Client, inputs: Inputs) {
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
        inputs.send(input);
    }
}
