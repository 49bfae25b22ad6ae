//! Connections to servers: TCP, proxies, TLS and HTTP.

mod connection;
mod dial;
mod health;
mod http1;
mod http2;
mod outbound;
mod proxies;
mod request;
mod tunnel;
pub(crate) mod websocket;

pub use connection::Connection;
pub(crate) use connection::{Body, MAX_SHORT_BODY_LEN};
pub(crate) use dial::Target;
pub(crate) use health::Health;
pub use outbound::Outbound;
pub(crate) use proxies::Proxies;
pub(crate) use request::Request;

use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// A TCP connection, or a tunnel or TLS session on top of one.
type Stream = Box<dyn Duplex>;
