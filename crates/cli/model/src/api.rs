//! Blocking requests to an API server, which are retried through short outages.
//!
//! `kube` builds the requests. They are sent through the daemons' own transport, because that follows kubectl's
//! rules for certificates, proxies and credential plugins, and `kube::Client` does not.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use client::{Execution, Failure, Identity, OperatorContext, Session};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::version;
use kube::core::params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::subresource::LogParams;
use kube::core::{ListMeta, request};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use yaml::tree::Node;

use crate::query::{FieldSelector, set_type};
use crate::{Error, ObjectRef, Query, Typed};

const PAGE_SIZE: u32 = 500;
/// For how long a request is retried while the server is unreachable or overloaded.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the first request is retried if nothing answers. A wrong address is then likelier than an outage.
const CONNECT_RETRY_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(500);

type Request = Result<http::Request<Vec<u8>>, request::Error>;

/// Which failures a request is retried for. A 429 always is, as in client-go.
#[derive(Clone, Copy, PartialEq)]
enum Retry {
    /// Server errors and broken connections.
    Outages,
    /// Server errors, and broken connections only briefly.
    FirstRequest,
    /// No others. The answer comes from a node, so an error says nothing about the API server.
    ThrottlingOnly,
}

#[derive(Deserialize)]
struct ListPage {
    metadata: ListMeta,
    #[serde(default)]
    items: Vec<Value>,
}

/// One cluster's API. Clones share a connection, and threads may use it at once.
#[derive(Clone)]
pub struct Api {
    session: Arc<Session>,
    runtime: Arc<Runtime>,
    context: OperatorContext,
    request_timeout: Duration,
    version: String,
    is_dry_run: bool,
}

impl Api {
    pub(crate) fn connect(
        identity: Identity,
        context: OperatorContext,
        request_timeout: Duration,
    ) -> Result<Self, Error> {
        // The worker answers the server's pings while the command is busy or waits for the user.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(|error| Error::Runtime(error.into()))?.into();
        let session = Session::new(identity)
            .map_err(|cause| Error::Connection { server: "the server".into(), cause })?;
        let mut api = Self {
            session: session.into(),
            runtime,
            context,
            request_timeout,
            version: String::new(),
            is_dry_run: false,
        };
        let info: version::Info = api.json(raw_get("/version"), Retry::FirstRequest)?;
        if info.git_version.is_empty() {
            return Err(Error::UnexpectedAnswer { server: api.server(), path: "/version".into() });
        }
        api.version = info.git_version;
        Ok(api)
    }

    /// The cluster's name and address, for a person to recognise.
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

    /// The same API, on which the server validates each write and returns its result, but stores nothing.
    pub fn dry_run(&self) -> Self {
        Self { is_dry_run: true, ..self.clone() }
    }

    /// The same API, with `extra` time for each answer.
    pub fn allowing(&self, extra: Duration) -> Self {
        Self { request_timeout: self.request_timeout + extra, ..self.clone() }
    }

    /// The object, or `None` if it does not exist.
    pub fn get<T: Typed>(&self, object: &ObjectRef) -> Result<Option<T>, Error> {
        none_if_absent(
            self.json(object.collection().get(object.name(), &GetParams::default()), Retry::Outages),
        )
    }

    /// The JSON at a path that is no object's, such as a discovery document. `None` if there is nothing.
    pub fn get_path<T: Typed>(&self, path: &str) -> Result<Option<T>, Error> {
        none_if_absent(self.json(raw_get(path), Retry::Outages))
    }

    /// All objects that match.
    pub fn list<T: Typed>(&self, query: &Query<T>) -> Result<Vec<T>, Error> {
        let mut objects = Vec::new();
        self.for_each(query, |object| objects.push(object)).map(|()| objects)
    }

    /// Calls `take` with each object that matches. Only one page of the list is in memory at a time.
    pub fn for_each<T: Typed>(&self, query: &Query<T>, mut take: impl FnMut(T)) -> Result<(), Error> {
        if !query.target.name().is_empty() {
            return self.get(&query.target).map(|found| found.into_iter().for_each(take));
        }
        let mut position = None;
        loop {
            position = self.page(query, PAGE_SIZE, position, &mut take)?;
            if position.is_none() {
                return Ok(());
            }
        }
    }

    /// The first object that matches.
    pub fn first<T: Typed>(&self, query: &Query<T>) -> Result<Option<T>, Error> {
        if !query.target.name().is_empty() {
            return self.get(&query.target);
        }
        let mut first = None;
        self.page(query, 1, None, &mut |object| first = Some(object)).map(|_| first)
    }

