//! HTTP/1.1 requests on a stream that is already open.

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use super::Stream;
use super::proxies::ProxyUrl;
use crate::Failure;

pub type Sender = hyper::client::conn::http1::SendRequest<Full<Bytes>>;

/// Starts HTTP/1.1 on `stream`. A new task drives the connection until it ends or is upgraded.
pub async fn start(stream: Stream) -> Result<Sender, Failure> {
    let (sender, driver) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(Failure::transport)?;
    tokio::spawn(driver.with_upgrades());
    Ok(sender)
}

/// Sends a request whose URI has an authority. `proxy` is the HTTP proxy that `sender` is connected to, if any.
pub async fn send(
    sender: &mut Sender,
    mut request: Request<Bytes>,
    proxy: Option<&ProxyUrl>,
) -> Result<Response<Incoming>, Failure> {
    let host = request.uri().authority().map_or("", |authority| authority.as_str());
    let host = HeaderValue::from_str(host).map_err(Failure::transport)?;
    request.headers_mut().entry(HOST).or_insert(host);
    // A proxy needs the whole URI, and a server expects only the path.
    match proxy {
        Some(proxy) => {
            request.headers_mut().extend(proxy.authorization().map(|it| (PROXY_AUTHORIZATION, it)))
        }
        None => {
            *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default()
        }
    }
    sender.send_request(request.map(Full::new)).await.map_err(Failure::transport)
}

/// The stream that a successful CONNECT or `101 Switching Protocols` leaves open.
pub async fn upgrade(response: Response<Incoming>) -> Result<Stream, Failure> {
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(Failure::transport)?)))
}
