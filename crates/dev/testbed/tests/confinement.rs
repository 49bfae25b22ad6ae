//! Real nodes cannot change the machine, and leave nothing on it. These tests need real root.

use std::fs;
use std::panic::{self, AssertUnwindSafe};

use testbed::real::Sandbox;
use testbed::real::cgroup::{Cgroup, remove_abandoned};
use testbed::{Lan, eventually_eq, sealed};

#[test]
fn cgroups_in_use_are_not_removed() {
    let cgroup = Cgroup::new();
    remove_abandoned();
    assert!(!cgroup.folders().is_empty() && cgroup.folders().iter().all(|folder| folder.exists()));
}

#[test]
fn the_cgroups_of_a_killed_test_are_removed() {
    let cgroup = Cgroup::new();
    let folders = cgroup.folders();
    assert!(!folders.is_empty());
    cgroup.abandon();
    eventually_eq("the groups are gone", false, || {
        remove_abandoned();
        folders.iter().any(|folder| folder.exists())
    });
}

#[test]
fn nothing_starts_with_an_unmasked_sysctl_and_the_panic_leaves_no_cgroup_or_process() {
    sealed(|| {
        let mut sandbox = Sandbox::new(Lan::new().gateway());
        sandbox.start("sleep", &["infinity"]);
        let groups = sandbox.cgroup().folders();
        assert!(sandbox.command("umount").arg("/proc/sys/kernel/panic").status().unwrap().success());

        let failure = panic::catch_unwind(AssertUnwindSafe(move || {
            let mut sandbox = sandbox;
            sandbox.start("true", &[]);
        }));
        assert!(
            failure.unwrap_err().downcast_ref::<String>().unwrap().contains("kernel/panic is not masked")
        );
        assert!(!groups.is_empty() && groups.iter().all(|folder| !folder.exists()), "{groups:?}");
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let processes: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        assert_eq!(processes, [1]);
    });
}
