//! HTTP with one API server, and whether that server is still there.

use std::net::SocketAddr;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderValue, Method};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;

use super::dial::Dialer;
use super::health::{Health, Vitals};
use super::http2::Links;
use super::proxies::ProxyUrl;
use super::{Stream, Target};
use crate::identity::Keys;
use crate::wire::{self, Encoding};
use crate::{Failure, Identity, ServerUrl};

const AGENT: &str = concat!("nodegate/", env!("CARGO_PKG_VERSION"));

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    /// With its query.
    pub path: String,
    /// Its media type and its content.
    pub body: Option<(HeaderValue, Bytes)>,
    /// The media types that the answer may have; without them, protobuf is preferred.
    pub accept: Option<&'static str>,
}

/// How a request names its server.
pub enum Form<'a> {
    Http2,
    Http1,
    /// HTTP/1.1, for this proxy to pass on.
    Forwarded(&'a ProxyUrl),
}

impl Request {
    pub fn get(path: impl Into<String>) -> Self {
        Self { method: Method::GET, path: path.into(), body: None, accept: None }
    }

    /// A request that sends JSON of the given media type, and is answered in JSON.
    pub fn send(method: Method, path: &str, media_type: &'static str, body: &serde_json::Value) -> Self {
        let body = Some((HeaderValue::from_static(media_type), body.to_string().into()));
        Self { method, path: path.to_owned(), body, accept: Some("application/json") }
    }

    fn content(&self) -> Option<Bytes> {
        self.body.as_ref().map(|(_, content)| content.clone())
    }

    /// The request's head, with its credentials.
    pub fn head(&self, url: &ServerUrl, keys: &Keys, form: Form<'_>) -> http::Result<http::Request<()>> {
        let mut head = http::Request::builder().method(&self.method).header(USER_AGENT, AGENT);
        let path = format!("{}{}", url.prefix(), self.path);
        let absolute = format!("{}://{}{path}", url.scheme(), url.host_header());
        head = match form {
            Form::Http2 => head.uri(absolute),
            Form::Http1 => head.uri(path).header(HOST, url.host_header()),
            Form::Forwarded(proxy) => {
                head = head.uri(absolute).header(HOST, url.host_header());
                proxy.authorization().into_iter().fold(head, |head, it| head.header(PROXY_AUTHORIZATION, it))
            }
        };
        if let Some((media_type, _)) = &self.body {
            head = head.header(CONTENT_TYPE, media_type);
        }
        head = match self.accept {
            Some(media_types) => head.header(ACCEPT, media_types),
            None => head.header(ACCEPT, format!("{}, */*", wire::PROTOBUF)),
        };
        let mut head = head.body(())?;
        head.headers_mut().extend(keys.impersonation.clone());
        if let Some(token) = keys.token.as_ref().filter(|_| url.is_tls()) {
            head.headers_mut().insert(AUTHORIZATION, token.header());
        }
        Ok(head)
    }
}

/// A connection to one API server.
pub struct Connection {
    pub(crate) target: Target,
    /// What it was opened with.
    pub(crate) keys: Keys,
    sender: Sender,
    vitals: Vitals,
}

enum Sender {
    Http2(Links),
    /// Each request takes a stream of its own; this is one that is still unused.
    Http1(Box<Dialer>, parking_lot::Mutex<Option<Stream>>),
}

impl Connection {
    pub(crate) async fn open(identity: &Identity, target: &Target, keys: &Keys) -> Result<Self, Failure> {
        let (dialer, vitals) = (Dialer::new(&identity.proxies, target, keys)?, Vitals::default());
        let sender = match dialer.open().await? {
            (stream, true) => Sender::Http2(Links::start(stream, dialer, vitals.clone()).await?),
            (stream, false) => Sender::Http1(dialer.into(), Some(stream).into()),
        };
        Ok(Self { target: target.clone(), keys: keys.clone(), sender, vitals })
    }

    /// The server's address, unless a proxy resolves it.
    pub fn address(&self) -> Option<SocketAddr> {
        self.target.address
    }

