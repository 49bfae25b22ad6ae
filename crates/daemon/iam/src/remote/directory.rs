//! The ConfigMap in which each server tells agents where it is and how to recognise it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use client::{Client, Event, Query};
use iam_config::SERVER_NAME;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::saved;

pub const VERSION: u64 = 1;

/// One value of the ConfigMap, as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub version: u64,
    pub addresses: Vec<SocketAddr>,
    /// The certificate in use and the next one, as DER in Base64.
    pub certificates: Vec<String>,
    /// When the last of them expires, in seconds since 1970. Any server then removes the entry.
    pub expires: i64,
}

/// Each server by the name of its node.
pub type Directory = BTreeMap<String, Entry>;

/// Follows the ConfigMap in `namespace`. With a `file`, it is remembered there.
pub fn watch(client: &Client, namespace: &str, file: Option<PathBuf>) -> watch::Receiver<Directory> {
    let (sender, receiver) = watch::channel(file.as_deref().and_then(saved::load).unwrap_or_default());
    let query = Query { namespace: Some(namespace.to_owned()), ..Query::named(SERVER_NAME) };
    tokio::spawn(client.clone().watch(
        query,
        |map: &api::ConfigMap| Some(parse(&map.data)),
        move |event| {
            let new = match event {
                Event::Listed(mut maps, _) => maps.pop(),
                Event::Changed(_, map) => map,
                Event::Unavailable { .. } => return,
            };
            let new = new.unwrap_or_default();
            sender.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
        },
    ));
    if let Some(file) = file {
        let mut changes = receiver.clone();
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                let directory = changes.borrow_and_update().clone();
                saved::save(file.clone(), &directory).await;
            }
        });
    }
    receiver
}

pub fn parse(data: &BTreeMap<String, String>) -> Directory {
    let parse_one = |(node, text): (&String, &String)| {
        let entry = serde_json::from_str::<Entry>(text).ok().filter(|entry| entry.version == VERSION);
        if entry.is_none() {
            tracing::warn!(
                "Ignoring {node} in the ConfigMap {SERVER_NAME}: it is not of format version {VERSION}"
            );
        }
        Some((node.clone(), entry?))
    };
    data.iter().filter_map(parse_one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_an_entry_of_another_form_harms_no_other() {
        let entry =
            r#"{"version":1,"addresses":["203.0.113.2:8182"],"certificates":["AQ=="],"expires":1800000000}"#;
        let data = [("a", entry), ("b", &entry.replace(":1,", ":2,")), ("c", "{"), ("d", "")];
        let directory = parse(&data.map(|(key, text)| (key.into(), text.into())).into());
        assert_eq!(serde_json::to_string(&directory).unwrap(), format!(r#"{{"a":{entry}}}"#));
    }
}
