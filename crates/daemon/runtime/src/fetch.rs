//! A plain HTTP/1 client for services on or next to this machine. It ignores proxy settings and follows no redirect.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const FETCH_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_PAGE_LEN: usize = 16 << 20;

/// Sends a request without a body on a new connection, and reads a response body of up to `max_len` bytes.
pub async fn send_request(
    address: SocketAddr,
    request: http::request::Builder,
    max_len: usize,
) -> io::Result<Response<Bytes>> {
    let request = request.header(http::header::HOST, address.to_string().trim_end_matches(":80"));
    let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
    // The task ends when the sender and the response are dropped.
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
    let body = Limited::new(body, max_len).collect().await.map_err(io::Error::other)?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

/// Returns the body of the response to a GET, whatever its status. It blocks, so it must not be called from a task.
pub fn fetch(address: SocketAddr, path: &str) -> io::Result<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let request = send_request(address, Request::get(path), MAX_PAGE_LEN);
    let response = runtime.block_on(async { tokio::time::timeout(FETCH_TIMEOUT, request).await })??;
    Ok(String::from_utf8_lossy(response.body()).into_owned())
}
