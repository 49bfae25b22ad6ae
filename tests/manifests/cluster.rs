//! The objects in a real API server, and what their identities may then do.

use std::path::Path;
use std::process::Command;

use model::{Component, Permission, STARTUP_TAINT_PERMISSION};
use serde_json::{Value, json};
use testbed::{Cluster, eventually, eventually_eq, scratch_file};

use crate::{CHART, HEADER, IMAGE, Outcome, SERVER, manifests, objects, pod};

const TAINT: &str = "example.com/no-iam";

/// One test, since a cluster takes longer to start than all of this.
#[test]
fn a_cluster_takes_every_manifest_and_grants_no_more_than_is_needed() {
    testbed::sealed(|| {
        let cluster = Cluster::start(1);
        let _type_checker = cluster.start_controllers(&["validatingadmissionpolicy-status-controller"]);
        // Admission wants one for any pod but a kubelet's mirror.
        post(
            &cluster,
            "/api/v1/namespaces/kube-system/serviceaccounts",
            &json!({"metadata": {"name": "default"}}),
        );
        the_chart_installs_and_leaves(&cluster);
        every_style_applies_without_a_warning(&cluster);
        each_account_has_its_permissions_and_no_others(&cluster);
        the_agent_may_only_lift_its_own_nodes_taint(&cluster);
        the_static_pods_instructions_issue_a_working_identity(&cluster);
    });
}

fn run(cluster: &Cluster, program: &str, kubeconfig: &Path, arguments: &[&str], input: &str) -> Outcome {
    let mut command = Command::new(program);
    command.env("HOME", "/run/home").arg("--kubeconfig").arg(kubeconfig).args(arguments);
    cluster.gateway().run(|| Outcome::of(&mut command, input))
}

#[track_caller]
fn apply(cluster: &Cluster, flags: &str) {
    let yaml = manifests(flags, HEADER).success();
    let arguments = ["apply", "--server-side", "--validate=strict", "--warnings-as-errors", "--filename=-"];
    run(cluster, "kubectl", cluster.admin_kubeconfig(), &arguments, &yaml).success();
}

#[track_caller]
fn post(cluster: &Cluster, path: &str, object: &Value) -> Value {
    let response = cluster.api().request("POST", path, Some(object)).unwrap();
    assert_eq!(response.status, 201, "{}", response.body);
    response.json()
}

fn the_chart_installs_and_leaves(cluster: &Cluster) {
    let helm = |arguments: &[&str], values: Value| {
        let arguments = [arguments, &["--namespace=kube-system"]].concat();
        run(cluster, "helm", cluster.admin_kubeconfig(), &arguments, &values.to_string())
    };
    let install = |values| helm(&["install", "nodegate", CHART, "--values=-"], values);
    install(json!({"image": IMAGE, "apiServers": [SERVER], "style": "static-pod"}))
        .assert_refused("helm template");
    let notes = install(json!({"image": IMAGE, "component": "iam", "startupTaint": TAINT})).success();
    assert!(notes.contains("daemonset/nodegate-iam") && notes.contains("nodegate doctor"), "{notes}");
    let tokens_after_upgrade = |arguments: &[&str]| {
        let values = json!({"image": IMAGE, "component": "iam", "args": arguments});
        helm(&["upgrade", "nodegate", CHART, "--values=-"], values).success();
        let agent = cluster.api().get("/apis/apps/v1/namespaces/kube-system/daemonsets/nodegate-iam");
        agent["spec"].to_string().contains("--require-imdsv2=new-pods")
    };
    let upgrades = [&[][..], &["--require-imdsv2=false"], &[]];
    assert_eq!(upgrades.map(tokens_after_upgrade), [true, false, false]);
    helm(&["uninstall", "nodegate"], Value::Null).success();
}

/// Each goes over the one before, so a change of style needs no deletion.
fn every_style_applies_without_a_warning(cluster: &Cluster) {
    for flags in [
        "PROXY --style=in-cluster --node-selector=a=b --toleration=c=d:NoExecute --env=A=b --image-pull-secret=a",
        "PROXY --style=in-cluster --config=/dev/stdin -- --v=2",
        "PROXY --config=/dev/stdin",
        "PROXY --style=static-pod --config=/dev/stdin",
        "PROXY --component=iam --style=configmap",
        "IAM --namespace=default",
        "IAM --iam-server",
        "IAM",
    ] {
        apply(cluster, flags);
    }
}

