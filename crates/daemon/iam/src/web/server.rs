//! Accepts connections, and finishes their requests when told to stop.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::peers::{Peer, Peers};
use super::{Agent, Origin};

/// The request line and all headers.
const MAX_HEAD_LEN: usize = 8 << 10;
/// Also for how long a connection may sit idle.
const HEAD_LIMIT: Duration = Duration::from_secs(10);
/// After this long a connection takes no further request.
const CONNECTION_LIMIT: Duration = Duration::from_secs(300);
/// What a last request gets beyond its wait for the pod: enough for the API and STS to time out.
const LAST_REQUEST_LIMIT: Duration = Duration::from_secs(25);
/// Well within a pod's usual 30 seconds of grace. Until then new connections are refused.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// The kernel would otherwise send an answer again for minutes, by when the address may be another pod's.
const RESEND_LIMIT_MS: u32 = 5000;

pub async fn serve(agent: Arc<Agent>, listener: TcpListener, stop: impl Future<Output = ()>) {
    let (mut peers, draining) = (Peers::new(agent.settings.rate_limit), watch::Sender::new(()));
    let accept = async {
        loop {
            let Ok((stream, source)) = listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let address = source.ip().to_canonical();
            peers.admit(address, agent.callers.has_seen(address), |peer| {
                tokio::spawn(converse(Arc::clone(&agent), peer, stream, draining.subscribe())).abort_handle()
            });
            // A flood of connections must not keep those that are open from being served.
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
    drop(timeout(DRAIN_LIMIT, draining.closed()).await);
}

async fn converse(agent: Arc<Agent>, peer: Arc<Peer>, stream: TcpStream, mut draining: watch::Receiver<()>) {
    let _ = (stream.set_nodelay(true), sockopt::set_tcp_user_timeout(&stream, RESEND_LIMIT_MS));
    let Some(destination) = original_destination(&stream) else { return };
    let origin = Origin { peer, destination };
    // The caller is identified anew for each request, since a connection can outlast a pod's role.
    let service = hyper::service::service_fn(|request| async {
        Ok::<_, Infallible>(agent.answer(&origin, request).await)
    });
    let mut connection = pin!(
        hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_LIMIT)
            .max_buf_size(MAX_HEAD_LEN)
            .half_close(true)
            .title_case_headers(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        // First, so that a request which has arrived is read before the connection counts as idle.
        biased;
        _ = &mut connection => return,
        _ = timeout(CONNECTION_LIMIT, draining.changed()) => {}
    }
    connection.as_mut().graceful_shutdown();
    drop(timeout(agent.settings.callers.wait + LAST_REQUEST_LIMIT, connection).await);
}

fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let local = stream.local_addr().ok()?;
    let local = SocketAddr::new(local.ip().to_canonical(), local.port());
    let tracked: Result<SocketAddr, _> = match local {
        SocketAddr::V4(_) => sockopt::ip_original_dst(stream).map(Into::into),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(stream).map(Into::into),
    };
    // A connection that is not tracked was not translated either.
    Some(tracked.map_or(local, |it| SocketAddr::new(it.ip(), it.port())))
}
