//! Keeps an HTTP/2 connection to one server open, and pings the server.
//!
//! An API server sends GOAWAY after every anonymous request and every 401, and at random if it has
//! `--goaway-chance`. That is not a failure: the old connection finishes its requests, and a new one takes the next.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::Stream;
use super::dial::Dialer;
use super::health::{Health, SharedHealth};
use crate::Failure;

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without a reply, the pool looks for another server. The connection stays open meanwhile.
const PING_TIMEOUT: Duration = Duration::from_secs(1);
/// After this many ping timeouts in a row, the connection is closed.
const MAX_PING_TIMEOUTS: u32 = 30;
/// How much of a response may wait unread. This bounds the memory that a large list takes.
const STREAM_WINDOW: u32 = 512 << 10;
/// How often one request is sent before GOAWAY counts as a failure. Each concurrent request may cause a GOAWAY, so
/// this is more than the number of requests that a daemon makes at once.
const MAX_ATTEMPTS: u32 = 10;

type Driver = h2::client::Connection<Stream>;
type Response = http::Response<h2::RecvStream>;

/// Sends each request on the newest HTTP/2 connection.
pub struct Sender(watch::Sender<Arc<Http2Connection>>);

struct Http2Connection {
    sender: SendRequest<Bytes>,
    was_used: AtomicBool,
    /// Notified when a request finds that the server has sent GOAWAY.
    got_goaway: Notify,
}

impl Sender {
    pub async fn start(stream: Stream, dialer: Dialer, health: SharedHealth) -> Result<Self, Failure> {
        let (connection, driver) = Http2Connection::open(stream).await?;
        let current = watch::Sender::new(connection);
        let sender = Self(current.clone());
        tokio::spawn(async move {
            tokio::select! {
                Err(failure) = drive(driver, &current, &dialer, &health) => health.set(Health::Closed(failure.to_string())),
                _ = health.closed() => {}
            }
        });
        Ok(sender)
    }

    pub async fn send(&self, request: http::Request<Bytes>) -> Result<Response, Failure> {
        let (mut current, mut attempts) = (self.0.subscribe(), MAX_ATTEMPTS);
        let is_graceful =
            |error: &h2::Error| error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR);
        loop {
            let connection = Arc::clone(&current.borrow_and_update());
            attempts -= 1;
            match connection.send(request.clone()).await {
                // GOAWAY guarantees that the server has not processed the request, so even a POST can be repeated.
                Err(error) if is_graceful(&error) && attempts > 0 => {
                    connection.got_goaway.notify_one();
                    drop(current.changed().await);
                }
                result => return result.map_err(Failure::transport),
            }
        }
    }
}

impl Http2Connection {
    async fn open(stream: Stream) -> Result<(Arc<Self>, Driver), Failure> {
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(8 * STREAM_WINDOW);
        let (sender, driver) =
            builder.enable_push(false).handshake(stream).await.map_err(Failure::transport)?;
        Ok((Arc::new(Self { sender, was_used: AtomicBool::new(false), got_goaway: Notify::new() }), driver))
    }

    async fn send(&self, request: http::Request<Bytes>) -> Result<Response, h2::Error> {
        self.was_used.store(true, Ordering::Relaxed);
        let body = request.body().clone();
        let (response, mut upload) =
            self.sender.clone().ready().await?.send_request(request.map(drop), body.is_empty())?;
        if !body.is_empty() {
            upload.send_data(body, true)?;
        }
        response.await
    }
}

/// Drives the current connection, and replaces it each time that the server ends it gracefully.
async fn drive(
    mut driver: Driver,
    current: &watch::Sender<Arc<Http2Connection>>,
    dialer: &Dialer,
    health: &SharedHealth,
) -> Result<Infallible, Failure> {
    loop {
        let connection = Arc::clone(&current.borrow());
        let mut pings = driver.ping_pong();
        tokio::select! {
            result = &mut driver => result.map_err(Failure::transport)?,
            Some(failure) = async { keep_pinging(pings.as_mut()?, health).await } => return Err(failure),
            () = connection.got_goaway.notified() => drop(tokio::spawn(drain(driver, health.clone()))),
        }
        if !connection.was_used.load(Ordering::Relaxed) {
            return Err(Failure::transport("it closed the connection"));
        }
        let (stream, true) = dialer.open().await? else {
            return Err(Failure::transport("it no longer speaks HTTP/2"));
        };
        let (connection, next) = Http2Connection::open(stream).await?;
        current.send_replace(connection);
        driver = next;
    }
}

/// Lets the requests on a replaced connection finish. Each request reports its own failure.
async fn drain(driver: Driver, health: SharedHealth) {
    tokio::select! {
        _ = driver => {}
        _ = health.closed() => {}
    }
}

/// Returns a failure once the server has ignored a ping for too long, or `None` if the connection ends first.
async fn keep_pinging(pings: &mut h2::PingPong, health: &SharedHealth) -> Option<Failure> {
    loop {
        sleep(PING_INTERVAL).await;
        health.take_activity();
        let mut reply = std::pin::pin!(pings.ping(h2::Ping::opaque()));
        let mut timeouts = 0;
        loop {
            match timeout(PING_TIMEOUT, &mut reply).await {
                Ok(Ok(_)) => break,
                Ok(Err(_)) => return None,
                Err(_) if health.take_activity() => timeouts = 0,
                Err(_) => timeouts += 1,
            }
            if timeouts == MAX_PING_TIMEOUTS {
                return Some(Failure::Transport(format!(
                    "it answered no ping for {:?}",
                    PING_TIMEOUT * timeouts
                )));
            }
            health.set(if timeouts == 0 { Health::Good } else { Health::Unresponsive });
        }
        health.set(Health::Good);
    }
}
