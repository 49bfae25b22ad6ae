//! Blocking requests to an API server, in JSON, that ride out short outages.

use std::fmt::Display;
use std::time::{Duration, Instant};

use client::{Call, Execution, Failure, Identity, OperatorContext, Session};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

const PAGE_LEN: usize = 500;
/// For how long a request is made again when the server is away or busy.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same for the first request, where a wrong address is likelier than an outage.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A request failed. The message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    message: String,
    code: Option<u16>,
}

impl ApiError {
    pub(crate) fn other(cause: impl ToString) -> Self {
        Self { message: cause.to_string(), code: None }
    }

    /// The HTTP status, if the server answered.
    pub fn code(&self) -> Option<u16> {
        self.code
    }
}

/// One cluster's API. Threads may share it.
pub struct Api {
    session: Session,
    context: OperatorContext,
    time_limit: Duration,
    version: String,
    runtime: Handle,
    /// Dropping it ends the thread that drives the connection.
    _alive: oneshot::Sender<()>,
}

impl Api {
    pub(crate) fn connect(
        identity: Identity,
        context: OperatorContext,
        time_limit: Duration,
    ) -> Result<Self, ApiError> {
        let driver = Builder::new_current_thread().enable_all().build().map_err(ApiError::other)?;
        let (runtime, (_alive, dropped)) = (driver.handle().clone(), oneshot::channel());
        std::thread::Builder::new().spawn(move || driver.block_on(dropped)).map_err(ApiError::other)?;
        let session = Session::new(identity).map_err(ApiError::other)?;
        let mut api = Self { session, context, time_limit, version: String::new(), runtime, _alive };
        let answer = api.request("/version", Call::Get, FIRST_PATIENCE)?;
        let version: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let stranger =
            || ApiError::other(format!("{} is no Kubernetes API server; check the kubeconfig", api.server()));
        api.version = version["gitVersion"].as_str().ok_or_else(stranger)?.to_owned();
        Ok(api)
    }

    /// The cluster as a person knows it, with its address.
    pub fn description(&self) -> String {
        match &self.context.names {
            Some((context, cluster)) => format!("{cluster} at {} (context {context})", self.server()),
            None => format!("this pod's own, at {}", self.server()),
        }
    }

    /// The server's URL.
    pub fn server(&self) -> String {
        self.session.server().to_string()
    }

    /// The server's version, such as `v1.34.3`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The context's namespace.
    pub fn namespace(&self) -> &str {
        &self.context.namespace
    }

    /// The object at `path`, unless there is none.
    pub fn get(&self, path: &str) -> Result<Option<Value>, ApiError> {
        unless_absent(self.json(path, Call::Get))
    }

    /// What is at `path`, as text.
    pub fn text(&self, path: &str) -> Result<String, ApiError> {
        Ok(String::from_utf8_lossy(&self.request(path, Call::Get, PATIENCE)?).into_owned())
    }

    /// All objects of a collection. `path` may have a query.
    pub fn list(&self, path: &str) -> Result<Vec<Value>, ApiError> {
        let mut objects = Vec::new();
        self.list_each(path, |object| objects.push(object))?;
        Ok(objects)
    }

