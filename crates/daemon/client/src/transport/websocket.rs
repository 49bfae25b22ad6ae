//! Opens a WebSocket to an API server, as `pods/exec` needs.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE};
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::connection::{Form, send_http1};
use super::dial::Dialer;
use super::{Request, Stream, Target};
use crate::identity::Keys;
use crate::{Failure, Identity};

const MAX_ERROR_LEN: usize = 64 << 10;

pub async fn open(
    identity: &Identity,
    target: &Target,
    keys: &Keys,
    path: &str,
    protocol: &'static str,
) -> Result<WebSocketStream<Stream>, Failure> {
    let request = Request { accept: Some("*/*"), ..Request::get(path) };
    let mut head =
        request.head(&target.url, keys, Form::Http1).map_err(|error| Failure::transport(&error))?;
    let nonce = BASE64_STANDARD.encode(fastrand::u128(..).to_le_bytes());
    head.headers_mut().extend([
        (CONNECTION, HeaderValue::from_static("Upgrade")),
        (UPGRADE, HeaderValue::from_static("websocket")),
        (SEC_WEBSOCKET_VERSION, HeaderValue::from_static("13")),
        (SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol)),
        (SEC_WEBSOCKET_KEY, nonce.try_into().map_err(|error| Failure::transport(&error))?),
    ]);
    // Only HTTP/1.1 can be upgraded.
    let (stream, _) = Dialer::offering(&["http/1.1"], &identity.proxies, target, keys)?.open().await?;
    let answer = send_http1(stream, head.map(|()| Full::default())).await;
    let answer = answer.map_err(|error| Failure::transport(&error))?;
    let status = answer.status();
    if status != StatusCode::SWITCHING_PROTOCOLS {
        let body = Limited::new(answer.into_body(), MAX_ERROR_LEN).collect().await;
        let body = body.map(|body| body.to_bytes()).unwrap_or_default();
        return Err(Failure::from_answer(status.as_u16(), None, &body));
    }
    let upgraded = hyper::upgrade::on(answer).await.map_err(|error| Failure::transport(&error))?;
    Ok(WebSocketStream::from_raw_socket(Box::new(TokioIo::new(upgraded)) as Stream, Role::Client, None).await)
}
