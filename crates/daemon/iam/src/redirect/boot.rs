//! Has systemd set the lock at each boot, before any pod can start.
//!
//! The unit runs `ip` and nothing of ours, so that no file which the daemon can write is ever run as root. Nothing
//! requires it, and it comes after nothing: so it can neither fail another unit nor be part of a cycle.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use iam_config::BootReport;
use netfilter::Family;
use netfilter::route::{Routing, Rule};

use super::{Redirect, boot_time, lock};
use crate::{Error, HOST_ETC, Settings};

const UNIT: &str = "nodegate-iam-guard.service";
/// Every ordinary service starts after this target.
const WANTS: &str = "sysinit.target.wants";
/// systemd listens here when it is process 1. The name shows to whoever shares its network namespace.
const SYSTEMD_SOCKET: &str = " /run/systemd/private";
const TMPFS_MAGIC: u64 = 0x0102_1994;

/// `--guard-boot`: sets the lock, and installs the unit. With a file for the report, a failure is written there
/// instead of being returned, so that it cannot keep the daemon from starting.
pub fn guard_boot(settings: &Settings) -> Result<(), Error> {
    let outcome = guard(&settings.redirect);
    if outcome.is_ok() {
        tracing::info!("{UNIT} will keep pods from the metadata service after a reboot");
    }
    let Some(path) = &settings.boot_report else { return outcome };
    let report = BootReport { version: 1, open: outcome.err().map(|error| error.to_string()) };
    if let Some(cause) = &report.open {
        tracing::warn!("After a reboot, pods that start before the agent will get the node's role: {cause}");
    }
    if let Err(error) =
        serde_json::to_vec(&report).map_err(Into::into).and_then(|text| std::fs::write(path, text))
    {
        tracing::warn!("Cannot write {}: {error}", path.display());
    }
    Ok(())
}

fn guard(redirect: &Redirect) -> Result<(), Error> {
    let mut routing = Routing::open()?;
    let written_at = std::fs::metadata(unit_folder().join(UNIT)).map(|file| file.mtime());
    let has_failed =
        written_at.is_ok_and(|time| time < boot_time()) && lock::addresses(&mut routing)?.is_empty();
    let locked = lock::reconcile(&mut routing, redirect);
    install_unit(&unit(redirect, &lock::link_names(&mut routing, redirect)?))?;
    locked?;
    if has_failed {
        return Err(Error::Boot(format!(
            "{UNIT} set no lock at this boot; see `journalctl -u {UNIT}` on the node"
        )));
    }
    Ok(())
}

/// `--print-user-data`: a script that does the same on a node's first boot. It always succeeds.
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
        // A read-only folder refuses even the removal of what it does not hold.
        if path.symlink_metadata().is_ok() {
            std::fs::remove_file(&path)
                .map_err(|error| Error::Boot(format!("cannot remove {}: {error}", path.display())))?;
            tracing::info!("Removed {}", path.display());
        }
    }
    Ok(())
}

/// One line for each IP family. Its chain stops before the prohibition unless the node has been let past that.
fn commands(redirect: &Redirect, links: &[String]) -> Vec<String> {
    // Any other name would need quoting for both systemd and the shell. Its interface waits for the daemon.
    let is_plain =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let rules = lock::rules(redirect, links);
    let line = |family| {
        let is_wanted =
            |it: &&Rule| Family::of(it.destination) == family && it.input.as_deref().is_none_or(is_plain);
        Vec::from_iter(rules.iter().filter(is_wanted).map(lock::command)).join(" && ")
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
        return Err(Error::Boot(
            "the node does not run systemd; have it run `nodegate iam --init-only` at each boot".to_owned(),
        ));
    }
    let failure =
        |error: io::Error| Error::Boot(format!("cannot write to the node's /etc/systemd/system: {error}"));
    if rustix::fs::statfs(&folder).map_err(|errno| failure(errno.into()))?.f_type as u64 == TMPFS_MAGIC {
        return Err(Error::Boot("the node keeps /etc in memory, and forgets it when it reboots".to_owned()));
    }
    let path = folder.join(UNIT);
    if !std::fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
        atomic_file::replace(&path, text.as_bytes(), 0o644).map_err(failure)?;
    }
    std::fs::create_dir_all(folder.join(WANTS)).map_err(failure)?;
    match std::os::unix::fs::symlink(Path::new("..").join(UNIT), folder.join(WANTS).join(UNIT)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(failure(error)),
        _ => Ok(()),
    }
}
