//! `install` and `uninstall`, from kubeadm's own kube-proxy, while clients connect without pause.

use serde_json::{Value, json};
use testbed::real::{BROKEN, BUSYBOX, Mode, NODEGATE, RealCluster, RealNode, Workload};
use testbed::{Family, Host, Object, Service, eventually_eq, sealed};

use crate::commands::{findings, run, start};

const NEXT: &str = "nodegate.invalid/nodegate:next";
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const KUBEADM: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";

#[test]
fn no_connection_fails_through_install_upgrade_a_failed_upgrade_and_uninstall() {
    sealed(|| {
        let cluster = crate::start_cluster();
        cluster.install_kube_proxy(Mode::Iptables);
        cluster.tag(NODEGATE, NEXT);
        let workload = Workload::start(&cluster);
        let stock = kubeadm_objects(&cluster);
        let external = set_forward_to_drop(&cluster, "iptables-nft");
        let connections = workload.keep_connecting_from_all_sides(Service::new("before"), &external);

        run(&cluster, &["install", "--image", NODEGATE], 0);
        assert_served_by(&cluster, NODEGATE, "iptables-nft-save");
        cluster.nodes().iter().for_each(crate::assert_unprivileged);
        workload.add_service("installed");
        connections.assert_none_failed("install");
        assert!(run(&cluster, &["install", "--image", NODEGATE], 0).contains("Nothing to do."));

        let sticky =
            workload.keep_connecting_from_all_sides(Service::new("sticky").affinity(3600), &external);
        run(&cluster, &["install", "--image", NEXT], 0);
        assert_served_by(&cluster, NEXT, "iptables-nft-save");
        connections.assert_none_failed("an upgrade");
        sticky.assert_affinity_kept("an upgrade");

        assert!(run(&cluster, &["install", "--image", BROKEN], 1).contains("Nothing was changed."));
        a_version_that_cannot_start_is_rolled_back(&cluster);
        assert_served_by(&cluster, NEXT, "iptables-nft-save");
        connections.assert_none_failed("a failed upgrade");
        sticky.assert_affinity_kept("a failed upgrade");

        run(&cluster, &["uninstall"], 0);
        assert_restored(&cluster, &stock);
        workload.add_service("uninstalled");
        connections.assert_none_failed("uninstall");
    });
}

#[test]
#[ignore = "takes minutes; run scripts/test-long"]
fn legacy_rules_are_cleared_and_killed_runs_resume() {
    sealed(|| {
        let cluster = crate::start_cluster();
        cluster.install_kube_proxy(Mode::IptablesLegacy);
        let workload = Workload::start(&cluster);
        let stock = kubeadm_objects(&cluster);
        let external = set_forward_to_drop(&cluster, "iptables-legacy");
        let connections = workload.keep_connecting_from_all_sides(Service::new("before"), &external);

        kill_when_worker_is_labelled(&cluster, "to-nodegate", &["install", "--image", NODEGATE]);
        run(&cluster, &["install", "--image", NODEGATE], 0);
        assert_served_by(&cluster, NODEGATE, "iptables-legacy-save");
        for node in cluster.nodes() {
            node.shell(&format!("[ /run/xtables.lock -ef {}/root/run/xtables.lock ]", crate::DAEMON));
        }
        workload.add_service("installed");
        connections.assert_none_failed("an install that was killed and resumed");

        kill_when_worker_is_labelled(&cluster, "to-predecessor", &["uninstall"]);
        run(&cluster, &["uninstall"], 0);
        assert_restored(&cluster, &stock);
        connections.assert_none_failed("an uninstall that was killed and resumed");
    });
}