    /// Reads one page of a list, and returns where the next one starts.
    fn page<T: Typed>(
        &self,
        query: &Query<T>,
        limit: u32,
        continue_token: Option<String>,
        take: &mut dyn FnMut(T),
    ) -> Result<Option<String>, Error> {
        let field_selector = query.fields.as_ref().map(|fields| match fields {
            FieldSelector::NodeName(node) => format!("spec.nodeName={node}"),
            FieldSelector::WarningsAbout(name) => format!("involvedObject.name={name},type=Warning"),
        });
        let params = ListParams { field_selector, continue_token, ..ListParams::default() };
        let collection = query.target.collection();
        let page: ListPage =
            self.json(collection.list(&params.labels_from(&query.labels).limit(limit)), Retry::Outages)?;
        for mut item in page.items.into_iter().map(Node::from) {
            set_type(&mut item, &query.target);
            take(T::from_tree(&item).map_err(|_| self.unexpected(&collection.url_path))?);
        }
        Ok(page.metadata.continue_.filter(|token| !token.is_empty()))
    }

    /// Creates an object. The request is repeated after a broken connection, so a 409 may mean that it took effect.
    pub fn create<T: Serialize + Typed>(&self, at: &ObjectRef, object: &T) -> Result<T, Error> {
        self.json(at.collection().create(&self.post_params(), body(object)), Retry::Outages)
    }

    /// Replaces an object. If `object` has a `resourceVersion`, the server answers 409 when that is out of date.
    pub fn replace<T: Serialize + Typed>(&self, at: &ObjectRef, object: &T) -> Result<T, Error> {
        self.json(at.collection().replace(at.name(), &self.post_params(), body(object)), Retry::Outages)
    }

    /// Makes a server-side apply as the field manager `nodegate`, which takes over the fields that `object` sets.
    pub fn apply<T: Serialize + Typed>(&self, at: &ObjectRef, object: &T) -> Result<T, Error> {
        self.apply_as("nodegate", at, object)
    }

    /// Like [`Self::apply`], as another field manager.
    pub fn apply_as<T: Serialize + Typed>(
        &self,
        manager: &str,
        at: &ObjectRef,
        object: &T,
    ) -> Result<T, Error> {
        let params = PatchParams { dry_run: self.is_dry_run, ..PatchParams::apply(manager).force() };
        self.json(at.collection().patch(at.name(), &params, &Patch::Apply(json!(object))), Retry::Outages)
    }

    /// Sets one label of an object, or removes it. It is no error if the object is gone.
    pub fn set_label(&self, at: &ObjectRef, key: &str, value: Option<&str>) -> Result<(), Error> {
        let patch = Patch::Merge(json!({"metadata": {"labels": {key: value}}}));
        let params = PatchParams { dry_run: self.is_dry_run, ..PatchParams::default() };
        none_if_absent(self.send(at.collection().patch(at.name(), &params, &patch), Retry::Outages)).map(drop)
    }

    /// Tries in a dry run to set a label on a node, as that node's kubelet.
    pub fn try_label_as_kubelet(&self, node: &str, key: &str) -> Result<(), Error> {
        let (at, patch) =
            (ObjectRef::of::<core::Node>("", node), Patch::Merge(json!({"metadata": {"labels": {key: ""}}})));
        let params = PatchParams { dry_run: true, ..PatchParams::default() };
        let request = at.collection().patch(node, &params, &patch).and_then(|mut request| {
            for (name, value) in
                [("impersonate-user", &*format!("system:node:{node}")), ("impersonate-group", "system:nodes")]
            {
                let value = http::HeaderValue::try_from(value)
                    .map_err(|it| request::Error::BuildRequest(it.into()))?;
                request.headers_mut().insert(name, value);
            }
            Ok(request)
        });
        self.send(request, Retry::Outages).map(drop)
    }

    /// Deletes an object, and in the background what it owns. It is no error if the object is gone.
    pub fn delete(&self, at: &ObjectRef) -> Result<(), Error> {
        let params = DeleteParams { dry_run: self.is_dry_run, ..DeleteParams::background() };
        none_if_absent(self.send(at.collection().delete(at.name(), &params), Retry::Outages)).map(drop)
    }

