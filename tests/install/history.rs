//! Going back: `rollback`, half-done runs and staged upgrades, and what `status`, `doctor` and `explain` say of them.

use serde_json::{Value, json};
use testbed::{Object, Service, eventually_eq};

use crate::interruptions::kill_at_canary;
use crate::world::{CONFIG_MAPS, DAEMON_SETS, KUBE_PROXY, V1, V2, World, with_world};

const CHANGE: &str = "--set=conntrack.min=7";

fn is_changed(world: &World<'_>) -> bool {
    world.config().contains("min: 7\n")
}

fn status(world: &World<'_>) -> Value {
    world.run("nodegate status -o json").raw.parse().expect("it prints JSON")
}

#[test]
fn rollback_returns_to_the_previous_image_and_settings_and_can_itself_be_undone() {
    with_world(2, |world| {
        world.change("rollback").expect(1, &["nothing to go back to"]);
        world.install(V1, &[]).expect(0, &[]);
        world.change("rollback").expect(1, &["no earlier version is recorded"]);
        world.install(V2, &[CHANGE]).expect(0, &[]);
        // A run that fails, and one with nothing to do, leave the previous version as it is.
        world.machine("n1", |machine| machine.crashing_image = Some("registry.invalid/nodegate:3"));
        world.install("registry.invalid/nodegate:3", &["--set=conntrack.min=8"]).expect(1, &["rolled back"]);
        world.change("install").expect(0, &["Nothing to do."]);
        let history = world.get("/apis/apps/v1/controllerrevisions").to_string();
        assert!(
            !history.contains("nodegate:3"),
            "`kubectl rollout undo` would lead to the version that failed"
        );

        world.change("rollback").expect(0, &[&format!("go back to {V1}"), "2/2"]);
        assert_eq!((world.daemons(), is_changed(world)), (vec![V1.to_owned(); 2], false));
        world.change("rollback").expect(0, &[]);
        assert_eq!((world.daemons(), is_changed(world)), (vec![V2.to_owned(); 2], true));
    });
}

#[test]
fn a_killed_upgrade_is_reported_and_its_settings_do_not_spread() {
    with_world(2, |world| {
        world.install(V1, &[]).expect(0, &[]);
        let before = world.proxy()["spec"].take();
        for way_back in [format!("install --image={V1}"), "rollback".to_owned()] {
            kill_at_canary(world, world.install_command(V2, &[CHANGE]));
            world.await_daemons(&[V2, V1]);
            world.run("nodegate status").expect(1, &["stopped half-way", "`nodegate rollback` goes back"]);
            assert!(world.finds("unfinished-rollout"));

            world.take_histories();
            world.change(&way_back).expect(0, &["1/1"]);
            assert_eq!(world.proxy()["spec"], before, "after {way_back}");
            assert!(world.take_histories()[1].is_empty(), "the other node was disturbed");
            assert_eq!((world.config_maps().len(), world.finds("unfinished-rollout")), (1, false));
        }

        kill_at_canary(world, world.install_command(V2, &[CHANGE]));
        world.change("install").expect(0, &["carries on from where that stopped"]);
        assert_eq!((world.daemons(), is_changed(world)), (vec![V2.to_owned(); 2], true));
    });
}

#[test]
fn rollback_abandons_a_first_install_and_an_uninstall() {
    with_world(2, |world| {
        let stock = world.snapshot();
        kill_at_canary(world, world.install_command(V1, &[]));
        world
            .change("rollback")
            .expect(0, &["abandon the unfinished run, and go back to DaemonSet kube-system/kube-proxy"]);
        world.assert_unchanged(&stock);

        kill_at_canary(world, world.install_command(V1, &[CHANGE]));
        world.install(V1, &[]).expect(0, &["starts from the settings before it"]);
        assert!(!is_changed(world));

        kill_at_canary(world, world.uninstall_command(&[]));
        assert_eq!(status(world)["components"][0]["run"]["state"], "unfinished-uninstall");
        world.change("rollback").expect(0, &[]);
        world.await_daemons(&[V1; 2]);
        assert_eq!(world.items(DAEMON_SETS).len(), 1);
    });
}