#[test]
#[ignore = "takes minutes; run scripts/test-long"]
fn tainted_nodes_are_covered_and_kube_proxy_stays_away() {
    sealed(|| {
        let cluster = crate::start_cluster();
        cluster.install_kube_proxy(Mode::Nftables);
        let only = json!([{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]);
        let patch = json!({"spec": {"template": {"spec": {"tolerations": only}}}}).to_string();
        cluster.kubectl(&["taint", "node", cluster.worker().name(), "gpu:NoSchedule", "gpu:NoExecute"]);
        cluster.kubectl(&["-n", "kube-system", "patch", "ds/kube-proxy", "--type=merge", "-p", &patch]);
        cluster.wait_for_pods("k8s-app=kube-proxy", 1);
        let workload = Workload::start(&cluster);
        assert!(findings(&cluster, &[]).contains(&"uncovered-node".to_owned()));
        install_stops_before_a_node_that_would_drop_traffic(&cluster, "iptables-nft");

        assert!(run(&cluster, &["install", "--image", NODEGATE], 0).contains("could not: worker-1"));
        let connections = workload.keep_connecting(workload.add_service("installed"));
        assert_eq!(findings(&cluster, &[]), [""; 0]);

        let upgrade = upgrade_the_addon(&cluster);
        assert!(upgrade.contains("Skipping the addon/kube-proxy phase"), "{upgrade}");
        assert_eq!(cluster.api().request("GET", KUBE_PROXY, None).expect("it answers").status, 404);

        // An administrator reinstalls kube-proxy anyway.
        cluster.install_kube_proxy(Mode::Nftables);
        let found = findings(&cluster, &[]);
        assert!(
            ["rival-proxy", "will-be-reinstalled"].iter().all(|id| found.contains(&(*id).to_owned())),
            "{found:?}"
        );
        eventually_eq("the proxy reports the other proxy", true, || {
            cluster.api().get("/api/v1/events").to_string().contains("RivalProxy")
        });
        let stock = cluster.api().get(KUBE_PROXY)["spec"].take();
        run(&cluster, &["install", "--image", NODEGATE], 0);
        workload.add_service("alone-again");
        assert_eq!(findings(&cluster, &[]), [""; 0]);
        connections.assert_none_failed("reinstalling and removing kube-proxy");

        run(&cluster, &["uninstall"], 0);
        assert_eq!(cluster.api().get(KUBE_PROXY)["spec"], stock);
        assert!(!cluster.nodes().iter().any(has_nodegate_tables));
        connections.assert_none_failed("going back to nftables mode");
    });
}

/// The part of `kubeadm upgrade apply` that concerns kube-proxy. Returns its output.
fn upgrade_the_addon(cluster: &RealCluster) -> String {
    let node = cluster.control_plane();
    // The objects and files of a full `kubeadm init` that this phase reads.
    let kubelet = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"});
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"kubelet": kubelet.to_string()}});
    cluster.api().apply(map.named("kubelet-config").in_namespace("kube-system"));
    node.write("/var/lib/kubelet/instance-config.yaml", "containerRuntimeEndpoint: unix:///run/absent.sock");
    let endpoint = json!({"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": cluster.servers()[0].address()});
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"annotations": endpoint, "labels": {"component": "kube-apiserver", "tier": "control-plane"}},
        "spec": {"nodeName": node.name(), "containers": [{"name": "idle", "image": BUSYBOX}]},
    });
    cluster.api().create(pod.named("kube-apiserver").in_namespace("kube-system"));

    let version = json!({"kubernetesVersion": "v1.34.3"});
    let settings =
        json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "UpgradeConfiguration", "apply": version});
    node.write("/etc/kubernetes/upgrade.yaml", settings);
    node.shell("kubeadm upgrade apply phase addon kube-proxy --config /etc/kubernetes/upgrade.yaml 2>&1")
}

/// Sets the FORWARD policy to DROP, and returns a machine outside the cluster. Its connections, and all replies, then
/// pass only if the proxy's rules accept them.
fn set_forward_to_drop(cluster: &RealCluster, iptables: &str) -> Host {
    let external = cluster.add_host("external");
    // In place of a CNI's rule, since no proxy accepts a pod's connection to a ClusterIP.
    let accept = format!("-A FORWARD ! -s {} -m conntrack --ctstate NEW -j ACCEPT", external.ip(Family::V4));
    for node in cluster.nodes() {
        node.shell(&format!("{iptables} -w {accept}; {iptables} -w -P FORWARD DROP"));
    }
    external
}

