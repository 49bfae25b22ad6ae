//! The chart, rendered by the real Helm, beside the command.

use std::process::Command;

use clap::CommandFactory;
use manifests::Settings;
use model::Component;
use serde_json::{Value, json};
use testbed::Object;

use crate::{CHART, HEADER, IMAGE, Outcome, SERVER, manifests};

/// Helm reads no cluster here.
fn helm(verb: &str, namespace: &str, values: &Value) -> Outcome {
    let mut values = values.clone();
    let is_iam = values["component"] == "iam";
    let entries = values.as_object_mut().unwrap();
    entries.entry("image").or_insert(IMAGE.into());
    entries.entry("apiServers").or_insert(if is_iam { json!([]) } else { json!([SERVER]) });
    let mut command = Command::new("helm");
    command.args([verb, CHART, "--kubeconfig=/dev/null", "--values=-", "--namespace", namespace]);
    Outcome::of(command.args((verb == "lint").then_some("--strict")), values.to_string())
}

/// Helm has its own order.
#[track_caller]
fn assert_same(values: &Value, mut expected: Vec<Value>) {
    let namespace = expected[0]["metadata"]["namespace"].as_str().unwrap();
    let mut rendered = helm("template", namespace, values).objects();
    // Only the chart has an object that tells of its rules once the release is gone.
    rendered.retain(|object| object["metadata"]["labels"]["nodegate/leftovers"].is_null());
    // Without a cluster, the chart allows for one dead node. Whoever applies manifests sees a stalled update.
    let is_node_daemon =
        |it: &Value| it["kind"] == "DaemonSet" && it["metadata"]["name"] != "nodegate-iam-server";
    for daemon_set in expected.iter_mut().filter(|object| is_node_daemon(object)) {
        daemon_set["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"] = 2.into();
    }
    for objects in [&mut rendered, &mut expected] {
        objects.sort_by_key(|object| [&object["kind"], &object["metadata"]["name"]].map(Value::to_string));
        objects.iter_mut().for_each(Value::sort_all_objects);
    }
    assert!(
        rendered == expected,
        "with {values}\nthe chart: {}\nthe command: {}",
        json!(rendered),
        json!(expected)
    );
}

#[test]
fn every_style_of_the_proxy_matches() {
    let config = format!(
        "# /old\n{HEADER}clientConnection:\n  kubeconfig: '/old' # a\n\nhealthzBindAddress: '[::1]:9000'\n\n"
    );
    let choices = [
        ("", json!({})),
        // As in a file whose keys have no values.
        (
            "",
            json!({"args": null, "env": null, "nodeSelector": null, "podLabels": null, "podAnnotations": null}),
        ),
        ("--config=/dev/stdin", json!({"config": config})),
        ("--config=/dev/stdin", json!({"config": format!("\u{feff}{}", HEADER.replace('\n', "\r\n"))})),
        (
            "--namespace=no --image-pull-policy=Never --not-cluster-ip --api-server=[2001:db8::1],a.example,a.example",
            json!({
                "imagePullPolicy": "Never",
                "notClusterIP": true,
                "apiServers": [SERVER, "https://[2001:db8::1]", "https://a.example/", "https://a.example:443"],
            }),
        ),
        (
            "--env=NODE_NAME=on --env=A=1 -- --hostname_override=a --healthz-bind-address=$(HOST_IP):9000 -v=2",
            json!({
                "env": [{"name": "NODE_NAME", "value": "on"}, {"name": "A", "value": "1"}],
                "args": ["--hostname_override=a", "--healthz-bind-address=$(HOST_IP):9000", "-v=2"],
            }),
        ),
        (
            "-- --healthz-bind-address=::1 --healthz-port=9001",
            json!({"args": ["--healthz-bind-address=::1", "--healthz-port=9001"]}),
        ),
    ];
    for style in ["configmap", "in-cluster", "static-pod"] {
        for (flags, mut values) in choices.clone() {
            let command = manifests(
                &format!("PROXY --style={style} {flags}"),
                values["config"].as_str().unwrap_or_default(),
            );
            values["style"] = style.into();
            assert_same(&values, command.objects());
        }
    }
}

