//! A small HTTP server for status ports. It limits the number, the duration and the memory of connections.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::proxy_protocol;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_LEN: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);

/// The content type of plain text.
pub const TEXT: &str = "text/plain; charset=utf-8";

/// The content type of JSON.
pub const JSON: &str = "application/json";

/// A response whose body is in memory.
pub type Response = http::Response<Full<Bytes>>;

/// A response with this status and body.
pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// A one-line error, as Go's `http.Error` writes it.
pub fn plain_error(status: StatusCode, message: impl std::fmt::Display) -> Response {
    respond(status, TEXT, format!("{message}\n"))
}

/// The response for a path that is not served.
pub fn not_found() -> Response {
    plain_error(StatusCode::NOT_FOUND, "404 page not found")
}

/// The response to a health check: 200 or 503.
pub fn health_response(is_healthy: bool, json: String) -> Response {
    respond(if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, JSON, json)
}

/// Listens on an address. `is_dual_stack` lets the IPv6 wildcard address accept IPv4 too.
pub fn listen(address: SocketAddr, is_dual_stack: bool) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(!is_dual_stack)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// The open connections of one or more listeners. Past the limit the oldest is closed, so idle clients cannot
/// keep a probe out.
#[derive(Clone, Default)]
pub struct Connections(Arc<Mutex<VecDeque<AbortHandle>>>);

impl Connections {
    /// Registers a connection's task. If `limit` connections are open already, the oldest is aborted.
    pub fn admit(&self, connection: AbortHandle, limit: usize) {
        let mut open = self.0.lock();
        open.retain(|connection| !connection.is_finished());
        if open.len() >= limit {
            open.pop_front().inspect(AbortHandle::abort);
        }
        open.push_back(connection);
    }

    /// Whether every connection has ended.
    pub fn are_closed(&self) -> bool {
        self.0.lock().iter().all(AbortHandle::is_finished)
    }
}

/// Waits for the next connection. After an error, which usually means that descriptors ran out, it pauses and retries.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// hyper's HTTP/1 server, with limits on the time and the size of a request's head. Like Go's server, it sends
/// title-case headers and answers a client that has closed its sending side.
pub fn http1(head_timeout: Duration, max_head_len: usize) -> Builder {
    let mut builder = Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(head_timeout).max_buf_size(max_head_len);
    builder.half_close(true).title_case_headers(true);
    builder
}

/// Serves one request on each connection, with `handler` called on its path. A PROXY protocol header is skipped.
pub async fn serve(
    listener: TcpListener,
    connections: Connections,
    handler: impl Fn(&str) -> Response + Send + Sync + 'static,
) {
    let handler = Arc::new(handler);
    loop {
        let (stream, _) = accept(&listener).await;
        let task = tokio::spawn(timeout(CONNECTION_TIMEOUT, serve_connection(stream, Arc::clone(&handler))));
        connections.admit(task.abort_handle(), MAX_CONNECTIONS);
    }
}

/// Errors are not logged: they affect only the client, which sees the connection close.
async fn serve_connection(mut stream: TcpStream, handler: Arc<impl Fn(&str) -> Response>) {
    let (incoming, outgoing) = stream.split();
    let Ok(Ok(incoming)) = timeout(HEAD_TIMEOUT, proxy_protocol::skip_header(incoming)).await else { return };
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        std::future::ready(Ok::<_, Infallible>(handler(request.uri().path())))
    });
    let stream = TokioIo::new(tokio::io::join(incoming, outgoing));
    let _ = http1(HEAD_TIMEOUT, MAX_HEAD_LEN).keep_alive(false).serve_connection(stream, service).await;
}
