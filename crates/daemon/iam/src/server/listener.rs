//! Accepts agents' connections, and shuts down gracefully.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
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
use crate::peers::Peers;

/// The time allowed for the handshake, and then again for a request with a valid token.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections end at about this age, so that agents spread out again after a server was away.
const MAX_CONNECTION_AGE: Duration = Duration::from_hours(1);
/// How long open requests may take to finish. It is within a pod's default grace period of 30 seconds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_STREAMS: u32 = 64;
const MAX_HEAD_LEN: u32 = 16 << 10;

/// Serves until `stop` completes. It then refuses new connections, and finishes the requests that are under way.
pub async fn serve(
    server: Arc<Server>,
    listener: TcpListener,
    tls: watch::Receiver<Arc<ServerConfig>>,
    stop: impl Future<Output = ()>,
) {
    // Requests are limited by node, once the token has told which that is.
    let (mut peers, draining) = (Peers::new(0), watch::Sender::new(()));
    let accept = async {
        loop {
            let (stream, source) = runtime::server::accept(&listener).await;
            let remote = Remote { address: source.ip().to_canonical(), is_agent: false.into() };
            let acceptor = TlsAcceptor::from(Arc::clone(&tls.borrow()));
            peers.admit(remote.address, true, |_| {
                let task =
                    serve_one(Arc::clone(&server), remote.into(), acceptor, stream, draining.subscribe());
                tokio::spawn(task).abort_handle()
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
        if remote.is_agent.load(Ordering::Relaxed) {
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