    /// Hands over each object of a collection, with its `apiVersion` and `kind`, holding only a page at a time.
    pub fn list_each(&self, path: &str, mut take: impl FnMut(Value)) -> Result<(), ApiError> {
        let mut position = String::new();
        loop {
            let page_path = with_query(path, &[("limit", &PAGE_LEN.to_string()), ("continue", &position)]);
            let mut page = self.json(&page_path, Call::Get)?;
            let kind = page["kind"].as_str().unwrap_or_default().trim_end_matches("List").to_owned();
            if let Some(Value::Array(items)) = page.get_mut("items").map(Value::take) {
                for mut item in items.into_iter().filter(Value::is_object) {
                    item["apiVersion"] = page["apiVersion"].clone();
                    item["kind"] = kind.as_str().into();
                    take(item);
                }
            }
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(()),
                Some(next) => next.clone_into(&mut position),
            }
        }
    }

    /// Creates `object` in the collection at `path`. After a broken connection the request is made again, so a
    /// 409 may mean that the first one took effect.
    pub fn create(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.json(path, Call::Create(object))
    }

    /// Replaces the object at `path`; with a `resourceVersion`, only if it has not changed since.
    pub fn replace(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.json(path, Call::Replace(object))
    }

    /// Applies `object` on the server's side as the manager `nodegate`, taking over the fields that it sets.
    pub fn apply(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.json(&with_query(path, &[("fieldManager", "nodegate"), ("force", "true")]), Call::Apply(object))
    }

    /// Changes the object at `path` by a JSON Merge Patch, unless there is none.
    pub fn merge(&self, path: &str, patch: &Value) -> Result<Option<Value>, ApiError> {
        unless_absent(self.json(path, Call::Merge(patch)))
    }

    /// Deletes the object at `path`, and in the background what it owns. It need not exist.
    pub fn delete(&self, path: &str) -> Result<(), ApiError> {
        let options = json!({"propagationPolicy": "Background"});
        unless_absent(self.json(path, Call::Delete(&options))).map(drop)
    }

    /// Runs `command` in a container, through `pods/exec`.
    pub fn exec(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        command: &[&str],
    ) -> Result<Execution, ApiError> {
        let mut query = vec![("container", container), ("stdout", "true"), ("stderr", "true")];
        query.extend(command.iter().map(|word| ("command", *word)));
        let path = format!("/api/v1/namespaces/{}/pods/{}/exec", segment(namespace), segment(pod));
        let path = with_query(&path, &query);
        self.runtime.block_on(self.session.execute(&path, self.time_limit)).map_err(|it| self.explain(it))
    }

    fn json(&self, path: &str, call: Call<'_>) -> Result<Value, ApiError> {
        let answer = serde_json::from_slice(&self.request(path, call, PATIENCE)?);
        answer.ok().filter(Value::is_object).ok_or_else(|| {
            ApiError::other(format!("{} answered {path} with something other than an object", self.server()))
        })
    }

    fn request(&self, path: &str, call: Call<'_>, patience: Duration) -> Result<Vec<u8>, ApiError> {
        let (start, mut may_log_in_again) = (Instant::now(), true);
        // These answers come from a node, and asking again does not make it well.
        let is_relayed = is_relayed(path);
        loop {
            let failure = match self.runtime.block_on(self.session.call(path, call, self.time_limit)) {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let may_pass = match failure.code() {
                Some(401) => std::mem::take(&mut may_log_in_again),
                Some(429) => true,
                Some(500 | 502..=504) => !is_relayed,
                Some(_) => false,
                None => matches!(failure, Failure::Transport(_)) && !is_relayed,
            };
            let pause = failure.retry_after().max(RETRY_PAUSE);
            if !may_pass || start.elapsed() + pause > patience {
                return Err(self.explain(failure));
            }
            std::thread::sleep(pause);
        }
    }

    fn explain(&self, failure: Failure) -> ApiError {
        let (code, server) = (failure.code(), self.server());
        let message = match failure {
            Failure::Refused { code: 401, .. } => {
                format!("{server} does not know us: {}", self.session.explain_refusal())
            }
            Failure::Refused { message, .. } if !message.is_empty() => message,
            Failure::Transport(cause) => {
                format!("cannot reach {server}: {cause}; check that it is up, and that the context is right")
            }
            Failure::Credentials(cause) => cause,
            other => format!("cannot talk to {server}: {other}"),
        };
        ApiError { message, code }
    }
}

/// Whether `path` is the `proxy` or `log` of a pod, Service or Node.
fn is_relayed(path: &str) -> bool {
    let mut segments = path.split(['/', '?']);
    let subresource = if path.starts_with("/api/v1/namespaces/") { segments.nth(7) } else { segments.nth(5) };
    path.starts_with("/api/v1/") && matches!(subresource, Some("proxy" | "log"))
}

fn unless_absent(outcome: Result<Value, ApiError>) -> Result<Option<Value>, ApiError> {
    match outcome {
        Err(error) if error.code == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// `path` with further parameters, encoded.
pub fn with_query(path: &str, parameters: &[(&str, &str)]) -> String {
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
    format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' })
}

/// The selector of the objects that have all these labels.
pub fn label_selector(labels: impl IntoIterator<Item = (impl Display, impl Display)>) -> String {
    Vec::from_iter(labels.into_iter().map(|(key, value)| format!("{key}={value}"))).join(",")
}

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20")
}
