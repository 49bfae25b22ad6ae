//! Sends an agent's requests to the best server, and to the others when that fails.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use client::Backoff;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Method};
use http_body_util::{BodyExt, Full, Limited};
use iam_config::{SERVER_NAME, short_hash};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::directory::{Directory, Entry};
use super::replica::{Replica, Sender};
use super::wire::{CREDENTIALS_PATH, CredentialsRequest, MAX_BODY_LEN, READY_PATH};
use crate::credentials::{Credentials, Request, StsError, StsErrorKind, StsResult, Urgency};
use crate::health::{Condition, Readiness};

/// For one call with all its attempts. A server may queue it for 5 s, and then wait 12 s for STS.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// For how long a call waits for a server to be listed, as after the agent's start or that of the only server.
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);

/// The credentials servers. Clones share the connections.
#[derive(Clone)]
pub struct Servers(Arc<Shared>);

struct Shared {
    node: String,
    token_file: PathBuf,
    directory: watch::Receiver<Directory>,
    replicas: Mutex<Vec<Arc<Replica>>>,
    /// The name of the server that answered last.
    in_use: Mutex<Option<String>>,
}

impl Servers {
    pub fn new(node: &str, token_file: PathBuf, directory: watch::Receiver<Directory>) -> Self {
        let (replicas, in_use) = Default::default();
        Self(Arc::new(Shared { node: node.to_owned(), token_file, directory, replicas, in_use }))
    }

    /// Keeps the agent unready until a server has accepted its token once. A later outage does not affect readiness.
    pub async fn check_once(self, readiness: Arc<Readiness>) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
        while let Err(error) = self.call(Method::GET, READY_PATH, Bytes::new(), Urgency::Background).await {
            readiness.report(Condition::Sts, Some(error.explanation));
            tokio::time::sleep(backoff.next()).await;
        }
        readiness.report(Condition::Sts, None);
    }

    pub async fn assume(&self, request: &Request, urgency: Urgency) -> StsResult<Credentials> {
        let pod = request.pod.clone().ok_or_else(|| StsError::unavailable("a server serves only pods"))?;
        let body = serde_json::json!(CredentialsRequest { pod, role: request.role.arn.clone(), urgency });
        let answer = self.call(Method::POST, CREDENTIALS_PATH, body.to_string().into(), urgency).await?;
        Credentials::from_wire(&answer).filter(Credentials::is_usable).ok_or_else(|| {
            StsError::unavailable("the server gave no credentials that are valid now; check the node's clock")
        })
    }

    async fn call(&self, method: Method, path: &str, body: Bytes, urgency: Urgency) -> StsResult<Bytes> {
        let request = http::Request::builder().method(method).uri(format!("https://{SERVER_NAME}{path}"));
        let request = request.header(AUTHORIZATION, self.authorization()?).body(Full::new(body));
        let request = request.map_err(|error| unreachable(&error.to_string()))?;
        drop(timeout(LISTING_TIMEOUT, self.0.directory.clone().wait_for(|it| !it.is_empty())).await);
        let result = timeout(CALL_TIMEOUT, self.try_each(&request, urgency)).await;
        result.unwrap_or_else(|_| Err(unreachable(&format!("no answer within {CALL_TIMEOUT:?}"))))
    }

    /// Asks the servers in turn, until one gives credentials or a refusal that the others would give too.
    async fn try_each(&self, request: &http::Request<Full<Bytes>>, urgency: Urgency) -> StsResult<Bytes> {
        let (mut remaining, mut causes, mut last_refusal) = (self.ranked(), Vec::new(), None);
        if remaining.is_empty() {
            return Err(unreachable(&format!("the ConfigMap {SERVER_NAME} lists none")));
        }
        // A connection may break just because it was old, so one server gets a second try.
        let mut retries = 1;
        // STS may deny just one server's role, so a denial gets a second opinion.
        let mut denial: Option<(Arc<Replica>, StsError)> = None;
        while !remaining.is_empty() {
            let connect =
                async |replica: Arc<Replica>| replica.connect().await.map(|sender| (replica, sender));
            let attempts = Vec::from_iter(remaining.clone().into_iter().map(connect));
            let (replica, sender) = match client::race(attempts).await {
                Ok(connected) => connected,
                Err(more) => {
                    causes.extend(more);
                    break;
                }
            };
            remaining.retain(|it| !Arc::ptr_eq(it, &replica));
            match exchange(sender, request.clone()).await {
                Ok(Err(refusal)) if refusal.kind == StsErrorKind::Unavailable => last_refusal = Some(refusal),
                Ok(Err(refusal)) if refusal.kind == StsErrorKind::Busy && urgency == Urgency::Awaited => {
                    last_refusal = Some(refusal);
                    continue;
                }
                Ok(Err(refusal)) if refusal.code == "AccessDenied" && denial.is_none() => {
                    denial = Some((replica, refusal));
                    continue;
                }
                Ok(verdict) => {
                    denial.iter().for_each(|(first, _)| first.set_failed(verdict.is_ok()));
                    self.record_answer(&replica);
                    return verdict;
                }
                Err(cause) => {
                    causes.push(format!("{}: {cause}", replica.name));
                    remaining.extend(std::iter::repeat_n(Arc::clone(&replica), std::mem::take(&mut retries)));
                }
            }
            replica.set_failed(true);
        }
        Err(denial.map(|(_, it)| it).or(last_refusal).unwrap_or_else(|| unreachable(&causes.join("; "))))
    }

    /// The listed servers, best first: those that work, those that are connected, and then in an order of this node's
    /// own, which spreads the nodes evenly.
    fn ranked(&self) -> Vec<Arc<Replica>> {
        let Shared { node, directory, replicas, .. } = &*self.0;
        let mut replicas = replicas.lock();
        let reuse_or_new = |(name, entry): (&String, &Entry)| {
            let known = replicas.iter().find(|it| it.name == *name && it.entry == *entry);
            known.cloned().unwrap_or_else(|| Arc::new(Replica::new(name, entry)))
        };
        let listed = directory.borrow().iter().map(reuse_or_new).collect();
        *replicas = listed;
        // FNV barely mixes its last bytes, in which the names of servers differ, so those come first.
        let weight = |it: &Replica| short_hash(&format!("{} {node} {}", it.name, short_hash(node)));
        replicas.sort_by_cached_key(|it| (it.has_failed(), !it.is_connected(), weight(it)));
        replicas.clone()
    }

    fn record_answer(&self, replica: &Replica) {
        replica.set_failed(false);
        if self.0.in_use.lock().replace(replica.name.clone()).as_ref() != Some(&replica.name) {
            tracing::info!("Using the credentials server on {}", replica.name);
        }
    }

    /// The kubelet renews the token, so it is read for each call. Its volume is a tmpfs, so reading does not block.
    fn authorization(&self) -> StsResult<HeaderValue> {
        let path = &self.0.token_file;
        let fail = |cause: &dyn std::fmt::Display| {
            let fix = format!("mount a projected token there, with the audience {SERVER_NAME}");
            StsError::unavailable(&format!(
                "cannot read the agent's token {}: {cause}; {fix}",
                path.display()
            ))
        };
        let token = std::fs::read_to_string(path).map_err(|error| fail(&error))?;
        let mut header =
            HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(|error| fail(&error))?;
        header.set_sensitive(true);
        Ok(header)
    }
}

