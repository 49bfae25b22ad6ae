//! A small HTTP server whose clients cannot exhaust it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use http_body_util::Full;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::proxy_protocol;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_LEN: usize = 16 << 10;
const HEAD_LIMIT: Duration = Duration::from_secs(5);
const CONNECTION_LIMIT: Duration = Duration::from_secs(15);

/// The content type of plain text.
pub const TEXT: &str = "text/plain; charset=utf-8";

/// An answer.
pub type Response = http::Response<Full<Bytes>>;

/// An answer with this status and body.
pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// The answer to a path that is not served.
pub fn not_found() -> Response {
    respond(StatusCode::NOT_FOUND, TEXT, "404 page not found\n")
}

/// The answer to a health check: 200 or 503.
pub fn verdict(is_good: bool, json: String) -> Response {
    respond(if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, "application/json", json)
}

/// Listens on an address. `is_dual_stack` lets the IPv6 wildcard take IPv4 too.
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
    /// Adds the task of a connection, of which `limit` may be open.
    pub fn admit(&self, connection: AbortHandle, limit: usize) {
        let mut open = self.0.lock();
        open.retain(|connection| !connection.is_finished());
        if open.len() >= limit {
            open.pop_front().inspect(AbortHandle::abort);
        }
        open.push_back(connection);
    }

    /// Whether all have ended.
    pub fn are_closed(&self) -> bool {
        self.0.lock().iter().all(AbortHandle::is_finished)
    }
}

/// Answers one request on each connection, by its path. A PROXY protocol header before it is skipped.
pub async fn serve(
    listener: TcpListener,
    connections: Connections,
    answer: impl Fn(&str) -> Response + Send + Sync + 'static,
) {
    let answer = Arc::new(answer);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let task = tokio::spawn(timeout(CONNECTION_LIMIT, exchange(stream, Arc::clone(&answer))));
        connections.admit(task.abort_handle(), MAX_CONNECTIONS);
    }
}

/// A failure concerns only the client, which sees the connection close.
async fn exchange(mut stream: TcpStream, answer: Arc<impl Fn(&str) -> Response>) {
    let (incoming, outgoing) = stream.split();
    let Ok(Ok(incoming)) = timeout(HEAD_LIMIT, proxy_protocol::skip_header(incoming)).await else { return };
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
    });
    let _ = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT)
        .max_buf_size(MAX_HEAD_LEN)
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(tokio::io::join(incoming, outgoing)), service)
        .await;
}
