//! Manifests, the terminal, and the kubectl plugin. None of it needs a cluster.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::json;
use testbed::Object;

use crate::NODEGATE;
use crate::config::HEADER;
use crate::harness::{Audit, binding, daemon_set, object, pod_of, pod_spec, with_injected_server, workload};

tests! {
    an_old_manifest_is_judged_as_far_as_a_file_allows,
    a_folder_and_a_list_are_read_together,
    our_own_manifests_have_no_findings_in_any_style,
    a_kubeconfig_is_read_as_the_daemon_reads_it,
    what_cannot_run_exits_with_2_and_says_why,
    any_field_may_be_absent_or_of_the_wrong_type,
    prose_fits_80_columns_and_no_text_controls_the_terminal_or_the_shell,
    colour_is_for_a_terminal_without_no_color,
    kubectl_runs_it_as_a_plugin,
    each_command_is_printed_on_one_line,
    a_server_that_a_webhook_gave_the_pod_is_no_bootstrap_loop,
    a_bare_manifest_without_a_server_is_only_a_warning,
    a_variable_that_names_the_cluster_ip_is_critical,
    a_proxy_that_a_script_in_its_image_starts_is_not_critical,
    a_daemon_set_with_a_field_of_the_wrong_type_is_a_finding_and_hides_no_other,
    another_object_with_a_field_of_the_wrong_type_is_not_checked_and_hides_no_other,
    a_kustomize_patch_does_not_hide_its_base,
    a_cluster_info_dump_is_read,
    json_objects_one_after_another_are_read,
}

const OLD_MANIFEST: &str = "\u{feff}apiVersion: extensions/v1beta1\r
kind: DaemonSet\r
metadata: {name: proxy}\r
spec:\r
  template:\r
    metadata: {annotations: {scheduler.alpha.kubernetes.io/tolerations: '[]'}}\r
    spec:\r
      containers:\r
        - name: proxy\r
          image: example/hyperkube\r
          command: [sh, -c, 'exec /hyperkube proxy --kubeconfig=/host/kubelet.conf >>/log 2>&1']\r
          volumeMounts: [{name: host, mountPath: /host}]\r
      volumes: [{name: host, hostPath: {path: /etc/kubernetes}}]\r
";

