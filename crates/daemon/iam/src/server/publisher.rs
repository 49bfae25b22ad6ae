//! Keeps this server's entry in the directory, and rotates its key.
//!
//! The entry always has the certificate in use and the next one. So an agent has known a certificate for a whole
//! rotation before it meets it.

use std::sync::Arc;
use std::time::Duration;

use client::{Backoff, Client};
use iam_config::{SERVER_NAME, ServerSettings};
use jiff::Timestamp;
use rustls::ServerConfig;
use serde_json::{Map, Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::keys::Key;
use crate::Error;
use crate::health::{Condition, Readiness};
use crate::remote::directory::{self, Directory, Entry};

/// The pause after a write, so that two servers which claim one node's name cannot flood the API server.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Publisher<'a> {
    client: &'a Client,
    settings: &'a ServerSettings,
    directory: watch::Receiver<Directory>,
    /// The key in use, and the next.
    keys: [Key; 2],
    tls: watch::Sender<Arc<ServerConfig>>,
}

impl<'a> Publisher<'a> {
    pub fn new(client: &'a Client, settings: &'a ServerSettings) -> Result<Self, Error> {
        let keys = [Key::generate()?, Key::generate()?];
        let tls = watch::Sender::new(Arc::clone(&keys[0].config));
        Ok(Self {
            client,
            settings,
            directory: directory::watch(client, &settings.namespace, None),
            keys,
            tls,
        })
    }

    /// The TLS settings for new connections.
    pub fn tls(&self) -> watch::Receiver<Arc<ServerConfig>> {
        self.tls.subscribe()
    }

    /// Returns only if no key can be made.
    pub async fn run(&mut self, readiness: &Readiness) -> Result<(), Error> {
        let mut backoff = Backoff::new(MIN_INTERVAL, Duration::from_secs(8));
        // The time of the next rotation is set once the next certificate is published.
        let (mut rotate_at, mut was_published) = (None, false);
        loop {
            let changes = self.needed_changes();
            if !changes.is_empty() {
                let result = self.write(changes).await;
                match &result {
                    Ok(()) => {}
                    Err(problem) if was_published => tracing::warn!("Agents may lose this server: {problem}"),
                    Err(problem) => readiness.report(Condition::Published, Some(problem.clone())),
                }
                sleep(if result.is_ok() { MIN_INTERVAL } else { backoff.next() }).await;
                continue;
            }
            was_published = true;
            readiness.report(Condition::Published, None);
            let deadline = *rotate_at.get_or_insert_with(|| Instant::now() + self.settings.key_rotation);
            if timeout_at(deadline, self.directory.changed()).await.is_err() {
                self.keys[0] = std::mem::replace(&mut self.keys[1], Key::generate()?);
                self.tls.send_replace(Arc::clone(&self.keys[0].config));
                rotate_at = None;
                tracing::info!("Rotated the TLS key");
            }
        }
    }

    /// Removes the entry, so that agents go to other servers at once.
    pub async fn withdraw(&self) {
        let removal = Map::from_iter([(self.settings.node.clone(), Value::Null)]);
        if !matches!(timeout(WITHDRAW_TIMEOUT, self.write(removal)).await, Ok(Ok(()))) {
            tracing::warn!(
                "This server stays in the ConfigMap {SERVER_NAME} until it expires; agents will skip it"
            );
        }
    }

    /// A merge patch for the ConfigMap's data, which writes this server's entry and removes those that have expired.
    fn needed_changes(&mut self) -> Map<String, Value> {
        let ServerSettings { node, host_ips, port, .. } = self.settings;
        let entry = Entry {
            version: directory::VERSION,
            addresses: host_ips.iter().map(|ip| (*ip, *port).into()).collect(),
            certificates: self.keys.iter().map(|key| key.certificate.clone()).collect(),
            expires: self.keys[1].expires,
        };
        let (directory, now) = (self.directory.borrow_and_update(), Timestamp::now().as_second());
        let expired = directory.iter().filter(|(name, it)| *name != node && it.expires < now);
        let own =
            (directory.get(node) != Some(&entry)).then(|| (node.clone(), json!(entry).to_string().into()));
        expired.map(|(name, _)| (name.clone(), Value::Null)).chain(own).collect()
    }

    async fn write(&self, changes: Map<String, Value>) -> Result<(), String> {
        let namespace = &self.settings.namespace;
        let path = format!("/api/v1/namespaces/{namespace}/configmaps/{SERVER_NAME}");
        self.client.merge(&path, &json!({"data": changes})).await.map_err(|failure| {
            format!(
                "cannot write to the ConfigMap {namespace}/{SERVER_NAME}: {failure}; it must exist, and the ClusterRole \
                 {SERVER_NAME} must allow patching it, as in `nodegate manifests --component iam --iam-server`"
            )
        })
    }
}
