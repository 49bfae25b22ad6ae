//! `node-role-as-default`, `loose-role-restriction`, `role-not-allowed`, `open-at-boot`, `host-network-role` and
//! `misplaced-role`.

use serde_json::{Value, json};
use testbed::Object;

use crate::Clinic;
use crate::clinic::{daemon_set, object, workload};

const LOOSE: &str = "loose-role-restriction";
const ALLOWED: &str = "iam.amazonaws.com/allowed-roles";

fn role(name: &str) -> Value {
    json!({"metadata": {"annotations": {"iam.amazonaws.com/role": name}}})
}

fn deployment(name: &str, pod: Value) -> Value {
    workload("Deployment", name, &[name], json!({})).with(json!({"spec": {"template": pod}}))
}

pub fn the_nodes_role_is_no_default(clinic: &Clinic) {
    clinic.put(daemon_set("agent", &["kube2iam", "--auto-discover-default-role=true"]));
    clinic.put(deployment("blog", json!({})));
    clinic.put(deployment("cluster-autoscaler", json!({})));
    clinic.put(deployment("has-a-role", role("own")));
    let audit = clinic.audit(&[]);
    let leaning =
        &audit.has("node-role-as-default", "warning", &["2 workloads, of which the first 1"])["affected"];
    assert_eq!(*leaning, json!(["kube-system/deployment/cluster-autoscaler", "kube-system/deployment/blog"]));
    clinic.mend("node-role-as-default", "warning", &[]);
}

pub fn restrictions_are_turned_on_and_anchored(clinic: &Clinic) {
    let allowed =
        || clinic.cluster.api().get("/api/v1/namespaces/shop")["metadata"]["annotations"][ALLOWED].clone();
    let allow = |patterns: &str| {
        clinic.cluster.api().apply(
            object("Namespace", "shop").with(json!({"metadata": {"annotations": {ALLOWED: patterns}}})),
        )
    };
    let shop = clinic.cluster.api().create(object("Namespace", "shop"));
    clinic.put(deployment("cart", role("it's$/cart")).in_namespace("shop"));
    clinic.put(deployment("greedy", role("*")).in_namespace("shop"));
    clinic.put(daemon_set("agent", &["kube2iam"]));
    clinic.mend(LOOSE, "warning", &["without --namespace-restrictions"]);
    assert_eq!(allowed(), r#"["it's$/cart"]"#);

    clinic.put(daemon_set("agent", &["kube2iam"]));
    allow(r#"["old"]"#);
    let refused = ["without --namespace-restrictions", "shop/deployment/cart (it's$/cart)"];
    clinic.shell(clinic.audit(&[]).fix(LOOSE, "warning", &refused));
    clinic.audit(&[]).has(LOOSE, "warning", &refused);
    allow(r#"["old", "it*"]"#);
    clinic.mend(LOOSE, "warning", &refused[..1]);

    let flags =
        ["--namespace-restrictions", "--namespace-restriction-format=regexp", "--auto-discover-base-arn"];
    allow(r#"["cart|pay", "team-.*"]"#);
    clinic.put(daemon_set("agent", &[&["nodegate", "iam"], &flags[..]].concat()));
    clinic.mend(LOOSE, "warning", &["such as cart|pay", "Namespaces: shop"]);
    clinic.put(daemon_set("agent", &[&["kube2iam"], &flags[..]].concat()));
    clinic.mend(LOOSE, "warning", &["such as cart|pay"]);
    assert_eq!(allowed(), r#"["cart$","pay$","team-.*"]"#);

    allow(r#"[".*"]"#);
    clinic.audit(&[]).has(LOOSE, "note", &["allows every role"]);
    clinic.cluster.api().apply(shop);
}

pub fn annotations_that_cannot_work_are_named(clinic: &Clinic) {
    let on_host = json!({"spec": {"hostNetwork": true}});
    clinic.put(deployment("no-role", on_host.clone()));
    clinic.put(deployment("ingress", role("dns").with(on_host)));
    clinic.put(deployment("backup", json!({})).with(role("bucket")));
    clinic.mend("host-network-role", "warning", &["Deployment kube-system/ingress", "dns"]);
    clinic.mend("misplaced-role", "warning", &["Deployment kube-system/backup", "bucket"]);
}

pub fn our_default_manifest_restricts_and_says_whom_it_refuses(clinic: &Clinic) {
    let api = clinic.cluster.api();
    for (name, annotations) in [("plain", json!({})), ("strict", json!({ALLOWED: r#"["web"]"#}))] {
        api.create(object("Namespace", name).with(json!({"metadata": {"annotations": annotations}})));
    }
    let manifest =
        clinic.run(crate::NODEGATE, &["manifests", "--component=iam", "--image=example/nodegate"]).stdout;
    let ours = yaml::parse(&manifest, "manifest").unwrap().pop().unwrap().deserialize::<Value>().unwrap();
    clinic.put(ours);
    clinic.put(deployment("web", role("web")).in_namespace("strict"));
    clinic.audit(&[]).is_quiet(LOOSE).is_quiet("role-not-allowed").is_quiet("open-at-boot");

    clinic.put(deployment("cart", role("cart")).in_namespace("plain"));
    clinic.mend("role-not-allowed", "warning", &["plain (cart)"]);
    assert_eq!(api.get("/api/v1/namespaces/plain")["metadata"]["annotations"][ALLOWED], r#"["cart"]"#);
    clinic.put(deployment("greedy", role("admin")).in_namespace("strict"));
    let audit = clinic.audit(&[]);
    assert!(
        !audit.fix("role-not-allowed", "warning", &["strict/deployment/greedy (admin)"]).contains("annotate")
    );

    // With the restrictions in force, what a tenant asks for is not offered as a command.
    api.create(object("Namespace", "tenant"));
    clinic.put(deployment("thief", role("admin")).in_namespace("tenant"));
    assert!(clinic.audit(&[]).fix("role-not-allowed", "warning", &["tenant (admin)"]).contains("annotate"));
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/nodegate-iam/status";
    api.request("PATCH", path, Some(&json!({"status": {"numberReady": 1}}))).expect("the API server answers");
    assert!(!clinic.audit(&[]).fix("role-not-allowed", "warning", &["tenant (admin)"]).contains("annotate"));
}

pub fn nodes_that_are_open_after_a_reboot_are_named(clinic: &Clinic) {
    let guard = json!({"initContainers": [{"name": "nodegate-boot-guard", "image": "none"}]});
    clinic.put(daemon_set("booted", &["nodegate", "iam"]));
    clinic.audit(&[]).has("open-at-boot", "warning", &["On every node, its pod has no boot guard"]);

    let agent = clinic.put(daemon_set("booted", &["nodegate", "iam"]).with(crate::clinic::pod_spec(guard)));
    let reports = [("shut", json!(null)), ("open", json!("the node does not run systemd"))];
    for (node, open) in reports {
        let ending = json!({"exitCode": 0, "message": json!({"version": 1, "open": open}).to_string()});
        let status = json!([{"name": "nodegate-boot-guard", "image": "none", "imageID": "", "state": {"terminated": ending}}]);
        let pod = object("Pod", node).with(agent["spec"]["template"].clone());
        let spec =
            json!({"nodeName": node, "serviceAccountName": "kube-proxy", "serviceAccount": "kube-proxy"});
        clinic.put(pod.with(json!({"spec": spec, "status": {"initContainerStatuses": status}})));
    }
    let audit = clinic.audit(&[]);
    assert_eq!(audit.has("open-at-boot", "warning", &["does not run systemd"])["affected"], json!(["open"]));
}
