//! The unit and the script that guard a node before any pod starts.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use testbed::{Node, scratch_file};

use crate::fixture::{Fixture, assert_blocked, assert_contains, assert_lists};

tests! {
    guard_boot_blocks_pods_at_once_and_can_be_repeated,
    the_unit_runs_before_the_kubelet_and_cannot_hold_it_up,
    the_units_commands_guard_a_rebooted_node,
    a_unit_that_failed_at_this_boot_is_reported,
    cleanup_removes_the_unit,
    a_node_without_systemd_is_reported_and_the_pod_still_starts,
    user_data_guards_the_first_boot,
    the_agent_adopts_the_rules_that_user_data_added,
    user_data_succeeds_even_if_no_command_is_found,
    user_data_cannot_exempt_a_prefix,
}

const UNIT: &str = "nodegate-iam-guard.service";
/// The report of a successful `--guard-boot`.
const GUARDED: &str = r#"{"version":1,"open":null}"#;

fn fresh_node(fixture: &Fixture, suffix: &str) -> Node {
    fixture.cluster.add_node(&format!("{}-{suffix}", fixture.node.name()))
}

/// Runs a script on `node`, with the folder `units` mounted over `/etc/systemd/system`.
fn run_script(node: &Node, units: &Path, script: &str) -> String {
    let script = format!("mount --bind {} /etc/systemd/system || exit; {script}", units.display());
    node.exec("unshare", &["--mount", "sh", "-c", &script])
}

/// Makes the node look as if it ran systemd. The socket's name stays in `/proc/net/unix` while it is open, so the file
/// can be removed for the next test.
fn fake_systemd(node: &Node) -> UnixListener {
    static SOCKET_PATH: Mutex<&str> = Mutex::new("/run/systemd/private");
    let path = SOCKET_PATH.lock().expect("no earlier panic");
    fs::create_dir_all("/run/systemd").expect("create a folder in the seal");
    let listener = node.run(|| UnixListener::bind(*path)).expect("listen as systemd does");
    fs::remove_file(*path).expect("free the socket's path");
    listener
}

/// Runs `--guard-boot`, which must exit with 0, and returns its report.
fn guard_boot(fixture: &Fixture) -> String {
    let report = scratch_file("");
    let (status, log) = fixture.agent.run(&["--guard-boot", &format!("--boot-report={}", report.display())]);
    assert!(status.success(), "{log}");
    fs::read_to_string(&report).expect("read the report")
}

/// Installs the unit, with exemptions by name, by prefix, and by a name that would need quoting.
fn install_unit(fixture: &mut Fixture) -> UnixListener {
    let systemd = fake_systemd(&fixture.node);
    fixture.agent.unset("iptables").unset("host-ip").set("host-interface", "!docker0,!a;b,!br-+");
    fixture.node.namespace().add_bridge("br-1f").expect("add a bridge");
    assert_eq!(guard_boot(fixture), GUARDED);
    systemd
}

fn guard_boot_blocks_pods_at_once_and_can_be_repeated(fixture: &mut Fixture) {
    let (pod, _systemd) = (fixture.pod("app"), install_unit(fixture));
    assert_eq!(guard_boot(fixture), GUARDED);
    assert_blocked(fixture.aws, &pod);
}

fn the_unit_runs_before_the_kubelet_and_cannot_hold_it_up(fixture: &mut Fixture) {
    let _systemd = install_unit(fixture);
    // systemd itself works out what a boot would start, and in what order.
    let units = fixture.agent.units().to_owned();
    fs::write(units.join("kubelet.service"), "[Service]\nExecStart=/bin/true\n").expect("write a unit");
    assert_eq!(run_script(&fixture.node, &units, &format!("systemd-analyze verify {UNIT} 2>&1")), "");
    let plan =
        "setpriv --reuid=65534 /lib/systemd/systemd --test --system --no-pager --unit=kubelet.service 2>&1";
    let plan = run_script(&fixture.node, &units, plan);
    assert_contains(&plan, &format!("Action: {UNIT} -> start"));
    let relations = |unit: &str| {
        let section =
            plan.split("-> Unit ").find(|it| it.starts_with(&format!("{unit}:"))).expect("it is loaded");
        Vec::from_iter(section.lines().filter_map(|line| Some(line.trim().split_once(" (")?.0)))
    };
    let of_unit = relations(UNIT);
    assert!(
        of_unit.contains(&"Before: sysinit.target") && of_unit.contains(&"WantedBy: sysinit.target"),
        "{of_unit:?}"
    );
    assert!(
        !of_unit.iter().any(|it| it.starts_with("RequiredBy") || it.starts_with("BoundBy")),
        "{of_unit:?}"
    );
    assert!(relations("kubelet.service").contains(&"After: sysinit.target"));
}

