//! Opens a WebSocket to an API server, as `pods/exec` needs.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE};
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::dial::Dialer;
use super::{MAX_SHORT_BODY_LEN, Request, Stream, Target, http1};
use crate::identity::Credentials;
use crate::{Failure, Identity, wire};

pub async fn open(
    identity: &Identity,
    target: &Target,
    credentials: &Credentials,
    path: &str,
) -> Result<WebSocketStream<Stream>, Failure> {
    let mut request =
        Request { accept: Some("*/*"), ..Request::get(path) }.build(&target.url, credentials)?;
    let nonce = BASE64_STANDARD.encode(fastrand::u128(..).to_le_bytes());
    request.headers_mut().extend([
        (CONNECTION, HeaderValue::from_static("Upgrade")),
        (UPGRADE, HeaderValue::from_static("websocket")),
        (SEC_WEBSOCKET_VERSION, HeaderValue::from_static("13")),
        (SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("v4.channel.k8s.io")),
        (SEC_WEBSOCKET_KEY, nonce.try_into().map_err(Failure::transport)?),
    ]);
    // Only HTTP/1.1 can be upgraded, and a proxy passes an upgrade on only through a tunnel.
    let (stream, _) =
        Dialer::new(&identity.proxies, target, credentials, false)?.always_tunnelling().open().await?;
    let response = http1::send(&mut http1::start(stream).await?, request, None).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_SHORT_BODY_LEN).collect().await.unwrap_or_default();
        return Err(wire::refusal(head.status.as_u16(), &head.headers, &body.to_bytes()));
    }
    Ok(WebSocketStream::from_raw_socket(http1::upgrade(response).await?, Role::Client, None).await)
}
