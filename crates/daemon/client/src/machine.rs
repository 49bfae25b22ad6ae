//! This machine's own name and addresses.

use std::net::IpAddr;

use netfilter::route::LocalAddresses;
use parking_lot::Mutex;

static ADDRESSES: Mutex<Option<LocalAddresses>> = Mutex::new(None);

/// This machine's name as the kubelet would register it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase()
}

/// The addresses of this machine's interfaces, with loopback and without IPv6's link-local ones; none if they cannot be
/// read. The first call subscribes to changes, so later ones are quick.
pub fn local_addresses() -> Vec<IpAddr> {
    let mut known = ADDRESSES.lock();
    let opened = known.take().map_or_else(LocalAddresses::open, Ok);
    let mut addresses = opened.and_then(|opened| known.insert(opened).current()).unwrap_or_else(|error| {
        tracing::warn!("Going on without this machine's addresses: {error}");
        Vec::new()
    });
    addresses.retain(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));
    addresses
}
