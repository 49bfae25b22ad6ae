//! Accepts connections, and shuts down gracefully.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use runtime::server;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::dispatch;
use super::peers::{Peer, Peers};
use crate::agent::Agent;

/// The size limit of the request line and all headers.
const MAX_HEAD_LEN: usize = 8 << 10;
/// The time allowed for a request's head, which is also the idle timeout of a connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// After this long a connection takes no further request.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(300);
/// The time that a connection's last request gets, beyond the wait for its pod. It lets a call to STS time out first.
const LAST_REQUEST_TIMEOUT: Duration = Duration::from_secs(25);
/// How long shutdown waits for open requests. It is well within a pod's default grace period of 30 seconds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// `TCP_USER_TIMEOUT`. By default the kernel retransmits a response for minutes, and by then another pod may have the
/// address.
const RETRANSMIT_TIMEOUT_MS: u32 = 5000;

/// Serves until `stop` completes. It then refuses new connections, and finishes the requests that are under way.
pub async fn serve(agent: Arc<Agent>, listener: TcpListener, stop: impl Future<Output = ()>) {
    let (mut peers, draining) = (Peers::new(agent.settings.rate_limit), watch::Sender::new(()));
    let accept = async {
        loop {
            let (stream, source) = server::accept(&listener).await;
            let address = source.ip().to_canonical();
            let is_pod = !agent.callers.store().pods_at(address).is_empty();
            peers.admit(address, is_pod, |peer| {
                tokio::spawn(serve_one(Arc::clone(&agent), peer, stream, draining.subscribe())).abort_handle()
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
    tracing::info!("Finishing the requests that are under way");
    draining.send_replace(());
    drop(timeout(DRAIN_TIMEOUT, draining.closed()).await);
}

/// Serves one connection.
async fn serve_one(agent: Arc<Agent>, peer: Arc<Peer>, stream: TcpStream, mut draining: watch::Receiver<()>) {
    let _ = (stream.set_nodelay(true), sockopt::set_tcp_user_timeout(&stream, RETRANSMIT_TIMEOUT_MS));
    let Some(destination) = original_destination(&stream) else { return };
    // The caller is identified again for each request, because a pod can lose its role while a connection is open.
    let service = hyper::service::service_fn(|request: http::Request<_>| async {
        Ok::<_, Infallible>(dispatch::handle(&agent, &peer, destination, request.into_parts().0).await)
    });
    let mut connection =
        pin!(server::http1(HEAD_TIMEOUT, MAX_HEAD_LEN).serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        // The connection is polled first, so that a request which has arrived is read before shutdown sees it as idle.
        biased;
        _ = &mut connection => return,
        _ = timeout(MAX_CONNECTION_AGE, draining.changed()) => {}
    }
    connection.as_mut().graceful_shutdown();
    drop(timeout(agent.settings.callers.wait + LAST_REQUEST_TIMEOUT, connection).await);
}

/// The address that the client connected to, before any DNAT.
fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let local = stream.local_addr().ok()?;
    let local = SocketAddr::new(local.ip().to_canonical(), local.port());
    let tracked: Result<SocketAddr, _> = match local {
        SocketAddr::V4(_) => sockopt::ip_original_dst(stream).map(Into::into),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(stream).map(Into::into),
    };
    // A connection with no conntrack entry cannot have been translated.
    Some(tracked.map_or(local, |it| SocketAddr::new(it.ip(), it.port())))
}
