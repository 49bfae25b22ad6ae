//! What the objects say.

use manifests::Settings;
use model::Component;
use serde_json::json;

use crate::{IMAGE, SERVER, container, manifests, objects, of_kind, pod};

#[test]
fn each_choice_has_its_objects_in_the_order_to_apply_them() {
    for (flags, expected) in [
        ("PROXY", "ServiceAccount ClusterRoleBinding ConfigMap DaemonSet"),
        ("PROXY --style=in-cluster", "ServiceAccount ClusterRoleBinding DaemonSet"),
        ("PROXY --style=static-pod", "Pod"),
        ("IAM", "ServiceAccount ClusterRole ClusterRoleBinding DaemonSet"),
        (
            "IAM --startup-taint=a",
            "ServiceAccount ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ClusterRole \
             ClusterRoleBinding DaemonSet",
        ),
    ] {
        let all = objects(flags);
        let kinds: Vec<_> = all.iter().map(|object| object["kind"].as_str().unwrap()).collect();
        assert_eq!(kinds.join(" "), expected);
        assert_eq!(manifests(flags, "").stdout, manifests(flags, "").stdout);

        let (spec, security) = (&pod(&all)["spec"], &container(&all)["securityContext"]);
        assert_eq!(spec["containers"].as_array().unwrap().len(), 1);
        let guards = spec["initContainers"].as_array().into_iter().flatten().map(|it| &it["securityContext"]);
        assert_eq!(Vec::from_iter(guards), Vec::from_iter(flags.starts_with("IAM").then_some(security)));
        assert_eq!(security["capabilities"], json!({"drop": ["ALL"], "add": ["NET_ADMIN"]}));
        assert_eq!(security["seLinuxOptions"], json!({"type": "spc_t", "level": "s0"}));
        assert!(security["privileged"].is_null() && security["readOnlyRootFilesystem"] == true);
        assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
        let reads_a_credential_on_the_node = spec["volumes"].to_string().contains("/etc/kubernetes");
        assert_eq!(reads_a_credential_on_the_node, expected == "Pod");
    }
}

#[test]
fn every_server_reaches_the_daemon_once() {
    let flags = "PROXY --api-server=[2001:db8::2]:6443,API.example --api-server=203.0.113.2:6443/";
    let others = ["--api-server=https://[2001:db8::2]:6443", "--api-server=https://api.example:443"];
    let all = objects(flags);
    assert_eq!(container(&all)["args"].as_array().unwrap()[2..4], others);
    let kubeconfig = of_kind(&all, "ConfigMap")["data"]["kubeconfig.conf"].as_str().unwrap();
    assert!(kubeconfig.contains(&format!("server: {SERVER}\n")));

    let all = objects(&format!("--image={IMAGE} --style=in-cluster --api-server=[2001:db8::2]:6443"));
    let address = [
        json!({"name": "KUBERNETES_SERVICE_HOST", "value": "2001:db8::2"}),
        json!({"name": "KUBERNETES_SERVICE_PORT", "value": "6443"}),
    ];
    assert_eq!(container(&all)["env"].as_array().unwrap()[2..], address);
    assert_eq!(container(&all)["args"], json!(["proxy", others[0], "--hostname-override=$(NODE_NAME)"]));
}

#[test]
fn probes_follow_the_daemons_own_reading_of_its_flags() {
    for (flags, host, port) in [
        ("PROXY", None, 10256),
        ("PROXY -- --healthz_bind_address 127.0.0.1:9000", Some("127.0.0.1"), 9000),
        ("PROXY -- --healthz-bind-address=::1 --healthz-port=9001", Some("::1"), 9001),
        ("PROXY -- --healthz-bind-address=[::]:9002", None, 9002),
        ("PROXY --env=PORT=9003 -- --healthz-bind-address=$(HOST_IP):$(PORT)", None, 9003),
        ("IAM", None, 8181),
        ("IAM -- --app-port=1 --app-port 8282", None, 8282),
    ] {
        let all = objects(flags);
        let liveness = &container(&all)["livenessProbe"];
        let liveness = liveness.get("httpGet").unwrap_or(&liveness["tcpSocket"]);
        for target in [&container(&all)["readinessProbe"]["httpGet"], liveness] {
            assert_eq!((target["host"].as_str(), target["port"].as_u64()), (host, Some(port)), "{flags}");
        }
    }
}

#[test]
fn a_narrowed_daemon_still_reaches_a_node_that_is_starting() {
    let flags = "IAM --allow-uncovered-nodes --startup-taint=gate --node-selector=stage=1,on= \
                 --toleration=a=b:NoSchedule --toleration=c --toleration=:NoExecute";
    let all = objects(flags);
    assert_eq!(
        pod(&all)["spec"]["nodeSelector"],
        json!({"kubernetes.io/os": "linux", "stage": "1", "on": ""})
    );
    let expected = json!([
        {"key": "a", "operator": "Equal", "value": "b", "effect": "NoSchedule"},
        {"key": "c", "operator": "Exists"},
        {"operator": "Exists", "effect": "NoExecute"},
        {"key": "node.kubernetes.io/not-ready", "operator": "Exists"},
        {"key": "node.cloudprovider.kubernetes.io/uninitialized", "operator": "Exists"},
        {"key": "gate", "operator": "Exists"},
    ]);
    assert_eq!(pod(&all)["spec"]["tolerations"], expected);
    // These keep it off no node.
    objects("IAM --toleration=:NoSchedule --toleration=:NoExecute --node-selector=kubernetes.io/os=linux");
}

