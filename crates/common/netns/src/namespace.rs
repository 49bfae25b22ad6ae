//! A network namespace, and running code inside it.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command};
use std::sync::Mutex;
use std::{io, panic, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::error::{Context, Error};

use crate::unshare::unshare;

/// An anonymous network namespace.
#[derive(Debug)]
pub struct Namespace {
    pub(crate) descriptor: OwnedFd,
    pub(crate) rtnetlink: Mutex<netlink::Socket>,
}

impl Namespace {
    /// Creates a namespace whose loopback is up and whose IPv6 addresses are usable without waiting for
    /// duplicate address detection. Needs root, or [`enter_private`](crate::enter_private) beforehand.
    pub fn new() -> Result<Self, Error> {
        let namespace = on_own_thread(|| -> io::Result<Self> {
            unshare(UnshareFlags::NEWNET)?;
            let descriptor = File::open("/proc/thread-self/ns/net")?.into();
            Ok(Self { descriptor, rtnetlink: netlink::Socket::route()?.into() })
        })
        .while_trying_to("create a network namespace")?;
        for links in ["all", "default"] {
            match namespace.set_sysctl(&format!("ipv6/conf/{links}/accept_dad"), "0") {
                // A kernel without IPv6 can still carry IPv4.
                Err(Error::Failed { source, .. }) if source.kind() == io::ErrorKind::NotFound => {}
                other => other?,
            }
        }
        namespace.set_up("lo")?;
        Ok(namespace)
    }

    /// Runs `work` on a thread inside the namespace and waits for it. The sockets, threads and processes
    /// that it creates stay in the namespace, whichever thread uses them later.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, Error> {
        on_own_thread(|| {
            move_into_link_name_space(self.descriptor.as_fd(), Some(LinkNameSpaceType::Network))
                .while_trying_to("enter a network namespace")?;
            Ok(work())
        })
    }

    /// Starts `command` inside the namespace.
    pub fn spawn(&self, command: &mut Command) -> Result<Child, Error> {
        self.run(|| command.spawn())?
            .while_trying_to(format_args!("start {}", command.get_program().display()))
    }

    /// Writes a setting of this namespace, named by its path below `/proc/sys/net`, such as
    /// `ipv4/ip_forward`.
    pub fn set_sysctl(&self, path: &str, value: &str) -> Result<(), Error> {
        self.run(|| fs::write(format!("/proc/sys/net/{path}"), format!("{value}\n")))?
            .while_trying_to(format_args!("set net/{path} to {value:?}"))
    }
}

/// Runs `work` on a new thread. Each thread has its own namespaces, so a short-lived one can switch and never has
/// to switch back.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
}