    /// The last lines of a pod's log.
    pub fn log(&self, pod: &ObjectRef, lines: i64) -> Result<String, Error> {
        let params = LogParams { tail_lines: Some(lines), ..LogParams::default() };
        let log = self.send(pod.collection().logs(pod.name(), &params), Retry::ThrottlingOnly)?;
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    /// Gets JSON from a pod's own HTTP port, through `pods/proxy`. `path` starts with a slash.
    pub fn proxy_get<T: Typed>(&self, pod: &ObjectRef, port: u16, path: &str) -> Result<T, Error> {
        let path = format!("{}/{}:{port}/proxy{path}", pod.collection().url_path, pod.name());
        self.json(raw_get(&path), Retry::ThrottlingOnly)
    }

    /// Runs `command` in a container, through `pods/exec`.
    pub fn exec(&self, pod: &ObjectRef, container: &str, command: &[&str]) -> Result<Execution, Error> {
        let path = exec_path(pod, container, command, &["stdout", "stderr"]);
        self.runtime.block_on(self.session.execute(&path, self.request_timeout)).map_err(|it| self.error(it))
    }

    /// The same for a command that goes on. See [`Session::follow`].
    pub fn follow(
        &self,
        pod: &ObjectRef,
        container: &str,
        command: &[&str],
        timeout: Duration,
        take_line: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> Result<Execution, Error> {
        let path = exec_path(pod, container, command, &["stdin", "stdout", "stderr"]);
        self.runtime.block_on(self.session.follow(&path, timeout, take_line)).map_err(|it| self.error(it))
    }

    fn post_params(&self) -> PostParams {
        PostParams { dry_run: self.is_dry_run, field_manager: None }
    }

    fn json<T: Typed>(&self, request: Request, retry: Retry) -> Result<T, Error> {
        let path = request.as_ref().map(|it| it.uri().path().to_owned()).unwrap_or_default();
        let answer = serde_json::from_slice(&self.send(request, retry)?).ok().map(without_noise);
        answer.and_then(|answer| T::from_json(answer).ok()).ok_or_else(|| self.unexpected(&path))
    }

    fn send(&self, request: Request, retry: Retry) -> Result<Vec<u8>, Error> {
        let request = request?.map(bytes::Bytes::from);
        let (start, mut may_log_in_again) = (Instant::now(), true);
        loop {
            let failure = match self.runtime.block_on(self.session.send(&request, self.request_timeout)) {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let is_broken = matches!(failure, Failure::Transport(_));
            let timeout = match (failure.code(), retry) {
                // The session gets new credentials after a 401.
                (Some(401), _) if std::mem::take(&mut may_log_in_again) => continue,
                (Some(429), _) | (Some(500 | 502..=504), Retry::Outages | Retry::FirstRequest) => {
                    RETRY_TIMEOUT
                }
                (None, Retry::Outages) if is_broken => RETRY_TIMEOUT,
                (None, Retry::FirstRequest) if is_broken => CONNECT_RETRY_TIMEOUT,
                _ => Duration::ZERO,
            };
            let delay = failure.retry_after().max(RETRY_DELAY);
            if start.elapsed() + delay > timeout {
                return Err(self.error(failure));
            }
            std::thread::sleep(delay);
        }
    }

    fn error(&self, failure: Failure) -> Error {
        let server = self.server();
        let Failure::Refused { code, message, .. } = failure else {
            return Error::Connection { server, cause: failure };
        };
        let message = match code {
            401 => format!("{server} does not accept the credentials: {}", self.session.explain_refusal()),
            _ if message.is_empty() => format!("{server} answered {code}"),
            _ => message,
        };
        Error::Status { code, message }
    }

    fn unexpected(&self, path: &str) -> Error {
        Error::UnexpectedAnswer { server: self.server(), path: path.to_owned() }
    }
}

fn exec_path(pod: &ObjectRef, container: &str, command: &[&str], streams: &[&str]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("container", container).extend_pairs(streams.iter().map(|stream| (stream, "true")));
    query.extend_pairs(command.iter().map(|word| ("command", word)));
    format!("{}/{}/exec?{}", pod.collection().url_path, pod.name(), query.finish())
}

fn raw_get(path: &str) -> Request {
    http::Request::get(path).body(Vec::new()).map_err(request::Error::BuildRequest)
}

fn body(object: &impl Serialize) -> Vec<u8> {
    json!(object).to_string().into_bytes()
}

fn none_if_absent<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.code() == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// Drops nulls, which the server writes for empty lists, and `managedFields`, which is most of an object's size. The
/// server keeps its `managedFields` when an update has none.
fn without_noise(mut value: Value) -> Value {
    match &mut value {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = without_noise(item.take())),
        Value::Object(fields) => fields.retain(|key, field| {
            let is_kept = !(field.is_null() || key == "managedFields" && field.is_array());
            *field = if is_kept { without_noise(field.take()) } else { Value::Null };
            is_kept
        }),
        _ => {}
    }
    value
}
