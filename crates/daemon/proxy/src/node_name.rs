//! This node's name, and what to say when it fits no Node.

use client::{Client, Query};
use proxy_config::Config;
use tokio::sync::watch;

use crate::Error;
use crate::events::Recorder;

pub fn resolve(config: &Config) -> Result<String, Error> {
    Some(config.hostname_override().unwrap_or_else(client::host_name))
        .filter(|name| !name.is_empty())
        .ok_or_else(|| {
            Error::Unsuitable("this machine has no host name; pass --hostname-override".to_owned())
        })
}

/// What the API says of the Node with our name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sighting {
    Missing,
    Found(Vec<std::net::IpAddr>),
}

/// Warns whenever the name turns out to match no Node, or one that is another machine. Either way no endpoint
/// would count as local, which nothing else reveals.
pub async fn watch_for_mistakes(
    client: Client,
    name: String,
    mut sightings: watch::Receiver<Option<Sighting>>,
    events: Recorder,
) {
    while sightings.changed().await.is_ok() {
        let own = client::local_addresses();
        let problem = match &*sightings.borrow_and_update() {
            Some(Sighting::Missing) => format!("No Node is named {name}"),
            Some(Sighting::Found(addresses))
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
        let mend = match client.list(&Query::default(), note_owner).await.map(|()| owners.first()) {
            Ok(Some((owner, address))) => {
                format!(
                    "The Node {owner} has this machine's address {address}, so pass --hostname-override={owner}"
                )
            }
            _ => "If the kubelet has yet to register it, this will pass; otherwise pass --hostname-override"
                .to_owned(),
        };
        let note = format!(
            "{problem}, so local endpoints may go unrecognised. {mend}; in a pod, take it from spec.nodeName"
        );
        events.warn_of_node("NodeNameMismatch", &note);
    }
}
