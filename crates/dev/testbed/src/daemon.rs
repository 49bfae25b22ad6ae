//! A child process with a log.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpgid, waitpid};

use crate::seal::scratch_folder;
use crate::{Host, eventually};

const TAIL_LINES: usize = 25;

/// A running or finished process. Dropping it kills the process.
///
/// If it leads a process group, the rest of the group ends with it, as in a container.
#[derive(Debug)]
pub struct Daemon {
    name: String,
    child: Child,
    log: PathBuf,
    status: Option<ExitStatus>,
    /// The process that copies its output from a pipe to the log, if it has one.
    log_reader: Option<Box<Daemon>>,
}

/// The result of [`Daemon::stall_log`].
#[derive(Debug)]
pub struct StalledLog(Pid);

impl Drop for StalledLog {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

impl Host {
    /// Starts `command` on this host, with its output going to a log.
    pub fn start(&self, name: &str, command: &mut Command) -> Daemon {
        self.start_logged(name, command.stdin(Stdio::null()))
    }

    /// Like [`Self::start`], with the output passing through a pipe as in a container. See [`Daemon::stall_log`].
    pub fn start_piped(&self, name: &str, command: &mut Command) -> Daemon {
        let (reader, writer) = std::io::pipe().expect("make a pipe");
        let log_reader = self.start_logged("log reader", Command::new("cat").stdin(reader));
        command.stdin(Stdio::null()).stdout(writer.try_clone().expect("duplicate a pipe")).stderr(writer);
        let mut daemon = self.spawn(name, command, log_reader.log.clone());
        daemon.log_reader = Some(log_reader.into());
        daemon
    }

    fn start_logged(&self, name: &str, command: &mut Command) -> Daemon {
        let log = scratch_folder("daemon").join("log");
        let file = File::create(&log).expect("create a log");
        self.spawn(name, command.stdout(file.try_clone().expect("duplicate a log")).stderr(file), log)
    }

    fn spawn(&self, name: &str, command: &mut Command, log: PathBuf) -> Daemon {
        let child = self.namespace().spawn(command).expect("scripts/prerequisites installs every program");
        Daemon { name: format!("{name} on {}", self.name()), child, log, status: None, log_reader: None }
    }
}

impl Daemon {
    /// The process ID in the sealed PID namespace, for reading `/proc`.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Everything that the process has written to standard output and standard error.
    pub fn log(&self) -> String {
        self.wait_for_log_thread();
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// nodegate's daemons hand their lines to a thread. Letting it finish keeps a test that has seen an effect from
    /// missing the line that came before it.
    fn wait_for_log_thread(&self) {
        let is_writing = || {
            let mut threads =
                fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten().flatten();
            threads
                .any(|it| fs::read_to_string(it.path().join("stat")).is_ok_and(|it| it.contains(" (log) R ")))
        };
        let deadline = Instant::now() + Duration::from_secs(1);
        while is_writing() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Stops the reader of a [piped](Host::start_piped) log and fills the pipe, so that any write to it blocks. Reading
    /// goes on when the result is dropped.
    pub fn stall_log(&self) -> StalledLog {
        let reader = &self.log_reader.as_ref().expect("the log is piped").child;
        let stalled = StalledLog(Pid::from_child(reader));
        kill_process(stalled.0, Signal::STOP).expect("signal a child process");
        waitpid(Some(stalled.0), WaitOptions::UNTRACED).expect("wait until a child process has stopped");
        let path = format!("/proc/{}/fd/2", self.pid());
        let pipe = open(path, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty()).expect("open the log's pipe");
        while rustix::io::write(&pipe, b"\n").is_ok() {}
        stalled
    }

    /// Waits until the log holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), || self.log().find(text).ok_or("not yet"));
    }

    /// The lines of the log that hold `text`.
    pub fn lines_with(&self, text: &str) -> Vec<String> {
        self.log().lines().filter(|line| line.contains(text)).map(str::to_owned).collect()
    }

    /// How the process ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        if self.status.is_none() {
            self.status = Some(self.child.try_wait().expect("poll a child process")?);
            self.kill_group();
        }
        self.status
    }

    /// Kills and reaps the rest of the process group. The test is PID 1, so orphans become its children.
    fn kill_group(&self) {
        let group = Pid::from_child(&self.child);
        let _ = kill_process_group(group, Signal::KILL);
        while matches!(waitpgid(group, WaitOptions::empty()), Ok(_) | Err(Errno::INTR)) {}
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), || self.exit_status().ok_or("running"))
    }

    /// Sends SIGTERM and waits for the process to end.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        // Once the process has been reaped, its ID may belong to another process.
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM).expect("signal a child process");
        }
        self.wait_for_exit()
    }

    /// Sends SIGKILL and waits for the process to end.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        if self.child.wait().is_ok() {
            self.exit_status();
        }
    }

    /// Waits until `check` succeeds, but fails at once if the process ends first.
    #[track_caller]
    pub(crate) fn wait_until(&mut self, state: &str, mut check: impl FnMut() -> Result<(), String>) {
        let ended = eventually(&format!("{} is {state}", self.name), || match self.exit_status() {
            Some(status) => Ok(Some(status)),
            None => check().map(|()| None),
        });
        if let Some(status) = ended {
            panic!("{} ended ({status}) before it was {state}", self.name);
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let state = self.child.try_wait().ok().flatten().map_or("running".into(), |end| end.to_string());
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
            eprintln!("---- end of the log of {} ({state}) ----\n{tail}", self.name);
        }
        self.kill();
        let _ = fs::remove_file(&self.log);
    }
}
