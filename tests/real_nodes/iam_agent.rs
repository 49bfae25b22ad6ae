//! The IAM agent, with moto as STS and a stand-in metadata service at a test address.

use std::fs;
use std::os::unix::net::UnixListener;

use serde_json::{Value, json};
use testbed::iam::{Aws, BASE_ARN, CREDENTIALS, grant, metadata_address, pod_object};
use testbed::real::{BUSYBOX, KUBE2IAM, Mode, NODEGATE, RealCluster, RealNode};
use testbed::{Family, Object, eventually_eq, sealed};

use crate::commands::expect;
use crate::{assert_unprivileged, start_cluster};

const STARTUP_TAINT: &str = "example.com/no-roles-yet";

#[test]
fn pods_get_their_roles_under_nodegates_manifests_and_under_kube2iams() {
    sealed(|| {
        let cluster = start_cluster();
        let aws = Aws::start(&cluster);
        // The agent reaches the API through the `kubernetes` Service.
        cluster.install_kube_proxy(Mode::Nftables);
        cluster.kubectl(&["taint", "node", cluster.worker().name(), &format!("{STARTUP_TAINT}:NoSchedule")]);

        // Only the worker has systemd's socket, so only there does the agent install its unit.
        fs::create_dir_all("/run/systemd").expect("create a folder");
        let _systemd = cluster.worker().run(|| UnixListener::bind("/run/systemd/private")).expect("listen");
        let allowed = r#"iam.amazonaws.com/allowed-roles=["first-*", "second-*", "third-*"]"#;
        cluster.kubectl(&["annotate", "namespace", "default", allowed]);

        cluster.apply(own_manifests(&cluster, &aws));
        cluster.wait_for_rollout("nodegate-iam");
        assert_eq!(cluster.nodes().each_ref().map(has_unit), [false, true]);
        let audit = cluster.worker().shell(&format!(
            "{} doctor --kubeconfig {} -o json || true",
            env!("CARGO_BIN_EXE_nodegate"),
            cluster.admin_kubeconfig().display()
        ));
        let audit: Value = audit.parse().expect("the report is JSON");
        let is_about_agent = |it: &&Value| it["object"] == "DaemonSet kube-system/nodegate-iam";
        let findings: Vec<_> =
            audit["findings"].as_array().into_iter().flatten().filter(is_about_agent).collect();
        assert_eq!(
            json!(Vec::from_iter(findings.iter().map(|it| [&it["id"], &it["affected"][0]]))),
            json!([["open-at-boot", cluster.control_plane().name()]])
        );
        cluster.nodes().iter().for_each(assert_unprivileged);
        assert_pods_get_roles(&cluster, &aws, "first");
        eventually_eq("the startup taint is lifted", Value::Null, || {
            cluster.api().get(&format!("/api/v1/nodes/{}", cluster.worker().name()))["spec"]["taints"].take()
        });

        cluster.kubectl(&["-n", "kube-system", "delete", "daemonset", "nodegate-iam"]);
        cluster.wait_for_pods("app.kubernetes.io/component=iam", 0);
        grant(cluster.api(), "kube2iam", &[]);
        cluster.api().create(kube2iam_daemon_set(&aws));
        cluster.wait_for_rollout("kube2iam");
        assert_pods_get_roles(&cluster, &aws, "second");

        install_takes_over_and_uninstall_hands_back(&cluster, &aws);
    });
}

/// No image of kube2iam is available, so a web server takes its name, flags and port.
fn install_takes_over_and_uninstall_hands_back(cluster: &RealCluster, aws: &Aws) {
    let mut stand_in = kube2iam_daemon_set(aws);
    let pod = &mut stand_in["spec"]["template"]["spec"];
    pod["terminationGracePeriodSeconds"] = 1.into();
    let container = &mut pod["containers"][0];
    let flags: Vec<String> = serde_json::from_value(container["args"].take()).expect("they are words");
    let script = format!(
        "printf '#!/bin/sh\\nexec httpd -f -p 8181' >/bin/kube2iam; chmod +x /bin/kube2iam; exec kube2iam {}",
        flags.join(" ")
    );
    (container["image"], container["command"]) = (BUSYBOX.into(), json!(["sh", "-c", script]));
    container["readinessProbe"] = Value::Null;
    container["lifecycle"] = json!({"preStop": {"exec": {"command": ["true"]}}});
    cluster.api().apply(stand_in);
    cluster.wait_for_rollout("kube2iam");
    let has_redirect = |node: &RealNode| node.exec("nft", &["list", "tables"]).contains("nodegate-iam");
    cluster.nodes().iter().for_each(|node| drop(node.exec("nft", &["delete table ip nodegate-iam"])));

    let quickly = ["--component=iam", "--yes", "--canary-wait=1s"];
    cluster.run("nodegate", &[&["install", "--image", NODEGATE], &quickly[..]].concat());
    assert_pods_get_roles(cluster, aws, "third");
    let lost = ["got the keys of", "it now gets none", "rolled back"];
    expect(cluster, "install --component=iam --set=iam-role-key=example.com/role", 1, &lost);
    expect(cluster, "install --component=iam --set=verbose=true", 0, &["pods still get their keys"]);
    // The rule that kube2iam would write.
    for node in cluster.nodes() {
        let (from, to) = (metadata_address(Family::V4).ip(), node.ip(Family::V4));
        node.shell(&format!(
            "iptables-nft -t nat -A PREROUTING -p tcp -d {from} --dport 80 -i {} -j DNAT --to {to}:8181",
            RealNode::BRIDGE
        ));
    }
    // The web server gives no keys, so the check would rightly roll this back.
    cluster.run("nodegate", &[&["uninstall", "--no-check"], &quickly[..]].concat());
    cluster.wait_for_pods("name=kube2iam", 2);
    assert!(!cluster.nodes().iter().any(|node| has_redirect(node) || has_unit(node)));
}

