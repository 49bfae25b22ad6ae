use serde_json::json;

use super::*;

fn pod(image: &str, command: &[&str], args: &[&str]) -> Value {
    let env = json!([{"name": "LEVEL", "value": "2"}, {"name": "NODE", "valueFrom": {}}]);
    json!({"spec": {"containers": [
        {"image": "busybox", "command": ["tail", "-f", "/var/log/kube-proxy"]},
        {"image": image, "command": command, "args": args, "env": env},
    ]}})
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
        json!({"spec": 1}),
    ] {
        assert!(Daemon::recognise(&pod).is_none(), "{pod}");
    }
}

#[test]
fn flags_are_read_as_go_reads_them() {
    let script = "kube-proxy --a_b 1 --a-b=$(NODE) --on --off --off=false --name $(uname -n | cut -f1)";
    let pod = pod("any", &["sh", "-c", script], &[]);
    let daemon = Daemon::any(&pod);
    assert_eq!(daemon.flags("a-b").collect::<Vec<_>>(), ["1", "$(NODE)"]);
    assert_eq!(daemon.flag("name"), Some("$(uname -n | cut -f1)"));
    assert_eq!(["on", "off", "absent"].map(|name| daemon.switch(name)), [true, false, false]);
}

#[test]
fn a_path_leads_to_its_volume() {
    let pod = json!({"spec": {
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
    }});
    let source = |path| Daemon::any(&pod).source(path);
    for path in ["/etc/map/key", "/one.conf", "/both/../both//key"] {
        assert_eq!(source(path), Some(Source::ConfigMap { name: "m".into(), key: "key".into() }), "{path}");
    }
    assert_eq!(source("/etc/maple"), Some(Source::Host("/srv/maple".into())));
    assert_eq!(source("/listed/a/b"), Some(Source::Secret { name: "s".into(), key: "key".into() }));
    assert_eq!(source("/listed/key"), Some(Source::Unlisted { volume: "listed".into() }));
    assert_eq!(source("/both/token"), Some(Source::Token));
    assert_eq!(source("/var/key"), None);
}