fn doctor(arguments: &[&str], input: &str) -> Output {
    let mut command = Command::new(NODEGATE);
    command.arg("doctor").args(arguments).env("KUBECONFIG", "/nonexistent");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A usage error ends it before it reads.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

pub fn audit(input: impl ToString) -> Audit {
    Audit::of(&doctor(&["-f", "-", "-o", "json"], &input.to_string()))
}

fn hostile() -> String {
    let agent = daemon_set("a\x1b[2J\n; touch $(x) '\u{202e}", &["kube2iam", "--auto-discover-default-role"]);
    let node = testbed::NodeObject::new(&"n\u{9b}\x07".repeat(60));
    json!([
        agent.with(pod_spec(json!({"nodeSelector": {"k\r": "v"}, "serviceAccountName": null}))),
        node.json()
    ])
    .to_string()
    .replace('\u{9b}', r"\u009b")
}

fn an_old_manifest_is_judged_as_far_as_a_file_allows() {
    let audit = audit(OLD_MANIFEST);
    assert_eq!(
        audit.has("borrowed-identity", "critical", &["/etc/kubernetes/kubelet.conf"])["file"],
        "standard input:1"
    );
    audit.has("config-problem", "warning", &["extensions/v1beta1"]);
    audit.has("config-problem", "warning", &["tolerations in scheduler.alpha"]);
    audit.has("uncovered-node", "note", &["would miss"]);
    audit.skips("missing-permission", "only an API server").skips("uncovered-node", "no Node");
}

fn a_folder_and_a_list_are_read_together() {
    let folder = tempfile::tempdir().unwrap();
    let agent = daemon_set("agent", &["kube2iam"]).with(pod_spec(json!({"tolerations": null})));
    let admin = binding("ClusterRoleBinding", "all", "cluster-admin", "agent");
    let proxies = [
        daemon_set("new", &["nodegate", "proxy", "--api-server=10.96.0.1"]),
        daemon_set("old", &["kube-proxy"]),
    ];
    let map = object("ConfigMap", "unmounted")
        .with(json!({"data": {"config": format!("{HEADER}udpIdleTimeout: 1s\n")}}));
    for (name, content) in [
        ("list.json", json!({"kind": "List", "items": [agent, admin, map]}).to_string()),
        ("proxies.yaml", format!("{}\n---\n{}", proxies[0], proxies[1])),
        ("bare.yml", format!("{HEADER}\nmode: fast\n")),
    ] {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let audit = Audit::of(&doctor(&["-o=json", "-f", folder.path().to_str().unwrap()], ""));
    audit.has("uncovered-node", "warning", &["kube-system/agent", "would miss"]);
    audit.has("excess-privilege", "critical", &["ClusterRoleBinding all"]);
    audit.has("rival-proxy", "critical", &["kube-system/old"]);
    audit.has("bootstrap-loop", "critical", &["kube-system/new", "the usual ClusterIP"]);
    audit.has("config-problem", "warning", &["ConfigMap kube-system/unmounted", "udpIdleTimeout"]);
    audit.has("config-problem", "critical", &["bare.yml:4: mode"]);
}

fn our_own_manifests_have_no_findings_in_any_style() {
    for choice in ["--style=configmap", "--style=in-cluster", "--style=static-pod", "--component=iam"] {
        let flags = ["manifests", "--image=example/ng", "--api-server=https://203.0.113.2:6443", choice];
        let audit =
            audit(String::from_utf8(Command::new(NODEGATE).args(flags).output().unwrap().stdout).unwrap());
        assert!(audit.skips("stale-node", "a running daemon").findings().is_empty(), "{:#}", audit.0);
    }
}

fn a_kubeconfig_is_read_as_the_daemon_reads_it() {
    let audit_with = |kubeconfig: &str| {
        let mut proxy = daemon_set("proxy", &["kube-proxy", "--kubeconfig=/own/login"])
            .with(pod_spec(json!({"serviceAccountName": "default", "volumes": [{"name": "own", "configMap": {"name": "own"}}]})));
        let container = &mut proxy["spec"]["template"]["spec"]["containers"][0];
        container["volumeMounts"] = json!([{"name": "own", "mountPath": "/own"}]);
        audit(json!([proxy, object("ConfigMap", "own").with(json!({"data": {"login": kubeconfig}}))]))
    };
    let cluster = "cluster: {server: 'https://10.96.0.1'}";
    let named = format!("clusters: [{{name: local, {cluster}}}]\n");
    let unnamed_context = "contexts: [{context: {cluster: local}}]\n";
    for text in [
        format!("{named}{unnamed_context}"),
        format!("current-context: ''\n{named}{unnamed_context}"),
        format!("clusters: [{{{cluster}}}]"),
        format!("kind: Secret\n---\n{named}{unnamed_context}"),
    ] {
        let audit = audit_with(&text);
        audit.is_quiet("config-problem").has("bootstrap-loop", "critical", &["https://10.96.0.1"]);
        assert!(!audit.ids().contains(&"borrowed-identity"), "{text}");
    }
    // These give no cluster, so the pod's own account and server count.
    for text in ["", "# later\n", &named, &format!("current-context: ''\n{unnamed_context}")] {
        let audit = audit_with(text);
        audit.is_quiet("config-problem").has("borrowed-identity", "warning", &["ServiceAccount default"]);
        audit.has("bootstrap-loop", "warning", &["does not set KUBERNETES_SERVICE_HOST"]);
    }
    audit_with(&format!("current-context: gone\n{named}{unnamed_context}")).has(
        "config-problem",
        "critical",
        &["refers to the context \"gone\" but does not define it"],
    );
    audit_with("- a list").has("config-problem", "critical", &["expected a mapping, found a list"]);
}

fn what_cannot_run_exits_with_2_and_says_why() {
    for (arguments, input, cause) in [
        (&["-f", "/nonexistent.yaml"][..], "", "/nonexistent.yaml"),
        (&["-f", "-"], "a: [", "standard input"),
        (&["-f", "-"], "kind: DaemonSet.", "there is no kind"),
        (&["-f", "-", "--daemonset", "absent"], OLD_MANIFEST, "--daemonset absent"),
        (&["-f", "-", "--local"], "", "cannot be used with"),
        (&["-o", "xml"], "", "possible values"),
        (&[], "", "/nonexistent"),
    ] {
        let output = doctor(arguments, input);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && message.contains(cause),
            "{message}"
        );
    }
}

fn any_field_may_be_absent_or_of_the_wrong_type() {
    let whole = daemon_set("agent", &["kube2iam", "--auto-discover-default-role"]);
    let container = "/spec/template/spec/containers/0";
    for pointer in ["/metadata", "/spec/template/metadata", "/spec/template/spec/tolerations", container] {
        for wrong in [json!(null), json!("text"), json!([7])] {
            let mut broken = whole.clone();
            *broken.pointer_mut(pointer).unwrap() = wrong;
            let status = doctor(&["-f", "-", "--daemonset", "/agent"], &broken.to_string()).status;
            assert!(matches!(status.code(), Some(0..=2)), "{broken}");
        }
    }
}

fn prose_fits_80_columns_and_no_text_controls_the_terminal_or_the_shell() {
    let is_control = |it: char| it.is_control() && it != '\n' || it == '\u{202e}';
    for input in [OLD_MANIFEST.to_owned(), hostile()] {
        let [page, json] = ["wide", "json"]
            .map(|it| String::from_utf8(doctor(&["-f", "-", "-o", it], &input).stdout).unwrap());
        // A command stays on one line, and a word is never split.
        let may_be_long = |line: &str| {
            line.starts_with("    kubectl ") || line.starts_with("    printf ") || !line.trim().contains(' ')
        };
        assert!(page.lines().count() > 20, "{page}");
        assert!(page.lines().all(|line| line.chars().count() <= 80 || may_be_long(line)), "{page}");
        assert!(!page.contains(is_control) && !json.contains(is_control), "{page:?}");
    }
    let audit = audit(hostile());
    let fix = audit.has("node-role-as-default", "warning", &[])["fix"].as_str().unwrap();
    let output = Command::new("bash")
        .args(["-ec", &format!("kubectl() {{ printf %s \"$4\"; }}\n{fix}")])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "daemonset/a\x1b[2J\n; touch $(x) '\u{202e}");
}

