//! A blocking API client with cluster-admin permissions.

use std::io::{self, BufReader};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

use super::ADMIN_TOKEN;
use crate::{Authority, Host, Object, Response, Target, WAIT_TIMEOUT, http};

type Connection = BufReader<StreamOwned<ClientConnection, TcpStream>>;

/// A cluster-admin client of one API server. Threads can share it: each request takes a kept-alive
/// connection for itself. All methods but [`request`](Self::request) panic unless the request succeeds.
#[derive(Debug)]
pub struct Api {
    client: Host,
    server: SocketAddr,
    pool: Mutex<Pool>,
}

#[derive(Debug)]
struct Pool {
    tls: Arc<ClientConfig>,
    idle: Vec<Connection>,
}

impl Api {
    pub(super) fn new(client: &Host, server: SocketAddr, authority: &Authority) -> Self {
        Self {
            client: client.clone(),
            server,
            pool: Mutex::new(Pool { tls: tls(authority), idle: Vec::new() }),
        }
    }

    /// Creates `object`, with its status if it has one, and returns it as stored.
    #[track_caller]
    pub fn create<T: Object>(&self, object: T) -> T {
        let stored = self.expect("POST", &collection(&object), Some(object.json()));
        self.write_status(&object, stored)
    }

    /// Creates `object` or overwrites the one of that name, and returns it as stored. A Service keeps the
    /// ClusterIPs and NodePorts that it was given.
    #[track_caller]
    pub fn apply<T: Object>(&self, object: T) -> T {
        let object = object.with(json!({"metadata": {"resourceVersion": null, "uid": null}}));
        match self.request("PUT", &path(&object), Some(object.json())) {
            Ok(response) if response.status == 404 => self.create(object),
            outcome => self.write_status(&object, accepted("PUT", &path(&object), outcome)),
        }
    }

    /// Deletes `object`.
    #[track_caller]
    pub fn delete(&self, object: &impl Object) {
        self.expect("DELETE", &path(object), None);
    }