#[test]
fn the_agent_and_every_narrowing_match() {
    let exists = |effect| json!({"operator": "Exists", "effect": effect});
    for (flags, values) in [
        ("IAM", json!({"component": "iam"})),
        (
            "IAM --boot-guard=false -- --require-imdsv2=false",
            json!({"component": "iam", "bootGuard": false, "args": ["--require-imdsv2=false"]}),
        ),
        ("IAM -n a --startup-taint=a.example/b", json!({"component": "iam", "startupTaint": "a.example/b"})),
        ("PROXY --component=iam", json!({"component": "iam", "apiServers": [SERVER]})),
        (
            "PROXY --component=iam --style=configmap",
            json!({"component": "iam", "apiServers": [SERVER], "style": "configmap"}),
        ),
        (
            "IAM --toleration=:NoSchedule --toleration=:NoExecute -- --app-port=8282 --iptables=false",
            json!({
                "component": "iam",
                "tolerations": [exists("NoSchedule"), exists("NoExecute")],
                "args": ["--app-port=8282", "--iptables=false"],
            }),
        ),
        (
            "IAM --allow-uncovered-nodes --toleration=:NoExecute --startup-taint=a",
            json!({"component": "iam", "allowUncoveredNodes": true, "tolerations": [exists("NoExecute")], "startupTaint": "a"}),
        ),
        (
            "PROXY --node-selector=on=true --toleration=node.kubernetes.io/not-ready --image-pull-secret=1",
            json!({
                "nodeSelector": {"on": "true"},
                "tolerations": [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}],
                "imagePullSecrets": ["1"],
            }),
        ),
    ] {
        assert_same(&values, manifests(flags, "").objects());
    }
}

#[test]
fn the_credentials_servers_match() {
    let label = "node-restriction.kubernetes.io/iam-server";
    let arguments =
        ["--sts-rate=9", "--status-port=9000", "--iam-role-key=a.example/role", "--app-port=8282"];
    for (flags, values) in [
        ("IAM --iam-server".to_owned(), json!({})),
        (
            format!("PROXY --component=iam --style=configmap -n a --iam-server-nodes={label}=true --env=A=b"),
            json!({
                "apiServers": [SERVER], "style": "configmap", "env": [{"name": "A", "value": "b"}],
                "iamServer": {"nodeSelector": {label: "true"}},
            }),
        ),
        (
            format!("IAM --iam-server --startup-taint=a -- {}", arguments.join(" ")),
            json!({"startupTaint": "a", "args": arguments}),
        ),
    ] {
        let values = values.with(json!({"component": "iam", "iamServer": {"enabled": true}}));
        assert_same(&values, manifests(&flags, "").objects());
    }
}

/// The chart lists them by hand.
#[test]
fn the_servers_get_every_flag_that_they_have() {
    let server = iam_config::ServerOptions::command();
    let reserved = manifests::reserved_flags(Component::Iam);
    let names = server.get_arguments().filter_map(|it| it.get_long()).filter(|it| !reserved.contains(it));
    let value =
        |name: &str| if name.ends_with("-port") { 9000 + usize::from(name == "status-port") } else { 0 };
    let flags = Vec::from_iter(names.map(|name| format!("--{name}={}", value(name))));
    let values = json!({"component": "iam", "iamServer": {"enabled": true}, "args": flags});
    let objects = helm("template", "kube-system", &values).objects();
    let has = |name: &str, flag: &str| {
        let found = objects.iter().find(|it| it["kind"] == "DaemonSet" && it["metadata"]["name"] == name);
        found.unwrap()["spec"]["template"]["spec"]["containers"][0]["args"]
            .as_array()
            .unwrap()
            .contains(&flag.into())
    };
    for flag in &flags {
        let is_shared = !manifests::is_server_only_flag(&proxy_config::flag_name(flag).unwrap());
        assert_eq!(
            [has("nodegate-iam-server", flag), has("nodegate-iam", flag)],
            [true, is_shared],
            "{flag}"
        );
    }
}