fn colour_is_for_a_terminal_without_no_color() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("old.yaml"), OLD_MANIFEST).unwrap();
    let on_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script.args(["-qc", &format!("'{NODEGATE}' doctor -f old.yaml"), "/dev/null"]).current_dir(&folder);
        // CI, CLICOLOR and others also decide on colour.
        script.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        String::from_utf8(script.env("TERM", "xterm").env("NO_COLOR", no_color).output().unwrap().stdout)
            .unwrap()
    };
    assert!(on_terminal("").contains("\x1b[31mcritical"));
    let plain = on_terminal("1");
    assert!(plain.contains("critical") && !plain.contains('\x1b'), "{plain}");
}

fn kubectl_runs_it_as_a_plugin() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(NODEGATE, folder.path().join("kubectl-nodegate")).unwrap();
    let mut proxy = daemon_set("proxy", &["kube-proxy"]);
    proxy["spec"]["template"]["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    std::fs::write(folder.path().join("proxy.json"), proxy.to_string()).unwrap();
    let kubectl = |words: &str| {
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("kubectl");
        let output = command.args(words.split(' ')).env("PATH", path).current_dir(&folder).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    assert!(kubectl("nodegate doctor --help").1.contains("Usage: kubectl nodegate doctor"));
    let (status, page) = kubectl("nodegate doctor -f proxy.json");
    assert!(status == Some(1) && page.contains("  kubectl nodegate install"), "{page}");
}

fn each_command_is_printed_on_one_line() {
    let input =
        daemon_set("agent", &["kube2iam"]).with(pod_spec(json!({"serviceAccountName": null}))).to_string();
    let page = String::from_utf8(doctor(&["-f", "-"], &input).stdout).unwrap();
    let audit = audit(&input);
    let commands = Vec::from_iter(audit.fix("borrowed-identity", "warning", &[]).lines().skip(1));
    assert!(commands.iter().any(|command| command.len() > 80), "{commands:?}");
    assert!(commands.iter().all(|command| page.lines().any(|line| line.trim() == *command)), "{page}");
}

fn a_server_that_a_webhook_gave_the_pod_is_no_bootstrap_loop() {
    let proxy = daemon_set("proxy", &["kube-proxy"]);
    audit(json!([proxy, pod_of(&proxy)])).has("bootstrap-loop", "critical", &["does not set"]);
    audit(json!([proxy, with_injected_server(pod_of(&proxy))])).is_quiet("bootstrap-loop");
}

fn a_bare_manifest_without_a_server_is_only_a_warning() {
    audit(daemon_set("proxy", &["kube-proxy"])).has("bootstrap-loop", "warning", &["a webhook may add"]);
}

fn a_variable_that_names_the_cluster_ip_is_critical() {
    let mut proxy = daemon_set("proxy", &["kube-proxy"]);
    proxy["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "KUBERNETES_SERVICE_HOST", "value": "10.96.0.1"}]);
    audit(proxy).has("bootstrap-loop", "critical", &["10.96.0.1"]);
}

fn a_proxy_that_a_script_in_its_image_starts_is_not_critical() {
    for (command, args) in
        [(json!(null), json!(["--v=2"])), (json!(["tini", "--"]), json!(["/start.sh", "kube-proxy"]))]
    {
        let container =
            json!({"name": "main", "image": "example/kube-proxy", "command": command, "args": args});
        let spec = json!({"containers": [container], "automountServiceAccountToken": false});
        let proxy = daemon_set("proxy", &["unused"]).with(pod_spec(spec));
        let audit = audit(json!([proxy, pod_of(&proxy)]));
        for id in ["bootstrap-loop", "missing-permission"] {
            audit.has(id, "warning", &["a script in its image"]);
        }
        assert!(audit.findings().iter().all(|it| it["severity"] != "critical"), "{:#}", audit.0);
    }
}

fn a_daemon_set_with_a_field_of_the_wrong_type_is_a_finding_and_hides_no_other() {
    let invalid =
        "kind: DaemonSet\nmetadata: {name: odd}\nspec:\n  template:\n    spec:\n      hostNetwork: \"yes\"\n";
    let audit = audit(format!("{invalid}---\n{}", daemon_set("agent", &["kube2iam"])));
    let finding = audit.has(
        "config-problem",
        "warning",
        &["DaemonSet odd", "standard input: line 6", "spec.template.spec.hostNetwork"],
    );
    assert_eq!(finding["file"], "standard input:1");
    audit.skips("bootstrap-loop", "hostNetwork").has(
        "loose-role-restriction",
        "warning",
        &["kube-system/agent"],
    );
}

fn another_object_with_a_field_of_the_wrong_type_is_not_checked_and_hides_no_other() {
    let role = json!({"metadata": {"annotations": {"iam.amazonaws.com/role": "backup"}}});
    let valid = workload("Deployment", "backup", &["backup"], json!({})).with(role);
    for (kind, fields, id, field) in [
        (
            "Deployment",
            "spec: {template: {spec: {hostNetwork: 'yes'}}}",
            "host-network-role",
            "spec.template.spec.hostNetwork",
        ),
        ("Pod", "spec: {hostNetwork: 'yes'}", "host-network-role", "spec.hostNetwork"),
        ("Node", "spec: {taints: none}", "uncovered-node", "spec.taints"),
        ("ConfigMap", "data: {port: [1]}", "config-problem", "data.port"),
        ("ClusterRoleBinding", "subjects: all", "excess-privilege", "subjects"),
    ] {
        let audit = audit(format!("kind: {kind}\nmetadata: {{name: odd}}\n{fields}\n---\n{valid}"));
        audit.skips(id, field).skips(id, "standard input: line 3").has(
            "misplaced-role",
            "warning",
            &["backup"],
        );
    }
}

fn a_kustomize_patch_does_not_hide_its_base() {
    let folder = tempfile::tempdir().unwrap();
    let patch = object("DaemonSet", "agent").with(pod_spec(json!({"priorityClassName": "high"})));
    for (path, content) in [
        ("base/kustomization.yaml", "resources: [agent.yaml]".to_owned()),
        ("base/agent.yaml", daemon_set("agent", &["kube2iam"]).to_string()),
        ("overlay/kustomization.yaml", "resources: [../base]\npatches: [{path: priority.yaml}]".to_owned()),
        ("overlay/priority.yaml", patch.to_string()),
    ] {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    let audit = Audit::of(&doctor(&["-o=json", "-f", folder.path().to_str().unwrap()], ""));
    let finding = audit.has("loose-role-restriction", "warning", &["kube-system/agent"]);
    assert!(finding["file"].as_str().unwrap().ends_with("base/agent.yaml:1"), "{finding}");
    audit.skips("loose-role-restriction", "patches were not applied");
    assert!(audit.0["notChecked"].to_string().contains("overlay/priority.yaml"), "{:#}", audit.0);
}

fn agent_and_tainted_node() -> [serde_json::Value; 2] {
    let taints = json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}});
    let agent = daemon_set("agent", &["kube2iam"]).with(pod_spec(json!({"tolerations": null})));
    [agent, testbed::NodeObject::new("gpu").with(taints).json().clone()]
}

fn a_cluster_info_dump_is_read() {
    // The items of kubectl's typed lists have no kind, and containers' logs stand between the lists.
    let [daemon_sets, nodes] = agent_and_tainted_node().map(|item| {
        let list = json!({"kind": format!("{}List", item["kind"].as_str().unwrap()), "apiVersion": item["apiVersion"]});
        list.with(json!({"items": [item.with(json!({"kind": null, "apiVersion": null}))]}))
    });
    let title = "logs for container main of pod kube-system/agent-a ====";
    let log = format!("==== START {title}\nlevel=info msg: {{ [\n==== END {title}");
    let audit = audit(format!("{nodes:#}\n{log}\n{daemon_sets:#}\n"));
    audit.has("uncovered-node", "critical", &["kube-system/agent", "Nodes: gpu."]);
}

fn json_objects_one_after_another_are_read() {
    let [agent, node] = agent_and_tainted_node();
    audit(format!("{agent:#}\n{node}\n")).has(
        "uncovered-node",
        "critical",
        &["kube-system/agent", "Nodes: gpu."],
    );
}
