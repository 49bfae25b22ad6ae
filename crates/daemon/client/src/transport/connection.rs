//! A connection to one API server, over HTTP/2 or HTTP/1.1.

use std::net::SocketAddr;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;

use super::dial::{Dialer, Target};
use super::health::{Health, SharedHealth};
use super::request::Request;
use super::{Stream, http1, http2};
use crate::identity::Credentials;
use crate::wire::Encoding;
use crate::{Failure, Identity};

/// How much is read of a response that should be short, such as an error.
pub const MAX_SHORT_BODY_LEN: usize = 64 << 10;

/// A connection to one API server.
pub struct Connection {
    pub(crate) target: Target,
    /// The credentials that it was opened with.
    pub(crate) credentials: Credentials,
    pub(crate) health: SharedHealth,
    sender: Sender,
}

enum Sender {
    Http2(http2::Sender),
    /// Each request needs a stream of its own. The first takes the stream that `open` dialled.
    Http1(Box<Dialer>, parking_lot::Mutex<Option<Stream>>),
}

impl Connection {
    pub(crate) async fn open(
        identity: &Identity,
        target: &Target,
        credentials: &Credentials,
    ) -> Result<Self, Failure> {
        // client-go's switch for a front proxy whose HTTP/2 is broken.
        let offers_http2 = std::env::var_os("DISABLE_HTTP2").is_none_or(|value| value.is_empty());
        let dialer = Dialer::new(&identity.proxies, target, credentials, offers_http2)?;
        let health = SharedHealth::default();
        let sender = match dialer.open().await? {
            (stream, true) => Sender::Http2(http2::Sender::start(stream, dialer, health.clone()).await?),
            (stream, false) => Sender::Http1(dialer.into(), Some(stream).into()),
        };
        Ok(Self { target: target.clone(), credentials: credentials.clone(), health, sender })
    }

    /// The server's address, unless a proxy resolves its name.
    pub fn address(&self) -> Option<SocketAddr> {
        self.target.address
    }

    /// Ends the connection and all its requests. The pool then chooses a server again.
    pub fn close(&self, reason: &str) {
        self.health.set(Health::Closed(reason.to_owned()));
    }

    /// Waits until the connection is broken or closed, and returns why.
    pub async fn closed(&self) -> String {
        self.health.closed().await
    }

    pub(crate) fn is_open(&self) -> bool {
        !matches!(self.health.get(), Health::Closed(_))
    }

    pub(crate) async fn send(
        &self,
        request: &Request,
        credentials: &Credentials,
    ) -> Result<http::Response<Body>, Failure> {
        // Closing also ends the open watches, since their server may no longer be trusted.
        if !credentials.trusts_all_of(&self.credentials) {
            let reason = "the settings for verifying it have changed";
            self.close(reason);
            return Err(Failure::transport(reason));
        }
        let response = tokio::select! {
            response = self.sender.send(request.build(&self.target.url, credentials)?) => response?,
            reason = self.closed() => return Err(Failure::Transport(reason)),
        };
        let encoding = Encoding::of(response.headers().get(CONTENT_TYPE));
        Ok(response.map(|frames| Body { encoding, frames, health: self.health.clone() }))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close("it is no longer used");
    }
}

impl Sender {
    async fn send(&self, request: http::Request<Bytes>) -> Result<http::Response<Frames>, Failure> {
        match self {
            Self::Http2(sender) => Ok(sender.send(request).await?.map(Frames::Http2)),
            Self::Http1(dialer, unused) => {
                let unused = unused.lock().take();
                let stream = match unused {
                    Some(stream) => stream,
                    None => dialer.open().await?.0,
                };
                let response =
                    http1::send(&mut http1::start(stream).await?, request, dialer.forward_proxy()).await?;
                Ok(response.map(Frames::Http1))
            }
        }
    }
}

/// The body of a response.
pub struct Body {
    pub encoding: Encoding,
    frames: Frames,
    health: SharedHealth,
}

enum Frames {
    Http2(h2::RecvStream),
    Http1(hyper::body::Incoming),
}

impl Body {
    /// The next chunk, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let chunk = match &mut self.frames {
            Frames::Http2(stream) => {
                let chunk = stream.data().await.transpose().map_err(Failure::transport)?;
                // This fails only on a stream that has ended, which the next call reports.
                let _ = stream.flow_control().release_capacity(chunk.as_ref().map_or(0, Bytes::len));
                chunk
            }
            Frames::Http1(incoming) => tokio::select! {
                frame = incoming.frame() => {
                    frame.transpose().map_err(Failure::transport)?.map(|frame| frame.into_data().unwrap_or_default())
                }
                reason = self.health.closed() => return Err(Failure::Transport(reason)),
            },
        };
        self.health.record_activity();
        Ok(chunk)
    }

    /// Reads to the end, or until more than `limit` bytes have arrived.
    pub async fn read_up_to(mut self, limit: usize) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while bytes.len() <= limit
            && let Some(chunk) = self.next().await?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}