fn the_units_commands_guard_a_rebooted_node(fixture: &mut Fixture) {
    let (_systemd, rebooted) = (install_unit(fixture), fresh_node(fixture, "rebooted"));
    let unit = fs::read_to_string(fixture.agent.units().join(UNIT)).expect("read the unit");
    assert_contains(&unit, "iif br-1f");
    for command in unit.lines().filter_map(|line| line.strip_prefix("ExecStart=-")) {
        rebooted.exec("sh", &["-c", command]);
    }
    assert_blocked(fixture.aws, &rebooted.add_pod("early"));
    assert_lists(&rebooted, "node");
}

fn a_unit_that_failed_at_this_boot_is_reported(fixture: &mut Fixture) {
    let (pod, _systemd) = (fixture.pod("app"), install_unit(fixture));
    // The agent infers the failure from a unit that is older than this boot, together with missing routing rules.
    let unit = fs::File::open(fixture.agent.units().join(UNIT)).expect("open the unit");
    unit.set_modified(UNIX_EPOCH).expect("backdate the unit");
    for family in ["-4", "-6"] {
        fixture.node.exec("ip", &[family, "rule", "delete", "priority", "6"]);
    }
    assert_contains(&fixture.agent.run(&["--guard-boot"]).1, "added no routing rules at this boot");
    assert_blocked(fixture.aws, &pod);
}

fn cleanup_removes_the_unit(fixture: &mut Fixture) {
    let _systemd = install_unit(fixture);
    let files =
        || run_script(&fixture.node, fixture.agent.units(), "find /etc/systemd/system -name 'nodegate*'");
    assert_contains(&files(), UNIT);
    assert!(fixture.agent.run(&["--cleanup"]).0.success());
    assert_eq!(files(), "");
}

fn a_node_without_systemd_is_reported_and_the_pod_still_starts(fixture: &mut Fixture) {
    assert_contains(&guard_boot(fixture), "does not run systemd");
    assert_eq!(fixture.agent.run(&["--guard-boot"]).0.code(), Some(1));
    assert!(!fixture.agent.units().join(UNIT).exists());
}

/// Saves the output of `--print-user-data`, and returns its path.
fn user_data(fixture: &Fixture) -> String {
    scratch_file(&fixture.agent.run(&["--print-user-data"]).1).display().to_string()
}

fn user_data_guards_the_first_boot(fixture: &mut Fixture) {
    let (pod, script, units) = (fixture.pod("app"), user_data(fixture), fixture.agent.units().to_owned());
    for _ in 0..2 {
        run_script(&fixture.node, &units, &format!("sh -e {script}"));
    }
    assert_blocked(fixture.aws, &pod);
    assert_lists(&fixture.node, "node");
    let enabled = fs::read_to_string(units.join("sysinit.target.wants").join(UNIT)).expect("it is enabled");
    assert_contains(&enabled, "ExecStart=-/bin/sh -c \"ip -4 rule add");
}

fn the_agent_adopts_the_rules_that_user_data_added(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    run_script(&fixture.node, fixture.agent.units(), &format!("sh -e {}", user_data(fixture)));
    let rules = fixture.node.exec("ip", &["rule"]);
    assert_contains(&rules, "prohibit");
    fixture.agent.start();
    assert_eq!(fixture.node.exec("ip", &["rule"]), rules);
    assert_lists(&pod, "app");
}

fn user_data_succeeds_even_if_no_command_is_found(fixture: &mut Fixture) {
    run_script(
        &fixture.node,
        fixture.agent.units(),
        &format!("PATH=/nowhere /bin/sh -e {}", user_data(fixture)),
    );
    assert_lists(&fixture.node, "node");
}

fn user_data_cannot_exempt_a_prefix(fixture: &mut Fixture) {
    let (status, message) = fixture.agent.run(&["--print-user-data", "--host-interface=!docker+"]);
    assert!(!status.success() && message.contains("by its whole name"), "{message}");
}
