//! `rival-proxy`, `rival-agent` and `will-be-reinstalled`, on the way to a cluster with no findings.

use serde_json::json;
use testbed::{NodeObject, Object};

use crate::NODEGATE;
use crate::harness::{TestCluster, daemon_set, object, pod_spec};

tests! {
    our_own_manifests_have_no_findings_once_kube_proxy_is_gone,
}

const RIVAL: &str = "rival-proxy";
const REINSTALLED: &str = "will-be-reinstalled";

fn our_own_manifests_have_no_findings_once_kube_proxy_is_gone() {
    let cluster = &TestCluster::start(1);
    let kubeadm = |version: &str, rest: &str| {
        let config = format!("apiVersion: kubeadm.k8s.io/{version}\nkind: ClusterConfiguration\n{rest}");
        cluster.put(
            object("ConfigMap", "kubeadm-config").with(json!({"data": {"ClusterConfiguration": config}})),
        );
    };
    kubeadm("v1beta4", "proxy: {}\nscheduler: {}\n");
    for name in ["one", "two"] {
        cluster.put(NodeObject::new(name).label("pool", name));
    }
    let in_pool = |name| json!({"nodeSelector": {"pool": name}});
    cluster.change_kube_proxy(json!({}), in_pool("one"));
    let second = daemon_set("second", &["kube-proxy"]).with(pod_spec(in_pool("two")));
    cluster.api().create(second.clone());
    cluster.audit(&[]).is_quiet(RIVAL).is_quiet("uncovered-node").is_quiet(REINSTALLED);
    cluster.api().delete(&second);

    let manifests = format!("'{NODEGATE}' manifests --image=example/nodegate");
    let server = cluster.servers()[0].url();
    cluster.shell(&format!("{manifests} --api-server={server} | kubectl apply -f -"));
    cluster
        .shell(&format!("{manifests} --component=iam --startup-taint=example.com/wait | kubectl apply -f -"));
    let shared = ["kube-system/kube-proxy It shares 1 node", "nodegate-proxy", "Nodes: one."];
    let fix = cluster.audit(&[]).fix(RIVAL, "critical", &shared).to_owned();
    let plan = cluster.run("bash", &["-c", &format!("nodegate() {{ '{NODEGATE}' \"$@\"; }}\n{fix}")]);
    let plan_text = String::from_utf8_lossy(&plan.stdout);
    assert!(
        plan.status.success() && plan_text.contains("delete DaemonSet kube-system/kube-proxy"),
        "{plan:?}"
    );
    cluster.shell("kubectl -n kube-system delete daemonset kube-proxy");
    cluster.find_and_fix(REINSTALLED, "warning", &["proxy.disabled"]).is_clean();
    kubeadm("v1beta4", "");
    cluster.find_and_fix(REINSTALLED, "warning", &["proxy.disabled"]);
    kubeadm("v1beta3", "");
    cluster.find_and_fix(REINSTALLED, "warning", &["ConfigMap kube-proxy exists"]).is_clean();

    cluster.api().create(daemon_set("kiam", &["kiam", "agent"]));
    cluster.find_and_fix("rival-agent", "critical", &["kube-system/kiam", "Nodes: one, two."]).is_clean();

    for node in ["one", "two"] {
        let command = ["kube-proxy", &format!("--hostname-override={node}")];
        let container = json!({"name": "main", "image": "proxy", "command": command});
        cluster.put(object("Pod", &format!("kube-proxy-{node}")).with(json!({
            "metadata": {"annotations": {"kubernetes.io/config.mirror": "hash"}},
            "spec": {"nodeName": node, "containers": [container]},
        })));
    }
    cluster.audit(&[]).has(RIVAL, "critical", &["Pod kube-system/kube-proxy-*", "Nodes: one, two."]);
}
