//! The real Helm: from kube-proxy to a release and back, and updates of a release.

use serde_json::{Value, json};
use testbed::{Object, eventually, eventually_eq};

use crate::world::{DAEMON_SETS, Ending, KUBE_PROXY, V1, V2, World, with_world};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/nodegate");

fn helm(world: &World<'_>, verb: &str, values: &str, flags: &str) -> Ending {
    world.run_with_input(&format!("helm {verb} nodegate-proxy {CHART} -n kube-system -f - {flags}"), values)
}

fn plain_values(world: &World<'_>) -> String {
    let config = json!({"conntrack": {"min": 1}});
    json!({"image": V1, "apiServers": [world.cluster.servers()[0].url()], "config": config, "minReadySeconds": 0}).to_string()
}

fn with_release(node_count: usize, test: impl FnOnce(&World<'_>) + Send) {
    with_world(node_count, |world| {
        world.cluster.api().delete(&world.get(&format!("{DAEMON_SETS}/kube-proxy")));
        helm(world, "install", &plain_values(world), "").expect(0, &[]);
        world.await_daemons(&vec![V1; node_count]);
        test(world);
    });
}

#[test]
fn install_and_to_helm_lead_from_kube_proxy_to_a_release_and_uninstall_leads_back() {
    with_world(2, |world| {
        let stock = world.snapshot();
        helm(world, "install", &plain_values(world), "--wait").expect(1, &["Run `nodegate install` first"]);
        world.run("nodegate to-helm").expect(1, &["nodegate-proxy is not installed;"]);
        world.install(V1, &["--", "-v=2"]).expect(0, &[]);
        world.take_histories();

        let fields =
            || yaml::documents::<Value>(world.config().as_bytes(), "config").expect("it is YAML").remove(0);
        let installed = fields();
        let (before, values) = (world.proxy(), world.run("nodegate to-helm --dry-run").raw);
        assert_eq!(world.proxy()["metadata"]["annotations"], before["metadata"]["annotations"]);
        world.run("nodegate to-helm").expect(0, &["helm install nodegate-proxy charts/nodegate"]);
        helm(world, "install", &values, "").expect(0, &[]);
        assert_eq!(fields(), installed);
        assert!(
            !values.contains("notClusterIP: true") && !values.contains("allowUncoveredNodes: true"),
            "{values}"
        );
        helm(world, "upgrade", "{}", "--reuse-values --set config.conntrack.min=7").expect(0, &[]);
        assert_eq!(fields(), installed.with(json!({"conntrack": {"min": 7}})), "the other fields stay");

        world.install(V2, &[]).expect(1, &["use `helm upgrade`"]);
        world.change("rollback").expect(1, &["`helm rollback`"]);
        helm(world, "upgrade", &values, &format!("--set image={V2} --set minReadySeconds=0")).expect(0, &[]);
        world.await_daemons(&[V2; 2]);

        world.uninstall(&["--original-settings"]).expect(0, &["helm uninstall"]);
        world.run("helm uninstall nodegate-proxy -n kube-system").expect(0, &[]);
        assert_eq!(
            world.changes_since(&stock),
            ["/api/v1/namespaces/kube-system/configmaps/nodegate-proxy-settings"]
        );
    });
}

/// That is what an earlier chart gave, and what a tool gives that renders the chart without the cluster.
#[test]
fn a_release_that_is_stuck_beside_kube_proxy_gets_the_nodes_handed_over() {
    with_world(2, |world| {
        let set_crashing = |image| {
            ["n1", "n2"].into_iter().for_each(|node| world.machine(node, |it| it.crashing_image = image))
        };
        set_crashing(Some(V1));
        helm(world, "install", &plain_values(world), "--set-string nodeSelector.pool=a").expect(0, &[]);
        ["n1", "n2"].into_iter().for_each(|node| {
            world.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"labels": {"pool": "a"}}}))
        });
        world.await_daemons(&[&*format!("?+{KUBE_PROXY}"); 2]);
        let release = world.proxy()["spec"].take();
        let fix = format!("install --component=proxy --image={V1}");
        world.run("nodegate doctor").expect(1, &[&fix]);

        world.install(V2, &[]).expect(1, &["use `helm upgrade`"]);
        world.change(&fix).expect(1, &["rolled back"]);
        world.await_daemons(&[KUBE_PROXY; 2]);
        set_crashing(None);
        world.change(&format!("{fix} --all-nodes")).expect(0, &["2/2"]);
        assert_eq!((world.daemons(), &world.proxy()["spec"]), (vec![V1.to_owned(); 2], &release));
        helm(world, "upgrade", &plain_values(world), &format!("--set image={V2}")).expect(0, &[]);
        world.await_daemons(&[V2; 2]);
    });
}

