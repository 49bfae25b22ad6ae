//! `borrowed-identity`, `missing-permission` and `excess-privilege`.

use serde_json::json;
use testbed::Object;

use crate::NODEGATE;
use crate::harness::{Audit, TestCluster, binding, daemon_set, object, pod_spec, workload};

tests! {
    kubeadms_kube_proxy_gets_one_note_and_nothing_is_written,
    the_kubelets_kubeconfig_is_replaced_by_a_service_account,
    an_administrators_certificate_is_found_in_a_secret,
    default_and_shared_accounts_are_replaced,
    permissions_are_brought_to_what_is_needed,
    what_rbac_hides_is_not_checked,
}

const BORROWED: &str = "borrowed-identity";
const MISSING: &str = "missing-permission";
const EXCESS: &str = "excess-privilege";

fn kubeadms_kube_proxy_gets_one_note_and_nothing_is_written() {
    let cluster = &TestCluster::shared();
    // The audit log leaves out system:masters, so this is an administrator by another way.
    let subjects = json!({"subjects": [{"kind": "User", "name": "auditor"}]});
    cluster.put(binding("ClusterRoleBinding", "auditor", "cluster-admin", "").with(subjects));
    let workstation = cluster.add_host("workstation");
    let keys = cluster.authority().issue(&workstation, "/CN=auditor", &[]);
    let [certificate, key] = [keys.certificate, keys.key].map(|pem| testbed::scratch_file(&pem));
    let authority = cluster.authority().folder().join("ca.crt");
    let server = json!({"server": cluster.servers()[0].url(), "certificate-authority": authority});
    let kubeconfig = testbed::scratch_file(&testbed::kubeconfig(
        server,
        json!({"client-certificate": certificate, "client-key": key}),
    ));
    let mut command = std::process::Command::new(NODEGATE);
    command.args(["doctor", "-o", "json", "--kubeconfig"]).arg(kubeconfig);
    let audit = Audit::of(&workstation.run(|| command.output().unwrap()));
    audit.has(EXCESS, "note", &["DaemonSet kube-system/kube-proxy", "privileged"]);
    assert_eq!((audit.ids(), &audit.0["notChecked"]), (vec![EXCESS], &json!([])));

    let requests = cluster.servers()[0].requests_from(&workstation);
    let is_harmless = |it: &String| {
        it.starts_with("get ") || it.starts_with("list ") || it.ends_with("/subjectaccessreviews?")
    };
    assert!(requests.len() > 10 && requests.iter().all(is_harmless), "{requests:#?}");
}

fn the_kubelets_kubeconfig_is_replaced_by_a_service_account() {
    let cluster = &TestCluster::shared();
    let mounts = json!([{"name": "own", "mountPath": "/login"}, {"name": "keys", "mountPath": "/keys"}]);
    let on_host = |own: &str, keys: &str| {
        let volumes =
            json!([{"name": "own", "hostPath": {"path": own}}, {"name": "keys", "hostPath": {"path": keys}}]);
        let container = json!({"command": ["kube-proxy", "--kubeconfig", "/login"], "volumeMounts": mounts});
        cluster.change_kube_proxy(container, json!({"volumes": volumes}));
    };
    on_host("/var/lib/kube-proxy/kubeconfig", "/etc/kubernetes/pki/ca.crt");
    let audit = cluster.audit(&[]);
    assert_eq!(
        audit.skips(BORROWED, "a file on the nodes").skips(MISSING, "a file on the nodes").ids(),
        [EXCESS]
    );

    on_host("/etc/kubernetes/kubelet.conf", "/etc/kubernetes/pki/");
    let after =
        cluster.find_and_fix(BORROWED, "critical", &["the kubelet's credentials", "/etc/kubernetes/pki"]);
    after.is_quiet(MISSING).is_quiet("bootstrap-loop").is_quiet("single-api-server");
}