    /// Reads an object or a list.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.expect("GET", path, None)
    }

    /// A new token, valid for a day, of the ServiceAccount `name`.
    #[track_caller]
    pub fn token(&self, namespace: &str, name: &str) -> String {
        self.request_token(namespace, name, json!({}))
    }

    /// Like [`token`](Self::token), but bound to `pod` as the kubelet's are, so it names the pod and its node.
    #[track_caller]
    pub fn pod_token(&self, namespace: &str, name: &str, pod: &str) -> String {
        self.request_token(namespace, name, bound_to("Pod", pod))
    }

    /// The token that a kubelet would put in a projected volume of this stored Pod.
    #[track_caller]
    pub fn projected_token(&self, pod: &Value, audience: &str) -> String {
        let text = |pointer| pod.pointer(pointer).and_then(Value::as_str).expect("the Pod is a stored one");
        let spec = bound_to("Pod", pod.name()).with(json!({"audiences": [audience]}));
        self.request_token(text("/metadata/namespace"), text("/spec/serviceAccountName"), spec)
    }

    /// Like [`token`](Self::token), bound to a Secret. Deleting the Secret revokes the token.
    #[track_caller]
    pub fn revocable_token(&self, namespace: &str, name: &str) -> (String, Value) {
        let metadata = json!({"generateName": "token-", "namespace": namespace});
        let secret = self.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}));
        (self.request_token(namespace, name, bound_to("Secret", secret.name())), secret)
    }

    /// A token of a day, with the other fields of the TokenRequest's `spec`.
    #[track_caller]
    pub fn request_token(&self, namespace: &str, name: &str, spec: Value) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let request = json!({"spec": spec.with(json!({"expirationSeconds": 86_400}))});
        let reply = self.expect("POST", &path, Some(&request));
        reply["status"]["token"].as_str().expect("the reply holds a token").to_owned()
    }

    /// Makes any request. The body of a `PATCH` is a JSON merge patch.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> io::Result<Response> {
        let content_type = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let body = body.map(Value::to_string).unwrap_or_default();
        self.send(method, path, &format!("Content-Type: application/{content_type}"), body.as_bytes())
    }

    /// Turns each `marker` in the object at `path` into bytes that are not UTF-8, which only protobuf can carry.
    #[track_caller]
    pub fn put_invalid_utf_8(&self, path: &str, marker: &str) {
        let protobuf = "application/vnd.kubernetes.protobuf";
        let read =
            || self.send("GET", path, &format!("Accept: {protobuf}"), &[]).expect("read an object").bytes;
        let (mut object, invalid) = (read(), vec![0xff; marker.len()]);
        while let Some(start) = object.windows(marker.len()).position(|part| part == marker.as_bytes()) {
            object[start..][..marker.len()].copy_from_slice(&invalid);
        }
        accepted("PUT", path, self.send("PUT", path, &format!("Content-Type: {protobuf}"), &object));
        assert!(
            read().windows(marker.len()).any(|part| part == invalid),
            "{path} was stored without the invalid bytes"
        );
    }

    fn send(&self, method: &str, path: &str, header: &str, body: &[u8]) -> io::Result<Response> {
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: {}\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n\
             User-Agent: testbed\r\n{header}\r\n",
            self.server
        );
        let mut connection = self.connection()?;
        let response = http::exchange(&mut connection, &head, body)?;
        self.pool().idle.push(connection);
        Ok(response)
    }

    pub(super) fn trust(&self, authority: &Authority) {
        self.pool().tls = tls(authority);
    }

    #[track_caller]
    fn expect(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        accepted(method, path, self.request(method, path, body))
    }

    /// The API server ignores the status in most writes, so one that differs takes a second request.
    #[track_caller]
    fn write_status<T: Object>(&self, wanted: &T, stored: Value) -> T {
        let status = &wanted.json()["status"];
        if status.is_null() || *status == stored["status"] {
            return T::from_json(stored);
        }
        T::from_json(self.expect(
            "PATCH",
            &format!("{}/status", path(wanted)),
            Some(&json!({"status": status})),
        ))
    }

    fn connection(&self) -> io::Result<Connection> {
        let mut pool = self.pool();
        while let Some(connection) = pool.idle.pop() {
            if is_still_open(&connection.get_ref().sock)? {
                return Ok(connection);
            }
        }
        let session = ClientConnection::new(Arc::clone(&pool.tls), self.server.ip().into());
        drop(pool);
        let stream = self.client.connect_tcp(Target::tcp(self.server.ip(), self.server.port()))?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Ok(BufReader::new(StreamOwned::new(session.map_err(io::Error::other)?, stream)))
    }

    fn pool(&self) -> std::sync::MutexGuard<'_, Pool> {
        self.pool.lock().expect("no earlier panic")
    }
}

fn bound_to(kind: &str, name: &str) -> Value {
    json!({"boundObjectRef": {"apiVersion": "v1", "kind": kind, "name": name}})
}

/// An idle connection has something to read only when the server has closed it.
fn is_still_open(stream: &TcpStream) -> io::Result<bool> {
    stream.set_nonblocking(true)?;
    let is_open = stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    stream.set_nonblocking(false)?;
    Ok(is_open)
}

#[track_caller]
fn accepted(method: &str, path: &str, outcome: io::Result<Response>) -> Value {
    match outcome {
        Ok(response) if response.status < 300 => response.json(),
        Ok(response) => panic!("{method} {path} gave {}: {}", response.status, response.body),
        Err(error) => panic!("{method} {path} failed: {error}"),
    }
}

fn tls(authority: &Authority) -> Arc<ClientConfig> {
    let certificate = CertificateDer::from_pem_slice(authority.certificate().as_bytes());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.expect("kubeadm writes PEM")).expect("kubeadm writes a valid CA");
    let builder =
        ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().expect("the provider supports TLS 1.3");
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

fn collection(object: &impl Object) -> String {
    let json = object.json();
    let version = json["apiVersion"].as_str().expect("every object has an apiVersion");
    let root = if version.contains('/') { "apis" } else { "api" };
    let plural = json["kind"].as_str().expect("every object has a kind").to_lowercase() + "s";
    let plural = plural.replace("policys", "policies");
    match json["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("/{root}/{version}/namespaces/{namespace}/{plural}"),
        None => format!("/{root}/{version}/{plural}"),
    }
}

fn path(object: &impl Object) -> String {
    format!("{}/{}", collection(object), object.name())
}
