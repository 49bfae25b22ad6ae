//! Waiting until every packet that has been sent is processed, however busy the machine is.
//!
//! A packet on a veth or loopback link joins the backlog queue of the CPU that sent it, and joins the same queue
//! again at each further hop. The queue is first in, first out. So when a control datagram that was sent later on
//! that CPU has arrived, the packet has made at least one more hop.
//!
//! A packet that waits for a kernel timer is not covered: a traffic-control delay, or a second ARP or neighbour
//! solicitation on a link that has only just come up.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::LazyLock;
use std::thread;

use netns::Namespace;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::echo;

/// More hops than a request and its reply make between two pods, with address resolution on each link.
const MAX_HOPS: usize = 64;

/// The control datagrams have a namespace of their own, so that no test's rules can drop them.
static CONTROL: LazyLock<Namespace> = LazyLock::new(|| Namespace::new().expect("create a namespace"));

/// Returns once every packet sent so far, and every reply to one from a kernel, has been delivered or dropped.
pub(super) fn wait_for_kernel() {
    // On a new thread, so that the caller's CPU affinity stays as it is.
    thread::spawn(flush_backlogs).join().expect("the thread does not panic").expect("send control datagrams");
}

/// Like [`wait_for_kernel`], and also waits for the replies of UDP echo servers.
pub(super) fn wait_for_udp_replies() {
    wait_for_kernel();
    echo::wait_until_datagrams_are_answered();
    wait_for_kernel();
}

fn flush_backlogs() -> io::Result<()> {
    let socket = CONTROL.run(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))).map_err(io::Error::other)??;
    socket.connect(socket.local_addr()?)?;
    socket.set_read_timeout(Some(crate::WAIT_TIMEOUT))?;
    let allowed = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)) {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)?;
        for _ in 0..MAX_HOPS {
            socket.send(&[0])?;
            while let Err(error) = socket.recv(&mut [0]) {
                if error.kind() != io::ErrorKind::Interrupted {
                    return Err(error);
                }
            }
        }
    }
    Ok(())
}
