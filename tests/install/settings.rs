//! Changing one setting, and what becomes of settings through an upgrade and `uninstall`.

use serde_json::json;
use testbed::eventually_eq;

use crate::kubelets::text;
use crate::world::{CONFIG_MAPS, DAEMON_SETS, KUBE_PROXY, V1, V2, World, with_world};

fn with_nodegate(test: impl FnOnce(&World<'_>) + Send) {
    with_world(2, |world| {
        world.change("install").expect(2, &["name its image with --image"]);
        world.install(V1, &[]).expect(0, &["traffic was not checked: --no-check was given"]);
        world.take_histories();
        test(world);
    });
}

#[test]
fn each_revision_has_its_own_config_map_and_the_last_few_are_kept() {
    with_nodegate(|world| {
        for minimum in 1..=7 {
            world.change(&format!("install --set conntrack.min={minimum}")).expect(0, &["stay on", "2/2"]);
        }
        assert!(world.config().contains("min: 7\n"));
        assert_eq!(world.take_histories(), [[V1; 7]; 2]);
        // The controller trims its history a moment after the last pod of a revision is gone.
        let maps = world.config_maps();
        assert!((6..=7).contains(&maps.len()) && maps.iter().all(|it| it["immutable"] == true), "{maps:?}");

        world.run("kubectl -n kube-system rollout undo daemonset/nodegate-proxy").expect(0, &[]);
        assert!(world.config().contains("min: 6\n"));
        world.uninstall(&[]).expect(0, &[]);
        assert_eq!(world.config_maps().len(), 0);
    });
}

#[test]
fn a_change_that_would_do_nothing_or_harm_is_refused_before_any_restart() {
    with_nodegate(|world| {
        let addresses = json!([{"type": "InternalIP", "address": "203.0.113.77"}]);
        world.patch("/api/v1/nodes/n2/status", json!({"status": {"addresses": addresses}}));
        let before = world.snapshot();
        for (flags, phrase) in [
            ("-- --cluster-cidr=198.18.0.0/15", "set clusterCIDR in"),
            ("--set clusterCidr=198.18.0.0/15", "did you mean clusterCIDR?"),
            ("--set mode=fast", "mode"),
            (
                "--set nodePortAddresses=198.19.1.0/24",
                "holds no address of 1 node, so no NodePort would answer there: n2",
            ),
        ] {
            world.change(&format!("install {flags}")).expect(1, &[phrase]);
        }
        world.assert_unchanged(&before);
        assert_eq!(world.take_histories(), [[""; 0]; 2]);
    });
}

#[test]
fn an_upgrade_keeps_the_edited_pace_and_its_diff_hides_a_proxys_password() {
    with_nodegate(|world| {
        let spec =
            json!({"minReadySeconds": 0, "updateStrategy": {"rollingUpdate": {"maxUnavailable": "50%"}}});
        world.patch(&format!("{DAEMON_SETS}/nodegate-proxy"), json!({"spec": spec}));
        world.run("kubectl -n kube-system set env ds/nodegate-proxy HTTPS_PROXY=http://me:hunter2@proxy.invalid").expect(0, &[]);
        world.install(V2, &[]).expect(0, &[]);
        let spec = &world.proxy()["spec"];
        let pace =
            json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "50%", "maxSurge": 0}});
        assert_eq!((&spec["updateStrategy"], spec.get("minReadySeconds")), (&pace, None));

        world.uninstall(&["--keep-rules"]).expect(0, &[]);
        world
            .run("kubectl -n kube-system set env ds/kube-proxy https_proxy=me:hunter2@proxy.invalid")
            .expect(0, &[]);
        let plan = world.install(V1, &["--dry-run"]);
        plan.expect(0, &["(hidden)@proxy.invalid"]);
        assert!(!plan.raw.contains("hunter2"), "{}", plan.raw);
    });
}

#[test]
fn uninstall_gives_changed_settings_to_kube_proxy_and_saves_the_rest() {
    with_nodegate(|world| {
        world.change("install --set iptables.masqueradeAll=true -- -v=3 --no-api-discovery").expect(0, &[]);
        let shown = [
            "iptables.masqueradeAll: true; -v=3",
            "kept in ConfigMap kube-system/nodegate-proxy-settings: --no-api-discovery",
        ];
        world.uninstall(&[]).expect(0, &shown);

        let kube_proxy = world.get(&format!("{DAEMON_SETS}/kube-proxy"))["spec"]["template"].take();
        let config = world.config_of(&kube_proxy);
        assert!(
            config.contains("masqueradeAll: true") && config.contains("/var/lib/kube-proxy/kubeconfig.conf"),
            "{config}"
        );
        assert_eq!(kube_proxy["spec"]["containers"][0]["args"], json!(["-v=3"]));
        let saved = world.get(&format!("{CONFIG_MAPS}/nodegate-proxy-settings"));
        assert_eq!(text(&saved["data"]["flags"]), "-v=3\n--no-api-discovery\n");
    });
}

#[test]
fn a_failed_pull_is_waited_for() {
    with_nodegate(|world| {
        world.machine("n2", |machine| machine.failing_pulls = 40);
        world.install(V2, &[]).expect(0, &["cannot pull the image", "proxy: done."]);
    });
}

#[test]
fn a_full_node_stops_a_takeover_but_not_an_upgrade_and_is_cleaned_later() {
    with_world(2, |world| {
        let set_full = |is_full| world.machine("n2", |machine| machine.is_full = is_full);
        set_full(true);
        world.install(V1, &[]).expect(1, &["n2: there is no room for another pod", "Nothing was changed."]);
        set_full(false);
        world.install(V1, &[]).expect(0, &[]);
        set_full(true);
        world.install(V2, &[]).expect(0, &["n2 is not checked"]);

        world.uninstall(&[]).expect(0, &["n2: kube-proxy runs, and nodegate's rules are kept"]);
        set_full(false);
        world.uninstall(&[]).expect(0, &["It looks at 1 node: n2.", "n2: nodegate's rules are gone"]);
    });
}

#[test]
fn the_rules_of_a_node_that_was_away_are_reported_and_removed_later() {
    with_nodegate(|world| {
        world.set_reachable("n2", false);
        world.uninstall(&[]).expect(0, &["run `nodegate uninstall` again once they are back"]);
        assert!(world.finds("left-behind"));
        world.uninstall(&[]).expect(1, &["1 node may still have nodegate's rules: n2"]);

        world.set_reachable("n2", true);
        world.await_daemons(&[KUBE_PROXY; 2]);
        world.take_histories();
        world.uninstall(&[]).expect(0, &["n2: nodegate's rules are gone"]);
        assert_eq!(world.take_histories(), [&[][..], &["check", "hand-back", "check"]]);
        eventually_eq("doctor has no more to say of them", false, || world.finds("left-behind"));
        world.uninstall(&[]).expect(0, &["pass --image", "Nothing to do."]);
    });
}
