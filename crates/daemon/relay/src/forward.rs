//! Forwards one client's connection to the current API server.

use std::sync::Arc;
use std::time::Duration;

use client::{Client, Connection};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long a client waits while no server can be reached. Its connection is then closed, so that it retries.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Copies bytes both ways, until either side closes or the pool fails over to another server.
pub async fn forward(mut downstream: TcpStream, client: &Client) {
    let Ok((mut upstream, monitored)) = timeout(CONNECT_TIMEOUT, connect(client)).await else {
        return tracing::debug!("Closing a client's connection: no API server can be reached");
    };
    let _ = (downstream.set_nodelay(true), upstream.set_nodelay(true));
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut downstream, &mut upstream) => {}
        () = failover(client, monitored) => {}
    }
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
