//! What the accessors give the proxy.

use std::time::Duration;

use ipnet::IpNet;
use proxy_config::WarningKind::{Overridden, Unhonoured};
use proxy_config::{LocalDetector, NodePortAddresses};
use serde_json::{Value, json};

use crate::{assert_warnings, config, load};

fn networks(cidrs: &[&str]) -> Vec<IpNet> {
    cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect()
}

#[test]
fn each_mode_reads_its_own_section() {
    let sections = "iptables: {masqueradeBit: 1, masqueradeAll: true, syncPeriod: 10s, minSyncPeriod: 1s}\n\
                    ipvs: {syncPeriod: 20s, minSyncPeriod: 2s}\n\
                    nftables: {masqueradeBit: 0, syncPeriod: 40s, minSyncPeriod: 4s}";
    for (mode, bit, all, min) in [("''", 1, true, 1), ("ipvs", 1, true, 2), ("nftables", 0, false, 4)] {
        let config = config(&format!("mode: {mode}\n{sections}"), "");
        assert_eq!((config.masquerade_bit(), config.masquerade_all()), (bit, all), "{mode}");
        let min = Duration::from_secs(min);
        assert_eq!((config.sync_period(), config.min_sync_period()), (min * 10, min), "{mode}");
    }
}

#[test]
fn an_absent_or_zero_minimum_sync_period_means_no_delay() {
    for body in ["", "mode: nftables", "iptables: {minSyncPeriod: 0s}"] {
        assert_eq!(config(body, "").min_sync_period(), Duration::ZERO);
        assert_eq!(config(body, "").to_yaml().matches("minSyncPeriod: 0s").count(), 3);
    }
}

#[test]
fn node_ports_answer_where_the_mode_had_them() {
    let only = |primary, cidrs: &[&str]| NodePortAddresses::Only { primary, cidrs: networks(cidrs) };
    for (flags, addresses, on_localhost) in [
        ("", NodePortAddresses::All, true),
        ("--iptables-localhost-nodeports=false", NodePortAddresses::All, false),
        ("--proxy-mode=ipvs", NodePortAddresses::All, false),
        ("--proxy-mode=nftables", only(true, &[]), false),
        ("--proxy-mode=nftables --nodeport-addresses=all", NodePortAddresses::All, false),
        ("--nodeport-addresses=primary", only(true, &[]), false),
        ("--nodeport-addresses=primary --bind-address=127.0.0.1", only(true, &[]), true),
        ("--nodeport-addresses=primary --bind-address=::1", only(true, &[]), false),
        ("--nodeport-addresses=primary,localhost", only(true, &["127.0.0.0/8", "::1/128"]), true),
        ("--nodeport-addresses=203.0.113.9/24", only(false, &["203.0.113.0/24"]), false),
        ("--nodeport-addresses=0.0.0.0/0", only(false, &["0.0.0.0/0"]), true),
        ("--nodeport-addresses=2001:db8::/32", only(false, &["2001:db8::/32"]), true),
    ] {
        let config = config("", flags);
        assert_eq!(
            (config.node_port_addresses(), config.localhost_node_ports()),
            (&addresses, on_localhost),
            "{flags}"
        );
    }
}

#[test]
fn the_local_detector_carries_only_what_its_mode_needs() {
    let inputs = "--cluster-cidr=2001:db8::/48,198.18.0.1/16 --pod-bridge-interface=br0 --pod-interface-name-prefix=veth";
    for (mode, detector) in [
        ("", LocalDetector::ClusterCidr(networks(&["2001:db8::/48", "198.18.0.0/16"]))),
        ("NodeCIDR", LocalDetector::NodeCidr),
        ("BridgeInterface", LocalDetector::BridgeInterface("br0".into())),
        ("InterfaceNamePrefix", LocalDetector::InterfaceNamePrefix("veth".into())),
    ] {
        assert_eq!(config("", &format!("{inputs} --detect-local-mode={mode}")).local_detector(), &detector);
    }
    let too_long = load("", "--detect-local-mode=BridgeInterface --pod-bridge-interface=sixteen-bytes-16");
    assert!(too_long.unwrap_err().to_string().contains("at most 15 bytes"));
}

#[test]
fn zero_leaves_a_conntrack_sysctl_alone() {
    let default = *config("", "").conntrack();
    assert_eq!((default.max(1), default.max(8)), (Some(131_072), Some(262_144)));
    assert_eq!(
        (default.tcp_close_wait_timeout, default.udp_timeout),
        (Some(Duration::from_secs(3600)), None)
    );
    let zero = *config("conntrack: {maxPerCore: 0, tcpCloseWaitTimeout: 0s}", "").conntrack();
    assert_eq!((zero.max(8), zero.tcp_close_wait_timeout), (None, None));
}

#[test]
fn a_named_gate_beats_the_switch_for_all_beta_gates() {
    for (gates, expected) in
        [("", true), ("AllBeta=false", false), ("PreferSameTrafficDistribution=true,AllBeta=false", true)]
    {
        assert_eq!(
            config("", &format!("--feature-gates={gates}")).prefer_same_traffic_distribution(),
            expected
        );
    }
}

#[test]
fn the_gates_of_later_releases_need_no_warning() {
    for is_on in [true, false] {
        let gates =
            ["AllowServiceExternalIPs", "KubeProxyIPVS", "NFTablesNetlink"].map(|it| format!("{it}={is_on}"));
        let loaded = load("", &format!("--feature-gates={}", gates.join(","))).unwrap();
        assert_warnings(&loaded, &[]);
        assert_eq!(loaded.config.allow_service_external_ips(), is_on);
    }
    assert!(config("", "--feature-gates=AllBeta=false").allow_service_external_ips());
}

