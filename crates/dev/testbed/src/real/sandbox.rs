//! The mount, PID, UTS, IPC and cgroup namespaces that make a host into a machine of its own.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{ThreadNameSpaceType as Kind, move_into_thread_name_spaces};

use super::cgroup::Cgroup;
use super::mounts;
use crate::{Daemon, Host, WAIT_TIMEOUT, eventually};

const NAMESPACES: [&str; 5] = ["--mount", "--pid", "--uts", "--ipc", "--cgroup"];

/// One node's namespaces. Dropping it kills every process inside, and removes its mounts and cgroups.
#[derive(Debug)]
pub struct Sandbox {
    host: Host,
    init: u32,
    init_handle: OwnedFd,
    daemons: Vec<Daemon>,
    holder: Daemon,
    cgroup: Cgroup,
}

impl Sandbox {
    /// Creates the namespaces and cgroups around the network namespace of `host`.
    pub fn new(host: &Host) -> Self {
        let cgroup = Cgroup::new();
        let mut command = cgroup.at_root();
        command.arg("unshare").args(NAMESPACES);
        command.args(["--propagation=private", "--fork", "--kill-child", "--mount-proc"]);
        // A process 1 that ignores SIGCHLD leaves no zombies.
        command.args(["env", "--ignore-signal=CHLD", "sleep", "infinity"]);
        let holder = host.start("process 1", &mut command);
        let init = eventually("a node's process 1 runs", || {
            let sleeps =
                |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sleep\n");
            cgroup.processes_at_root().into_iter().find(sleeps).ok_or_else(|| holder.log())
        });
        cgroup.vacate_root();
        let pid = Pid::from_raw(init.cast_signed()).expect("a process ID is not zero");
        let init_handle = pidfd_open(pid, PidfdFlags::empty()).expect("hold a node's process 1");
        let sandbox = Self { host: host.clone(), init, init_handle, daemons: Vec::new(), holder, cgroup };
        sandbox.set_up_mounts();
        sandbox
    }

    /// The cgroups that hold the sandbox's processes.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// Where the test sees the sandbox's absolute `path`.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.init)).join(path.trim_start_matches('/'))
    }

    /// A command that runs `program` inside, whichever host starts it.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.cgroup.in_system();
        command.args(["nsenter", &format!("--target={}", self.init), "--net"]).args(NAMESPACES).arg(program);
        command
    }

    /// Starts a program that runs as long as the sandbox, having checked that it cannot change the machine.
    pub fn start(&mut self, program: &str, arguments: &[&str]) {
        mounts::assert_confined(&self.path("/"), &self.cgroup);
        let daemon = self.host.start(program, self.command(program).args(arguments));
        self.daemons.push(daemon);
    }

    /// Panics if a program from [`start`](Self::start) has exited.
    pub(super) fn assert_running(&mut self) {
        for daemon in &mut self.daemons {
            assert_eq!(daemon.exit_status(), None, "a program of {} has ended", self.host.name());
        }
    }

    fn set_up_mounts(&self) {
        let table = fs::read_to_string(format!("/proc/{}/mountinfo", self.init)).expect("read /proc");
        assert!(!table.contains(" shared:"), "a node's mounts would propagate to the machine:\n{table}");
        let enter_and_mount = || {
            // Threads share their root folder, and only one that has its own may change its mount namespace.
            netns::isolate_mounts().expect("give a thread mounts of its own");
            let kinds =
                Kind::MOUNT | Kind::NETWORK | Kind::CONTROL_GROUP | Kind::HOST_NAME_AND_NIS_DOMAIN_NAME;
            move_into_thread_name_spaces(self.init_handle.as_fd(), kinds).expect("enter a node");
            rustix::system::sethostname(self.host.name().as_bytes()).expect("name a node");
            mounts::set_up(&self.cgroup).expect("mount a node's file systems");
        };
        thread::scope(|scope| scope.spawn(enter_and_mount).join()).expect("set up a node");
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Process 1 goes first: it cannot end until each `nsenter` has waited for its child.
        let _ = pidfd_send_signal(&self.init_handle, Signal::KILL);
        let start = Instant::now();
        while self.holder.exit_status().is_none() {
            if start.elapsed() > WAIT_TIMEOUT {
                return eprintln!("the processes of {} are still running after SIGKILL", self.host.name());
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
