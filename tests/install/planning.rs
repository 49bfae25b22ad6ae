//! What is shown, asked and refused before anything changes.

use serde_json::{Value, json};
use testbed::{Object, Service, scratch_file};

use crate::kubelets::text;
use crate::world::{CONFIG_MAPS, DAEMON_SETS, KUBE_PROXY, V1, World, with_world};

/// Runs a case after which the cluster must be as it was, with no pod started other than a check.
fn changing_nothing(case: impl FnOnce(&World<'_>) + Send) {
    with_world(2, |world| {
        let stock = world.snapshot();
        case(world);
        world.assert_unchanged(&stock);
        assert!(world.take_histories().iter().flatten().all(|entry| entry == "check"));
    });
}

#[test]
fn a_dry_run_shows_the_servers_diff() {
    changing_nothing(|world| {
        let cluster = format!("Cluster: kubernetes at {}", world.cluster.servers()[0].url());
        let ending = world.install(V1, &["--dry-run"]);
        ending.expect(
            0,
            &[
                &cluster,
                "create DaemonSet kube-system/nodegate-proxy",
                "delete DaemonSet kube-system/kube-proxy",
            ],
        );
        // Only the server knows the default.
        for line in ["-    proxy: {}", "+      disabled: true", "+      schedulerName: default-scheduler"] {
            assert!(ending.raw.lines().any(|it| it == line), "no {line:?} in:\n{}", ending.raw);
        }
    });
}

#[test]
fn consent_is_asked_for() {
    changing_nothing(|world| {
        for (answer, phrase) in [("", "pass --yes"), ("n\n", "was not yes"), ("\n", "was not yes")] {
            world
                .finish(&mut world.command(&["install", "--image", V1]), answer)
                .expect(1, &["[y/N]", phrase]);
        }
    });
}

#[test]
fn an_owner_is_named_with_its_off_switch() {
    changing_nothing(|world| {
        let path = format!("{DAEMON_SETS}/kube-proxy");
        for (label, switch) in [
            ("k0s.k0sproject.io/stack", "spec.network.kubeProxy.disabled"),
            ("eks.amazonaws.com/component", "aws eks delete-addon"),
            ("addonmanager.kubernetes.io/mode", "/etc/kubernetes/addons"),
        ] {
            world.patch(&path, json!({"metadata": {"labels": {label: "x"}}}));
            world.install(V1, &[]).expect(1, &[switch, "--owner-disabled"]);
            world.install(V1, &["--owner-disabled", "--dry-run"]).expect(0, &[]);
            world.patch(&path, json!({"metadata": {"labels": {label: null}}}));
        }
        let system = |name: &str| {
            world.patch("/api/v1/nodes/n1/status", json!({"status": {"nodeInfo": {"osImage": name}}}))
        };
        system("Talos (v1.9.1)");
        world.install(V1, &[]).expect(1, &["cluster.proxy.disabled"]);
        system("");

        let container = json!({"name": "kube-proxy", "image": KUBE_PROXY, "command": ["kube-proxy"]});
        let mirror = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}},
            "spec": {"nodeName": "n9", "containers": [container]},
        });
        let mirror = world.cluster.api().create(mirror.named("kube-proxy-n9").in_namespace("kube-system"));
        world.install(V1, &["--owner-disabled"]).expect(1, &["static pod", "on n9", "staticPodPath"]);
        let kops = |value: Value| {
            world.patch(
                "/api/v1/nodes/n1",
                json!({"metadata": {"labels": {"kops.k8s.io/instancegroup": value}}}),
            )
        };
        kops("nodes".into());
        world.install(V1, &[]).expect(1, &["spec.kubeProxy.enabled: false"]);
        kops(Value::Null);
        world.cluster.api().delete(&mirror);
        world.await_daemons(&[KUBE_PROXY; 2]);
    });
}

#[test]
fn mistakes_are_named() {
    changing_nothing(|world| {
        let service = world.get("/api/v1/namespaces/default/services/kubernetes");
        let cluster_ip = format!("--api-server=https://{}:443", text(&service["spec"]["clusterIP"]));
        let bad_config = scratch_file(
            "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nmode: x\n",
        );
        for (flag, phrase) in [
            (cluster_ip.as_str(), "is the kubernetes Service"),
            ("--canary=n7", "no Linux node \"n7\""),
            ("--namespace=absent", "namespaces \"absent\" not found"),
            ("--style=static-pod", "use `nodegate manifests`"),
            ("--config=/absent", "/absent"),
            (&format!("--config={}", bad_config.display()), ":3: mode"),
        ] {
            world.install(V1, &[flag]).expect(1, &[phrase]);
        }
        let pull = [
            "n1: the check pod did not finish within 2s",
            "ImagePullBackOff no such tag",
            "Nothing was changed.",
        ];
        world.install("registry.invalid/nodegate:absent", &["--timeout=2s"]).expect(1, &pull);

        let record =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"record.json": "{\"format\": 2}"}});
        let record =
            world.cluster.api().create(record.named("nodegate-proxy-install").in_namespace("kube-system"));
        world.uninstall(&[]).expect(1, &["has format 2, not 1"]);
        world.cluster.api().delete(&record);
    });
}

