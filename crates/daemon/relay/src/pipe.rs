//! One client's connection.

use std::sync::Arc;
use std::time::Duration;

use client::{Client, Connection};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long a client is kept waiting while no server can be reached. It then retries by its own rules.
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);

/// Passes bytes between a client and the current server, until either ends or that server fails.
pub async fn relay(mut downstream: TcpStream, client: &Client) {
    let Ok((mut upstream, monitored)) = timeout(CLIENT_PATIENCE, dial(client)).await else {
        return tracing::debug!("Turning a client away: no API server can be reached");
    };
    let _ = (downstream.set_nodelay(true), upstream.set_nodelay(true));
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut downstream, &mut upstream) => {}
        () = failure(client, monitored) => {}
    }
}

/// Connects to the current server. Also returns the pool's own connection to it, which tells when it fails.
async fn dial(client: &Client) -> (TcpStream, Arc<Connection>) {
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

/// Waits until the server has been given up for another. A connection that was merely renewed is no failure.
async fn failure(client: &Client, mut monitored: Arc<Connection>) {
    let address = monitored.address();
    while monitored.address() == address {
        monitored.closed().await;
        monitored = client.connection().await;
    }
}
