//! Which nodes change, in what order, and what happens when one fails.

use serde_json::{Value, json};
use testbed::Object;

use crate::interruptions::kill_at_pod_of;
use crate::world::{CONFIG_MAPS, DAEMON_SETS, KUBE_PROXY, V1, V2, World, with_world};

#[test]
fn a_failure_on_any_node_rolls_all_of_them_back() {
    with_world(4, |world| {
        let stock = world.snapshot();
        let rolled_back =
            ["exited with 1", "its last \\u{1b}[31mwords", "The change of nodegate-proxy was rolled back."];

        world.machine("n1", |machine| machine.crashing_image = Some(V2));
        world.install(V2, &[]).expect(1, &rolled_back);
        world.await_daemons(&[KUBE_PROXY; 4]);
        world.assert_unchanged(&stock);
        let histories = world.take_histories();
        assert_eq!(histories[0], ["check", V2, KUBE_PROXY, "hand-back"]);
        assert_eq!(histories[1..], [["check"]; 3], "the canary spares the rest");

        world.install(V2, &["--canary=n3", "--parallel=3"]).expect(1, &rolled_back);
        world.await_daemons(&[KUBE_PROXY; 4]);
        world.assert_unchanged(&stock);
        assert_eq!(world.take_histories()[2], ["check", V2, KUBE_PROXY, "hand-back"]);

        world.machine("n3", |machine| machine.failing_helper = Some("hand-back"));
        world
            .install(V2, &["--canary=n3"])
            .expect(1, &["The rollback stopped too: it failed on n3", "unfinished"]);
        world.machine("n3", |machine| machine.failing_helper = None);
        world.uninstall(&[]).expect(0, &["1/1 n3: kube-proxy runs, and nodegate's rules are gone"]);
        world.assert_unchanged(&stock);
        world.take_histories();

        world.install(V1, &[]).expect(0, &["4/4", "proxy: done."]);
        assert_eq!(world.take_histories(), [["check", V1]; 4], "no pod is started twice");
        let installed = world.snapshot();
        world.install(V2, &["--canary=n2", "--", "-v=3"]).expect(1, &rolled_back);
        world.await_daemons(&[V1; 4]);
        world.assert_unchanged_but_for_the_record(&installed);
        let histories = world.take_histories();
        assert_eq!(histories[..2], [["check", V2, V1]; 2]);
        assert_eq!(histories[2..], [["check"]; 2]);

        // Crashes beside the outgoing pod are allowed, and those after it are not.
        world.machine("n2", |machine| {
            machine.crashing_image = Some(KUBE_PROXY);
            machine.lingering_rounds = 40;
        });
        world.uninstall(&[]).expect(1, &rolled_back);
        world.await_daemons(&[V1; 4]);
        world.assert_unchanged_but_for_the_record(&installed);
        world.assert_no_handover_revision();

        world.machine("n2", |machine| machine.crashing_image = None);
        world.uninstall(&[]).expect(0, &[]);
        world.assert_unchanged(&stock);
        world.assert_no_handover_revision();
    });
}

#[test]
fn what_only_ipvs_could_do_on_a_node_stops_the_install() {
    with_world(2, |world| {
        let shop =
            testbed::Service::new("shop").tcp("http", 80).external_ips(["203.0.113.250".parse().unwrap()]);
        world.cluster.api().create(shop);
        world.machine("n1", |machine| machine.ipvs_arp = Some("203.0.113.250"));
        world.machine("n2", |machine| machine.lacks_hash = true);
        let stock = world.snapshot();
        let arp =
            "n1: kube-proxy's IPVS mode answers ARP for 203.0.113.250 (Service default/shop) and 2 more";
        let ending = world.install(V1, &["--set=mode=ipvs", "--set=ipvs.scheduler=sh"]);
        ending.expect(1, &[arp, "n2: the kernel lacks CONFIG_NFT_HASH", "Nothing was changed."]);
        world.assert_unchanged(&stock);
        world.machine("n1", |machine| machine.ipvs_arp = None);
        world
            .install(V1, &["--set=mode=ipvs", "--set=ipvs.scheduler=rr"])
            .expect(0, &["becomes round-robin"]);
    });
}