fn install_stops_before_a_node_that_would_drop_traffic(cluster: &RealCluster, iptables: &str) {
    let before = cluster.api().get(KUBE_PROXY)["metadata"]["generation"].take();
    cluster.control_plane().exec(iptables, &["-P", "FORWARD", "DROP"]);
    let output = run(cluster, &["install", "--image", NODEGATE], 1);
    assert!(
        output
            .contains(&format!("control-plane-1: the IPv4 FORWARD chain of {iptables} has the policy DROP"))
    );
    assert_eq!(cluster.api().get(KUBE_PROXY)["metadata"]["generation"], before);
    cluster.control_plane().exec(iptables, &["-P", "FORWARD", "ACCEPT"]);
}

/// The metrics address is one that no node has, which only shows when the proxy starts.
fn a_version_that_cannot_start_is_rolled_back(cluster: &RealCluster) {
    let good = crate::commands::config(cluster);
    let changes = ["--set=bindAddressHardFail=true", "--set=metricsBindAddress=203.0.113.254:10249"];
    let output = run(cluster, &[&["install", "--image", NODEGATE], &changes[..]].concat(), 1);
    assert!(
        output.contains("cannot listen on 203.0.113.254:10249")
            && output.contains("The change of nodegate-proxy was rolled back.")
    );
    assert_eq!(crate::commands::config(cluster), good);
}

fn kill_when_worker_is_labelled(cluster: &RealCluster, label: &str, arguments: &[&str]) {
    let mut command = start(cluster, arguments);
    eventually_eq("the rollout reaches the worker", label, || {
        cluster.api().get("/api/v1/nodes/worker-1")["metadata"]["labels"]["nodegate/proxy-handover"].take()
    });
    command.kill();
}

#[track_caller]
fn assert_served_by(cluster: &RealCluster, image: &str, iptables_save: &str) {
    let pods = cluster.api().get("/api/v1/namespaces/kube-system/pods")["items"].take();
    let daemons =
        pods.as_array().into_iter().flatten().filter(|pod| pod["spec"]["restartPolicy"] == "Always");
    assert_eq!(Vec::from_iter(daemons.map(|pod| &pod["spec"]["containers"][0]["image"])), [image; 2]);
    for node in cluster.nodes() {
        assert!(has_nodegate_tables(node));
        eventually_eq("kube-proxy's rules are gone", false, || {
            node.exec(iptables_save, &[]).contains("KUBE-SVC-")
        });
    }
}

#[track_caller]
fn assert_restored(cluster: &RealCluster, stock: &Value) {
    assert_eq!(kubeadm_objects(cluster), *stock);
    for node in cluster.nodes() {
        let rules = node.shell("nft list tables; iptables-nft-save; iptables-legacy-save").to_lowercase();
        // kube-proxy may not have removed the rules of the last check's Services yet.
        let rules = rules.replace("/nodegate-check-", "/");
        assert!(!rules.contains("nodegate") && rules.contains(":forward drop"), "{rules}");
    }
    let left = cluster.kubectl(&[
        "get",
        "-A",
        "ds,cm,sa,clusterrolebindings,nodes",
        "--show-labels",
        "--no-headers",
    ]);
    assert!(!left.contains("nodegate"), "{left}");
}

fn kubeadm_objects(cluster: &RealCluster) -> Value {
    let daemon_set = cluster.api().get(KUBE_PROXY);
    json!([daemon_set["metadata"]["labels"], daemon_set["spec"], cluster.api().get(KUBEADM)["data"]])
}

fn has_nodegate_tables(node: &RealNode) -> bool {
    node.exec("nft", &["list", "tables"]).contains("nodegate")
}
