use serde_json::{Value, json};

use super::*;
use crate::{Source, Workload, WorkloadKind};

fn workload(mut pod: Value) -> Workload {
    pod["kind"] = "Pod".into();
    crate::Typed::from_json(pod).unwrap()
}

fn pod(image: &str, command: &[&str], args: &[&str]) -> Workload {
    let env = json!([{"name": "LEVEL", "value": "2"}, {"name": "NODE", "valueFrom": {}}]);
    workload(json!({"spec": {"containers": [
        {"image": "busybox", "command": ["tail", "-f", "/var/log/kube-proxy"]},
        {"image": image, "command": command, "args": args, "env": env},
    ]}}))
}

#[test]
fn each_way_of_starting_a_daemon_is_recognised() {
    use Program::*;
    let kops =
        "mkfifo /tmp/p; (tee -a /var/log/kube-proxy < /tmp/p & ) ; exec /bin/kube-proxy --v=2 > /tmp/p 2>&1";
    let gce =
        "# kube-proxy --old\necho -998 >/proc/$$/oom && A=b kube-proxy \\\n '--v'=\"${LEVEL}\" 1>>/log 2>&1";
    let cases: [(&str, &[&str], &[&str], Program); 12] = [
        ("k8s.io/kube-proxy:v1", &["/usr/local/bin/kube-proxy", "--v=$(LEVEL)"], &[], KubeProxy),
        ("hyperkube", &["/hyperkube", "proxy"], &["--v=2"], KubeProxy),
        ("any", &["/bin/sh", "-c", kops], &[], KubeProxy),
        ("any", &["bash", "-ec"], &[gce], KubeProxy),
        ("any", &["/go-runner"], &["--log-file=/log/kube-proxy", "/bin/kube-proxy", "--v=2"], KubeProxy),
        ("host:5000/jtblin/kube2iam@sha256:0", &[], &["--v=2"], Kube2iam),
        ("uswitch/kiam:v4", &["/kiam"], &["agent", "--v=2"], Kiam),
        ("uswitch/kiam:v2", &["/agent"], &["--v=2"], Kiam),
        ("localhost/nodegate:1", &[], &["proxy", "--v=2"], NodegateProxy),
        ("any", &["/usr/local/bin/nodegate", "iam", "--v=2"], &[], NodegateIam),
        ("localhost/nodegate:1", &["/usr/local/bin/kube-proxy", "--v=2"], &[], NodegateProxy),
        ("localhost/nodegate:1", &["kube2iam"], &["--v=2"], NodegateIam),
    ];
    for (image, command, args, program) in cases {
        let pod = pod(image, command, args);
        let found = Daemon::recognise(&pod).map(|daemon| (daemon.program, daemon.arguments));
        assert_eq!(found, Some((program, vec!["--v=2".to_owned()])), "{command:?} {args:?}");
    }
}

#[test]
fn look_alikes_are_not_daemons() {
    for pod in [
        pod("kiam", &["/kiam", "server"], &[]),
        pod("nodegate", &[], &["relay"]),
        pod("nodegate", &[], &["proxy", "--cleanup"]),
        pod("kube-proxy", &["sh", "-c", "echo kube-proxy; sleep 1"], &[]),
        pod("kube-rbac-proxy", &[], &[]),
        workload(json!({})),
    ] {
        assert!(Daemon::recognise(&pod).is_none(), "{pod:?}");
    }
}

#[test]
fn flags_are_read_as_go_reads_them() {
    let script = "kube-proxy --a_b 1 --a-b=$(NODE) --on --off --off=false --name $(uname -n | cut -f1)";
    let pod = pod("any", &["sh", "-c", script], &[]);
    let daemon = Daemon::any(&pod);
    assert_eq!(daemon.flags("a-b").collect::<Vec<_>>(), ["1", "$(NODE)"]);
    assert_eq!(daemon.flag("name"), Some("$(uname -n | cut -f1)"));
    assert_eq!(["on", "off", "absent"].map(|name| daemon.is_on(name)), [true, false, false]);
}