fn has_unit(node: &RealNode) -> bool {
    node.path("/etc/systemd/system/sysinit.target.wants/nodegate-iam-guard.service").is_symlink()
}

fn flags() -> [String; 2] {
    let [ipv4, ipv6] = Family::BOTH.map(|family| metadata_address(family).ip());
    [format!("--metadata-addr={ipv4},{ipv6}"), format!("--base-role-arn={BASE_ARN}")]
}

/// The environment variables that point the AWS SDK at moto and the fake metadata service.
pub fn variables(aws: &Aws) -> Vec<(String, String)> {
    let command = aws.command("true");
    let text = command.get_envs().filter_map(|(name, value)| Some((name.to_str()?, value?.to_str()?)));
    text.filter(|(name, _)| name.starts_with("AWS_"))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

pub fn own_manifests(cluster: &RealCluster, aws: &Aws) -> String {
    let variables: Vec<_> =
        variables(aws).iter().map(|(name, value)| format!("--env={name}={value}")).collect();
    let mut arguments =
        vec!["manifests", "--component=iam", "--image", NODEGATE, "--startup-taint", STARTUP_TAINT];
    let flags = flags();
    arguments
        .extend(variables.iter().map(String::as_str).chain(["--"]).chain(flags.iter().map(String::as_str)));
    cluster.run("nodegate", &arguments)
}

/// A DaemonSet as kube2iam's users write it, with `args` and no `command`.
fn kube2iam_daemon_set(aws: &Aws) -> Value {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let mut env = vec![field("HOST_IP", "status.podIP"), field("NODE_NAME", "spec.nodeName")];
    env.extend(variables(aws).iter().map(|(name, value)| json!({"name": name, "value": value})));
    let stock = [
        "--app-port=8181",
        "--namespace-restrictions",
        "--iptables=true",
        "--host-ip=$(HOST_IP)",
        "--node=$(NODE_NAME)",
    ];
    let container = json!({
        "name": "kube2iam",
        "image": KUBE2IAM,
        "args": Vec::from_iter(stock.map(String::from).into_iter().chain(flags())),
        "env": env,
        "ports": [{"name": "http", "containerPort": 8181, "hostPort": 8181}],
        "readinessProbe": {"httpGet": {"path": "/healthz", "port": 8181}, "periodSeconds": 1},
        "securityContext": {"privileged": true},
    });
    let pod = json!({
        "serviceAccountName": "kube2iam",
        "hostNetwork": true,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
    });
    let labels = json!({"name": "kube2iam"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": spec})
        .named("kube2iam")
        .in_namespace("kube-system")
}

/// Starts a pod on each node. Each has a role of the pod's name.
fn assert_pods_get_roles(cluster: &RealCluster, aws: &Aws, round: &str) {
    // The nodes have room for few pods.
    cluster.kubectl(&["delete", "pods", "-l=round", "--now"]);
    let names = cluster.nodes().each_ref().map(|node| {
        let name = format!("{round}-{}", node.name());
        let pod = pod_object("default", &name, node.name(), Some(&name)).label("round", round);
        cluster.api().create(pod.with(json!({"spec": {"containers": [{"name": "main", "image": BUSYBOX}]}})));
        name
    });
    cluster.wait_for_pods(&format!("round={round}"), 2);
    let url = format!("http://{}{CREDENTIALS}", metadata_address(Family::V4));
    for name in names {
        // As an SDK does: a token, the role's name, and then its credentials. This wget cannot send a PUT.
        let put = "PUT /latest/api/token HTTP/1.0\\r\\nX-aws-ec2-metadata-token-ttl-seconds: 60\\r\\n\\r\\n";
        let script = format!(
            "token=$(printf '{put}' | nc {} 80 | tail -n1)
             get() {{ wget -qO- --header \"X-aws-ec2-metadata-token: $token\" {url}$1; }}
             get $(get)",
            metadata_address(Family::V4).ip()
        );
        let reply: Value = cluster
            .kubectl(&["exec", &name, "--", "sh", "-c", &script])
            .parse()
            .expect("credentials are JSON");
        assert_eq!(
            aws.owner(reply["AccessKeyId"].as_str().expect("there is a key")),
            format!("{BASE_ARN}{name}")
        );
    }
}