    /// Ends the connection and all requests on it, so that a server is chosen afresh.
    pub fn close(&self, reason: &str) {
        self.vitals.set(Health::Closed(reason.to_owned()));
    }

    /// Waits until the connection has broken or its server was given up, and returns why.
    pub async fn closed(&self) -> String {
        self.vitals.closed().await
    }

    pub(crate) fn report_unready(&self, reason: String) {
        self.vitals.set(Health::Unready(reason));
    }

    pub(crate) fn report_useless(&self, reason: String) {
        self.vitals.set(Health::Useless(reason));
    }

    pub(crate) fn health(&self) -> Health {
        self.vitals.get()
    }

    /// Waits until the health is as `is_awaited` says, and returns it.
    pub(crate) async fn health_when(&self, is_awaited: impl FnMut(&Health) -> bool) -> Health {
        self.vitals.when(is_awaited).await
    }

    pub(crate) async fn send(&self, request: &Request, keys: &Keys) -> Result<http::Response<Body>, Failure> {
        // Closing also ends the open watches, whose server is no longer believed.
        if !keys.trusts_all_of(&self.keys) {
            let reason = "the settings for verifying it have changed";
            self.close(reason);
            return Err(Failure::Transport(reason.to_owned()));
        }
        let answer = async {
            let form = match &self.sender {
                Sender::Http2(_) => Form::Http2,
                Sender::Http1(dialer, _) => dialer.forwarder().map_or(Form::Http1, Form::Forwarded),
            };
            let head =
                request.head(&self.target.url, keys, form).map_err(|error| Failure::transport(&error))?;
            match &self.sender {
                Sender::Http2(links) => Ok(links.send(head, request.content()).await?.map(Frames::Http2)),
                Sender::Http1(dialer, unused) => {
                    let unused = unused.lock().take();
                    let stream = match unused {
                        Some(stream) => stream,
                        None => dialer.open().await?.0,
                    };
                    let answer =
                        send_http1(stream, head.map(|()| request.content().unwrap_or_default().into())).await;
                    Ok(answer.map_err(|error| Failure::transport(&error))?.map(Frames::Http1))
                }
            }
        };
        tokio::select! {
            answer = answer => answer.map(|answer: http::Response<Frames>| {
                let encoding = Encoding::of(answer.headers().get(CONTENT_TYPE));
                answer.map(|frames| Body { encoding, frames, vitals: self.vitals.clone() })
            }),
            reason = self.closed() => Err(Failure::Transport(reason)),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close("it is no longer used");
    }
}

pub(super) async fn send_http1(
    stream: Stream,
    request: http::Request<Full<Bytes>>,
) -> hyper::Result<http::Response<hyper::body::Incoming>> {
    let (mut sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(driver.with_upgrades());
    sender.send_request(request).await
}

/// The body of an answer.
pub struct Body {
    pub encoding: Encoding,
    frames: Frames,
    vitals: Vitals,
}

enum Frames {
    Http2(h2::RecvStream),
    Http1(hyper::body::Incoming),
}

impl Body {
    /// The next piece, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let piece = match &mut self.frames {
            Frames::Http2(stream) => {
                let piece = stream.data().await.transpose().map_err(|error| Failure::transport(&error))?;
                // It fails only on a stream that has ended, which the next call reports.
                let _ = stream.flow_control().release_capacity(piece.as_ref().map_or(0, Bytes::len));
                piece
            }
            Frames::Http1(incoming) => tokio::select! {
                frame = incoming.frame() => {
                    let frame = frame.transpose().map_err(|error| Failure::transport(&error))?;
                    frame.map(|frame| frame.into_data().unwrap_or_default())
                }
                reason = self.vitals.closed() => return Err(Failure::Transport(reason)),
            },
        };
        self.vitals.note_heard();
        Ok(piece)
    }

    /// All of a short body, or the first 64 KiB of a long one.
    pub async fn start(mut self) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while bytes.len() < 64 << 10
            && let Some(piece) = self.next().await?
        {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }
}
