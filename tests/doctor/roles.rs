//! `node-role-as-default`, `loose-role-restriction`, `role-not-allowed`, `open-at-boot`, `host-network-role`,
//! `misplaced-role` and `no-node-restriction`.

use serde_json::{Value, json};
use testbed::Object;

use crate::harness::{TestCluster, daemon_set, object, workload};

tests! {
    the_nodes_role_as_default_is_named,
    restrictions_are_turned_on_and_anchored,
    annotations_that_cannot_work_are_named,
    the_default_manifest_restricts_and_refused_roles_are_named,
    nodes_that_are_open_after_a_reboot_are_named,
    credentials_servers_need_node_restriction,
}

const LOOSE: &str = "loose-role-restriction";
const ALLOWED: &str = "iam.amazonaws.com/allowed-roles";

fn role(name: &str) -> Value {
    json!({"metadata": {"annotations": {"iam.amazonaws.com/role": name}}})
}

fn deployment(name: &str, pod: Value) -> Value {
    workload("Deployment", name, &[name], json!({})).with(json!({"spec": {"template": pod}}))
}

fn the_nodes_role_as_default_is_named() {
    let cluster = &TestCluster::shared();
    cluster.put(daemon_set("agent", &["kube2iam", "--auto-discover-default-role=true"]));
    cluster.put(deployment("blog", json!({})));
    cluster.put(deployment("cluster-autoscaler", json!({})));
    cluster.put(deployment("has-a-role", role("own")));
    let audit = cluster.audit(&[]);
    let affected =
        &audit.has("node-role-as-default", "warning", &["2 workloads, of which the first 1"])["affected"];
    assert_eq!(
        *affected,
        json!(["kube-system/deployment/cluster-autoscaler", "kube-system/deployment/blog"])
    );
    cluster.find_and_fix("node-role-as-default", "warning", &[]);
}

