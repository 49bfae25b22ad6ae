//! The command line. Tests that leave the metadata address at its default only print rules, and never serve.

use std::os::unix::process::CommandExt;
use std::process::Command;

use testbed::iam::BASE_ARN;

use crate::fixture::{BINARY, Fixture, assert_contains, role};

tests! {
    all_of_kube2iams_flags_are_accepted_in_both_spellings,
    the_version_is_printed_in_kube2iams_format,
    by_default_both_of_ec2s_addresses_would_be_redirected,
    bad_flags_are_named_with_their_fix,
    an_empty_host_ip_counts_as_missing,
    the_log_level_leaves_out_what_is_below_it,
}

const VALUED: [(&str, &str); 21] = [
    ("api-server", "https://203.0.113.9:6443"),
    ("api-token", "token"),
    ("app-port", "8282"),
    ("backoff-max-elapsed-time", "1m30s"),
    ("backoff-max-interval", "500ms"),
    ("base-role-arn", BASE_ARN),
    ("cache-resync-period", "1h30m"),
    ("default-role", "fallback"),
    ("host-interface", "cali+"),
    ("host-ip", "203.0.113.7"),
    ("iam-external-id", "id"),
    ("iam-role-error-ttl", "0"),
    ("iam-role-key", "role"),
    ("iam-role-session-ttl", "30m"),
    ("kubeconfig", "/run/kubeconfig"),
    ("log-format", "json"),
    ("log-level", "WARNING"),
    ("metadata-addr", "198.51.100.254"),
    ("metrics-port", "9620"),
    ("namespace-key", "allowed"),
    ("namespace-restriction-format", "regexp"),
];
const SWITCHES: [&str; 7] = [
    "debug",
    "insecure",
    "iptables",
    "namespace-restrictions",
    "resolve-duplicate-cache-ips",
    "use-regional-sts-endpoint",
    "verbose",
];
/// These conflict with a flag above or make the program exit, so they are only passed as `=false`.
const OTHER_SWITCHES: [&str; 3] = ["auto-discover-base-arn", "auto-discover-default-role", "version"];

/// Runs the binary as `kube2iam`, to print rules and do nothing else. Returns the status and all output.
fn print_rules(arguments: &[impl AsRef<std::ffi::OsStr>]) -> (Option<i32>, String) {
    let output = Command::new(BINARY).arg0("/bin/kube2iam").arg("--print-rules").args(arguments).output();
    let output = output.expect("run the binary");
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn all_of_kube2iams_flags_are_accepted_in_both_spellings(_: &mut Fixture) {
    let valued = || VALUED.into_iter().chain([("node", "worker")]);
    assert_eq!(valued().count() + SWITCHES.len() + OTHER_SWITCHES.len(), 32);
    let joined =
        valued().chain(SWITCHES.map(|it| (it, "true"))).chain(OTHER_SWITCHES.map(|it| (it, "false")));
    let joined: Vec<_> = joined.map(|(flag, value)| format!("--{flag}={value}")).collect();
    let apart = valued().flat_map(|(flag, value)| [format!("--{flag}"), value.to_owned()]);
    let apart: Vec<_> = SWITCHES.map(|flag| format!("--{flag}")).into_iter().chain(apart).collect();
    for arguments in [joined, apart] {
        let (status, rules) = print_rules(&arguments);
        assert_eq!(status, Some(0), "{rules}");
        assert_contains(&rules, "ip daddr 198.51.100.254/32 meta l4proto tcp th dport 80 goto translate");
        assert_contains(&rules, "iifname \"cali*\" meta l4proto tcp dnat to 203.0.113.7:8282");
        assert!(!rules.contains("169.254") && !rules.contains("fd00"));
    }
}

fn the_version_is_printed_in_kube2iams_format(_: &mut Fixture) {
    let version = format!("Version: {} - Commit: ", env!("CARGO_PKG_VERSION"));
    assert!(matches!(print_rules(&["--version"]), (Some(0), text) if text.starts_with(&version)));
}

fn by_default_both_of_ec2s_addresses_would_be_redirected(_: &mut Fixture) {
    let (_, rules) = print_rules(&["--host-ip=203.0.113.7,2001:db8::7"]);
    for rule in [
        "translate ip daddr 169.254.169.254/32 meta l4proto tcp th dport 80 goto",
        "translate ip6 daddr fd00:ec2::254/128 meta l4proto tcp th dport 80 goto",
        "translate-by-interface meta l4proto tcp dnat to 203.0.113.7:8181",
        "translate-by-interface meta l4proto tcp dnat to [2001:db8::7]:8181",
        "# ip -4 rule add priority 6 to 169.254.169.254 prohibit protocol kernel",
        "# ip -6 rule add priority 6 to fd00:ec2::254 prohibit protocol kernel",
    ] {
        assert_contains(&rules, rule);
    }
}

fn bad_flags_are_named_with_their_fix(_: &mut Fixture) {
    for (flags, fix) in [
        ("--auto-discover-base-arn --base-role-arn=arn:aws:iam::1:role/", "cannot go with --base-role-arn"),
        ("--auto-discover-default-role --default-role=a", "cannot go with --default-role"),
        ("--base-role-arn=role/", "write arn:aws:iam::123456789012:role/"),
        ("--iam-role-session-ttl=7h", "from 7m30s to 6h"),
        ("--iam-role-error-ttl=60", "such as 90s"),
        ("--log-level=loud", "error, warn, info"),
        ("--require-imdsv2=old-pods", "true, false or new-pods"),
        ("--iptables=yes", "true or false"),
        ("--host-interface=a\"b", "names no interface"),
        ("--host-interface=", "it is empty"),
        ("--host-ip=127.0.0.1", "pass the node's own"),
        ("--host-ip=203.0.113.8", "one address of each IP family"),
        ("--metadata-addr=metadata.example", "write an IP address"),
        ("--allow-route=meta-data/iam/*", "cannot be opened"),
        ("--app-port=0 --backoff-max-elapsed-time=1h", "5m or less; --app-port"),
    ] {
        let arguments: Vec<_> = flags.split(' ').chain(["--host-ip=203.0.113.7"]).collect();
        let (status, message) = print_rules(&arguments);
        assert!(matches!(status, Some(1 | 2)), "{flags}: {message}");
        assert_contains(&message, fix);
    }
}

fn an_empty_host_ip_counts_as_missing(_: &mut Fixture) {
    assert_contains(&print_rules(&["--iptables", "--host-ip="]).1, "needs --host-ip");
}

fn the_log_level_leaves_out_what_is_below_it(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    for (level, expected) in [("warn", [false, false]), ("info", [true, false]), ("debug", [true, true])] {
        fixture.agent.set("log-level", level).start();
        assert_eq!(fixture.role_of(&pod), role("app"));
        let request = format!("req.method=\"GET\" req.path=\"{}app\"", testbed::iam::CREDENTIALS);
        assert_eq!(
            ["Granted credentials", &request].map(|text| fixture.log().contains(text)),
            expected,
            "{level}"
        );
    }
}
