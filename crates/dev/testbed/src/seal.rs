//! Running a test inside namespaces that have no link to the machine's own network.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, thread};

use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::real::cgroup;

/// The variable that holds the namespaces of the parent process, so that the child can check that it has left them.
const OUTSIDE: &str = "TESTBED_OUTSIDE";
const ENTERED: &str = "testbed: sealed";
const PRIVATE_FOLDERS: [&str; 3] = ["/run", "/var/lib", "/var/log"];
pub(crate) const SCRATCH: &str = "/run/testbed";
const HOSTS: &str = "/run/hosts";
const MISLEADING_VARIABLES: [&str; 7] =
    ["KUBECONFIG", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"];

static SEALED: OnceLock<()> = OnceLock::new();

/// Runs `body` as root of fresh network, mount and PID namespaces, where only a loopback link exists and
/// `/run`, `/var/lib`, `/var/log` and `$TMPDIR` are empty and in memory. Whatever it starts ends with it.
///
/// Make it the whole of a `#[test]` or of `main`: the program is run again inside the namespaces, so code
/// around the call runs twice. A failure inside fails the test, or becomes the program's exit status.
///
/// ```no_run
/// testbed::sealed(|| {
///     std::net::TcpListener::bind("127.0.0.1:80").expect("every port is free in here");
/// });
/// ```
pub fn sealed(body: impl FnOnce()) {
    let thread = thread::current();
    let test = thread.name().filter(|name| *name != "main");
    if process::id() == 1 && env::var_os(OUTSIDE).is_some() {
        SEALED.get_or_init(|| {
            set_up_namespaces();
            if test.is_some() {
                println!("{ENTERED}");
            }
        });
        body();
    } else if let Some(test) = test {
        rerun_test(test);
    } else {
        assert!(thread.name().is_some(), "call testbed::sealed from a test's own thread or from main");
        rerun_program();
    }
}

#[track_caller]
pub(crate) fn require_seal() {
    assert!(SEALED.get().is_some(), "the test bed starts nothing outside testbed::sealed(|| ...)");
}

/// A new, empty folder in memory.
#[track_caller]
pub(crate) fn scratch_folder(label: &str) -> PathBuf {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    require_seal();
    let folder = Path::new(SCRATCH).join(format!("{label}-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
    fs::create_dir(&folder).expect("create a scratch folder");
    folder
}

/// A new file in memory.
#[track_caller]
pub fn scratch_file(content: &str) -> PathBuf {
    let file = scratch_folder("file").join("file");
    fs::write(&file, content).expect("write a scratch file");
    file
}

/// Replaces the content of `/etc/hosts` for every host in the sealed namespaces.
#[track_caller]
pub fn set_hosts(content: &str) {
    require_seal();
    fs::write(HOSTS, content).expect("write the hosts file");
}

fn rerun_test(test: &str) {
    let (output, writer) = io::pipe().expect("create a pipe");
    let mut child = sealed_copy()
        .args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
        .stdout(writer.try_clone().expect("duplicate a pipe"))
        .stderr(writer)
        .spawn()
        .expect("start unshare, from util-linux");
    let _open_stdin = child.stdin.take();
    let mut entered = false;
    // Printing each line again lets the harness capture it with the right test.
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        match String::from_utf8_lossy(&line) {
            line if line.ends_with(ENTERED) => entered = true,
            line => println!("{line}"),
        }
    }
    let status = child.wait().expect("wait for the sealed test");
    cgroup::remove_abandoned();
    assert!(entered, "{test} never reached its sealed namespaces; they need root or user namespaces");
    assert!(status.success(), "{test} failed in its sealed namespaces ({status}); see its output above");
}

fn rerun_program() {
    let mut child =
        sealed_copy().args(env::args_os().skip(1)).spawn().expect("start unshare, from util-linux");
    let _open_stdin = child.stdin.take();
    let status = child.wait().expect("wait for the sealed program");
    cgroup::remove_abandoned();
    if !status.success() {
        process::exit(status.code().unwrap_or(1));
    }
}

/// A command that runs this program again, as PID 1 of new namespaces. It exits when its standard input closes.
fn sealed_copy() -> Command {
    let program = env::current_exe().expect("find this program");
    if let Some(folder) = PRIVATE_FOLDERS.iter().find(|folder| program.starts_with(folder)) {
        panic!(
            "the sealed namespaces hide {folder}, and {} with it; build somewhere else",
            program.display()
        );
    }
    let mut command = Command::new("unshare");
    if !geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]).arg(program);
    for variable in MISLEADING_VARIABLES {
        command.env_remove(variable);
    }
    // An ordinary user's PATH lacks nft, iptables and conntrack.
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    command
        .env(OUTSIDE, namespaces().join(" "))
        .env("PATH", path)
        .env("TMPDIR", SCRATCH)
        .stdin(Stdio::piped());
    command
}

fn namespaces() -> [String; 3] {
    ["net", "mnt", "pid"].map(|kind| {
        fs::read_link(format!("/proc/thread-self/ns/{kind}")).expect("read /proc").display().to_string()
    })
}

fn set_up_namespaces() {
    let outside = env::var(OUTSIDE).unwrap_or_default();
    let outside: Vec<_> = outside.split(' ').collect();
    let left_them = outside.len() == 3
        && namespaces()
            .iter()
            .zip(outside)
            .all(|(own, parent)| parent.get(..5) == own.get(..5) && parent != own);
    assert!(left_them, "{OUTSIDE} is set, but these namespaces are not new; unset it");

    // When process 1 exits the kernel ends all the others, so a killed test leaves nothing running.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });

    for folder in PRIVATE_FOLDERS {
        mount("tmpfs", folder, "tmpfs", MountFlags::empty(), None).expect("mount a tmpfs");
    }
    fs::create_dir(SCRATCH).expect("create the scratch folder");
    // Tests must not use the machine's name servers. With none listed, resolvers query the loopback address.
    if Path::new("/etc/resolv.conf").exists() {
        fs::write("/run/resolv.conf", "").expect("write an empty resolv.conf");
        mount_bind("/run/resolv.conf", "/etc/resolv.conf").expect("mask resolv.conf");
    }
    if Path::new("/etc/hosts").exists() {
        fs::write(HOSTS, "127.0.0.1 localhost\n::1 localhost\n").expect("write a hosts file");
        mount_bind(HOSTS, "/etc/hosts").expect("mask the hosts file");
    }
    // Module parameters, such as the size of the conntrack table, are shared with the whole machine.
    let read_only = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_bind("/sys/module", "/sys/module")
        .and_then(|()| mount_remount("/sys/module", MountFlags::BIND | read_only, ""))
        .expect("make /sys/module read-only");

    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("raise the descriptor limit");

    let loopback = Command::new("ip").args(["link", "set", "lo", "up"]).status();
    assert!(loopback.expect("start ip, from iproute2").success(), "cannot bring the loopback link up");
}
