//! Leaving the namespaces that the program started in.

use std::{fs, io};

use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use crate::error::{Context, Error};

/// Moves the process into an empty network namespace and a mount namespace of its own, with the
/// privileges to make more. An unprivileged process becomes root of a new user namespace first.
///
/// Call this before any thread starts. The kernel gives no user namespace to a process with several threads, and
/// running threads would stay in the old namespaces.
pub fn enter_private() -> Result<(), Error> {
    match unshare(UnshareFlags::NEWNET) {
        Err(Errno::PERM) => become_root_of_empty_network().map_err(Error::Forbidden)?,
        other => other.while_trying_to("create a network namespace")?,
    }
    isolate_mounts()
}

/// Gives the calling thread, and whatever it starts from now on, mounts that nobody else sees.
pub fn isolate_mounts() -> Result<(), Error> {
    unshare(UnshareFlags::NEWNS).while_trying_to("create a mount namespace")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .while_trying_to("stop mounts from propagating")
}

fn become_root_of_empty_network() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)?;
    // The kernel accepts an unprivileged group map only once supplementary groups are frozen.
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))
}

#[expect(unsafe_code, reason = "rustix has no safe way to create a namespace")]
pub(crate) fn unshare(namespaces: UnshareFlags) -> Result<(), Errno> {
    // SAFETY: the one hazard is FILES, which would make descriptors mean different things in different
    // threads, and it is masked out.
    unsafe { rustix::thread::unshare_unsafe(namespaces.difference(UnshareFlags::FILES)) }
}