#[test]
fn stages_follow_a_label_and_odd_nodes_are_handled() {
    with_world(3, |world| {
        let wave = |node: &str, wave: Value| {
            world.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"labels": {"wave": wave}}}));
        };
        world.keep_kube_proxy_off("serverless");
        world.install(V1, &["--node-selector=wave=1"]).expect(1, &["no node has the labels"]);
        wave("n2", "1".into());
        world.install(V1, &["--node-selector=wave=1"]).expect(0, &["This is a stage"]);
        assert_eq!(world.take_histories(), [&[][..], &["check", V1], &[]]);
        world.install(V1, &[]).expect(0, &["Nothing to do."]);

        // A new node keeps the old daemon, and an upgrade keeps to the stage.
        world.add_node("n4");
        wave("n1", "1".into());
        world.install(V2, &[]).expect(0, &[]);
        world.await_daemons(&[V2, V2, KUBE_PROXY, KUBE_PROXY]);
        wave("n2", Value::Null);
        world.install(V2, &[]).expect(0, &["n2: kube-proxy runs"]);
        world.await_daemons(&[V2, KUBE_PROXY, KUBE_PROXY, KUBE_PROXY]);

        world.machine("n3", |machine| machine.lacks = Some("CONFIG_NFT_NUMGEN"));
        let staged = world.snapshot();
        world
            .install(V2, &["--all-nodes"])
            .expect(1, &["n3: the kernel lacks CONFIG_NFT_NUMGEN", "Nothing was changed."]);
        world.assert_unchanged(&staged);

        let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        world.patch("/api/v1/nodes/n4/status", silent);
        world.take_histories();
        world.install(V2, &["--all-nodes", "--skip-node=n3"]).expect(0, &["left out 2 nodes: n3 and n4"]);
        world.await_daemons(&[V2; 4]);
        assert_eq!(world.take_histories(), [&[][..], &["check", V2], &[V2], &[V2]]);
        assert_eq!(world.items(DAEMON_SETS).len(), 1);

        // The last stage keeps what was carried over, and only asking again drops it.
        let ours = || world.get(&format!("{DAEMON_SETS}/nodegate-proxy"))["spec"].to_string();
        assert!(ours().contains("serverless"));
        world.install(V2, &["--all-nodes"]).expect(0, &[]);
        assert!(!ours().contains("serverless"));
    });
}

#[test]
fn both_daemons_are_replaced_and_restored_even_once_their_companions_are_gone() {
    with_world(2, |world| {
        const KUBE2IAM: &str = "jtblin/kube2iam:0.15.0";
        let secret = json!({"name": "AWS_SECRET_ACCESS_KEY", "valueFrom": {"secretKeyRef": {"name": "aws", "key": "k"}}});
        let container = json!({
            "name": "kube2iam",
            "image": KUBE2IAM,
            "args": ["--iptables=true", "--host-interface=cali+", "--base-role-arn=arn:aws:iam::123456789012:role/"],
            "env": [secret],
            "lifecycle": {"preStop": {"exec": {"command": ["iptables", "-t", "nat", "-F"]}}},
        });
        let (labels, pod) =
            (json!({"name": "kube2iam"}), json!({"hostNetwork": true, "containers": [container]}));
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": spec});
        world.patch("/api/v1/nodes/n2", json!({"spec": {"taints": [{"key": "gpu", "effect": "NoExecute"}]}}));
        world.cluster.api().create(daemon_set.named("kube2iam").in_namespace("default"));
        world.await_daemons(&[&format!("{KUBE2IAM}+{KUBE_PROXY}"), KUBE_PROXY]);
        let stock = world.snapshot();

        // The agent's rollout never starts.
        world.machine("n1", |machine| machine.crashing_image = Some(V2));
        world.install(V2, &[]).expect(1, &["rolled back"]);
        world.assert_unchanged(&stock);
        world.install(V1, &["--", "-v=2"]).expect(1, &["--component proxy or --component iam"]);

        world.take_histories();
        world
            .install(V1, &[])
            .expect(0, &["where the old daemon could not: n2", "proxy: done.", "iam: done."]);
        world.await_daemons(&[&*format!("{V1}+{V1}"); 2]);
        assert_eq!(world.take_histories()[0], ["check", "check", V1, "redirect", V1]);
        let ours = world.get("/apis/apps/v1/namespaces/default/daemonsets/nodegate-iam");
        let ours = ours["spec"]["template"]["spec"]["containers"][0].to_string();
        assert!(ours.contains("--host-interface=cali+") && ours.contains("AWS_SECRET_ACCESS_KEY"), "{ours}");
        world.install(V1, &[]).expect(0, &["Nothing to do."]);
        // The proxy's upgrade finishes and the agent's does not, so going back concerns both.
        world.machine("n1", |machine| machine.crashing_image = None);
        kill_at_pod_of(world, world.install_command(V2, &[]), "nodegate-iam");
        world.change("rollback").expect(0, &["iam: done.", "proxy: done."]);
        world.await_daemons(&[&*format!("{V1}+{V1}"); 2]);
        world
            .install(V1, &["--component=iam", "--startup-taint=no-roles"])
            .expect(0, &["create ValidatingAdmissionPolicy"]);

        for path in [
            &format!("{CONFIG_MAPS}/kube-proxy"),
            "/api/v1/namespaces/kube-system/serviceaccounts/kube-proxy",
            "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/kubeadm:node-proxier",
        ] {
            assert_eq!(world.cluster.api().request("DELETE", path, None).expect("it answers").status, 200);
        }
        world.uninstall(&[]).expect(0, &["every pod will get the node's own role there: n2"]);
        world.await_daemons(&[&format!("{KUBE2IAM}+{KUBE_PROXY}"), KUBE_PROXY]);
        world.assert_unchanged(&stock);
        world.uninstall(&[]).expect(0, &["Nothing to do."]);
    });
}