fn restrictions_are_turned_on_and_anchored() {
    let cluster = &TestCluster::shared();
    let allowed = || cluster.api().get("/api/v1/namespaces/shop")["metadata"]["annotations"][ALLOWED].clone();
    let allow = |patterns: &str| {
        cluster.api().apply(
            object("Namespace", "shop").with(json!({"metadata": {"annotations": {ALLOWED: patterns}}})),
        )
    };
    let shop = cluster.api().create(object("Namespace", "shop"));
    cluster.put(deployment("cart", role("it's$/cart")).in_namespace("shop"));
    cluster.put(deployment("greedy", role("*")).in_namespace("shop"));
    cluster.put(daemon_set("agent", &["kube2iam"]));
    cluster.find_and_fix(LOOSE, "warning", &["without --namespace-restrictions"]);
    assert_eq!(allowed(), r#"["it's$/cart"]"#);

    cluster.put(daemon_set("agent", &["kube2iam"]));
    allow(r#"["old"]"#);
    let refused = ["without --namespace-restrictions", "shop/deployment/cart (it's$/cart)"];
    cluster.shell(cluster.audit(&[]).fix(LOOSE, "warning", &refused));
    cluster.audit(&[]).has(LOOSE, "warning", &refused);
    allow(r#"["old", "it*"]"#);
    cluster.find_and_fix(LOOSE, "warning", &refused[..1]);

    let flags =
        ["--namespace-restrictions", "--namespace-restriction-format=regexp", "--auto-discover-base-arn"];
    allow(r#"["cart|pay", "team-.*"]"#);
    cluster.put(daemon_set("agent", &[&["nodegate", "iam"], &flags[..]].concat()));
    cluster.find_and_fix(LOOSE, "warning", &["such as cart|pay", "Namespaces: shop"]);
    cluster.put(daemon_set("agent", &[&["kube2iam"], &flags[..]].concat()));
    cluster.find_and_fix(LOOSE, "warning", &["such as cart|pay"]);
    assert_eq!(allowed(), r#"["cart$","pay$","team-.*"]"#);

    allow(r#"[".*"]"#);
    cluster.audit(&[]).has(LOOSE, "note", &["allows every role"]);
    cluster.api().apply(shop);
}

fn annotations_that_cannot_work_are_named() {
    let cluster = &TestCluster::shared();
    let on_host = json!({"spec": {"hostNetwork": true}});
    cluster.put(deployment("no-role", on_host.clone()));
    cluster.put(deployment("ingress", role("dns").with(on_host)));
    cluster.put(deployment("backup", json!({})).with(role("bucket")));
    cluster.find_and_fix("host-network-role", "warning", &["Deployment kube-system/ingress", "dns"]);
    cluster.find_and_fix("misplaced-role", "warning", &["Deployment kube-system/backup", "bucket"]);
}

fn the_default_manifest_restricts_and_refused_roles_are_named() {
    let cluster = &TestCluster::shared();
    let api = cluster.api();
    for (name, annotations) in [("plain", json!({})), ("strict", json!({ALLOWED: r#"["web"]"#}))] {
        api.create(object("Namespace", name).with(json!({"metadata": {"annotations": annotations}})));
    }
    let manifest =
        cluster.run(crate::NODEGATE, &["manifests", "--component=iam", "--image=example/nodegate"]).stdout;
    let agent = yaml::documents::<Value>(&manifest, "manifest").unwrap().pop().unwrap();
    cluster.put(agent);
    cluster.put(deployment("web", role("web")).in_namespace("strict"));
    cluster.audit(&[]).is_quiet(LOOSE).is_quiet("role-not-allowed").is_quiet("open-at-boot");

    cluster.put(deployment("cart", role("cart")).in_namespace("plain"));
    cluster.find_and_fix("role-not-allowed", "warning", &["plain (cart)"]);
    assert_eq!(api.get("/api/v1/namespaces/plain")["metadata"]["annotations"][ALLOWED], r#"["cart"]"#);
    cluster.put(deployment("greedy", role("admin")).in_namespace("strict"));
    let audit = cluster.audit(&[]);
    assert!(
        !audit.fix("role-not-allowed", "warning", &["strict/deployment/greedy (admin)"]).contains("annotate")
    );

    // With the restrictions in force, what a tenant asks for is not offered as a command.
    api.create(object("Namespace", "tenant"));
    cluster.put(deployment("thief", role("admin")).in_namespace("tenant"));
    assert!(cluster.audit(&[]).fix("role-not-allowed", "warning", &["tenant (admin)"]).contains("annotate"));
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/nodegate-iam/status";
    api.request("PATCH", path, Some(&json!({"status": {"numberReady": 1}}))).expect("the API server answers");
    assert!(!cluster.audit(&[]).fix("role-not-allowed", "warning", &["tenant (admin)"]).contains("annotate"));
}

fn nodes_that_are_open_after_a_reboot_are_named() {
    let cluster = &TestCluster::shared();
    let guard = json!({"initContainers": [{"name": "nodegate-boot-guard", "image": "none"}]});
    cluster.put(daemon_set("booted", &["nodegate", "iam"]));
    cluster.audit(&[]).has("open-at-boot", "warning", &["On every node, its pod has no boot guard"]);

    let agent = cluster.put(daemon_set("booted", &["nodegate", "iam"]).with(crate::harness::pod_spec(guard)));
    let reports = [("shut", json!(null)), ("open", json!("the node does not run systemd"))];
    for (node, open) in reports {
        let ending = json!({"exitCode": 0, "message": json!({"version": 1, "open": open}).to_string()});
        let status = json!([{"name": "nodegate-boot-guard", "image": "none", "imageID": "", "state": {"terminated": ending}}]);
        let pod = object("Pod", node).with(agent["spec"]["template"].clone());
        let spec = json!({"nodeName": node, "serviceAccountName": "kube-proxy", "terminationGracePeriodSeconds": 0, "serviceAccount": "kube-proxy"});
        cluster.put(pod.with(json!({"spec": spec, "status": {"initContainerStatuses": status}})));
    }
    let audit = cluster.audit(&[]);
    assert_eq!(audit.has("open-at-boot", "warning", &["does not run systemd"])["affected"], json!(["open"]));
}

fn credentials_servers_need_node_restriction() {
    const ID: &str = "no-node-restriction";
    let cluster = TestCluster::start(1);
    let _node = cluster.add_node("worker");
    cluster.put(daemon_set("agent", &["nodegate", "iam", "--iam-server-namespace=kube-system"]));
    let audit = cluster.audit(&[]);
    audit.is_quiet(ID).has("iam-server-down", "critical", &["does not exist"]);

    cluster.servers()[0].set_flag("enable-admission-plugins", "ServiceAccount").restart();
    cluster.audit(&[]).has(ID, "critical", &["the kubelet of worker"]);
    assert!(!cluster.api().get("/api/v1/nodes/worker").to_string().contains("nodegate-doctor"));
}
