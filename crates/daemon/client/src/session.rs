//! An operator's requests, to the one server that their kubeconfig names.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::Method;
use http::header::CONTENT_TYPE;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::client::within;
use crate::identity::Keys;
use crate::transport::{Health, Request, Target, websocket};
use crate::{Connection, Failure, Identity, ServerUrl};

/// The largest answer that is read. Lists come in pages far below it.
const MAX_ANSWER_LEN: usize = 256 << 20;

/// What to do with a path.
#[derive(Clone, Copy, Debug)]
pub enum Call<'a> {
    /// Read it.
    Get,
    /// Create this object in it.
    Create(&'a Value),
    /// Replace it with this object.
    Replace(&'a Value),
    /// Apply this object, on the server's side.
    Apply(&'a Value),
    /// Change it by this JSON Merge Patch.
    Merge(&'a Value),
    /// Delete it, with these DeleteOptions.
    Delete(&'a Value),
}

/// What came of a command in a container.
#[derive(Clone, Debug, Default)]
pub struct Execution {
    /// Its standard output.
    pub output: Vec<u8>,
    /// Its standard error.
    pub errors: Vec<u8>,
    /// Why it failed or could not start, in the runtime's words.
    pub failure: Option<String>,
}

/// A connection that is opened when it is needed, and again when it has broken.
pub struct Session {
    identity: Identity,
    target: Target,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Session {
    /// A session with the identity's first server. Nothing is sent yet.
    pub fn new(identity: Identity) -> Result<Self, Failure> {
        let url = identity.servers().next().cloned();
        let url = url.ok_or_else(|| Failure::Transport("no API server is named".into()))?;
        let target = Target { address: url.address(), url, is_seed: true };
        Ok(Self { identity, target, connection: Mutex::default() })
    }

    /// The server's URL.
    pub fn server(&self) -> &ServerUrl {
        &self.target.url
    }

    /// Why the server may have answered 401, and what to do.
    pub fn explain_refusal(&self) -> String {
        self.identity.keyring.explain_refusal()
    }

    /// Makes one request, and returns the answer's body. `limit` is for the server alone, since logging in
    /// may take longer.
    pub async fn call(&self, path: &str, call: Call<'_>, limit: Duration) -> Result<Vec<u8>, Failure> {
        let request = match call {
            Call::Get => Request { accept: Some("application/json, */*"), ..Request::get(path) },
            Call::Create(body) => Request::send(Method::POST, path, "application/json", body),
            Call::Replace(body) => Request::send(Method::PUT, path, "application/json", body),
            Call::Apply(body) => Request::send(Method::PATCH, path, "application/apply-patch+yaml", body),
            Call::Merge(body) => Request::send(Method::PATCH, path, "application/merge-patch+json", body),
            Call::Delete(body) => Request::send(Method::DELETE, path, "application/json", body),
        };
        self.exchange(&request, limit).await
    }

    /// Makes one request, and returns the body of a successful answer. `limit` does not cover logging in, which
    /// may wait for a person.
    pub async fn send(&self, request: &http::Request<Bytes>, limit: Duration) -> Result<Vec<u8>, Failure> {
        let request = Request {
            method: request.method().clone(),
            path: request.uri().to_string(),
            body: request.headers().get(CONTENT_TYPE).map(|it| (it.clone(), request.body().clone())),
            accept: Some("application/json, */*"),
        };
        self.exchange(&request, limit).await
    }

    async fn exchange(&self, request: &Request, limit: Duration) -> Result<Vec<u8>, Failure> {
        let keys = self.identity.keyring.keys().await?;
        let connection = self.connection(&keys).await?;
        let outcome = within(limit, exchange(&connection, request, &keys)).await;
        match &outcome {
            Err(Failure::Transport(reason)) => connection.close(reason),
            Err(Failure::Refused { code: 401, .. }) => self.identity.keyring.note(&keys, false).await,
            _ => {}
        }
        outcome
    }

    /// Runs the command that a `pods/exec` path names, with no input, to its end.
    pub async fn execute(&self, path: &str, limit: Duration) -> Result<Execution, Failure> {
        let keys = self.identity.keyring.keys().await?;
        within(limit, async {
            let mut socket =
                websocket::open(&self.identity, &self.target, &keys, path, "v4.channel.k8s.io").await?;
            let mut execution = Execution::default();
            while let Some(message) = socket.next().await {
                let message = message.map_err(|error| Failure::transport(&error))?;
                let is_data = message.is_binary();
                // The first byte names the stream.
                match message.into_data().split_first().filter(|_| is_data) {
                    Some((1, bytes)) => append(&mut execution.output, bytes)?,
                    Some((2, bytes)) => append(&mut execution.errors, bytes)?,
                    Some((3, status)) if !status.is_empty() => {
                        let status: Value = serde_json::from_slice(status).unwrap_or_default();
                        let message = status["message"].as_str().unwrap_or("it failed").to_owned();
                        execution.failure = (status["status"] != "Success").then_some(message);
                        return Ok(execution);
                    }
                    _ => {}
                }
            }
            Err(Failure::Transport("the connection ended before the command did".into()))
        })
        .await
    }

    async fn connection(&self, keys: &Keys) -> Result<Arc<Connection>, Failure> {
        let mut current = self.connection.lock().await;
        let is_usable = |connection: &&Arc<Connection>| {
            !matches!(connection.health(), Health::Closed(_))
                && keys.has_same_certificate(&connection.keys)
                && keys.trusts_all_of(&connection.keys)
        };
        if let Some(connection) = current.as_ref().filter(is_usable) {
            return Ok(Arc::clone(connection));
        }
        let opened = Connection::open(&self.identity, &self.target, keys).await?;
        Ok(Arc::clone(current.insert(Arc::new(opened))))
    }
}

async fn exchange(connection: &Connection, request: &Request, keys: &Keys) -> Result<Vec<u8>, Failure> {
    let (head, mut body) = connection.send(request, keys).await?.into_parts();
    let mut bytes = Vec::new();
    while let Some(piece) = body.next().await? {
        append(&mut bytes, &piece)?;
    }
    if head.status.is_success() {
        return Ok(bytes);
    }
    Err(Failure::from_answer(head.status.as_u16(), head.headers.get(http::header::RETRY_AFTER), &bytes))
}

fn append(bytes: &mut Vec<u8>, piece: &[u8]) -> Result<(), Failure> {
    if bytes.len() + piece.len() > MAX_ANSWER_LEN {
        return Err(Failure::Malformed(format!("it is longer than {} MiB", MAX_ANSWER_LEN >> 20)));
    }
    bytes.extend_from_slice(piece);
    Ok(())
}