#[test]
fn an_upgrade_goes_in_stages_and_is_rolled_back_whole() {
    with_world(3, |world| {
        let wave = |node: &str| {
            world.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"labels": {"wave": "1"}}}))
        };
        world.install(V1, &[]).expect(0, &[]);
        let before = world.proxy()["spec"].take();
        world.install(V2, &["--node-selector=wave=1"]).expect(1, &["no node has the labels"]);
        wave("n2");
        world.install(V2, &[CHANGE, "--node-selector=wave=1"]).expect(0, &["This is a stage", "1/1"]);
        assert_eq!(world.daemons(), [V1, V2, V1]);
        let proxy = status(world)["components"][0].take();
        let revisions = Vec::from_iter((0..3).map(|index| proxy["nodes"][index]["revision"].as_i64()));
        assert!(
            proxy["run"]["state"] == "staged-upgrade"
                && revisions[0] == revisions[2]
                && revisions[0] < revisions[1],
            "{proxy}"
        );
        world.change("install").expect(0, &["Nothing to do."]);
        wave("n1");
        world.change("install").expect(0, &["1/1"]);
        assert_eq!(world.daemons(), [V2, V2, V1]);
        world.change("rollback").expect(0, &["2/2"]);
        assert_eq!(world.proxy()["spec"], before);

        world.install(V2, &[CHANGE, "--node-selector=wave=1"]).expect(0, &[]);
        // Repeating a killed stage keeps the settings of the one before it.
        kill_at_canary(world, world.install_command(V2, &["--all-nodes"]));
        world.install(V2, &["--all-nodes"]).expect(0, &["proxy: done."]);
        assert_eq!((world.daemons(), is_changed(world)), (vec![V2.to_owned(); 3], true));
        let spec = world.proxy()["spec"].take();
        assert!(
            spec["updateStrategy"] == before["updateStrategy"] && !spec.to_string().contains("wave"),
            "{spec}"
        );
        world.change("rollback").expect(0, &[&format!("go back to {V1}")]);
    });
}

#[test]
fn a_failed_upgrade_of_plain_manifests_keeps_their_service_account() {
    with_world(2, |world| {
        world.cluster.api().delete(&world.get(&format!("{DAEMON_SETS}/kube-proxy")));
        world.await_daemons(&["", ""]);
        assert!(world.finds("no-proxy"));
        world.run("nodegate status").expect(1, &["nodegate is not installed"]);
        world.apply_manifests(&[]);
        world.await_daemons(&[V1; 2]);
        assert!(!world.finds("no-proxy"));

        let before = world.snapshot();
        world.machine("n1", |machine| machine.crashing_image = Some(V2));
        world.install(V2, &[]).expect(1, &["rolled back"]);
        let changed =
            ["kubeadm-config", "nodegate-proxy-install"].map(|name| format!("{CONFIG_MAPS}/{name}"));
        assert_eq!(world.changes_since(&before), changed);
    });
}

#[test]
fn a_proxy_that_is_down_is_no_green_for_explain_or_doctor() {
    with_world(2, |world| {
        world.cluster.api().create(Service::new("web").tcp("http", 80).in_namespace("default"));
        let is_down = |node: &str| {
            world.run(&format!("nodegate explain web --node {node} -o json")).raw.contains("proxy-down")
        };
        assert!(!is_down("n1"));
        world.machine("n1", |machine| machine.crashing_image = Some("kube-proxy:bad"));
        world.machine("n2", |machine| machine.crashing_image = Some("kube-proxy:bad"));
        world.run("kubectl -n kube-system set image ds/kube-proxy *=kube-proxy:bad").expect(0, &[]);
        eventually_eq("the update stalls at one node", 1, || {
            world.daemons().iter().filter(|it| *it == KUBE_PROXY).count()
        });
        assert_ne!(is_down("n1"), is_down("n2"));
        eventually_eq("doctor reports the stalled update", true, || world.finds("unfinished-rollout"));
    });
}

#[test]
fn uninstall_carries_back_no_settings_of_a_killed_upgrade_and_a_failed_one_takes_its_own_back() {
    with_world(2, |world| {
        let stock = world.snapshot();
        world.install(V1, &[]).expect(0, &[]);
        kill_at_canary(world, world.install_command(V1, &[CHANGE]));
        world.uninstall(&[]).expect(0, &[]);
        world.assert_unchanged(&stock);

        world.install(V1, &[CHANGE, "--", "-v=3"]).expect(0, &[]);
        world.machine("n1", |machine| machine.crashing_image = Some(KUBE_PROXY));
        world.uninstall(&[]).expect(1, &["rolled back"]);
        world.machine("n1", |machine| machine.crashing_image = None);
        world.uninstall(&["--original-settings"]).expect(0, &[]);
        assert_eq!(world.changes_since(&stock), [format!("{CONFIG_MAPS}/nodegate-proxy-settings")]);
    });
}

#[test]
fn rollback_takes_the_proxy_from_no_node() {
    with_world(2, |world| {
        world.cluster.api().delete(&world.get(&format!("{DAEMON_SETS}/kube-proxy")));
        world.await_daemons(&["", ""]);
        world.patch("/api/v1/nodes/n1", json!({"metadata": {"labels": {"pool": "a"}}}));
        world.install(V1, &["--node-selector=pool=a"]).expect(0, &[]);
        world.install(V1, &["--all-nodes"]).expect(0, &[]);
        world.change("rollback").expect(1, &["would leave 1 node with no nodegate-proxy at all: n2"]);
    });
}
