//! Opens the health port and the metrics port.

use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr};

use proxy_config::Config;
use runtime::server;
use tokio::net::TcpListener;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Health,
    Metrics,
}

/// A status port could not be opened.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot listen on {address}: {cause}; {} {}",
    if self.is_taken() { "stop the other proxy that is probably running here, or change" } else { "check" },
    if self.port == Port::Health { "healthzBindAddress" } else { "metricsBindAddress" }
)]
pub struct ListenError {
    port: Port,
    address: SocketAddr,
    cause: std::io::Error,
}

impl ListenError {
    /// Whether another process listens on the port.
    pub fn is_taken(&self) -> bool {
        self.cause.kind() == ErrorKind::AddrInUse
    }
}

impl Port {
    pub fn address(self, config: &Config) -> SocketAddr {
        if self == Self::Health { config.health_address() } else { config.metrics_address() }
    }

    /// Opens the port. As in Go, both `0.0.0.0` and `::` mean all addresses of both families.
    pub fn listen(self, config: &Config) -> Result<TcpListener, ListenError> {
        let address = self.address(config);
        let dual_stack = || server::listen((Ipv6Addr::UNSPECIFIED, address.port()).into(), true);
        let listener = match address.ip().is_unspecified().then(dual_stack) {
            Some(Ok(listener)) => Ok(listener),
            Some(Err(error)) if error.kind() == ErrorKind::AddrInUse => Err(error),
            // The address is specific, or the kernel has no IPv6.
            _ => server::listen(address, false),
        };
        listener.map_err(|cause| ListenError { port: self, address, cause })
    }

    /// Whether another process listens on the port.
    pub fn is_taken(self, config: &Config) -> bool {
        std::net::TcpListener::bind(self.address(config)).is_err_and(|it| it.kind() == ErrorKind::AddrInUse)
    }
}