#[test]
fn only_the_proxy_shares_the_nodes_iptables_lock() {
    let (name, path) = ("nodegate-xtables-lock", "/run/xtables.lock");
    let volume = json!({"name": name, "hostPath": {"path": path, "type": "FileOrCreate"}});
    for flags in ["PROXY", "PROXY --style=in-cluster", "PROXY --style=static-pod", "IAM"] {
        let all = objects(flags);
        let has_volume = pod(&all)["spec"]["volumes"].as_array().unwrap().contains(&volume);
        let mounts = container(&all)["volumeMounts"].as_array().unwrap();
        let has_mount = mounts.contains(&json!({"name": name, "mountPath": path}));
        assert_eq!([has_volume, has_mount], [flags != "IAM"; 2], "{flags}");
    }
}

#[test]
fn given_flags_and_variables_replace_ours_and_stay_text() {
    let all = objects(
        "IAM --env=HOST_IP=a --env=A=1 --env=A=$(B)$$'\"#: -- --host-ip=203.0.113.9 --iptables=false",
    );
    assert_eq!(
        container(&all)["args"],
        json!([
            "iam",
            "--node=$(NODE_NAME)",
            "--require-imdsv2=new-pods",
            "--host-ip=203.0.113.9",
            "--iptables=false"
        ])
    );
    let env = container(&all)["env"].as_array().unwrap();
    assert_eq!((env.len(), &env[1]["value"], &env[3]["value"]), (4, &json!("a"), &json!("$$(B)$$$$'\"#:")));
}

#[test]
fn only_the_agents_init_container_has_the_nodes_etc() {
    let pod = |flags| objects(flags).pop().unwrap()["spec"]["template"]["spec"].take();
    let guarded = pod("IAM -- --metadata-addr=198.51.100.254");
    let [guard, main] = ["initContainers", "containers"].map(|list| &guarded[list][0]);
    assert_eq!(guard["volumeMounts"], json!([{"name": "nodegate-boot-guard", "mountPath": "/host/etc"}]));
    assert!(!main["volumeMounts"].to_string().contains("boot-guard"));
    assert!(guard["args"].as_array().unwrap().starts_with(main["args"].as_array().unwrap()));
    assert_eq!(guard["securityContext"], main["securityContext"]);
    for flags in ["IAM --boot-guard=false", "PROXY"] {
        assert!(!pod(flags).to_string().contains("boot-guard"), "{flags}");
    }
}

#[test]
fn a_flag_from_a_secret_is_passed_on_unless_the_probes_depend_on_it() {
    let mut settings = Settings::new(Component::Iam, IMAGE);
    settings
        .env
        .push(crate::typed(json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": "a", "key": "a"}}})));
    settings.arguments =
        ["--base-role-arn", "$(A)", "--host-ip=$(A)", "--app-port=8282"].map(Into::into).into();
    let all = crate::objects_of(&settings);
    assert_eq!(container(&all)["args"].as_array().unwrap()[4..], settings.arguments);
    assert_eq!(container(&all)["readinessProbe"]["httpGet"]["port"], 8282);
    settings.arguments.push("--app-port=$(A)".into());
    assert!(settings.objects().unwrap_err().to_string().contains("probes cannot follow --app-port"));
}

#[test]
fn volumes_that_clash_with_ours_or_are_missing_are_named() {
    let mut settings = Settings::new(Component::Iam, IMAGE);
    settings.volumes.push(crate::typed(json!({"name": "nodegate-state", "emptyDir": {}})));
    settings
        .volume_mounts
        .push(crate::typed(json!({"name": "absent", "mountPath": "/var/lib/nodegate/iam/"})));
    let problems = settings.objects().unwrap_err().0;
    assert_eq!(problems.len(), 3);
    for (problem, cause) in
        problems.iter().zip(["two volumes are named", "are mounted at", "no volume is named"])
    {
        assert!(problem.contains(cause), "{problem}");
    }
}

#[test]
fn the_commands_in_the_manual_work() {
    let pages = ["guides", "reference"]
        .iter()
        .flat_map(|folder| {
            std::fs::read_dir(format!("{}/docs/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap()
        })
        .map(|page| std::fs::read_to_string(page.unwrap().path()).unwrap().replace("\\\n", ""))
        .collect::<String>();
    let commands: Vec<_> =
        pages.lines().filter_map(|line| line.strip_prefix("nodegate manifests ")).collect();
    assert!(commands.len() >= 4);
    for command in commands {
        let flags = command
            .split(['|', '>'])
            .next()
            .unwrap()
            .replace('\'', "")
            .replace("kube-proxy.yaml", "/dev/stdin");
        let outcome = manifests(&flags, crate::HEADER);
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(0), ""), "{command}");
    }
}
