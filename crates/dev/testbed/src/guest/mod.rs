//! Running a test program on another kernel, in an emulated machine.
//!
//! Emulation is too slow for etcd and kube-apiserver. So [`Cluster::start`](crate::Cluster::start) in the guest asks
//! the process that runs the emulator for a control plane, and the API servers' hosts only forward connections to it.
//! The emulator itself runs in sealed namespaces, so the guest reaches nothing else.

mod client;
mod emulator;
mod forwarder;
mod remote_process;
mod server;

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use client::RemoteControlPlane;
pub use emulator::run;
pub(crate) use remote_process::{Action, RemoteProcess};

/// Set only in a guest: the port at [`EMULATOR`] that starts control planes.
const PORT_VARIABLE: &str = "TESTBED_CONTROL_PLANE_PORT";
/// The address at which the guest reaches the loopback interface of the emulator's namespace.
const EMULATOR: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
/// The network namespace that holds the guest's link to the emulator. `scripts/guest-init` mounts it here.
const LINK_NAMESPACE: &str = "/guest-link";
/// Timeouts are this many times longer in a guest. Programs run about ten times slower there, but the timeouts are
/// generous already.
const WAIT_FACTOR: u32 = 5;

/// The address that starts control planes, if this is a guest.
pub(crate) fn control_plane_source() -> Option<SocketAddr> {
    static PORT: LazyLock<Option<u16>> = LazyLock::new(|| {
        env::var(PORT_VARIABLE).ok().map(|port| port.parse().expect("the emulator gives a port"))
    });
    PORT.map(|port| (EMULATOR, port).into())
}

/// `duration`, or longer in a guest. The test bed scales its own timeouts with this.
pub fn scaled(duration: Duration) -> Duration {
    if control_plane_source().is_some() { duration * WAIT_FACTOR } else { duration }
}
