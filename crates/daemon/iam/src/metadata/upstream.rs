//! A client of the real metadata service. Of a pod's request, only a normalised path and a token ever reach it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::token::{MAX_TOKEN_SECONDS, TOKEN_HEADER, TOKEN_TTL_HEADER};
use crate::Error;

/// The timeout for one item. It includes waiting under `MAX_IN_FLIGHT`, and any request for a token.
const TIMEOUT: Duration = Duration::from_secs(3);
/// User data, the largest item, is at most 16 KiB.
const MAX_BODY_LEN: usize = 256 << 10;
/// EC2 throttles the instance as a whole, so too many requests from pods would starve the kubelet.
const MAX_IN_FLIGHT: usize = 16;
const DISCOVERY_ATTEMPTS: u32 = 4;

type Response = http::Response<Bytes>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UpstreamError {
    #[error("no answer from the metadata service at {address}: {cause}")]
    NoResponse { address: SocketAddr, cause: String },
    #[error("the metadata service has an empty {0}")]
    Empty(&'static str),
    #[error("the metadata service answered {1} for {0}")]
    Status(&'static str, StatusCode),
}

pub struct Upstream {
    pub address: SocketAddr,
    /// The agent's own IMDSv2 token, and when to renew it. The inner `None` means that the service has only IMDSv1.
    session: Mutex<Option<(Option<HeaderValue>, Instant)>>,
    in_flight: Semaphore,
}

impl Upstream {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, session: Mutex::default(), in_flight: Semaphore::new(MAX_IN_FLIGHT) }
    }

    /// Gets `path` with the agent's own token. After a 401 it renews the token and tries once more.
    pub async fn get(&self, path: &str) -> Result<Response, UpstreamError> {
        let attempt = async {
            let response = self.send(path, self.token().await?).await?;
            if response.status() != StatusCode::UNAUTHORIZED {
                return Ok(response);
            }
            self.session.lock().await.take();
            self.send(path, self.token().await?).await
        };
        self.with_limits(attempt).await
    }

    /// Gets `path` without a token. After a 401 it tries `pod_token`, which the real service may have issued.
    pub async fn get_as_pod(
        &self,
        path: &str,
        pod_token: Option<&HeaderValue>,
    ) -> Result<Response, UpstreamError> {
        let attempt = async {
            let response = self.send(path, None).await?;
            let should_retry = response.status() == StatusCode::UNAUTHORIZED && pod_token.is_some();
            if should_retry { self.send(path, pod_token.cloned()).await } else { Ok(response) }
        };
        self.with_limits(attempt).await
    }

    /// The value of an item, such as `meta-data/instance-id`.
    pub async fn text(&self, item: &'static str) -> Result<String, UpstreamError> {
        let response = self.get(&format!("/latest/{item}")).await?;
        match (response.status(), String::from_utf8_lossy(response.body()).trim()) {
            (StatusCode::OK, "") => Err(UpstreamError::Empty(item)),
            (StatusCode::OK, text) => Ok(text.to_owned()),
            (status, _) => Err(UpstreamError::Status(item, status)),
        }
    }

    /// Reads, with retries, an item that the agent needs to start. `alternative` is the setting that replaces it.
    pub async fn discover(&self, item: &'static str, alternative: &'static str) -> Result<String, Error> {
        let mut result = self.text(item).await;
        for attempt in 1..DISCOVERY_ATTEMPTS {
            if result.is_err() {
                sleep(Duration::from_millis(200) * attempt).await;
                result = self.text(item).await;
            }
        }
        result.map_err(|cause| Error::Discovery { item, cause: cause.into(), alternative })
    }

    /// Applies [`MAX_IN_FLIGHT`] and [`TIMEOUT`].
    async fn with_limits<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T, UpstreamError> {
        let work = async {
            let _permit = self.in_flight.acquire().await;
            work.await
        };
        let result = timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        result.map_err(|error| UpstreamError::NoResponse { address: self.address, cause: error.to_string() })
    }

    async fn send(&self, path: &str, token: Option<HeaderValue>) -> io::Result<Response> {
        let request = token.into_iter().fold(Request::get(path), |it, token| it.header(TOKEN_HEADER, token));
        runtime::send_request(self.address, request, MAX_BODY_LEN).await
    }

    async fn token(&self) -> io::Result<Option<HeaderValue>> {
        let mut session = self.session.lock().await;
        if let Some((token, _)) = session.as_ref().filter(|(_, renew_at)| Instant::now() < *renew_at) {
            return Ok(token.clone());
        }
        let request = Request::put("/latest/api/token").header(TOKEN_TTL_HEADER, MAX_TOKEN_SECONDS);
        let request = request.header(http::header::CONTENT_LENGTH, 0);
        let response = runtime::send_request(self.address, request, MAX_BODY_LEN).await?;
        let token = match response.status().as_u16() {
            200 => Some(HeaderValue::from_bytes(response.body().trim_ascii()).map_err(io::Error::other)?),
            // The service supports only IMDSv1.
            403..=405 => None,
            status => return Err(io::Error::other(format!("it answered {status} when asked for a token"))),
        };
        let renew_at = Instant::now() + Duration::from_secs((MAX_TOKEN_SECONDS / 2).into());
        Ok(session.insert((token, renew_at)).0.clone())
    }
}
