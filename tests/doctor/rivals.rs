//! `rival-proxy`, `rival-agent` and `will-be-reinstalled`, on the way to a cluster with no findings.

use serde_json::json;
use testbed::{NodeObject, Object};

use crate::clinic::{daemon_set, object, pod_spec};
use crate::{Clinic, NODEGATE};

const RIVAL: &str = "rival-proxy";
const REINSTALLED: &str = "will-be-reinstalled";

pub fn our_own_manifests_have_no_findings_once_kube_proxy_is_gone(clinic: &Clinic) {
    let kubeadm = |version: &str, rest: &str| {
        let config = format!("apiVersion: kubeadm.k8s.io/{version}\nkind: ClusterConfiguration\n{rest}");
        clinic.put(
            object("ConfigMap", "kubeadm-config").with(json!({"data": {"ClusterConfiguration": config}})),
        );
    };
    kubeadm("v1beta4", "proxy: {}\nscheduler: {}\n");
    for name in ["one", "two"] {
        clinic.put(NodeObject::new(name).label("pool", name));
    }
    let in_pool = |name| json!({"nodeSelector": {"pool": name}});
    clinic.change_stock(json!({}), in_pool("one"));
    let second = daemon_set("second", &["kube-proxy"]).with(pod_spec(in_pool("two")));
    clinic.cluster.api().create(second.clone());
    clinic.audit(&[]).is_quiet(RIVAL).is_quiet("uncovered-node").is_quiet(REINSTALLED);
    clinic.cluster.api().delete(&second);

    let manifests = format!("'{NODEGATE}' manifests --image=example/nodegate");
    let server = clinic.cluster.servers()[0].url();
    clinic.shell(&format!("{manifests} --api-server={server} | kubectl apply -f -"));
    clinic
        .shell(&format!("{manifests} --component=iam --startup-taint=example.com/wait | kubectl apply -f -"));
    let shared = ["kube-system/kube-proxy It shares 1 node", "nodegate-proxy", "Nodes: one."];
    let fix = clinic.audit(&[]).fix(RIVAL, "critical", &shared).to_owned();
    let plan = clinic.run("bash", &["-c", &format!("nodegate() {{ '{NODEGATE}' \"$@\"; }}\n{fix}")]);
    let says = String::from_utf8_lossy(&plan.stdout);
    assert!(plan.status.success() && says.contains("delete DaemonSet kube-system/kube-proxy"), "{plan:?}");
    clinic.shell("kubectl -n kube-system delete daemonset kube-proxy");
    clinic.mend(REINSTALLED, "warning", &["proxy.disabled"]).is_clean();
    kubeadm("v1beta4", "");
    clinic.mend(REINSTALLED, "warning", &["proxy.disabled"]);
    kubeadm("v1beta3", "");
    clinic.mend(REINSTALLED, "warning", &["ConfigMap kube-proxy exists"]).is_clean();

    clinic.cluster.api().create(daemon_set("kiam", &["kiam", "agent"]));
    clinic.mend("rival-agent", "critical", &["kube-system/kiam", "Nodes: one, two."]).is_clean();

    for node in ["one", "two"] {
        let command = ["kube-proxy", &format!("--hostname-override={node}")];
        let container = json!({"name": "main", "image": "proxy", "command": command});
        clinic.put(object("Pod", &format!("kube-proxy-{node}")).with(json!({
            "metadata": {"annotations": {"kubernetes.io/config.mirror": "hash"}},
            "spec": {"nodeName": node, "containers": [container]},
        })));
    }
    clinic.audit(&[]).has(RIVAL, "critical", &["Pod kube-system/kube-proxy-*", "Nodes: one, two."]);
}
