//! Compares flags and effective configurations with those of the real `kube-proxy` on `PATH`.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use proxy_config::Invocation;
use serde_json::Value;

use crate::{HEADER, load};

/// Lines of `verdict | flags | file body`.
const CASES: &str = include_str!("kube_proxy.cases");
const OWN_FLAGS: [&str; 8] = [
    "api-server",
    "endpoint-health",
    "max-connection-series",
    "no-api-discovery",
    "no-connection-counts",
    "reload-config",
    "scheduler",
    "state-dir",
];

/// Even to write its configuration kube-proxy probes iptables, so it gets namespaces of its own.
fn kube_proxy(arguments: &[&str]) -> Output {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.args(["--net", "--mount", "--pid", "--fork", "--mount-proc", "kube-proxy"]).args(arguments);
    command.output().expect("unshare must be on PATH")
}

/// Without this, a missing binary would pass for one that refuses its input.
fn require_kube_proxy() {
    let output = kube_proxy(&["--version"]);
    let (version, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(version.starts_with("Kubernetes v1.34."), "kube-proxy 1.34 must be on PATH: {version}{log}");
}

/// The file that kube-proxy writes, if it does, and its log.
fn written_by_kube_proxy(file: Option<&str>, flags: &str) -> (Option<String>, String) {
    let directory = tempfile::tempdir().unwrap();
    let [input, output] = ["in", "out"].map(|name| format!("{}/{name}", directory.path().display()));
    let mut arguments = vec!["--write-config-to", &output];
    if let Some(text) = file {
        std::fs::write(&input, text).unwrap();
        arguments.extend(["--config", &input]);
    }
    arguments.extend(flags.split(' '));
    let log = String::from_utf8_lossy(&kube_proxy(&arguments).stderr).into_owned();
    (std::fs::read_to_string(&output).ok(), log)
}

fn tree(yaml: &str) -> Value {
    yaml::documents(yaml.as_bytes(), "output").unwrap().remove(0)
}

/// No case asks for one second, so it can only be the default that we do not share.
fn with_our_default(yaml: &str) -> String {
    yaml.replace("minSyncPeriod: 1s\n", "minSyncPeriod: 0s\n")
}

fn disagreement(case: &str) -> Option<String> {
    let [verdict, flags, body] = case.splitn(3, '|').map(str::trim).collect::<Vec<_>>()[..] else {
        panic!("{case}")
    };
    let body = body.replace("; ", "\n");
    let file = (!body.is_empty()).then(|| format!("{HEADER}{body}\n"));
    let (theirs, log) = written_by_kube_proxy(file.as_deref(), flags);
    let ours = load(&body, flags).map(|loaded| loaded.config.to_yaml());
    match (verdict, &ours, &theirs) {
        ("same", Ok(ours), Some(theirs)) if tree(ours) == tree(&with_our_default(theirs)) => None,
        ("refused", Err(_), None) | ("lenient", Ok(_), None) => None,
        _ => Some(format!(
            "{case}\nours: {ours:?}\ntheirs: {theirs:?}\n{}",
            log.lines().last().unwrap_or_default()
        )),
    }
}

#[test]
fn effective_configurations_match() {
    require_kube_proxy();
    let cases: Vec<_> = CASES.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let disagreements: Vec<String> = std::thread::scope(|scope| {
        let compare = |cases: &[&str]| cases.iter().copied().filter_map(disagreement).collect::<Vec<_>>();
        let shares = cases.chunks(cases.len().div_ceil(4));
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || compare(share))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
}

#[test]
fn kube_proxy_reads_our_output_without_complaint_and_writes_the_same_bytes() {
    require_kube_proxy();
    let flags = "--proxy-mode=nftables --cluster-cidr=198.18.0.0/16,2001:db8::/48 --vmodule=sync=4 \
                 --feature-gates=AllAlpha=false --hostname-override=no";
    let config = load("", flags).unwrap().config;
    for file in [config.to_yaml(), config.to_json()] {
        let (written, log) = written_by_kube_proxy(Some(&file), "");
        assert_eq!(written.as_deref().map(with_our_default), Some(config.to_yaml()), "{log}");
        assert!(!log.contains("lenient"), "{log}");
    }
}

#[test]
fn help_lists_the_same_flags_and_our_own() {
    require_kube_proxy();
    let names = |help: &str| -> BTreeSet<String> {
        let synopses = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
        synopses.filter_map(|line| line.split_once("--")?.1.split(' ').next()).map(str::to_owned).collect()
    };
    let mut expected = names(&String::from_utf8_lossy(&kube_proxy(&["--help"]).stdout));
    expected.extend(OWN_FLAGS.map(str::to_owned));
    assert_eq!(names(&proxy_config::help("kube-proxy")), expected);
}

#[test]
fn every_flag_that_kube_proxy_logs_is_accepted_with_its_value_hidden_ones_included() {
    require_kube_proxy();
    let (_, log) = written_by_kube_proxy(None, "-v=1");
    let flags = log.lines().filter_map(|line| line.split_once("FLAG: "));
    let flags = flags.map(|(_, flag)| flag.replace(['"', '[', ']'], ""));
    // kube-proxy refuses its own default for --cluster-cidr.
    let flags: Vec<_> =
        flags.filter(|flag| !flag.starts_with("--write-config-to") && flag != "--cluster-cidr=").collect();
    assert!(flags.iter().any(|flag| flag.starts_with("--metrics-port=")), "{log}");
    let ours = Invocation::parse(&flags).unwrap().load().unwrap().config.to_yaml();
    assert_eq!(Some(ours), written_by_kube_proxy(None, &flags.join(" ")).0);
}
