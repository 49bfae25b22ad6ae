//! A configuration file on its way into the objects.

use serde_json::Value;

use crate::{HEADER, container, manifests, of_kind, pod};

const OURS: &str = "\"/etc/nodegate/kubeconfig.conf\"";

fn with_config(flags: &str, file: impl AsRef<[u8]>) -> Vec<Value> {
    manifests(&format!("PROXY --config=/dev/stdin {flags}"), file).objects()
}

fn carried(file: impl AsRef<[u8]>) -> String {
    of_kind(&with_config("", file), "ConfigMap")["data"]["config.conf"].as_str().unwrap().to_owned()
}

#[test]
fn only_the_kubeconfigs_path_changes() {
    for text in [
        "# /old is the path\nclientConnection:\n  qps: 7\n  kubeconfig: PATH  # why\nfromTheFuture: /old\n\n",
        "clientConnection: {kubeconfig: PATH, burst: 3}\n# naïve\tend",
        "mode: nftables # it names none\nclientConnection:\n  kubeconfig: ''\n",
    ] {
        let file = |path| format!("---\n{HEADER}{}", text.replace("PATH", path));
        for old in ["/old", "'/old'", "\"/old\"", OURS] {
            assert_eq!(carried(file(old)), file(OURS));
        }
    }
    let json = |path| {
        format!(
            "{{\"kind\": \"KubeProxyConfiguration\",\n \"clientConnection\": {{\"kubeconfig\": {path}}}}}"
        )
    };
    assert_eq!(carried(json("\"/old\"")), json(OURS));
}

#[test]
fn a_path_that_cannot_change_in_place_costs_no_other_key() {
    let expected =
        format!("{HEADER}future: /old\nclientConnection:\n  kubeconfig: /etc/nodegate/kubeconfig.conf\n");
    assert_eq!(
        carried(format!("{HEADER}future: &path /old\nclientConnection: {{kubeconfig: *path}}\n")),
        expected
    );
}

#[test]
fn each_style_points_the_file_at_its_own_identity() {
    let file = |path| format!("{HEADER}clientConnection:\n  kubeconfig: {path}\n");
    let in_cluster = with_config("--style=in-cluster", file("/old"));
    assert_eq!(of_kind(&in_cluster, "ConfigMap")["data"], serde_json::json!({"config.conf": file("\"\"")}));
    let static_pod = with_config("--style=static-pod", file("/etc/kubernetes/kubelet.conf"));
    let text = &pod(&static_pod)["metadata"]["annotations"]["nodegate/config"];
    assert_eq!(*text, file("\"/etc/kubernetes/nodegate/kubeconfig.conf\""));
}

#[test]
fn what_surrounds_the_configuration_is_left_behind() {
    let own = format!("# ours\n{HEADER}mode: nftables\n");
    let kubeadm = "kind: InitConfiguration\nbootstrapTokens: [{token: secret}]\n";
    assert_eq!(carried(format!("{kubeadm}---\n{own}---\n{kubeadm}")), own);
    let indented = own.replace('\n', "\n    ");
    assert_eq!(
        carried(format!("kind: ConfigMap\ndata:\n  other: secret\n  a: |\n    {}\n", indented.trim_end())),
        own
    );
    let nested = "kind: MasterConfiguration\ntoken: secret\nkubeProxy:\n  config: {mode: ipvs}\n";
    assert_eq!(carried(nested), format!("mode: ipvs\n{HEADER}"));
}

#[test]
fn a_file_from_windows_gives_the_same_objects() {
    let clean = format!("# café\n{HEADER}clientConnection:\n  kubeconfig: /old\n");
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(with_config("", &saved), with_config("", &clean));
    let wide: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(with_config("", wide), with_config("", &clean));
}

#[test]
fn the_agents_doubtful_and_misplaced_flags_are_named() {
    let outcome = manifests("IAM -- --namespace-restriction-format=regex", "");
    assert!(outcome.code == Some(0) && outcome.stderr.contains("=regex is taken for glob"), "{outcome:?}");
    let outcome = manifests("IAM -- --boot-guard=false", "");
    assert!(outcome.code == Some(1) && outcome.stderr.contains("put it before --"), "{outcome:?}");
}

#[test]
fn the_file_moves_the_probes_and_the_flags_that_it_beats_are_named() {
    let file = format!("{HEADER}healthzBindAddress: 127.0.0.1:9000\n");
    let outcome = manifests("PROXY --config=/dev/stdin -- --healthz-bind-address=0.0.0.0:9001", file);
    assert!(outcome.stderr.contains("--healthz-bind-address is ignored because of --config"), "{outcome:?}");
    assert_eq!(container(&outcome.objects())["livenessProbe"]["httpGet"]["port"], 9000);
}

#[test]
fn the_pods_restart_exactly_when_their_files_change() {
    let checksum = |flags, file: &str| {
        pod(&with_config(flags, file))["metadata"]["annotations"]["checksum/config"].clone()
    };
    let first = checksum("", HEADER);
    assert_eq!(first, checksum("--node-selector=a=b", HEADER));
    assert_ne!(first, checksum("", &format!("{HEADER}mode: ipvs\n")));
    assert_ne!(first, checksum("--style=in-cluster", HEADER));
}

#[test]
fn a_file_that_the_proxy_would_refuse_is_refused_by_its_line() {
    for (file, cause) in [
        (format!("{HEADER}mode: nftable\n"), "/dev/stdin:3: mode is 'nftable'"),
        (
            format!("{HEADER}clientConnection: {{kubeconfig: [a]}}\n"),
            "/dev/stdin:3: clientConnection.kubeconfig",
        ),
        (format!("{HEADER}a: [\n"), "/dev/stdin:"),
        (format!("{HEADER}{}", "# padding\n".repeat(14_000)), "larger than 128 KiB"),
        ("kind: Config\nusers: []\n".to_owned(), "is a kubeconfig"),
        (String::new(), "is empty"),
    ] {
        manifests("PROXY --config=/dev/stdin", file).assert_refused(cause);
    }
}