fn may(cluster: &Cluster, user: &str, permission: &Permission) -> Vec<bool> {
    let ask = |verb| {
        let attributes = json!({"group": permission.group, "resource": permission.resource, "name": permission.name, "verb": verb});
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        post(cluster, "/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)["status"]["allowed"]
            == true
    };
    permission.verbs.iter().map(ask).collect()
}

fn account(component: Component) -> String {
    format!("system:serviceaccount:kube-system:{}", component.object_name())
}

fn each_account_has_its_permissions_and_no_others(cluster: &Cluster) {
    let core = |resource, verbs| Permission { resource, verbs, ..STARTUP_TAINT_PERMISSION };
    let (proxy, iam) = (Component::Proxy, Component::Iam);
    for (user, component, foreign) in [
        (account(proxy), proxy, core("pods", &["list"])),
        ("system:kube-proxy".to_owned(), proxy, core("pods", &["list"])),
        (account(iam), iam, core("nodes", &["list"])),
    ] {
        for permission in component.permissions() {
            eventually_eq(&format!("{user} has {permission:?}"), false, || {
                may(cluster, &user, permission).contains(&false)
            });
        }
        let writes = &["create", "update", "patch", "delete"];
        for permission in
            [foreign, core("nodes", writes), core("pods", writes), core("secrets", &["get", "list"])]
        {
            assert!(!may(cluster, &user, &permission).contains(&true), "{user} has {permission:?}");
        }
    }
}

fn the_agent_may_only_lift_its_own_nodes_taint(cluster: &Cluster) {
    let flags = format!("IAM --startup-taint={TAINT}");
    apply(cluster, &flags);
    let [ours, other] = [TAINT, "other"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
    for name in ["own", "foreign"] {
        cluster.add_node(name);
        let taints = json!({"spec": {"taints": [ours, other]}});
        cluster.api().request("PATCH", &format!("/api/v1/nodes/{name}"), Some(&taints)).unwrap();
    }
    let mut agent = json!({"metadata": {"name": "agent"}, "spec": pod(&objects(&flags))["spec"]});
    agent["spec"]["nodeName"] = "own".into();
    post(cluster, "/api/v1/namespaces/kube-system/pods", &agent);

    let server = json!({
        "server": cluster.servers()[0].url(),
        "certificate-authority": cluster.authority().folder().join("ca.crt"),
    });
    let [bound, unbound] = [
        cluster.api().pod_token("kube-system", "nodegate-iam", "agent"),
        cluster.api().token("kube-system", "nodegate-iam"),
    ]
    .map(|token| scratch_file(&testbed::kubeconfig(server.clone(), json!({"token": token}))));
    // From a file, kubectl does not first read the node, which the agent may not.
    let patch = |kubeconfig: &Path, node: &str, change: &Value, mode: &str| {
        let object = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}});
        let arguments = ["patch", "--filename=-", "--type=merge", mode, "--patch", &change.to_string()];
        run(cluster, "kubectl", kubeconfig, &arguments, &object.to_string())
    };
    let attempt =
        |kubeconfig: &Path, node, change: &Value| patch(kubeconfig, node, change, "--dry-run=server");

    let lift = json!({"spec": {"taints": [other]}});
    eventually("the policy is in force", || match attempt(&bound, "foreign", &lift) {
        outcome if outcome.stderr.contains("only the node that its pod's token names") => Ok(()),
        outcome => Err(outcome),
    });
    attempt(&unbound, "own", &lift).assert_refused("only the node that its pod's token names");
    for (change, cause) in [
        (json!({"spec": {"taints": null}}), "only remove the taint"),
        (
            json!({"spec": {"taints": [other, {"key": "new", "effect": "NoExecute"}]}}),
            "only remove the taint",
        ),
        (json!({"spec": {"taints": [other], "unschedulable": true}}), "nothing but taints"),
        (json!({"spec": {"taints": [other]}, "metadata": {"labels": {"a": "b"}}}), "nothing but taints"),
        (
            json!({"spec": {"taints": [other]}, "metadata": {"finalizers": ["a.example/b"]}}),
            "nothing but taints",
        ),
    ] {
        attempt(&bound, "own", &change).assert_refused(cause);
    }
    patch(&bound, "own", &lift, "--dry-run=none").success();
    assert_eq!(cluster.api().get("/api/v1/nodes/own")["spec"]["taints"], json!([other]));

    // Nobody else is held to it, and the controller finds no fault with its expressions.
    attempt(cluster.admin_kubeconfig(), "foreign", &json!({"spec": {"taints": null}})).success();
    for name in ["nodegate-iam", "nodegate-iam-server"] {
        let policy = format!("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/{name}");
        let checked = eventually("the policy is checked", || {
            cluster.api().get(&policy)["status"].get("typeChecking").cloned().ok_or(())
        });
        assert_eq!(checked, json!({}));
    }
}

fn the_static_pods_instructions_issue_a_working_identity(cluster: &Cluster) {
    let manifest = manifests("PROXY --style=static-pod", "").success();
    let command = manifest.split_once("; kubeadm ").and_then(|(_, rest)| rest.split_once(" >")).unwrap().0;
    // On a real control plane these are the defaults.
    let machine = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "kubernetesVersion": "v1.34.3",
        "certificatesDir": cluster.authority().folder(),
        "encryptionAlgorithm": "ECDSA-P256",
    });
    let config = format!("--config={}", scratch_file(&machine.to_string()).display());
    let arguments: Vec<_> = command.split(' ').chain([config.as_str()]).collect();
    let kubeconfig = scratch_file(&cluster.servers()[0].host().exec("kubeadm", &arguments));
    assert!(
        run(cluster, "kubectl", &kubeconfig, &["auth", "whoami"], "").success().contains("system:kube-proxy")
    );
    run(cluster, "kubectl", &kubeconfig, &["get", "services", "--all-namespaces"], "").success();
}
