//! Forwards one client's connection to the current API server.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use client::{Client, Connection};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

/// How long a client waits while no server can be reached. Its connection is then closed, so that it retries.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one side may go on sending after the other has closed its half. Without a limit, clients that never close
/// theirs would use up all connections.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);

/// Copies bytes both ways, until either side closes or the pool fails over to another server.
pub async fn forward(mut downstream: TcpStream, client: &Client) {
    let Ok((mut upstream, monitored)) = timeout(CONNECT_TIMEOUT, connect(client)).await else {
        return tracing::debug!("Closing a client's connection: no API server can be reached");
    };
    let _ = (downstream.set_nodelay(true), upstream.set_nodelay(true));
    tokio::select! {
        () = copy_both_ways(&mut downstream, &mut upstream) => {}
        () = failover(client, monitored) => {}
    }
}

async fn copy_both_ways(client: &mut TcpStream, server: &mut TcpStream) {
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (mut requests, mut responses) =
        (pin!(copy(from_client, to_server)), pin!(copy(from_server, to_client)));
    let (outcome, rest) = tokio::select! {
        outcome = &mut requests => (outcome, responses),
        outcome = &mut responses => (outcome, requests),
    };
    if outcome.is_ok() {
        let _ = timeout(HALF_CLOSED_TIMEOUT, rest).await;
    }
}

async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> std::io::Result<()> {
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}

/// Connects to the current server. Also returns the pool's own connection to that server, which closes if it fails.
async fn connect(client: &Client) -> (TcpStream, Arc<Connection>) {
    loop {
        let monitored = client.connection().await;
        let attempt = async {
            TcpStream::connect(monitored.address().ok_or(std::io::ErrorKind::AddrNotAvailable)?).await
        };
        tokio::select! {
            outcome = attempt => match outcome {
                Ok(stream) => return (stream, monitored),
                Err(error) => monitored.close(&format!("a client could not be connected: {error}")),
            },
            _ = monitored.closed() => {}
        }
    }
}

/// Waits until the pool has moved to another server. Reconnecting to the same server does not count.
async fn failover(client: &Client, mut monitored: Arc<Connection>) {
    let address = monitored.address();
    while monitored.address() == address {
        monitored.closed().await;
        monitored = client.connection().await;
    }
}