#[test]
fn only_nftables_mode_needs_an_open_firewall() {
    with_world(2, |world| {
        let header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
        let nftables = format!("--config={}", scratch_file(&format!("{header}mode: nftables\n")).display());
        let problem =
            ["n2: the IPv4 FORWARD chain of iptables-legacy has the policy DROP", "Nothing was changed."];
        let gap = "new connections fail until kube-proxy has synced";
        world.machine("n2", |machine| machine.has_legacy_firewall = true);
        world.install(V1, &[&nftables]).expect(1, &problem);
        world.take_histories();

        world.install(V1, &[]).expect(0, &[]);
        assert_eq!(world.take_histories(), [["check", V1]; 2], "the proxy removes legacy rules itself");
        let plan = world.uninstall(&["--dry-run"]);
        assert!(plan.code == Some(0) && !plan.text.contains(gap), "{}", plan.raw);

        world.install(V1, &[&nftables]).expect(1, &problem);
        world.install(V1, &[&nftables, "--ignore-forward-policy"]).expect(0, &[]);
        world
            .uninstall(&["--original-settings"])
            .expect(0, &["back in iptables mode, and nodegate is in nftables mode", gap]);
        world.machine("n2", |machine| machine.has_legacy_firewall = false);
    });
}

#[test]
fn settings_are_carried_over() {
    with_world(2, |world| {
        let map = world.get(&format!("{CONFIG_MAPS}/kube-proxy"));
        let config = text(&map["data"]["config.conf"]).replace("mode: \"\"", "# As agreed.\nmode: ipvs");
        let balancer = "https://api.cluster.invalid:6443";
        let kubeconfig =
            text(&map["data"]["kubeconfig.conf"]).replace(&world.cluster.servers()[0].url(), balancer);
        world.patch(
            &format!("{CONFIG_MAPS}/kube-proxy"),
            json!({"data": {"config.conf": config, "kubeconfig.conf": kubeconfig}}),
        );
        let scraped = Service::new("scraped")
            .tcp("metrics", 10249)
            .spec(json!({"selector": {"k8s-app": "kube-proxy"}}));
        world.cluster.api().create(scraped.in_namespace("kube-system"));

        let mut install = world.command(&["install", "--image", V1, "--canary-wait=1ms", "--no-check"]);
        let ending = world.finish(&mut install, "Y\n");
        ending.expect(
            0,
            &["IPVS mode", "Calico, if you run it, restarts", &format!("API servers: {balancer}.")],
        );
        assert!(ending.raw.lines().all(|line| line.len() <= 80 || line.contains("[y/N]")), "{}", ending.raw);
        assert!(world.config().contains("# As agreed.\nmode: ipvs"));
        assert_eq!(
            world.items("/api/v1/pods?labelSelector=k8s-app=kube-proxy").len(),
            2,
            "monitoring finds ours"
        );

        world.take_histories();
        world.uninstall(&["--keep-rules"]).expect(0, &["rules are kept"]);
        assert_eq!(world.take_histories(), [[KUBE_PROXY]; 2]);
    });
}

#[test]
fn an_old_kubeadm_is_stopped_by_deleting_the_config_map() {
    with_world(2, |world| {
        let settings = "apiVersion: kubeadm.k8s.io/v1beta3\nkind: ClusterConfiguration\n";
        world.patch(
            &format!("{CONFIG_MAPS}/kubeadm-config"),
            json!({"data": {"ClusterConfiguration": settings}}),
        );
        let stock = world.snapshot();
        world
            .install(V1, &[])
            .expect(0, &["delete ConfigMap kube-system/kube-proxy", "right after upgrading to 1.31"]);
        assert!(!world.snapshot().contains_key(&format!("{CONFIG_MAPS}/kube-proxy")));
        world.uninstall(&[]).expect(0, &[]);
        world.assert_unchanged(&stock);
    });
}