#[test]
fn settings_without_effect_are_listed_only_where_kube_proxy_would_have_used_them() {
    let ipvs = "ipvs: {scheduler: dh, strictARP: true, excludeCIDRs: []}";
    assert_warnings(&load(ipvs, "").unwrap(), &[]);
    let body = format!(
        "mode: ipvs\n{ipvs}\nenableProfiling: true\nclientConnection: {{qps: 5, burst: 99, contentType: text/x}}\n\
         featureGates: {{TopologyAwareHints: false, IPv6DualStack: true}}\nnftables: {{masqueradeAll: true}}"
    );
    let expected = [
        ":4: ipvs.strictARP is true",
        ":4: ipvs.scheduler is 'dh', which nodegate cannot honour",
        ":5: enableProfiling is true",
        ":6: clientConnection.burst is 99",
        ":6: clientConnection.contentType is 'text/x'",
        ":7: featureGates has TopologyAwareHints=false",
        ":8: nftables.masqueradeAll is true, which has no effect in ipvs mode; set iptables.masqueradeAll",
    ];
    assert_warnings(&load(&body, "").unwrap(), &expected.map(|text| (Unhonoured, text)));
}

#[test]
fn json_is_asked_for_where_client_go_would() {
    let protobuf = "application/vnd.kubernetes.protobuf";
    for (connection, expected) in [
        ("qps: 5".to_owned(), false),
        ("contentType: application/json".to_owned(), true),
        ("acceptContentTypes: 'application/yaml, Application/JSON; q=0.9'".to_owned(), true),
        (format!("contentType: application/json, acceptContentTypes: '{protobuf},application/json'"), false),
    ] {
        let loaded = load(&format!("clientConnection: {{{connection}}}"), "").unwrap();
        assert_warnings(&loaded, &[]);
        assert_eq!(loaded.config.asks_for_json(), expected, "{connection}");
    }
}

#[test]
fn configz_has_the_internal_shape() {
    let config =
        config("mode: nftables\nnftables: {syncPeriod: 1m}\nclusterCIDR: 198.18.0.0/16,2001:db8::/48", "");
    let body: Value = serde_json::from_str(&config.configz(&["203.0.113.1".parse().unwrap()])).unwrap();
    for (pointer, expected) in [
        ("Mode", json!("nftables")),
        ("SyncPeriod", json!("1m0s")),
        ("Linux/Conntrack/MaxPerCore", json!(32768)),
        ("DetectLocal/ClusterCIDRs", json!(["198.18.0.0/16", "2001:db8::/48"])),
        ("NodePortAddresses", json!(["203.0.113.1/32"])),
        ("Logging/format", json!("text")),
    ] {
        assert_eq!(
            body["kubeproxy.config.k8s.io"].pointer(&format!("/{pointer}")),
            Some(&expected),
            "{pointer}"
        );
    }
}

#[test]
fn the_default_scheduler_is_that_of_ipvs_mode_or_else_the_flags() {
    for (body, flags, expected) in [
        ("", "", "random"),
        ("mode: ipvs", "", "random"),
        ("mode: ipvs", "--scheduler=source-hash", "source-hash"),
        ("mode: nftables\nipvs: {scheduler: sh}", "--scheduler round-robin", "round-robin"),
        ("mode: ipvs\nipvs: {scheduler: wrr}", "--scheduler=round-robin", "round-robin"),
        ("mode: ipvs\nipvs: {scheduler: mh}", "", "source-hash"),
        ("mode: ipvs\nipvs: {scheduler: nq}", "--scheduler=", "least-connections"),
    ] {
        let loaded = load(body, flags).unwrap();
        assert_warnings(&loaded, &[]);
        assert_eq!(loaded.config.scheduler().name(), expected, "{body} {flags}");
    }
}

#[test]
fn a_scheduler_that_is_not_used_is_named() {
    let loaded = load("mode: ipvs\nipvs: {scheduler: rr}", "--scheduler=source-hash").unwrap();
    assert_warnings(&loaded, &[(Overridden, "--scheduler is ignored because ipvs.scheduler is 'rr'")]);
    assert_eq!(loaded.config.scheduler().name(), "round-robin");
    let loaded = load("mode: ipvs\nipvs: {scheduler: dh}", "--scheduler=source-hash").unwrap();
    assert_warnings(&loaded, &[(Unhonoured, "'dh', which nodegate cannot honour: it uses source-hash")]);
    let error = proxy_config::Invocation::parse(["--scheduler=rr"]).unwrap_err().to_string();
    assert!(error.contains("'rr', but must be random, round-robin, source-hash or least"), "{error}");
}

#[test]
fn a_wrong_mode_of_endpoint_health_is_refused_with_the_choices() {
    let error = proxy_config::Invocation::parse(["--endpoint-health=on"]).unwrap_err().to_string();
    assert!(error.contains("'on'") && error.contains("off, report or eject"), "{error}");
}

#[test]
fn a_wrong_limit_of_series_is_refused_with_the_range() {
    for value in ["-1", "65536", "many", ""] {
        let error =
            proxy_config::Invocation::parse([&*format!("--max-connection-series={value}")]).unwrap_err();
        assert!(error.to_string().contains("a number from 0 to 65535"), "{error}");
    }
}
