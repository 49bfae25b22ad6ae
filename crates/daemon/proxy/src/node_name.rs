//! Finds this node's name, and warns if no Node matches it.

use client::{Client, Query};
use proxy_config::Config;
use tokio::sync::watch;

use crate::Error;
use crate::events::Recorder;

pub fn resolve(config: &Config) -> Result<String, Error> {
    Some(config.hostname_override().unwrap_or_else(client::host_name))
        .filter(|name| !name.is_empty())
        .ok_or(Error::NoHostName)
}

/// The result of looking up the Node with this machine's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeLookup {
    Missing,
    Found(Vec<std::net::IpAddr>),
}

/// Warns whenever the name matches no Node, or the Node of another machine. In both cases no endpoint would count
/// as local, and nothing else would reveal that.
pub async fn warn_of_mismatch(
    client: Client,
    name: String,
    mut lookups: watch::Receiver<Option<NodeLookup>>,
    events: Recorder,
) {
    while lookups.changed().await.is_ok() {
        let own = client::local_addresses();
        let problem = match &*lookups.borrow_and_update() {
            Some(NodeLookup::Missing) => format!("No Node is named {name}"),
            Some(NodeLookup::Found(addresses))
                if !addresses.is_empty() && !addresses.iter().any(|it| own.contains(it)) =>
            {
                format!("The Node {name} has the addresses {addresses:?}, and none is this machine's")
            }
            _ => continue,
        };
        let mut owners = Vec::new();
        let is_own = |listed: &api::NodeAddress| {
            api::parse_address(&listed.address).is_some_and(|it| !it.is_loopback() && own.contains(&it))
        };
        let note_owner = |node: api::Node| {
            let address =
                node.status.addresses.into_iter().find(is_own).filter(|_| node.metadata.name != name);
            owners.extend(address.map(|address| (node.metadata.name, address.address)));
        };
        let fix = match client.list(&Query::default(), note_owner).await.map(|()| owners.first()) {
            Ok(Some((owner, address))) => {
                format!(
                    "The Node {owner} has this machine's address {address}, so pass --hostname-override={owner}"
                )
            }
            _ => "If the kubelet has yet to register it, this will pass; otherwise pass --hostname-override"
                .to_owned(),
        };
        let note = format!(
            "{problem}, so local endpoints may go unrecognised. {fix}; in a pod, take it from spec.nodeName"
        );
        events.warn_of_node("NodeNameMismatch", &note);
    }
}
