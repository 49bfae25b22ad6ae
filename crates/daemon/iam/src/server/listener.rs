//! Accepts agents' connections, and shuts down gracefully.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use client::between;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::handler::{Remote, Server};
use super::slots::Slots;

/// The time allowed for the handshake, and then again for a request with a valid token.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections end at about this age, so that agents spread out again after a server was away.
const MAX_CONNECTION_AGE: Duration = Duration::from_hours(1);
/// How long open requests may take to finish. It is within a pod's default grace period of 30 seconds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_UNAUTHENTICATED: usize = 2048;
const MAX_UNAUTHENTICATED_PER_ADDRESS: usize = 64;
const MAX_CONNECTIONS_PER_NODE: usize = 8;
const MAX_STREAMS: u32 = 64;
const MAX_HEAD_LEN: u32 = 16 << 10;

/// The connections that have not shown a valid token are limited apart from the others, so that they cannot displace them.
struct Limits {
    unauthenticated: Slots<()>,
    unauthenticated_by_address: Slots<IpAddr>,
    by_node: Slots<String>,
}

/// Serves until `stop` completes. It then refuses new connections, and finishes the requests that are under way.
pub async fn serve(
    server: Arc<Server>,
    listener: TcpListener,
    tls: watch::Receiver<Arc<ServerConfig>>,
    stop: impl Future<Output = ()>,
) {
    let draining = watch::Sender::new(());
    let limits = Arc::new(Limits {
        unauthenticated: Slots::new(MAX_UNAUTHENTICATED),
        unauthenticated_by_address: Slots::new(MAX_UNAUTHENTICATED_PER_ADDRESS),
        by_node: Slots::new(MAX_CONNECTIONS_PER_NODE),
    });
    let accept = async {
        loop {
            let (stream, source) = runtime::server::accept(&listener).await;
            let remote =
                Arc::new(Remote { address: source.ip().to_canonical(), node: watch::Sender::new(None) });
            let acceptor = TlsAcceptor::from(Arc::clone(&tls.borrow()));
            let serving =
                serve_one(Arc::clone(&server), Arc::clone(&remote), acceptor, stream, draining.subscribe());
            let limits = Arc::clone(&limits);
            tokio::spawn(async move {
                tokio::select! {
                    () = serving => {}
                    () = limits.hold(&remote) => {}
                }
            });
            // Yield, so that a flood of new connections cannot starve the open ones.
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept => {}
    }
    drop(listener);
    draining.send_replace(());
    drop(timeout(DRAIN_TIMEOUT, draining.closed()).await);
}

impl Limits {
    /// Counts a connection, and returns when it must be closed to make room.
    async fn hold(&self, remote: &Remote) {
        let mut node = remote.node.subscribe();
        let node = tokio::select! {
            _ = self.unauthenticated.take(()) => return,
            _ = self.unauthenticated_by_address.take(remote.address) => return,
            node = node.wait_for(Option::is_some) => node.ok().and_then(|it| it.clone()).unwrap_or_default(),
        };
        drop(self.by_node.take(node).await);
    }
}

async fn serve_one(
    server: Arc<Server>,
    remote: Arc<Remote>,
    acceptor: TlsAcceptor,
    stream: TcpStream,
    mut draining: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let Ok(Ok(stream)) = timeout(AUTHENTICATION_TIMEOUT, acceptor.accept(stream)).await else { return };
    let service = hyper::service::service_fn(|request| {
        let (server, remote) = (Arc::clone(&server), Arc::clone(&remote));
        async move { Ok::<_, Infallible>(server.handle(&remote, request).await) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_LEN);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let expiry = async {
        sleep(AUTHENTICATION_TIMEOUT).await;
        if remote.node.borrow().is_some() {
            sleep(between(MAX_CONNECTION_AGE / 2, MAX_CONNECTION_AGE)).await;
        }
    };
    tokio::select! {
        _ = &mut connection => return,
        () = expiry => {}
        _ = draining.changed() => {}
    }
    connection.as_mut().graceful_shutdown();
    drop(timeout(DRAIN_TIMEOUT, connection).await);
}
