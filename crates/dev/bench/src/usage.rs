//! The CPU time and memory of a process together with its children.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;

const SAMPLING_INTERVAL: Duration = Duration::from_millis(20);

/// A line of `/proc/PID/stat`.
struct Process {
    id: u32,
    name: String,
    parent: u32,
    /// The CPU time, in clock ticks, of the children that the process has waited for.
    children_ticks: u64,
}

impl Process {
    fn read(id: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        // Fields are numbered as in proc(5).
        let number = |field: usize| rest.split(' ').nth(field - 3)?.parse::<u64>().ok();
        Some(Self {
            id,
            name: name.to_owned(),
            parent: number(4)? as u32,
            children_ticks: number(16)? + number(17)?,
        })
    }
}

/// The process and its living descendants, parents first.
fn process_tree(root: u32) -> Vec<Process> {
    let entries = fs::read_dir("/proc").expect("list /proc").flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let (mut process_tree, mut others): (Vec<_>, Vec<_>) =
        ids.filter_map(Process::read).partition(|it| it.id == root);
    let mut visited = 0;
    while let Some(parent) = process_tree.get(visited) {
        // Skip a child that still has its parent's name: until it calls `exec`, it shares the parent's memory.
        let children: Vec<_> =
            others.extract_if(.., |it| it.parent == parent.id && it.name != parent.name).collect();
        process_tree.extend(children);
        visited += 1;
    }
    process_tree
}

/// User and system time so far, including that of children which have exited.
pub fn cpu_time(root: u32) -> Duration {
    let of = |process: &Process| {
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(process.id.cast_signed()));
        let own = clock.and_then(ClockId::now).map_or(Duration::ZERO, Duration::from);
        own + Duration::from_millis(process.children_ticks * 1000 / rustix::param::clock_ticks_per_second())
    };
    process_tree(root).iter().map(of).sum()
}

pub fn resident_bytes(root: u32) -> usize {
    process_tree(root).iter().map(|process| status_bytes(process.id, "VmRSS")).sum()
}

/// Resident memory without the pages of files, such as the program's own code, which the kernel can drop.
pub fn anonymous_bytes(root: u32) -> usize {
    process_tree(root).iter().map(|process| status_bytes(process.id, "RssAnon")).sum()
}

/// The unreclaimable kernel memory of the whole machine. Rules take memory from all three of these counters.
pub fn kernel_bytes() -> usize {
    let memory = fs::read_to_string("/proc/meminfo").expect("read /proc/meminfo");
    ["SUnreclaim", "VmallocUsed", "Percpu"].iter().map(|name| bytes(&memory, name)).sum()
}

fn status_bytes(id: u32, name: &str) -> usize {
    bytes(&fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default(), name)
}

fn bytes(text: &str, name: &str) -> usize {
    field(text, name).and_then(|it| it.strip_suffix(" kB")?.parse().ok()).unwrap_or(0) << 10
}

/// The value of a `name: value` line.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
}

/// Samples resident memory in the background, since the kernel keeps no peak for a process tree.
pub struct PeakMemory {
    keep_going: Sender<()>,
    thread: JoinHandle<usize>,
}

impl PeakMemory {
    pub fn watch(root: u32) -> Self {
        let (keep_going, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut peak = 0;
            while stopped.recv_timeout(SAMPLING_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                peak = resident_bytes(root).max(peak);
            }
            status_bytes(root, "VmHWM").max(peak)
        });
        Self { keep_going, thread }
    }

    pub fn stop(self) -> usize {
        drop(self.keep_going);
        self.thread.join().expect("sampling does not panic")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn children_count_while_they_live_and_after() {
        let script = "(i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done); cat; true";
        let mut shell = Command::new("sh");
        let mut shell =
            shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // An echo shows that the busy child has ended and cat has begun.
        std::io::Write::write_all(shell.stdin.as_mut().unwrap(), b"x").unwrap();
        shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

        let ended = Process::read(shell.id()).unwrap().children_ticks;
        assert!(ended > 0 && cpu_time(shell.id()) > Duration::from_millis(ended * 10));
        assert!(resident_bytes(shell.id()) > status_bytes(shell.id(), "VmRSS"));
        shell.wait().unwrap();
    }
}
