//! The unit and the script that guard a node before any pod starts.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::json;
use testbed::{Node, scratch_file};

use crate::scene::{Scene, assert_holds, assert_lists};

tests! {
    the_unit_guards_the_next_boot_and_cannot_hold_up_the_kubelet,
    a_node_without_systemd_is_reported_and_the_pod_still_starts,
    user_data_guards_the_first_boot_and_never_fails,
}

const UNIT: &str = "nodegate-iam-guard.service";

fn fresh_node(scene: &Scene, suffix: &str) -> Node {
    scene.cluster.add_node(&format!("{}-{suffix}", scene.node.name()))
}

/// Runs a script on `node`, with `units` in place of the machine's own.
fn run_script(node: &Node, units: &Path, script: &str) -> String {
    let script = format!("mount --bind {} /etc/systemd/system || exit; {script}", units.display());
    node.exec("unshare", &["--mount", "sh", "-c", &script])
}

fn the_unit_guards_the_next_boot_and_cannot_hold_up_the_kubelet(scene: &mut Scene) {
    fs::create_dir_all("/run/systemd").expect("create a folder in the seal");
    let _systemd =
        scene.node.run(|| UnixListener::bind("/run/systemd/private")).expect("listen as systemd does");
    let (pod, report) = (scene.pod("app"), scratch_file(""));
    scene.agent.unset("iptables").unset("host-ip").set("host-interface", "!docker0,!a;b,!br-+");
    scene.node.namespace().add_bridge("br-1f").expect("add a bridge");
    for _ in 0..2 {
        assert!(
            scene.agent.run(&["--guard-boot", &format!("--boot-report={}", report.display())]).0.success()
        );
        assert_eq!(
            fs::read_to_string(&report).expect("read the report"),
            json!({"version": 1, "open": null}).to_string()
        );
    }
    assert_lists(&pod, None);

    // systemd itself works out what a boot would start, and in what order.
    let units = scene.agent.units().to_owned();
    fs::write(units.join("kubelet.service"), "[Service]\nExecStart=/bin/true\n").expect("write a unit");
    assert_eq!(run_script(&scene.node, &units, &format!("systemd-analyze verify {UNIT} 2>&1")), "");
    let plan =
        "setpriv --reuid=65534 /lib/systemd/systemd --test --system --no-pager --unit=kubelet.service 2>&1";
    let plan = run_script(&scene.node, &units, plan);
    assert_holds(&plan, &format!("Action: {UNIT} -> start"));
    let relations = |unit: &str| {
        let section =
            plan.split("-> Unit ").find(|it| it.starts_with(&format!("{unit}:"))).expect("it is loaded");
        Vec::from_iter(section.lines().filter_map(|line| Some(line.trim().split_once(" (")?.0)))
    };
    let ours = relations(UNIT);
    assert!(
        ours.contains(&"Before: sysinit.target") && ours.contains(&"WantedBy: sysinit.target"),
        "{ours:?}"
    );
    assert!(!ours.iter().any(|it| it.starts_with("RequiredBy") || it.starts_with("BoundBy")), "{ours:?}");
    assert!(relations("kubelet.service").contains(&"After: sysinit.target"));

    let (rebooted, unit) =
        (fresh_node(scene, "rebooted"), fs::read_to_string(units.join(UNIT)).expect("read it"));
    assert_holds(&unit, "iif br-1f");
    for command in unit.lines().filter_map(|line| line.strip_prefix("ExecStart=-")) {
        rebooted.exec("sh", &["-c", command]);
    }
    assert_lists(&rebooted.add_pod("early"), None);
    assert_lists(&rebooted, Some("node"));

    // A unit that is older than this boot, and no lock: its commands failed.
    fs::File::open(units.join(UNIT)).and_then(|it| it.set_modified(UNIX_EPOCH)).expect("backdate the unit");
    for family in ["-4", "-6"] {
        scene.node.exec("ip", &[family, "rule", "delete", "priority", "6"]);
    }
    assert_holds(&scene.agent.run(&["--guard-boot"]).1, "set no lock at this boot");
    assert_lists(&pod, None);

    assert!(scene.agent.run(&["--cleanup"]).0.success());
    assert_eq!(run_script(&scene.node, &units, "find /etc/systemd/system -name 'nodegate*'"), "");
}

fn a_node_without_systemd_is_reported_and_the_pod_still_starts(scene: &mut Scene) {
    let report = scratch_file("");
    assert!(scene.agent.run(&["--guard-boot", &format!("--boot-report={}", report.display())]).0.success());
    assert_holds(&fs::read_to_string(&report).expect("read the report"), "does not run systemd");
    assert_eq!(scene.agent.run(&["--guard-boot"]).0.code(), Some(1));
    assert!(!scene.agent.units().join(UNIT).exists());
}

fn user_data_guards_the_first_boot_and_never_fails(scene: &mut Scene) {
    let (script, units) =
        (scratch_file(&scene.agent.run(&["--print-user-data"]).1), scene.agent.units().to_owned());
    let (status, refusal) = scene.agent.run(&["--print-user-data", "--host-interface=!docker+"]);
    assert!(!status.success() && refusal.contains("by its whole name"), "{refusal}");
    let (pod, broken) = (scene.pod("app"), fresh_node(scene, "broken"));
    run_script(&broken, &units, &format!("PATH=/nowhere /bin/sh -e {}", script.display()));
    assert_lists(&broken, Some("node"));

    for _ in 0..2 {
        run_script(&scene.node, &units, &format!("sh -e {}", script.display()));
    }
    assert_lists(&pod, None);
    assert_lists(&scene.node, Some("node"));
    let enabled = fs::read_to_string(units.join("sysinit.target.wants").join(UNIT)).expect("it is enabled");
    assert_holds(&enabled, "ExecStart=-/bin/sh -c \"ip -4 rule add");

    // The daemon takes those rules for its own.
    let rules = scene.node.exec("ip", &["rule"]);
    scene.agent.start();
    assert_eq!(scene.node.exec("ip", &["rule"]), rules);
    assert_lists(&pod, Some("app"));
}