#[test]
fn the_values_that_have_no_flag_match_the_library() {
    let settings = Settings {
        api_servers: vec![SERVER.to_owned()],
        config: Some(format!("{HEADER}mode: nftables\n")),
        affinity: crate::typed(
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []}}}),
        ),
        pod_labels: [("team", "net"), ("app.kubernetes.io/name", "other")]
            .map(|(a, b)| (a.into(), b.into()))
            .into(),
        pod_annotations: [("note".into(), "{{ a }}: 'b'\n---\n".into())].into(),
        resources: crate::typed(json!({"limits": {"memory": "1Gi"}})),
        env_from: vec![crate::typed(json!({"secretRef": {"name": "a"}}))],
        // Where the values mount the lock already, ours must not clash with it.
        volumes: vec![crate::typed(json!({"name": "a", "hostPath": {"path": "/run/xtables.lock"}}))],
        volume_mounts: vec![crate::typed(json!({"name": "a", "mountPath": "/run/xtables.lock"}))],
        ..Settings::new(Component::Proxy, IMAGE)
    };
    let values = json!({
        "config": {"mode": "nftables"},
        "affinity": settings.affinity,
        "podLabels": settings.pod_labels,
        "podAnnotations": settings.pod_annotations,
        "resources": settings.resources,
        "envFrom": settings.env_from,
        "volumes": settings.volumes,
        "volumeMounts": settings.volume_mounts,
    });
    assert_same(&values, crate::objects_of(&settings));
}

#[test]
fn it_refuses_what_would_be_unsafe_or_never_start() {
    let with_servers =
        |values: Value| values.with(json!({"component": "iam", "iamServer": {"enabled": true}}));
    for (values, cause) in [
        (json!({"iamServer": {"enabled": true}}), "set component to iam"),
        (json!({"component": "iam", "iamServer": {"nodeSelector": {"a": "b"}}}), "set iamServer.enabled"),
        (json!({"component": "iam", "args": ["--sts-rate=3"]}), "a flag of the credentials servers"),
        (with_servers(json!({"args": ["--listen-port=443"]})), "cannot listen on port 443"),
        (with_servers(json!({"args": ["--metrics-port=8182"]})), "cannot listen on port 8182"),
        (
            with_servers(json!({"iamServer": {"nodeSelector": {"role": "trusted"}}})),
            "a worker can give itself",
        ),
        (with_servers(json!({"env": [{"name": "AWS_ACCESS_KEY_ID", "value": "a"}]})), "on every worker"),
        (with_servers(json!({"envFrom": [{"secretRef": {"name": "aws"}}]})), "envFrom would put the Secret"),
        (
            with_servers(json!({"volumeMounts": [{"name": "a", "mountPath": "/root/.aws"}]})),
            "on every worker",
        ),
        (with_servers(json!({"args": ["--auto-discover-default-role"]})), "cannot go with iamServer"),
        (json!({"image": ""}), "image is missing"),
        (json!({"image": "https://a/b"}), "image"),
        (json!({"apiServer": SERVER}), "apiServer"),
        (json!({"apiServers": []}), "apiServers is missing"),
        (json!({"apiServers": ["http://a.example"]}), "apiServers"),
        (json!({"apiServers": ["https://10.96.0.1"]}), "set notClusterIP"),
        (json!({"apiServers": ["https://kubernetes.default.svc"]}), "set notClusterIP"),
        (json!({"args": ["--master=a"]}), "--master follows from"),
        (json!({"args": ["--healthz-bind-address=0.0.0.0:80"]}), "NET_ADMIN alone"),
        (json!({"config": format!("{HEADER}---\nkind: InitConfiguration\n")}), "one KubeProxyConfiguration"),
        (json!({"startupTaint": "a"}), "set component to iam"),
        (json!({"style": "static-pod", "nodeSelector": {"a": "b"}}), "cannot place a static pod"),
        (json!({"style": "static-pod", "volumes": [{"name": "a", "secret": {}}]}), "cannot use a Secret"),
        (json!({"component": "iam", "style": "static-pod"}), "for the proxy alone"),
        (json!({"component": "iam", "startupTaint": "a'||true||'"}), "startupTaint"),
        (json!({"component": "iam", "nodeSelector": {"a": "b"}}), "set allowUncoveredNodes"),
        (json!({"component": "iam", "tolerations": [{"key": "a"}]}), "set allowUncoveredNodes"),
    ] {
        helm("template", "kube-system", &values).assert_refused(cause);
    }
}

