//! This machine's own name and addresses.

use std::net::IpAddr;

/// This machine's name as the kubelet would register it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase()
}

/// The addresses of this machine's interfaces, loopback included; none if they cannot be read.
pub fn local_addresses() -> Vec<IpAddr> {
    match if_addrs::get_if_addrs() {
        Ok(interfaces) => interfaces.iter().map(if_addrs::Interface::ip).collect(),
        Err(error) => {
            tracing::warn!("Cannot list this machine's addresses: {error}");
            Vec::new()
        }
    }
}
