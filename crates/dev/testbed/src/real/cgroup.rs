//! The cgroups that confine one node. Unlike namespaces and mounts, the kernel does not remove them when a test ends.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{io, thread};

pub(super) const MOUNTS: &str = "/sys/fs/cgroup";
const PREFIX: &str = "nodegate-testbed-";
/// The child that holds the node's own programs, since cgroup v2 allows processes only in leaves.
const SYSTEM: &str = "system";
const NEEDED_CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// One line of `/proc/self/cgroup`.
#[derive(Debug)]
pub(super) struct Hierarchy {
    /// The controllers, in the form of mount options. Empty for cgroup v2.
    pub(super) controllers: String,
    pub(super) mount_point: PathBuf,
    /// Where the nodes' groups are made.
    parent: PathBuf,
}

/// A new group in every hierarchy. Dropping it removes the groups and their descendants.
#[derive(Debug)]
pub struct Cgroup(Vec<Group>);

#[derive(Debug)]
struct Group {
    hierarchy: Hierarchy,
    folder: PathBuf,
    /// While this is locked, [`remove_abandoned`] leaves the group alone.
    _lock: File,
}

impl Cgroup {
    /// Creates the groups, after removing any that a killed test has left.
    #[expect(clippy::new_without_default, reason = "it creates folders")]
    pub fn new() -> Self {
        remove_abandoned();
        let name = PREFIX.to_owned()
            + fs::read_to_string("/proc/sys/kernel/random/uuid").expect("read /proc").trim();
        let mut cgroup = Self(Vec::new());
        for hierarchy in hierarchies() {
            let folder = hierarchy.parent.join(&name);
            let lock = create_locked(&hierarchy.parent, &folder).unwrap_or_else(|error| {
                panic!("real nodes need a writable {MOUNTS}, and {} failed: {error}", folder.display())
            });
            cgroup.0.push(Group { hierarchy, folder, _lock: lock });
        }
        for (_, folder) in cgroup.groups() {
            // A node is several programs. With the default weight it would get the share of one.
            for (file, weight) in [("cpu.shares", "4096"), ("cpu.weight", "400")] {
                if folder.join(file).exists() {
                    fs::write(folder.join(file), weight).expect("weigh a node's group");
                }
            }
            create(&folder.join(SYSTEM)).expect("create a group");
        }
        let has = |file: &str| cgroup.groups().any(|(_, folder)| folder.join(file).exists());
        assert!(
            has("pids.max") && (has("cpu.shares") || has("cpu.weight")) && has("memory.stat"),
            "a kubelet needs the cgroup controllers {NEEDED_CONTROLLERS:?}, and no group above this process \
             delegates them; list them in {MOUNTS}/cgroup.subtree_control"
        );
        cgroup
    }

    /// The group's folder in each hierarchy.
    pub fn folders(&self) -> Vec<PathBuf> {
        self.0.iter().map(|group| group.folder.clone()).collect()
    }

    /// Releases the locks but leaves the groups, as happens when a test is killed.
    pub fn abandon(mut self) {
        self.0.clear();
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = (&Hierarchy, &Path)> {
        self.0.iter().map(|group| (&group.hierarchy, group.folder.as_path()))
    }

    /// A command that runs its arguments in the group itself, where a cgroup namespace is to have its root.
    pub(super) fn at_root(&self) -> Command {
        self.joining("")
    }

    /// A command that runs its arguments in the child group `system`.
    pub(super) fn in_system(&self) -> Command {
        self.joining(SYSTEM)
    }

    /// The processes that were started through [`at_root`](Self::at_root).
    pub(super) fn processes_at_root(&self) -> Vec<u32> {
        let list = fs::read_to_string(self.0[0].folder.join("cgroup.procs")).expect("list a group");
        list.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Moves every process from the group itself to its child `system`, so that the kubelet can enable controllers
    /// for pods.
    pub(super) fn vacate_root(&self) {
        for pid in self.processes_at_root() {
            for (_, folder) in self.groups() {
                fs::write(folder.join(SYSTEM).join("cgroup.procs"), pid.to_string()).expect("move a process");
            }
        }
    }

    fn joining(&self, child: &str) -> Command {
        let script = r#"while [ "$1" != -- ]; do echo $$ >"$1" || exit; shift; done; shift; exec "$@""#;
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]);
        command.args(self.groups().map(|(_, folder)| folder.join(child).join("cgroup.procs"))).arg("--");
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let start = Instant::now();
        for (_, folder) in self.groups() {
            // Killed processes take a moment to leave.
            while let Err(error) = remove(folder) {
                if start.elapsed() > REMOVAL_TIMEOUT {
                    eprintln!("cannot remove {}; the next run will: {error}", folder.display());
                    break;
                }
                thread::sleep(Duration::from_millis(20));
            }
        }
    }
}

/// Removes the groups of tests that ended without dropping them. The kernel refuses to remove a group
/// that still has a process.
pub fn remove_abandoned() {
    for Hierarchy { parent, .. } in hierarchies() {
        let Ok(_no_creation) = lock(&parent) else { continue };
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            let is_from_test_bed = entry.file_name().to_string_lossy().starts_with(PREFIX);
            if is_from_test_bed && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
                let _ = remove(&entry.path());
            }
        }
    }
}

fn hierarchies() -> Vec<Hierarchy> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let only_version_2 = Path::new(MOUNTS).join("cgroup.controllers").exists();
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount_point = match controllers {
            "" if only_version_2 => PathBuf::from(MOUNTS),
            "" => Path::new(MOUNTS).join("unified"),
            _ => Path::new(MOUNTS).join(controllers.trim_start_matches("name=")),
        };
        let own = mount_point.join(path.trim_start_matches('/'));
        let parent = if only_version_2 { nearest_with_controllers(&own).unwrap_or(own) } else { own };
        parent.exists().then(|| Hierarchy { controllers: controllers.to_owned(), mount_point, parent })
    };
    memberships.lines().filter_map(parse).collect()
}

/// In cgroup v2 a group that holds processes, as the test's own does, cannot enable controllers for a child.
fn nearest_with_controllers(own: &Path) -> Option<PathBuf> {
    let delegates = |group: &&Path| {
        let enabled = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
        NEEDED_CONTROLLERS.iter().all(|needed| enabled.split_whitespace().any(|name| name == *needed))
    };
    own.ancestors().find(delegates).map(Path::to_owned)
}

fn lock(folder: &Path) -> io::Result<File> {
    let file = File::open(folder)?;
    file.lock().map(|()| file)
}

fn create_locked(parent: &Path, folder: &Path) -> io::Result<File> {
    let _no_removal = lock(parent)?;
    create(folder)?;
    lock(folder)
}

fn create(folder: &Path) -> io::Result<()> {
    fs::create_dir(folder)?;
    // A new cpuset of cgroup v1 has no CPUs and no memory, and accepts no process.
    if folder.join("cpuset.effective_cpus").exists() {
        for file in ["cpuset.cpus", "cpuset.mems"] {
            fs::write(folder.join(file), fs::read(folder.with_file_name(file))?)?;
        }
    }
    Ok(())
}

fn remove(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove(&entry.path())?;
        }
    }
    fs::remove_dir(folder)
}
