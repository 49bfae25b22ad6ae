//! The real metadata service. Nothing of a pod's request reaches it but a canonical path and a token.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::{MAX_TOKEN_SECONDS, TOKEN_HEADER, TOKEN_TTL_HEADER};
use crate::Error;

const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// User data, the largest item, is at most 16 KiB.
const MAX_BODY_LEN: usize = 256 << 10;
/// EC2 throttles the instance as a whole, the kubelet included.
const MAX_IN_FLIGHT: usize = 16;
const DISCOVERY_ATTEMPTS: u32 = 4;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub struct Upstream {
    pub address: SocketAddr,
    /// Our own token, unless the service has none to give, and when to ask again.
    session: Mutex<Option<(Option<HeaderValue>, Instant)>>,
    in_flight: Semaphore,
}

impl Upstream {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, session: Mutex::default(), in_flight: Semaphore::new(MAX_IN_FLIGHT) }
    }

    /// Whatever the service answers for `path`, when asked with our own token.
    pub async fn get(&self, path: &str) -> Result<Response<Bytes>, String> {
        let attempt = async {
            match self.get_with(path, self.token().await?).await? {
                answer if answer.status() == StatusCode::UNAUTHORIZED => {
                    self.session.lock().await.take();
                    self.get_with(path, self.token().await?).await
                }
                answer => Ok(answer),
            }
        };
        self.in_turn(attempt).await
    }

    /// Whatever it would answer a pod that has no token of ours. `foreign` may be one that the service issued.
    pub async fn get_as_pod(
        &self,
        path: &str,
        foreign: Option<&HeaderValue>,
    ) -> Result<Response<Bytes>, String> {
        let attempt = async {
            match self.get_with(path, None).await? {
                answer if answer.status() == StatusCode::UNAUTHORIZED && foreign.is_some() => {
                    self.get_with(path, foreign.cloned()).await
                }
                answer => Ok(answer),
            }
        };
        self.in_turn(attempt).await
    }

    async fn in_turn<T>(&self, attempt: impl Future<Output = Result<T, BoxError>>) -> Result<T, String> {
        let attempt = async {
            let _turn = self.in_flight.acquire().await?;
            attempt.await
        };
        let outcome = timeout(ANSWER_LIMIT, attempt).await.unwrap_or_else(|_| Err("it took too long".into()));
        outcome.map_err(|cause| format!("no answer from the metadata service at {}: {cause}", self.address))
    }

    /// The value of an item, named from below the version.
    pub async fn text(&self, item: &str) -> Result<String, String> {
        let answer = self.get(&format!("/latest/{item}")).await?;
        match (answer.status(), String::from_utf8_lossy(answer.body()).trim()) {
            (StatusCode::OK, "") => Err(format!("the metadata service has an empty {item}")),
            (StatusCode::OK, text) => Ok(text.to_owned()),
            (status, _) => Err(format!("the metadata service answered {status} for {item}")),
        }
    }

    /// An item without which the daemon cannot start, unless it is given `alternative`.
    pub async fn discover(&self, item: &str, alternative: &str) -> Result<String, Error> {
        let mut outcome = self.text(item).await;
        for attempt in 1..DISCOVERY_ATTEMPTS {
            if outcome.is_err() {
                sleep(Duration::from_millis(200) * attempt).await;
                outcome = self.text(item).await;
            }
        }
        outcome.map_err(|cause| {
            Error::Discovery(format!(
                "cannot read {item}: {cause}; check --metadata-addr, or set {alternative}"
            ))
        })
    }

    async fn get_with(&self, path: &str, token: Option<HeaderValue>) -> Result<Response<Bytes>, BoxError> {
        let mut request = Request::get(path);
        if let Some(token) = token {
            request = request.header(TOKEN_HEADER, token);
        }
        self.exchange(request).await
    }

    async fn token(&self) -> Result<Option<HeaderValue>, BoxError> {
        let mut session = self.session.lock().await;
        if let Some((token, _)) = session.as_ref().filter(|(_, renew_at)| Instant::now() < *renew_at) {
            return Ok(token.clone());
        }
        let request = Request::put("/latest/api/token").header(TOKEN_TTL_HEADER, MAX_TOKEN_SECONDS);
        let answer = self.exchange(request.header(http::header::CONTENT_LENGTH, 0)).await?;
        let token = match answer.status().as_u16() {
            200 => Some(HeaderValue::from_bytes(answer.body().trim_ascii())?),
            // It knows only IMDSv1.
            403..=405 => None,
            status => return Err(format!("it answered {status} when asked for a token").into()),
        };
        let renew_at = Instant::now() + Duration::from_secs((MAX_TOKEN_SECONDS / 2).into());
        Ok(session.insert((token, renew_at)).0.clone())
    }

    async fn exchange(&self, request: http::request::Builder) -> Result<Response<Bytes>, BoxError> {
        let host = self.address.to_string();
        let request = request.header(HOST, host.trim_end_matches(":80")).body(Full::<Bytes>::default())?;
        let stream = TokioIo::new(TcpStream::connect(self.address).await?);
        let (mut sender, driver) = hyper::client::conn::http1::handshake(stream).await?;
        // It ends when the sender and the answer are dropped.
        tokio::spawn(driver);
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok(Response::from_parts(head, Limited::new(body, MAX_BODY_LEN).collect().await?.to_bytes()))
    }
}
