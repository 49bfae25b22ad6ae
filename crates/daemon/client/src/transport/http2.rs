//! Keeps an HTTP/2 link to one server open, and pings it.
//!
//! An API server sends GOAWAY after every anonymous request and every 401, and at random if it has
//! `--goaway-chance`. That is no failure: the link finishes its requests while a new one takes the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::Stream;
use super::dial::Dialer;
use super::health::{Health, Vitals};
use crate::Failure;

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without an answer we look for another server, but keep the connection.
const PING_PATIENCE: Duration = Duration::from_secs(1);
/// After this many such periods we give it up.
const PING_PERIODS: u32 = 30;
/// How much of an answer may wait unread, which bounds the memory that a large list takes.
const STREAM_WINDOW: u32 = 512 << 10;
/// Requests that start together may each use up a link, so this is more than a daemon makes at once.
const LINKS_PER_REQUEST: u32 = 10;

type Driver = h2::client::Connection<Stream>;
type Answer = http::Response<h2::RecvStream>;

/// The link that takes new requests.
pub struct Links(watch::Sender<Arc<Link>>);

struct Link {
    sender: SendRequest<Bytes>,
    was_used: AtomicBool,
    /// Told when a request finds that it takes no more.
    spent: Notify,
}

impl Links {
    pub async fn start(stream: Stream, dialer: Dialer, vitals: Vitals) -> Result<Self, Failure> {
        let (link, driver) = Link::open(stream).await?;
        let current = watch::Sender::new(link);
        let links = Self(current.clone());
        tokio::spawn(async move {
            tokio::select! {
                Err(failure) = keep_linked(driver, &current, &dialer, &vitals) => {
                    vitals.set(Health::Closed(failure.to_string()));
                }
                _ = vitals.closed() => {}
            }
        });
        Ok(links)
    }

    pub async fn send(&self, head: http::Request<()>, body: Option<Bytes>) -> Result<Answer, Failure> {
        let (mut links, mut attempts) = (self.0.subscribe(), LINKS_PER_REQUEST);
        loop {
            let link = Arc::clone(&links.borrow_and_update());
            attempts -= 1;
            match link.send(head.clone(), body.clone()).await {
                // The server has not begun on the request, so even a POST can be made again.
                Err(error)
                    if error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR) && attempts > 0 =>
                {
                    link.spent.notify_one();
                    drop(links.changed().await);
                }
                outcome => return outcome.map_err(|error| Failure::transport(&error)),
            }
        }
    }
}

impl Link {
    async fn open(stream: Stream) -> Result<(Arc<Self>, Driver), Failure> {
        let mut builder = h2::client::Builder::new();
        builder
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(8 * STREAM_WINDOW)
            .enable_push(false);
        let (sender, driver) = builder.handshake(stream).await.map_err(|error| Failure::transport(&error))?;
        Ok((Arc::new(Self { sender, was_used: AtomicBool::new(false), spent: Notify::new() }), driver))
    }

    async fn send(&self, head: http::Request<()>, body: Option<Bytes>) -> Result<Answer, h2::Error> {
        self.was_used.store(true, Ordering::Relaxed);
        let (answer, mut upload) = self.sender.clone().ready().await?.send_request(head, body.is_none())?;
        if let Some(body) = body {
            upload.send_data(body, true)?;
        }
        answer.await
    }
}

/// Replaces each link that the server ends in good order, until one fails.
async fn keep_linked(
    mut driver: Driver,
    current: &watch::Sender<Arc<Link>>,
    dialer: &Dialer,
    vitals: &Vitals,
) -> Result<std::convert::Infallible, Failure> {
    loop {
        let link = Arc::clone(&current.borrow());
        let mut pings = driver.ping_pong();
        tokio::select! {
            outcome = &mut driver => outcome.map_err(|error| Failure::transport(&error))?,
            Some(silence) = async { keep_pinging(pings.as_mut()?, vitals).await } => return Err(silence),
            () = link.spent.notified() => drop(tokio::spawn(finish(driver, vitals.clone()))),
        }
        if !link.was_used.load(Ordering::Relaxed) {
            return Err(Failure::Transport("it closed the connection".into()));
        }
        let (stream, true) = dialer.open().await? else {
            return Err(Failure::Transport("it no longer speaks HTTP/2".into()));
        };
        let (link, next) = Link::open(stream).await?;
        current.send_replace(link);
        driver = next;
    }
}

/// Lets the requests on a spent link run to their end. Each reports its own failure.
async fn finish(driver: Driver, vitals: Vitals) {
    tokio::select! {
        _ = driver => {}
        _ = vitals.closed() => {}
    }
}

/// Returns why the server is given up, or nothing if the link has ended.
async fn keep_pinging(pings: &mut h2::PingPong, vitals: &Vitals) -> Option<Failure> {
    loop {
        sleep(PING_INTERVAL).await;
        vitals.take_heard();
        let mut answer = std::pin::pin!(pings.ping(h2::Ping::opaque()));
        let mut silent_periods = 0;
        loop {
            match timeout(PING_PATIENCE, &mut answer).await {
                Ok(Ok(_)) => break,
                Ok(Err(_)) => return None,
                Err(_) if vitals.take_heard() => silent_periods = 0,
                Err(_) => silent_periods += 1,
            }
            if silent_periods == PING_PERIODS {
                return Some(Failure::Transport(format!(
                    "it answered no ping for {:?}",
                    PING_PATIENCE * PING_PERIODS
                )));
            }
            vitals.set(if silent_periods == 0 { Health::Good } else { Health::Silent });
        }
        vitals.set(Health::Good);
    }
}