fn an_administrators_certificate_is_found_in_a_secret() {
    let cluster = &TestCluster::shared();
    let admin = std::fs::read_to_string(cluster.admin_kubeconfig()).unwrap();
    cluster.put(object("Secret", "login").with(json!({"stringData": {"config": admin}})));
    let mounts = json!([{"name": "login", "mountPath": "/login"}]);
    let container = json!({"command": ["kube-proxy", "--kubeconfig=/login/config"], "volumeMounts": mounts});
    cluster.change_kube_proxy(
        container,
        json!({"volumes": [{"name": "login", "secret": {"secretName": "login"}}]}),
    );
    let audit = cluster.audit(&[]);
    audit.has(EXCESS, "critical", &["kubernetes-super-admin may do anything"]);
    assert!(!audit.0.to_string().contains("LS0t"), "a key was printed");
    cluster
        .find_and_fix(BORROWED, "critical", &["kubernetes-super-admin (system:masters)"])
        .is_quiet(MISSING);
}

fn default_and_shared_accounts_are_replaced() {
    let cluster = &TestCluster::shared();
    cluster.put(daemon_set("agent", &["kube2iam"]).with(pod_spec(json!({"serviceAccountName": null}))));
    let refusal = cluster
        .audit(&[])
        .has(MISSING, "critical", &["kube-system:default may not list or watch pods"])
        .clone();
    assert!(!refusal["fix"].as_str().unwrap().contains("kubectl"), "{refusal}");
    cluster.find_and_fix(BORROWED, "warning", &["ServiceAccount default"]).is_quiet(MISSING);

    cluster.put(workload("Deployment", "web", &["web"], json!({"serviceAccountName": "kube-proxy"})));
    cluster.find_and_fix(BORROWED, "warning", &["shares", "kube-system/deployment/web"]).is_quiet(MISSING);

    cluster.put(workload("DaemonSet", "logs", &["shipper"], json!({"serviceAccountName": null})));
    cluster.audit(&[]).is_quiet(BORROWED);
    cluster.audit(&["--daemonset", "kube-system/logs"]).has(BORROWED, "warning", &["kube-system/logs"]);
}

fn permissions_are_brought_to_what_is_needed() {
    let cluster = &TestCluster::shared();
    cluster.change_kube_proxy(json!({}), json!({"serviceAccountName": "fresh"}));
    cluster.shell(cluster.audit(&[]).has(MISSING, "critical", &["does not exist"])["fix"].as_str().unwrap());
    cluster.find_and_fix(MISSING, "critical", &["may not list or watch services; list or watch nodes"]);

    cluster.change_kube_proxy(json!({"securityContext": null}), json!({"serviceAccountName": "mighty"}));
    cluster.put(object("ServiceAccount", "mighty"));
    cluster.put(binding("ClusterRoleBinding", "lazy", "cluster-admin", "mighty"));
    cluster
        .find_and_fix(EXCESS, "critical", &["may do anything, through the ClusterRoleBinding lazy"])
        .is_clean();

    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]});
    cluster.put(object("ClusterRole", "reader").with(rules));
    cluster.put(binding("RoleBinding", "nosy", "reader", "mighty"));
    cluster.find_and_fix(EXCESS, "warning", &["may get secrets, through the RoleBinding nosy"]).is_clean();

    cluster.change_kube_proxy(json!({"image": "example/nodegate"}), json!({}));
    cluster.find_and_fix(EXCESS, "warning", &["privileged"]);
}

fn what_rbac_hides_is_not_checked() {
    let cluster = &TestCluster::shared();
    let nobody = cluster.run(NODEGATE, &["doctor", "--as=nobody"]);
    assert_eq!((nobody.status.code(), nobody.stdout.len()), (Some(2), 0));
    assert!(String::from_utf8_lossy(&nobody.stderr).contains("cannot list DaemonSets"));

    let rules = json!({"rules": [{"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["list"]}]});
    cluster.put(object("ClusterRole", "glimpse").with(rules));
    cluster.put(binding("RoleBinding", "glimpse", "glimpse", "guest"));
    cluster.put(daemon_set("agent", &["kube2iam", "--namespace-restrictions"]));
    let audit = cluster.audit(&["--as=system:serviceaccount:kube-system:guest"]);
    audit.skips(MISSING, "subjectaccessreviews").skips(EXCESS, "subjectaccessreviews");
    audit.skips("uncovered-node", "\"nodes\"").skips("config-problem", "\"configmaps\"");
    audit.skips("rival-proxy", "\"daemonsets\"").skips("host-network-role", "\"deployments\"");
    audit.skips("loose-role-restriction", "\"namespaces\"").skips("bootstrap-loop", "\"configmaps\"");
}