#[test]
fn a_cluster_without_a_proxy_gets_one_and_manifests_are_adopted() {
    with_world(2, |world| {
        world.cluster.api().delete(&world.get(&format!("{DAEMON_SETS}/kube-proxy")));
        world.await_daemons(&["", ""]);
        // Its network plugin cannot start without a proxy.
        world.patch(
            "/api/v1/nodes/n2/status",
            json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        );
        let bare = world.snapshot();
        let server = world.cluster.servers()[0].url();
        // With nothing to go back to, a proxy that works is better than none.
        world.machine("n2", |machine| machine.crashing_image = Some(V2));
        world.install(V2, &[]).expect(1, &["the pods that work stay"]);
        world.await_daemons(&[V2, "?"]);
        world.machine("n2", |machine| machine.crashing_image = None);
        world.take_histories();
        world.install(V1, &[]).expect(0, &[&format!("API servers: {server}."), "2/2"]);
        world.uninstall(&[]).expect(0, &["no Service will work there: n1 and n2"]);
        assert_eq!(world.take_histories(), [["check", V1, "cleanup"]; 2]);
        world.assert_unchanged(&bare);

        world.install(V1, &["--component=iam", "--dry-run"]).expect(0, &["- \"--namespace-restrictions\""]);
        world.apply_manifests(&["--", "-v=4"]);
        world.await_daemons(&[V1; 2]);
        world.uninstall(&[]).expect(1, &["was not made by install"]);
        world.install(V2, &[]).expect(0, &[&format!("go from {V1} to {V2}")]);
        world.await_daemons(&[V2; 2]);
        assert!(world.get(&format!("{DAEMON_SETS}/nodegate-proxy"))["spec"].to_string().contains("-v=4"));
    });
}

#[test]
fn a_roll_out_begun_with_manifests_is_finished_a_node_at_a_time() {
    with_world(3, |world| {
        world.keep_kube_proxy_off("wave");
        world.patch("/api/v1/nodes/n1", json!({"metadata": {"labels": {"wave": "1"}}}));
        world.apply_manifests(&["--node-selector=wave=1"]);
        world.await_daemons(&[V1, KUBE_PROXY, KUBE_PROXY]);
        world.take_histories();

        world.install(V1, &[]).expect(1, &["would leave 2 nodes"]);
        world.machine("n2", |machine| machine.crashing_image = Some(V2));
        world.install(V2, &["--all-nodes"]).expect(1, &["rolled back"]);
        world.await_daemons(&[V1, KUBE_PROXY, KUBE_PROXY]);
        assert_eq!(world.take_histories()[2], ["check"]);

        world.install(V1, &["--all-nodes"]).expect(0, &[]);
        world.await_daemons(&[V1; 3]);
        assert_eq!(world.items(DAEMON_SETS).len(), 1);
    });
}

impl World<'_> {
    /// Off the nodes with this label.
    fn keep_kube_proxy_off(&self, label: &str) {
        let terms = json!([{"matchExpressions": [{"key": label, "operator": "DoesNotExist"}]}]);
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        let template = json!({"spec": {"affinity": {"nodeAffinity": required}}});
        let spec = json!({"updateStrategy": {"type": "OnDelete"}, "template": template});
        self.patch(&format!("{DAEMON_SETS}/kube-proxy"), json!({"spec": spec}));
    }

    pub fn apply_manifests(&self, more: &[&str]) {
        let server = self.cluster.servers()[0].url();
        let manifests =
            self.finish(self.command(&["manifests", "--image", V1, "--api-server", &server]).args(more), "");
        let mut apply = std::process::Command::new("kubectl");
        apply.args(["apply", "-f-", "--kubeconfig"]).arg(self.cluster.admin_kubeconfig());
        self.finish(&mut apply, &manifests.raw).expect(0, &[]);
    }

    #[track_caller]
    fn assert_unchanged_but_for_the_record(&self, earlier: &std::collections::BTreeMap<String, Value>) {
        assert_eq!(self.changes_since(earlier), [format!("{CONFIG_MAPS}/nodegate-proxy-install")]);
    }

    /// `kubectl rollout undo` to one would empty every node.
    #[track_caller]
    fn assert_no_handover_revision(&self) {
        testbed::eventually_eq("no revision has the handover affinity", false, || {
            self.get("/apis/apps/v1/controllerrevisions").to_string().contains("handover")
        });
    }
}
