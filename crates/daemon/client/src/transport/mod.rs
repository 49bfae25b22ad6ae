//! One connection to one API server.

mod connection;
mod dial;
mod health;
mod http2;
mod outbound;
mod proxies;
mod tunnel;
pub(crate) mod websocket;

pub use connection::Connection;
pub(crate) use connection::{Body, Request};
pub(crate) use dial::Target;
pub(crate) use health::Health;
pub use outbound::Outbound;
pub(crate) use proxies::Proxies;

use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// A TCP connection, under any number of tunnels and layers of TLS.
type Stream = Box<dyn Duplex>;
