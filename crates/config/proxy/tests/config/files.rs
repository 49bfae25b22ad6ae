//! Finding the configuration in a file, and what is said about it.

use proxy_config::WarningKind::{Duplicate, OldShape, Retired, Typo, Unhonoured, Unknown, UnknownGate};
use proxy_config::{Error, Invocation, Loaded, Mode, check_bytes};

use crate::{HEADER, assert_warnings, config, load};

const KUBECONFIG: &str = "apiVersion: v1\nkind: Config\nusers:\n- name: proxy\n  user: {token: hunter2}\n";

fn check(text: &str) -> Result<Loaded, Error> {
    check_bytes(text.as_bytes(), "file")
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("    {line}\n")).collect()
}

fn config_map(text: &str) -> String {
    format!("kind: ConfigMap\ndata:\n  run.sh: 'a: b: c'\n  any-name: |\n{}", indented(text))
}

#[test]
fn a_kubeconfig_given_as_the_configuration_is_named_as_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in [KUBECONFIG, &KUBECONFIG.replace("kind: Config\n", "")] {
        std::fs::write(&file, text).unwrap();
        let invocation = Invocation::parse(["--config".as_ref(), file.path().as_os_str()]).unwrap();
        let message = invocation.load().unwrap_err().to_string();
        assert!(message.starts_with(&format!("{} is a kubeconfig", file.path().display())), "{message}");
        assert!(message.contains("--kubeconfig or clientConnection.kubeconfig"), "{message}");
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
fn other_wrong_files_are_named_for_what_they_are() {
    for (text, expected) in [
        ("# nothing yet\n", "file is empty"),
        ("hunter2", "file is not a KubeProxyConfiguration"),
        ("mode: ipvs", "file has no kind; add"),
        ("kind: KubeletConfiguration", "file is the kubelet's configuration"),
        ("kind: DaemonSet", "file is a DaemonSet manifest"),
        ("kind: ClusterConfiguration", "file is a kubeadm configuration"),
        ("kind: Secret", "file holds kind Secret"),
        (&config_map(KUBECONFIG), "file is a ConfigMap with no KubeProxyConfiguration"),
        (&config_map(&format!("{HEADER}mode: [")), "file:7: is not valid YAML"),
        ("kind: KubeProxyConfiguration\napiVersion: v1", "file:2: apiVersion is 'v1', but must be"),
    ] {
        let message = check(text).unwrap_err().to_string();
        assert!(message.starts_with(expected) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn the_configuration_is_found_in_every_wrapper_with_the_outer_line_numbers() {
    let body = "mode: ipvs\nfromTheFuture: 1\n";
    let plain = format!("{HEADER}{body}");
    let old_kubeadm = |text| format!("kind: MasterConfiguration\nkubeProxy:\n  config:\n{}", indented(text));
    for text in [
        format!("kind: InitConfiguration\n---\n---\n{plain}---\nkind: KubeletConfiguration\n"),
        config_map(&plain),
        format!("{}  other: |\n{}", config_map(KUBECONFIG), indented(&plain)),
        format!("kind: ConfigMap\ndata: {{config: {plain:?}}}"),
        format!("kind: List\nitems:\n  - kind: DaemonSet\n  -\n{}", indented(&config_map(&plain))),
        old_kubeadm(body),
        old_kubeadm(&plain),
        config_map(&old_kubeadm(body)),
    ] {
        let loaded = check(&text).unwrap();
        assert_eq!(loaded.config, config("mode: ipvs", ""), "{text}");
        let line = 1 + text.lines().position(|line| line.contains("fromTheFuture")).unwrap();
        assert_warnings(&loaded, &[(Unknown, &format!("file:{line}: fromTheFuture"))]);
    }
}

#[test]
fn retired_misspelt_and_unknown_fields_start_and_are_told_apart() {
    let body =
        "conntrack: {max: 0}\nresourceContainer: /proxy\nudpIdleTimeout: 1s\nclusterCDIR: x\nwarpDrive: {}";
    let expected = [
        (Retired, "proxy.yaml:3: conntrack.max was retired"),
        (Retired, "proxy.yaml:4: resourceContainer was retired"),
        (Retired, "proxy.yaml:5: udpIdleTimeout was retired"),
        (Typo, "proxy.yaml:6: clusterCDIR is not a known field and is ignored; did you mean clusterCIDR?"),
        (Unknown, "proxy.yaml:7: warpDrive is not a known field and is ignored; it may belong to a newer"),
    ];
    let loaded = load(body, "").unwrap();
    assert_warnings(&loaded, &expected);
    assert_eq!(loaded.config, config("", ""));
}

#[test]
fn a_misplaced_key_is_pointed_to_its_place() {
    for (body, expected) in [
        ("Mode: ipvs", "did you mean mode?"),
        ("iptabels: {}", "did you mean iptables?"),
        ("ipvs: {strict_arp: true}", "did you mean ipvs.strictARP?"),
        ("kubeconfig: /a", "did you mean clientConnection.kubeconfig?"),
        ("masqueradeAll: true", "did you mean iptables.masqueradeAll or nftables.masqueradeAll?"),
        ("conntrack: {mode: ipvs}", "did you mean mode?"),
        ("proxy-mode: ipvs", "did you mean mode?"),
        ("conntrack.min: 1", "write each part of the path as a nested key"),
    ] {
        let loaded = load(body, "").unwrap();
        assert_warnings(&loaded, &[(Typo, expected)]);
        assert_eq!(loaded.config, config("", ""), "{body}");
    }
}

#[test]
fn files_of_older_and_newer_releases_start() {
    let old = "apiVersion: componentconfig/v1alpha1\nkind: KubeProxyConfiguration\nmode: userspace\n\
               portRange: 1-9\nfeatureGates: SupportIPVSProxyMode=true,PreferSameTrafficDistribution=false";
    let loaded = check(old).unwrap();
    let expected =
        [(OldShape, "apiVersion"), (Retired, "userspace"), (Retired, "portRange"), (OldShape, "string")];
    assert_warnings(&loaded, &expected);
    assert_eq!(
        (loaded.config.mode(), loaded.config.prefer_same_traffic_distribution()),
        (Mode::Iptables, false)
    );

    let new = "apiVersion: kubeproxy.config.k8s.io/v1\nkind: KubeProxyConfiguration\nmode: nftables\n\
               nodePortAddresses: [primary, localhost]\nfeatureGates:\n  Warp: true\n  IPv6Dualstack: true";
    let expected = [
        (Unknown, "file:1: apiVersion"),
        (Unhonoured, "file:4: nodePortAddresses has 'localhost'"),
        (UnknownGate, "file:6: featureGates has Warp=true"),
        (UnknownGate, "did you mean IPv6DualStack?"),
    ];
    assert_warnings(&check(new).unwrap(), &expected);
}

#[test]
fn duplicates_are_reported_with_both_lines() {
    let loaded = check(&format!("{HEADER}mode: ipvs\nmode: nftables\n---\n{HEADER}")).unwrap();
    let expected =
        [(Duplicate, "file:4: mode is given twice, so all that line 3"), (Duplicate, "file:6: Kube")];
    assert_warnings(&loaded, &expected);
    assert_eq!(loaded.config.mode(), Mode::Nftables);
}

#[test]
fn every_invalid_value_is_reported_at_once_with_file_line_field_and_value() {
    let body = "mode: IPVS\noomScoreAdj: '5'\niptables:\n  masqueradeBit: 32\n  syncPeriod: 30\n  minSyncPeriod: 1m\n\
                nodePortAddresses:\n- primary\n- 203.0.113.1\nconntrack: [1]\ndetectLocalMode: BridgeInterface\n\
                hostnameOverride: 12\nbindAddress: \"\\e[2J\"";
    let expected = "\
file:3: mode is 'IPVS', but must be one of iptables, ipvs, nftables; did you mean ipvs?
file:4: oomScoreAdj is '5', but must be a whole number that fits in 32 bits; remove the quotes
file:6: iptables.masqueradeBit is 32, but must be between 0 and 31
file:7: iptables.syncPeriod is 30, but must be a duration with a unit, such as 30s or 1h30m
file:11: nodePortAddresses has '203.0.113.1', but each item must be primary, localhost, all or a CIDR, such as 198.51.100.0/24
file:12: conntrack is [1], but must be a mapping of fields
file:13: detectLocalMode is 'BridgeInterface', which needs detectLocal.bridgeInterface; set it
file:14: hostnameOverride is 12, but must be a string; put it in quotes
file:15: bindAddress is '\\u{1b}[2J', but must be an IP address";
    assert_eq!(check(&format!("{HEADER}{body}")).unwrap_err().to_string(), expected);
}

#[test]
fn a_runaway_file_does_not_flood_the_log_or_hide_other_warnings() {
    let keys: String = (0..500).map(|number| format!("key{number}: 1\n")).collect();
    let warnings = load(&format!("{keys}enableProfiling: true"), "").unwrap().warnings;
    assert_eq!((warnings.len(), warnings[100].kind), (102, Unhonoured));
    assert!(warnings[101].message.starts_with("further warnings like this are left out"));
}

#[test]
fn loading_again_sees_a_replaced_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("proxy.yaml");
    let invocation = Invocation::parse([format!("--config={}", path.display())]).unwrap();
    let [before, after] = ["", "oomScoreAdj: 0\nconntrack: {min: 1}"].map(|body| {
        std::fs::write(&path, format!("{HEADER}{body}")).unwrap();
        invocation.load().unwrap().config
    });
    assert_eq!(before.changed_fields(&after), ["conntrack.min", "oomScoreAdj"]);
}

#[test]
fn whatever_is_accepted_prints_as_a_file_with_the_same_meaning() {
    let seed = format!(
        "{HEADER}mode: nftables\nnftables: {{syncPeriod: 1m5s, masqueradeBit: 0}}\nhostnameOverride: \"no\"\n\
         clientConnection: {{kubeconfig: '/a: #b', qps: 1.1}}\nnodePortAddresses: [primary, '2001:db8::/32']\n\
         featureGates: {{'1': on}}\nlogging: {{vmodule: [{{filePattern: '*', verbosity: 3}}]}}\n"
    );
    let alphabet: Vec<char> = seed.chars().chain("\\\u{85}\u{2028}é\u{1f600}".chars()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..600 {
        let mut text: Vec<char> = seed.chars().collect();
        for _ in 0..random.usize(1..3) {
            let position = random.usize(HEADER.len()..text.len());
            text[position] = alphabet[random.usize(..alphabet.len())];
        }
        let Ok(Loaded { config, .. }) = check(&text.iter().collect::<String>()) else { continue };
        for printed in [config.to_yaml(), config.to_json()] {
            assert_eq!(check(&printed).unwrap().config, config, "{printed}");
        }
        accepted += 1;
    }
    assert!(accepted > 200, "only {accepted} damaged files were accepted");
}