#[test]
fn during_a_halted_upgrade_the_old_pods_keep_their_settings() {
    with_release(2, |world| {
        ["n1", "n2"].into_iter().for_each(|node| world.machine(node, |it| it.crashing_image = Some(V2)));
        // The second upgrade must keep the ConfigMap too, although it is no longer that of the last release.
        for minimum in [2, 3] {
            helm(
                world,
                "upgrade",
                &plain_values(world),
                &format!("--set image={V2} --set config.conntrack.min={minimum}"),
            )
            .expect(0, &[]);
        }
        let old_pod = eventually("the update halts at one node", || {
            let mut pods = world.items("/api/v1/pods");
            pods.retain(|pod| pod["spec"]["containers"][0]["image"] == V1);
            <[Value; 1]>::try_from(pods).map_err(|pods| pods.len())
        });
        assert!(world.config_of(&old_pod[0]).contains("min: 1\n") && world.config().contains("min: 3\n"));
        eventually_eq("doctor reports the stalled update", true, || world.finds("unfinished-rollout"));

        world.run("helm rollback nodegate-proxy 1 -n kube-system").expect(0, &[]);
        world.await_daemons(&[V1; 2]);
        assert!(world.config().contains("min: 1\n"));
        assert_eq!(
            world.config_maps().len(),
            3,
            "`kubectl rollout undo` finds the ConfigMap of each revision"
        );
    });
}

#[test]
fn upgrades_keep_only_the_last_few_config_maps() {
    with_release(1, |world| {
        for minimum in 2..=12 {
            helm(world, "upgrade", &plain_values(world), &format!("--set config.conntrack.min={minimum}"))
                .expect(0, &[]);
            eventually_eq("the pod has the new settings", true, || {
                world.items("/api/v1/pods").iter().any(|pod| world.config_of(pod) == world.config())
            });
        }
        let count = world.config_maps().len();
        assert!((6..=9).contains(&count), "{count} are left of 12");
    });
}

#[test]
fn a_dead_node_does_not_stall_an_upgrade() {
    with_release(3, |world| {
        // Its pod is not ready and, once deleted, never goes.
        world.set_reachable("n1", false);
        world.machine("n1", |machine| machine.lingering_rounds = u32::MAX);
        world
            .run("kubectl -n kube-system delete pod --field-selector spec.nodeName=n1 --wait=false")
            .expect(0, &[]);
        world.machine("n1", |machine| machine.failing_pulls = u32::MAX);
        helm(world, "upgrade", &plain_values(world), &format!("--set image={V2}")).expect(0, &[]);
        eventually_eq("the other nodes are updated", [V2; 2].map(str::to_owned).to_vec(), || {
            world.daemons()[1..].to_vec()
        });
    });
}

#[test]
fn the_rules_of_a_removed_release_are_reported_and_removed() {
    with_release(2, |world| {
        assert!(!world.finds("left-behind"));
        world.run("helm uninstall nodegate-proxy -n kube-system").expect(0, &[]);
        world.await_daemons(&["", ""]);
        assert!(world.finds("left-behind"));
        world.uninstall(&[]).expect(
            0,
            &["its Helm release was removed", "no Service will work", "n2: nodegate's rules are gone"],
        );
        assert_eq!((world.finds("left-behind"), world.config_maps().len()), (false, 0));
    });
}

#[test]
fn a_marker_in_a_tenants_namespace_runs_no_image_by_itself() {
    with_world(1, |world| {
        let marker = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"image": V2, "namespace": "kube-system"}});
        world
            .cluster
            .api()
            .create(marker.named("mine").in_namespace("default").label("nodegate/leftovers", "proxy"));
        world.uninstall(&[]).expect(0, &["Nothing to do."]);
        world.run("nodegate doctor").expect(1, &["uninstall --component=proxy --namespace=default"]);
    });
}