#[test]
fn a_path_leads_to_its_volume() {
    let pod = workload(json!({"spec": {
        "containers": [{"volumeMounts": [
            {"name": "host", "mountPath": "/etc/"},
            {"name": "map", "mountPath": "/etc/map"},
            {"name": "map", "mountPath": "/one.conf", "subPath": "key"},
            {"name": "listed", "mountPath": "/listed"},
            {"name": "both", "mountPath": "/both"},
        ]}],
        "volumes": [
            {"name": "host", "hostPath": {"path": "/srv"}},
            {"name": "map", "configMap": {"name": "m"}},
            {"name": "listed", "secret": {"secretName": "s", "items": [{"key": "key", "path": "a/b"}]}},
            {"name": "both", "projected": {"sources": [
                {"configMap": {"name": "m"}}, {"serviceAccountToken": {"path": "token"}},
            ]}},
        ],
    }}));
    let source = |path| Daemon::any(&pod).mounted_at(path);
    for path in ["/etc/map/key", "/one.conf", "/both/../both//key"] {
        assert_eq!(source(path), Some(Mounted::ConfigMap { name: "m".into(), key: "key".into() }), "{path}");
    }
    assert_eq!(source("/etc/maple"), Some(Mounted::Host("/srv/maple".into())));
    assert_eq!(source("/listed/a/b"), Some(Mounted::Secret { name: "s".into(), key: "key".into() }));
    assert_eq!(source("/listed/key"), Some(Mounted::Unlisted { volume: "listed".into() }));
    assert_eq!(source("/both/token"), Some(Mounted::Token));
    assert_eq!(source("/var/key"), None);
}

#[test]
fn a_program_that_only_the_images_name_suggests_is_marked_as_a_guess() {
    let launch = |image, command| Daemon::recognise(&pod(image, command, &[])).unwrap().launch;
    assert_eq!(launch("rancher/kube-proxy", &[]), Launch::EntryPoint);
    assert_eq!(launch("rancher/kube-proxy", &["kube-proxy"]), Launch::Direct);
}

#[test]
fn a_flag_with_an_unknown_value_is_left_out_with_its_value() {
    let words = ["--masquerade-all", "$EXTRA", "--cluster-cidr", "$(CIDR)", "--v=$(V)", "--proxy-mode=ipvs"];
    let known =
        KnownArguments::new(&words.map(String::from), |it| (!has_variable(it)).then(|| it.to_owned()));
    assert_eq!(known.words, ["--masquerade-all", "--proxy-mode=ipvs"]);
    assert_eq!(known.unknown, ["$EXTRA", "--cluster-cidr", "--v"]);
}

#[test]
fn the_agents_boolean_flag_before_an_unknown_word_is_kept() {
    let known = KnownArguments::new(&["--iptables", "$(MORE)"].map(String::from), |it| {
        (!has_variable(it)).then(|| it.to_owned())
    });
    assert_eq!(known.words, ["--iptables"]);
}

/// A kube-proxy with these container fields, which mounts the ConfigMap `files` at `/etc/proxy`.
fn resolve(container: &str, files: &[(&str, &str)]) -> Resolved {
    let data = Value::from_iter(files.iter().copied());
    let source = Source::from_yaml(&format!(
        "[{{kind: ConfigMap, metadata: {{name: files}}, data: {data}}},
          {{kind: DaemonSet, metadata: {{name: proxy, namespace: ns}}, spec: {{template: {{spec: {{
            serviceAccountName: proxy,
            volumes: [{{name: files, configMap: {{name: files}}}}, {{name: host, hostPath: {{path: /var/lib}}}}],
            containers: [{{command: [kube-proxy], {container},
              volumeMounts: [{{name: files, mountPath: /etc/proxy}}, {{name: host, mountPath: /host}}]}}]}}}}}}}}]"
    ));
    let workload = source.first(&WorkloadKind::DaemonSet.within("")).unwrap().unwrap();
    Resolved::new(Daemon::any(&workload), PerNodeFlags::Sample, &|it| source.require(it))
}