#[test]
fn it_passes_lint_and_has_the_binarys_version() {
    for values in [json!({}), json!({"component": "iam", "startupTaint": "a"})] {
        helm("lint", "kube-system", &values).success();
    }
    let chart: Vec<Value> =
        yaml::documents(&std::fs::read(format!("{CHART}/Chart.yaml")).unwrap(), "chart").unwrap();
    for key in ["version", "appVersion"] {
        assert_eq!(chart[0][key].as_str(), Some(env!("CARGO_PKG_VERSION")));
    }
}

#[track_caller]
fn daemon_set(values: Value) -> Value {
    helm("template", "kube-system", &values)
        .objects()
        .into_iter()
        .find(|it| it["kind"] == "DaemonSet")
        .unwrap()
}

#[test]
fn the_image_may_be_given_in_parts() {
    let digest = format!("sha256:{}", "0".repeat(64));
    for (parts, reference) in [
        (json!({}), concat!("a.example/b:", env!("CARGO_PKG_VERSION")).to_owned()),
        (json!({"tag": "1.10"}), "a.example/b:1.10".to_owned()),
        (json!({"tag": 20270102}), "a.example/b:20270102".to_owned()),
        (json!({"digest": digest}), format!("a.example/b@{digest}")),
        (json!({"tag": "1", "digest": digest}), format!("a.example/b:1@{digest}")),
    ] {
        let mut image = parts.clone();
        image["repository"] = "a.example/b".into();
        assert_eq!(
            daemon_set(json!({"image": image}))["spec"]["template"]["spec"]["containers"][0]["image"],
            reference
        );
    }
}

#[test]
fn pull_secrets_may_have_the_shape_that_a_pod_gives_them() {
    let pod = &daemon_set(json!({"imagePullSecrets": ["a", {"name": "b"}]}))["spec"]["template"]["spec"];
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "a"}, {"name": "b"}]));
}

#[test]
fn the_pace_of_an_update_and_the_priority_can_be_chosen() {
    let strategy = json!({"rollingUpdate": {"maxUnavailable": "10%"}});
    let spec = &daemon_set(
        json!({"updateStrategy": strategy, "minReadySeconds": 0, "priorityClassName": "high"}),
    )["spec"];
    let chosen = [
        &spec["updateStrategy"]["rollingUpdate"]["maxUnavailable"],
        &spec["minReadySeconds"],
        &spec["template"]["spec"]["priorityClassName"],
    ];
    assert_eq!(json!(chosen), json!(["10%", 0, "high"]));
    assert_eq!(
        daemon_set(json!({"updateStrategy": {"type": "OnDelete"}}))["spec"]["updateStrategy"],
        json!({"type": "OnDelete"})
    );
}

#[test]
fn common_labels_and_annotations_reach_every_object_but_not_the_selector() {
    let values = json!({
        "component": "iam", "startupTaint": "a", "style": "configmap", "apiServers": [SERVER],
        "podMonitor": {"enabled": true}, "alerts": {"enabled": true},
        "commonLabels": {"team": "net", "app.kubernetes.io/name": "other"}, "commonAnnotations": {"owner": "a: b"},
    });
    let (objects, daemon_set) = (helm("template", "kube-system", &values).objects(), daemon_set(values));
    for metadata in objects.iter().chain([&daemon_set["spec"]["template"]]).map(|it| &it["metadata"]) {
        let found = [
            &metadata["labels"]["team"],
            &metadata["labels"]["app.kubernetes.io/name"],
            &metadata["annotations"]["owner"],
        ];
        assert_eq!(found, ["net", "nodegate", "a: b"], "{metadata:?}");
    }
    assert_eq!(daemon_set["spec"]["selector"]["matchLabels"], json!(Component::Iam.labels()));
}
