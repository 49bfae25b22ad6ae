//! The boot guard: a systemd unit that adds the routing rules at each boot, before any pod can start.
//!
//! The unit runs only `ip`, so that no file which the agent can write is ever run as root. No unit requires it and it
//! is ordered after none, so it can neither fail another unit nor be part of a dependency cycle.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use iam_config::{BootReport, HOST_ETC, Redirect, Settings};
use netfilter::Family;
use netfilter::route::{Routing, Rule};

use super::{kernel, policy_routing};
use crate::Error;

const UNIT: &str = "nodegate-iam-guard.service";
/// The folder that enables the unit. Every ordinary service, such as the kubelet, starts after this target.
const WANTS: &str = "sysinit.target.wants";
/// systemd listens on this socket when it is PID 1. A host-network pod sees the name in `/proc/net/unix`.
const SYSTEMD_SOCKET: &str = " /run/systemd/private";
const TMPFS_MAGIC: u64 = 0x0102_1994;

/// `--guard-boot`: adds the routing rules, and installs the unit. With `--boot-report`, an error is written to that
/// file instead of being returned, so that a failed init container cannot keep the agent from starting.
pub fn guard_boot(settings: &Settings) -> Result<(), Error> {
    let result = guard(&settings.redirect);
    if result.is_ok() {
        tracing::info!("{UNIT} will keep pods from the metadata service after a reboot");
    }
    let Some(path) = &settings.boot_report else { return result };
    let report = BootReport { version: 1, open: result.err().map(|error| error.to_string()) };
    if let Some(cause) = &report.open {
        tracing::warn!("After a reboot, pods that start before the agent will get the node's role: {cause}");
    }
    if let Err(error) = std::fs::write(path, serde_json::json!(report).to_string()) {
        tracing::warn!("Cannot write {}: {error}", path.display());
    }
    Ok(())
}

fn guard(redirect: &Redirect) -> Result<(), Error> {
    let mut routing = Routing::open()?;
    // A unit that is older than this boot should have added the routing rules by now.
    let should_have_run =
        unit_folder().join(UNIT).metadata().is_ok_and(|it| it.mtime() < kernel::boot_time());
    let has_failed = should_have_run && policy_routing::prohibited_addresses(&mut routing)?.is_empty();
    let reconciled = policy_routing::reconcile(&mut routing, redirect);
    install_unit(&unit(redirect, &policy_routing::link_names(&mut routing, redirect)?))?;
    reconciled?;
    if has_failed { Err(Error::UnitFailed(UNIT)) } else { Ok(()) }
}

/// `--print-user-data`: a script that does what `--guard-boot` does, for a node's first boot. It never fails.
pub fn user_data(settings: &Settings) -> String {
    let (folder, unit) = ("/etc/systemd/system", unit(&settings.redirect, &[]));
    let now: String =
        commands(&settings.redirect, &[]).iter().map(|line| format!("{line} || true\n")).collect();
    format!(
        "#!/bin/sh
# Keeps pods from the metadata service until nodegate iam serves them. Run it before the kubelet starts.
{now}mkdir -p {folder}/{WANTS} || true
cat >{folder}/{UNIT} <<'UNIT' || true
{unit}UNIT
ln -sf ../{UNIT} {folder}/{WANTS}/{UNIT} || true
"
    )
}

pub fn remove_unit() -> Result<(), Error> {
    for path in [unit_folder().join(WANTS).join(UNIT), unit_folder().join(UNIT)] {
        // Check first, because on a read-only file system even removing a missing file fails with EROFS.
        if path.symlink_metadata().is_ok() {
            std::fs::remove_file(&path).map_err(|error| Error::RemoveUnit(path.clone(), error))?;
            tracing::info!("Removed {}", path.display());
        }
    }
    Ok(())
}

/// One shell command line for each IP family. The commands are joined by `&&`, so the prohibit rule is added only after
/// the rules that exempt the node itself.
fn commands(redirect: &Redirect, links: &[String]) -> Vec<String> {
    // Any other interface name would need quoting for both systemd and the shell, so the agent exempts it later.
    let is_plain =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let rules = policy_routing::rules(redirect, links);
    let line = |family| {
        let is_wanted =
            |it: &&Rule| Family::of(it.destination) == family && it.input.as_deref().is_none_or(is_plain);
        Vec::from_iter(rules.iter().filter(is_wanted).map(policy_routing::command)).join(" && ")
    };
    Family::ALL.into_iter().map(line).filter(|line| !line.is_empty()).collect()
}

fn unit(redirect: &Redirect, links: &[String]) -> String {
    let starts: String =
        commands(redirect, links).iter().map(|line| format!("ExecStart=-/bin/sh -c \"{line}\"\n")).collect();
    format!(
        "# Written by nodegate iam, format 1. `nodegate iam --cleanup` removes it.
[Unit]
Description=Keep pods from the metadata service until nodegate iam serves them
DefaultDependencies=no
Before=sysinit.target

[Service]
Type=oneshot
RemainAfterExit=yes
TimeoutSec=10
{starts}"
    )
}

fn unit_folder() -> PathBuf {
    Path::new(if Path::new(HOST_ETC).is_dir() { HOST_ETC } else { "/etc" }).join("systemd/system")
}

fn install_unit(text: &str) -> Result<(), Error> {
    let (folder, sockets) = (unit_folder(), std::fs::read("/proc/self/net/unix").unwrap_or_default());
    if !String::from_utf8_lossy(&sockets).lines().any(|line| line.ends_with(SYSTEMD_SOCKET)) {
        return Err(Error::NoSystemd);
    }
    if rustix::fs::statfs(&folder).map_err(|it| Error::WriteUnit(it.into()))?.f_type as u64 == TMPFS_MAGIC {
        return Err(Error::VolatileEtc);
    }
    // An unchanged unit keeps its modification time, which `guard` compares with the boot time.
    let path = folder.join(UNIT);
    if !std::fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
        atomic_file::replace(&path, text.as_bytes(), 0o644).map_err(Error::WriteUnit)?;
    }
    std::fs::create_dir_all(folder.join(WANTS)).map_err(Error::WriteUnit)?;
    match std::os::unix::fs::symlink(Path::new("..").join(UNIT), folder.join(WANTS).join(UNIT)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(Error::WriteUnit(error)),
        _ => Ok(()),
    }
}