fn servers(resolved: &Resolved) -> Vec<String> {
    resolved.servers.known.iter().map(|server| server.url.authority()).collect()
}

const TWO_CLUSTERS: &str = "
current-context: live
contexts: [{name: live, context: {cluster: second, user: pod}}]
clusters: [{name: first, cluster: {server: 'https://old:6443'}}, {name: second, cluster: {server: 'https://lb:6443'}}]
users: [{name: pod, user: {tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token}}]";
const CONFIG: &str = "
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
";

#[test]
fn the_configuration_file_leads_to_the_kubeconfigs_current_cluster() {
    let config = format!("{CONFIG}clientConnection: {{kubeconfig: /etc/proxy/kubeconfig}}");
    let resolved =
        resolve("args: [--config=/etc/proxy/config]", &[("config", &config), ("kubeconfig", TWO_CLUSTERS)]);
    assert_eq!(servers(&resolved), ["lb:6443"]);
    assert_eq!(resolved.mode(), Some(proxy_config::Mode::Nftables));
    assert_eq!(
        resolved.identity,
        Ok(Identity::ServiceAccount { namespace: "ns".into(), name: "proxy".into() })
    );
}

#[test]
fn an_invalid_configuration_still_leads_to_its_kubeconfig() {
    let config = format!("{CONFIG}clusterCIDR: x\nclientConnection: {{kubeconfig: /etc/proxy/kubeconfig}}");
    let resolved =
        resolve("args: [--config=/etc/proxy/config]", &[("config", &config), ("kubeconfig", TWO_CLUSTERS)]);
    assert!(resolved.config().is_none());
    assert_eq!(servers(&resolved), ["lb:6443"]);
}

#[test]
fn kube_proxy_ignores_the_kubeconfig_flag_beside_a_configuration_file() {
    let args = "args: [--config=/etc/proxy/config, --kubeconfig=/etc/proxy/kubeconfig]";
    let resolved = resolve(args, &[("config", CONFIG), ("kubeconfig", TWO_CLUSTERS)]);
    assert!(resolved.kubeconfig.is_none() && resolved.servers.known.is_empty());
}

#[test]
fn the_host_variable_alone_names_a_server_on_port_443() {
    assert_eq!(servers(&resolve("env: [{name: KUBERNETES_SERVICE_HOST, value: lb}]", &[])), ["lb:443"]);
}

#[test]
fn the_server_variables_may_come_from_a_config_map() {
    let resolved = resolve(
        "envFrom: [{configMapRef: {name: files}}]",
        &[(HOST_VARIABLE, "::1"), (PORT_VARIABLE, "6443")],
    );
    assert_eq!(servers(&resolved), ["[::1]:6443"]);
}

#[test]
fn variables_from_a_secret_leave_the_server_unknown() {
    let resolved = resolve("envFrom: [{secretRef: {name: other}}]", &[]);
    assert!(matches!(resolved.servers.unresolved, Some(Unresolved::Hidden(_))));
}

#[test]
fn a_kubeconfig_on_the_node_leaves_identity_and_server_unknown() {
    let resolved = resolve("args: [--kubeconfig=/host/kubelet/kubeconfig]", &[]);
    let cause = Unresolved::OnHost("/var/lib/kubelet/kubeconfig".into());
    assert_eq!((resolved.identity, resolved.servers.unresolved), (Err(cause.clone()), Some(cause)));
}

#[test]
fn a_key_that_the_config_map_lacks_is_missing() {
    let resolved = resolve("args: [--config=/etc/proxy/typo]", &[("config", CONFIG)]);
    assert!(matches!(resolved.config_file, Some(Err(Unresolved::Missing(_)))));
}
