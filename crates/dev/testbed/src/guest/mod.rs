//! Running a test program on another kernel, in an emulated machine.
//!
//! Emulation is too slow for etcd and kube-apiserver. So [`Cluster::start`](crate::Cluster::start) in the guest asks
//! the process that runs the emulator for a control plane, and the hosts of its API servers only pass connections on.
//! The emulator is itself sealed, so the guest reaches nothing else.

mod control_plane;
mod emulator;
mod forwarder;

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use control_plane::{Order, Outside, Remote};
pub use emulator::run;

/// Set only in a guest: the port at [`EMULATOR`] that hands out control planes.
const PORT_VARIABLE: &str = "TESTBED_CONTROL_PLANE_PORT";
/// Where the guest reaches the emulator's loopback.
const EMULATOR: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
/// The network namespace that holds the guest's link to the emulator. `scripts/guest-init` mounts it here.
const LINK_NAMESPACE: &str = "/guest-link";
/// Programs run about ten times slower, but every wait already has room to spare.
const WAIT_FACTOR: u32 = 5;

/// Where to ask for a control plane, if this is a guest.
pub(crate) fn control_plane_source() -> Option<SocketAddr> {
    static PORT: LazyLock<Option<u16>> = LazyLock::new(|| {
        env::var(PORT_VARIABLE).ok().map(|port| port.parse().expect("the emulator gives a port"))
    });
    PORT.map(|port| (EMULATOR, port).into())
}

/// `duration`, or longer in a guest. The test bed applies it to its own waits.
pub fn scaled(duration: Duration) -> Duration {
    if control_plane_source().is_some() { duration * WAIT_FACTOR } else { duration }
}