/// The outer error is a failure of the connection, and the inner one the server's refusal.
async fn exchange(
    mut sender: Sender,
    request: http::Request<Full<Bytes>>,
) -> Result<StsResult<Bytes>, String> {
    let (head, body) = sender.send_request(request).await.map_err(|error| error.to_string())?.into_parts();
    let body =
        Limited::new(body, MAX_BODY_LEN).collect().await.map_err(|error| error.to_string())?.to_bytes();
    if head.status.is_success() {
        return Ok(Ok(body));
    }
    serde_json::from_slice(&body).map(Err).map_err(|_| format!("it answered {}", head.status))
}

fn unreachable(cause: &str) -> StsError {
    let explanation = format!(
        "no credentials server answers ({cause}); check the pods of {SERVER_NAME}, and that firewalls let this node \
         reach their port"
    );
    StsError::new(StsErrorKind::Unavailable, "ServerUnreachable", &explanation)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::remote::directory::VERSION;

    #[test]
    fn nodes_spread_evenly_over_the_servers_and_avoid_one_that_failed() {
        let entry = Entry { version: VERSION, addresses: Vec::new(), certificates: Vec::new(), expires: 0 };
        let (_sender, directory) =
            watch::channel([1, 2, 3].map(|n| (format!("ip-10-0-0-{n}"), entry.clone())).into());
        let mut counts = BTreeMap::<_, u32>::new();
        for number in 0..900 {
            let servers = Servers::new(&format!("worker-{number}"), PathBuf::new(), directory.clone());
            let first = servers.ranked().remove(0);
            first.set_failed(true);
            assert_eq!(servers.ranked()[2].name, first.name);
            *counts.entry(first.name.clone()).or_default() += 1;
        }
        assert!(counts.len() == 3 && counts.values().all(|count| (240..360).contains(count)), "{counts:?}");
    }
}
