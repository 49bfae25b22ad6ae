//! What a node sees of the file system, and what keeps its kubelet away from the machine's settings.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::fs::{PROC_SUPER_MAGIC, StatVfsMountFlags, statfs, statvfs};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, mount_remount, unmount,
};

use super::cgroup::{Cgroup, MOUNTS};
use crate::seal::SCRATCH;

/// The machine-wide sysctls that a kubelet requires, with the required values. A file with that value is mounted over
/// each, so that the machine's own value need not change.
pub(super) const MASKED_SYSCTLS: [(&str, &str); 6] = [
    ("/proc/sys/kernel/keys/root_maxbytes", "25000000"),
    ("/proc/sys/kernel/keys/root_maxkeys", "1000000"),
    ("/proc/sys/kernel/panic", "10"),
    ("/proc/sys/kernel/panic_on_oops", "1"),
    ("/proc/sys/vm/overcommit_memory", "1"),
    ("/proc/sys/vm/panic_on_oom", "0"),
];

/// Mounts a node's file systems. Call it on a thread that has entered the node's namespaces.
pub(super) fn set_up(cgroup: &Cgroup) -> io::Result<()> {
    private_folders()?;
    own_sys(cgroup)?;
    mask_machine_sysctls()?;
    // So that no hostPath volume creates a folder on the machine.
    make_read_only("/")?;
    // The kubelet needs shared mounts. All were private, so these peer groups are new.
    Ok(mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

/// Panics unless the node whose file system is at `root` cannot change the machine. This inspects the node from
/// outside, and writes nothing.
pub(super) fn assert_confined(root: &Path, cgroup: &Cgroup) {
    let inside = |path: &Path| root.join(path.strip_prefix("/").expect("the path is absolute"));
    for (setting, value) in MASKED_SYSCTLS {
        let mask = inside(Path::new(setting));
        assert_ne!(
            statfs(&mask).expect("examine a mask").f_type,
            PROC_SUPER_MAGIC,
            "{setting} is not masked"
        );
        assert_eq!(fs::read_to_string(&mask).expect("read a mask"), value, "{setting}");
    }
    let others = ["/", "/sys", "/sys/module"].map(PathBuf::from);
    for folder in machine_wide_sysctls().expect("list /proc/sys").iter().chain(&others) {
        let flags = statvfs(inside(folder)).expect("examine a mount").f_flag;
        assert!(flags.contains(StatVfsMountFlags::RDONLY), "a node can write to {}", folder.display());
    }
    let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).expect("examine a group");
    for (hierarchy, own) in cgroup.groups() {
        let seen = inside(&hierarchy.mount_point);
        assert_eq!(identity(&seen), identity(own), "a node sees groups above {}", own.display());
    }
}

fn private_folders() -> io::Result<()> {
    // The working directory still refers to the scratch folder after a tmpfs is mounted over /run.
    env::set_current_dir(SCRATCH)?;
    for folder in ["/run", "/var/lib", "/var/log"] {
        in_memory(folder)?;
    }
    fs::create_dir(SCRATCH)?;
    mount_bind(".", SCRATCH)?;

    overlay(Path::new("/etc"), "etc")?;
    // kubeadm's DaemonSet mounts /lib/modules, which the runtime creates if it is missing.
    overlay(&fs::canonicalize("/lib")?, "lib")?;
    for (file, content) in [("/etc/resolv.conf", ""), ("/etc/hosts", "127.0.0.1 localhost\n")] {
        let _ = fs::remove_file(file);
        fs::write(file, content)?;
    }
    // Hides the machine's own files, in case it is a Kubernetes node itself.
    for folder in ["/etc/kubernetes", "/etc/containerd"] {
        fs::create_dir_all(folder)?;
        in_memory(folder)?;
    }
    Ok(())
}

/// Mounts a `/sys` that shows the node's own network interfaces and cgroups.
fn own_sys(cgroup: &Cgroup) -> io::Result<()> {
    unmount("/sys", UnmountFlags::DETACH)?;
    mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, None)?;
    if cgroup.groups().all(|(hierarchy, _)| hierarchy.mount_point != Path::new(MOUNTS)) {
        in_memory(MOUNTS)?;
    }
    for (hierarchy, _) in cgroup.groups() {
        fs::create_dir_all(&hierarchy.mount_point)?;
        let (kind, options) = match hierarchy.controllers.as_str() {
            "" => ("cgroup2", String::new()),
            name if name.starts_with("name=") => ("cgroup", format!("none,{name}")),
            controllers => ("cgroup", controllers.to_owned()),
        };
        mount(kind, &hierarchy.mount_point, kind, MountFlags::empty(), &*CString::new(options)?)?;
    }
    Ok(())
}

fn mask_machine_sysctls() -> io::Result<()> {
    for folder in machine_wide_sysctls()? {
        mount_bind(&folder, &folder)?;
        make_read_only(&folder)?;
    }
    fs::create_dir("/run/masks")?;
    for (number, (setting, value)) in MASKED_SYSCTLS.into_iter().enumerate() {
        let mask = format!("/run/masks/{number}");
        fs::write(&mask, value)?;
        mount_bind(&mask, setting)?;
    }
    Ok(mount_bind("/dev/null", "/dev/kmsg")?)
}

fn machine_wide_sysctls() -> io::Result<Vec<PathBuf>> {
    let folders =
        fs::read_dir("/proc/sys")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    Ok(folders.into_iter().filter(|folder| !folder.ends_with("net")).collect())
}

fn in_memory(folder: &str) -> io::Result<()> {
    Ok(mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"mode=755")?)
}

/// With `BIND` this changes one mount of this namespace, and not the file system behind it.
fn make_read_only(mount_point: impl AsRef<Path>) -> io::Result<()> {
    Ok(mount_remount(mount_point.as_ref(), MountFlags::BIND | MountFlags::RDONLY, "")?)
}

fn overlay(folder: &Path, name: &str) -> io::Result<()> {
    let [upper, work] = ["upper", "work"].map(|part| format!("/run/overlays/{name}/{part}"));
    fs::create_dir_all(&upper).and_then(|()| fs::create_dir_all(&work))?;
    let options = CString::new(format!("lowerdir={},upperdir={upper},workdir={work}", folder.display()))?;
    Ok(mount("overlay", folder, "overlay", MountFlags::empty(), &*options)?)
}
