//! An operator's requests, to the one server that their kubeconfig names.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::header::CONTENT_TYPE;
use kubeconfig::ServerUrl;
use tokio::sync::Mutex;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::failure::within;
use crate::identity::Credentials;
use crate::transport::{Request, Target, websocket};
use crate::{Connection, Failure, Identity, wire};

/// The largest response that is read. Lists come in pages that are far smaller.
const MAX_RESPONSE_LEN: usize = 256 << 20;
const HEARTBEAT: Duration = Duration::from_secs(2);

/// The result of a command in a container.
#[derive(Clone, Debug, Default)]
pub struct Execution {
    /// Its standard output.
    pub output: Vec<u8>,
    /// Its standard error.
    pub errors: Vec<u8>,
    /// Why the command failed or could not start, in the container runtime's words.
    pub failure: Option<String>,
}

impl Execution {
    /// Adds a message from the WebSocket, and returns whether the command has ended.
    fn take(&mut self, message: Option<Result<Message, tungstenite::Error>>) -> Result<bool, Failure> {
        let message =
            message.ok_or_else(|| Failure::transport("the connection ended before the command did"))?;
        let Message::Binary(data) = message.map_err(Failure::transport)? else { return Ok(false) };
        // The first byte is the channel: standard output, standard error, or the final Status.
        match &data[..] {
            [1, bytes @ ..] => self.output.extend(bytes),
            [2, bytes @ ..] => self.errors.extend(bytes),
            [3, status @ ..] if !status.is_empty() => {
                let ExecStatus { status, message } = serde_json::from_slice(status).unwrap_or_default();
                self.failure = (status != "Success").then(|| message.unwrap_or("it failed".into()));
                return Ok(true);
            }
            _ => {}
        }
        check_len(&self.output).and(check_len(&self.errors)).map(|()| false)
    }
}

/// The fields of the Status that ends a command.
#[derive(Default, serde::Deserialize)]
struct ExecStatus {
    status: String,
    message: Option<String>,
}

/// A client for one API server. It connects on first use, and again after the connection breaks.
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
        Ok(Self { identity, target: Target::seed(url), connection: Mutex::default() })
    }

    /// The server's URL.
    pub fn server(&self) -> &ServerUrl {
        &self.target.url
    }

    /// The likely cause of a 401, and its fix.
    pub fn explain_refusal(&self) -> String {
        self.identity.credentials.explain_unauthorized()
    }

    /// Makes one request, and returns the body of a successful response. `timeout` does not cover the exec plugin,
    /// which may wait for a person to log in, nor connecting, which has its own timeouts.
    pub async fn send(&self, request: &http::Request<Bytes>, timeout: Duration) -> Result<Vec<u8>, Failure> {
        let impersonation =
            request.headers().iter().filter(|(name, _)| name.as_str().starts_with("impersonate-"));
        let request = Request {
            impersonation: impersonation.map(|(name, value)| (name.clone(), value.clone())).collect(),
            method: request.method().clone(),
            path: request.uri().to_string(),
            body: request.headers().get(CONTENT_TYPE).map(|it| (it.clone(), request.body().clone())),
            accept: Some("application/json, */*"),
        };
        let credentials = self.identity.credentials.get().await?;
        let connection = self.connection(&credentials).await?;
        let response = async {
            let (head, body) = connection.send(&request, &credentials).await?.into_parts();
            let bytes = body.read_up_to(MAX_RESPONSE_LEN).await?;
            check_len(&bytes)?;
            if head.status.is_success() {
                Ok(bytes)
            } else {
                Err(wire::refusal(head.status.as_u16(), &head.headers, &bytes))
            }
        };
        let result = within(timeout, response).await;
        match &result {
            Err(Failure::Transport(reason)) => connection.close(reason),
            Err(Failure::Refused { code: 401, .. }) => {
                self.identity.credentials.record(&credentials, false).await
            }
            _ => {}
        }
        result
    }

    /// Runs the command that a `pods/exec` path names, with no input, and waits for it to end.
    pub async fn execute(&self, path: &str, timeout: Duration) -> Result<Execution, Failure> {
        let credentials = self.identity.credentials.get().await?;
        within(timeout, async {
            let mut socket = websocket::open(&self.identity, &self.target, &credentials, path).await?;
            let mut execution = Execution::default();
            while !execution.take(socket.next().await)? {}
            Ok(execution)
        })
        .await
    }

    /// Runs a command that goes on, and passes each line of its output to `take_line` until that breaks.
    ///
    /// The runtime does not end a command whose client has gone. So this sends a line to its standard input every
    /// [`HEARTBEAT`], and the command must end when they stop. It must print something at least every `timeout`.
    pub async fn follow(
        &self,
        path: &str,
        timeout: Duration,
        mut take_line: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> Result<Execution, Failure> {
        let credentials = self.identity.credentials.get().await?;
        let socket =
            within(timeout, websocket::open(&self.identity, &self.target, &credentials, path)).await?;
        let (mut input, mut output) = socket.split();
        let heartbeats = async {
            // If one cannot be sent, the output tells why.
            while input.send(Message::Binary(Bytes::from_static(b"\0\n"))).await.is_ok() {
                tokio::time::sleep(HEARTBEAT).await;
            }
            std::future::pending().await
        };
        let lines = async {
            let mut execution = Execution::default();
            while !execution.take(within(timeout, async { Ok(output.next().await) }).await?)? {
                let whole =
                    execution.output.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
                let lines = Vec::from_iter(execution.output.drain(..whole));
                if lines.split_inclusive(|byte| *byte == b'\n').try_for_each(&mut take_line).is_break() {
                    break;
                }
            }
            Ok(execution)
        };
        tokio::select! {
            ended = lines => ended,
            never = heartbeats => never,
        }
    }

    async fn connection(&self, credentials: &Credentials) -> Result<Arc<Connection>, Failure> {
        let mut current = self.connection.lock().await;
        let is_usable = |connection: &&Arc<Connection>| {
            connection.is_open()
                && credentials.has_same_certificate(&connection.credentials)
                && credentials.trusts_all_of(&connection.credentials)
        };
        if let Some(connection) = current.as_ref().filter(is_usable) {
            return Ok(Arc::clone(connection));
        }
        let opened = Connection::open(&self.identity, &self.target, credentials).await?;
        Ok(Arc::clone(current.insert(Arc::new(opened))))
    }
}

fn check_len(bytes: &[u8]) -> Result<(), Failure> {
    if bytes.len() > MAX_RESPONSE_LEN {
        return Err(Failure::Malformed(format!("it is longer than {} MiB", MAX_RESPONSE_LEN >> 20)));
    }
    Ok(())
}
