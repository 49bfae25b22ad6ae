//! Starting QEMU, and telling the guest what to run.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, io, thread};

use super::{EMULATOR, PORT_VARIABLE, server};
use crate::seal::scratch_folder;

/// The kernel enables a netfilter hook by patching its own code with a temporary breakpoint. With more than one core,
/// QEMU 7.2 can keep executing that breakpoint, and the guest hangs.
const CORES: &str = "1";
const MEMORY: &str = "2G";
/// With these options, QEMU exits when the kernel panics, oopses or locks up.
const KERNEL_OPTIONS: &str = "console=ttyS0 panic=-1 oops=panic softlockup_panic=1 mitigations=off";
const CONSOLE_LINES: usize = 40;
/// Prefixes of the environment variables that the guest inherits.
const INHERITED: [&str; 5] = ["PATH", "HOME", "RUST_", "CARGO_", "NODEGATE_"];
/// Console messages that mark a kernel failure.
const KERNEL_FAULTS: [&str; 3] = ["Kernel panic", "BUG:", "Oops:"];

/// Boots the `vmlinuz` and `initrd` in the folder `boot`, runs `command` there on a throw-away view of this
/// machine's files, and returns its exit status. Call it inside [`sealed`](crate::sealed).
pub fn run(boot: &Path, command: &[OsString]) -> io::Result<u8> {
    let job = scratch_folder("job");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("listen for the guest");
    let port = listener.local_addr().expect("the listener is bound").port();
    thread::spawn(move || server::serve(&listener));
    fs::write(job.join("arguments"), arguments_of_env(port, command)).expect("write a file");

    let (console, status) = (job.join("console"), job.join("status"));
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-accel", "tcg", "-cpu", "max"])
        .args(["-smp", CORES, "-m", MEMORY])
        .args(["-kernel".into(), boot.join("vmlinuz"), "-initrd".into(), boot.join("initrd")])
        .args(["-append", &format!("{KERNEL_OPTIONS} job={}", job.display())])
        .args(["-serial", &format!("file:{}", console.display())])
        .args(["-serial", "stdio"])
        .args(["-serial", &format!("file:{}", status.display())])
        .args(["-netdev", &format!("user,id=link,ipv6=off,net={EMULATOR}/24,host={EMULATOR}")])
        .args(["-device", "virtio-net-pci,netdev=link,romfile="])
        .args(["-virtfs", "local,path=/,mount_tag=files,security_model=none,readonly=on,multidevs=remap"]);
    let ending = qemu
        .stdin(Stdio::null())
        .status()
        .map_err(|error| io::Error::other(format!("cannot start QEMU: {error}")))?;

    let read = |file| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
    let console = read(&console);
    let lines: Vec<_> = console.lines().collect();
    let excerpt = |start: usize| lines[start..lines.len().min(start + CONSOLE_LINES)].join("\n");
    if let Some(fault) = lines.iter().position(|line| KERNEL_FAULTS.iter().any(|word| line.contains(word))) {
        return Err(io::Error::other(format!(
            "the guest's kernel failed:\n{}",
            excerpt(fault.saturating_sub(CONSOLE_LINES / 4))
        )));
    }
    read(&status).trim().parse().map_err(|_| {
        let tail = excerpt(lines.len().saturating_sub(CONSOLE_LINES));
        io::Error::other(format!(
            "QEMU ended ({ending}) before the guest's program did; its console ends:\n{tail}"
        ))
    })
}

/// The arguments with which the guest runs `env`, each terminated by a zero byte.
fn arguments_of_env(port: u16, command: &[OsString]) -> Vec<u8> {
    let folder = env::current_dir().expect("find the working folder");
    let mut words: Vec<OsString> = vec![
        "--ignore-environment".into(),
        "--chdir".into(),
        folder.into(),
        format!("{PORT_VARIABLE}={port}").into(),
    ];
    for (name, value) in env::vars_os() {
        if INHERITED.iter().any(|start| name.as_bytes().starts_with(start.as_bytes())) {
            words.push(OsString::from_iter([name, "=".into(), value]));
        }
    }
    words.iter().chain(command).flat_map(|word| [word.as_bytes(), b"\0"].concat()).collect()
}
