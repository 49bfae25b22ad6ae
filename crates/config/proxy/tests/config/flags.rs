//! The command line, and how it combines with a file.

use std::path::Path;

use proxy_config::WarningKind::{Overridden, Retired, Unhonoured};
use proxy_config::{Action, Invocation};

use crate::{assert_warnings, config, load};

fn parse(flags: &str) -> Invocation {
    Invocation::parse(flags.split(' ')).unwrap()
}

#[test]
fn each_flag_that_loses_to_the_file_is_named_with_the_field_to_set() {
    let flags = "--metrics-bind-address=203.0.113.7 --profiling --profiling --masquerade-all";
    let loaded = load("mode: nftables", flags).unwrap();
    assert_eq!(loaded.config, config("mode: nftables", ""));
    let expected = [
        (Overridden, "--masquerade-all is ignored because of --config; set nftables.masqueradeAll in /"),
        (Overridden, "--metrics-bind-address is ignored because of --config; set metricsBindAddress in /"),
        (Overridden, "--profiling is ignored because of --config; set enableProfiling in /"),
    ];
    assert_warnings(&loaded, &expected);
}

#[test]
fn overridden_flags_and_unhonoured_settings_share_one_log_message() {
    let loaded = load("mode: ipvs\nipvs: {scheduler: dh}\nudpIdleTimeout: 1s", "--oom-score-adj=1").unwrap();
    let [retired, shared] = &loaded.log_messages()[..] else { panic!("{:#?}", loaded.log_messages()) };
    assert!(retired.contains("udpIdleTimeout"), "{retired}");
    assert!(shared.contains("ipvs.scheduler is 'dh'") && shared.contains("--oom-score-adj"), "{shared}");
}

#[test]
fn the_host_name_and_logging_flags_win_over_the_file() {
    let body = "hostnameOverride: a\nlogging: {verbosity: 4, format: json}";
    let loaded = load(body, "--hostname-override=Node-B -v=0").unwrap();
    assert_warnings(&loaded, &[]);
    assert_eq!(loaded.config.hostname_override().as_deref(), Some("node-b"));
    assert_eq!(
        (loaded.config.logging().verbosity, loaded.config.logging().format),
        (0, logging::Format::Json)
    );
}

#[test]
fn a_named_kubeconfig_is_never_dropped_in_silence() {
    let overridden = [(Overridden, "set clientConnection.kubeconfig")];
    for (in_file, used, warnings) in
        [("", "/flag", &[][..]), ("/flag", "/flag", &[]), ("/file", "/file", &overridden)]
    {
        let loaded =
            load(&format!("clientConnection: {{kubeconfig: '{in_file}'}}"), "--kubeconfig /flag").unwrap();
        assert_eq!(loaded.config.kubeconfig(), Some(Path::new(used)));
        assert_warnings(&loaded, warnings);
    }
    assert_eq!(config("", "").kubeconfig(), None);
}

#[test]
fn the_most_urgent_action_wins() {
    for (flags, action) in [
        ("", Action::Run),
        ("--cleanup --cleanup=false --version=v1.34.3-vendor", Action::Run),
        ("--init_only", Action::InitOnly),
        ("--init-only --cleanup", Action::Cleanup),
        ("--cleanup --write-config-to out", Action::WriteConfigTo("out".into())),
        ("--write-config-to=out --version", Action::Version { raw: false }),
        ("--version=raw", Action::Version { raw: true }),
        ("--version -h", Action::Help),
    ] {
        assert_eq!(parse(flags).action, action, "{flags}");
    }
}

#[test]
fn our_own_flags_apply_with_or_without_a_file() {
    let plain = parse("");
    assert!(
        plain.api_discovery && !plain.reload_config && plain.api_servers.is_empty() && plain.master.is_none()
    );
    assert_eq!(plain.state_dir, Path::new("/var/lib/nodegate"));

    let flags =
        "--api-server=a,b --api_server c --no-api-discovery --state-dir /state --reload-config --master=d";
    let full = parse(flags);
    assert_eq!(full.api_servers, ["a", "b", "c"]);
    assert_eq!((full.master.as_deref(), full.state_dir.as_path()), (Some("d"), Path::new("/state")));
    assert!(!full.api_discovery && full.reload_config);
    assert_warnings(&load("mode: ipvs", flags).unwrap(), &[]);
}

#[test]
fn command_lines_of_older_releases_start() {
    let flags =
        "--logtostderr --resource-container /a --metrics-bind-address=:: --metrics-port=99 --healthz-port=0";
    let loaded = load("", flags).unwrap();
    assert_eq!(loaded.config.metrics_address().to_string(), "[::]:99");
    assert_eq!(loaded.config.health_address().to_string(), "0.0.0.0:10256");
    let expected =
        [(Retired, "--healthz-bind-address"), (Retired, "--logtostderr"), (Retired, "--resource-cont")];
    assert_warnings(&loaded, &expected);
}

#[test]
fn every_mistake_on_the_command_line_is_reported_at_once() {
    let words =
        "--kubconfig /a -master=x --masquerade-all false --oom-score-adj=low --cleanup=maybe --vmodule=a -v";
    let expected = "\
unknown flag --kubconfig; did you mean --kubeconfig?
unknown flag -master; did you mean --master?
unexpected argument 'false'; a switch takes its value after an equals sign, as in --name=false
--oom-score-adj is 'low', but must be a whole number that fits in 32 bits
--cleanup is 'maybe', but must be true or false
--vmodule is 'a', but must be PATTERN=LEVEL,...
--v needs a value: --v=LEVEL";
    assert_eq!(load("", words).unwrap_err().to_string(), expected);
    let joined = Invocation::parse(["--kubeconfig /a"]).unwrap_err().to_string();
    assert!(joined.ends_with("join a flag and its value with an equals sign"), "{joined}");
}

#[test]
fn findings_about_a_flag_name_the_flag() {
    let error =
        load("", "--cluster-cidr=x --detect-local-mode=BridgeInterface --conntrack-min=-1").unwrap_err();
    let expected = "\
--conntrack-min is -1, but must be zero or more
--detect-local-mode is 'BridgeInterface', which needs --pod-bridge-interface; set it";
    assert_eq!(error.to_string(), expected);
    let loaded = load("", "--proxy-mode=nftables --iptables-masquerade-bit=3").unwrap();
    assert_warnings(
        &loaded,
        &[(Unhonoured, "--iptables-masquerade-bit is 3, which has no effect in nftables")],
    );
}

#[test]
fn the_manual_names_every_flag() {
    let manual = include_str!("../../../../../docs/reference/configuration.md");
    let help = proxy_config::help("nodegate proxy");
    let names = help.lines().filter_map(|line| line.strip_prefix("  --")?.split(' ').next());
    let names =
        names.map(|name| format!("`--{name}").replace("-text-", "-json-").replace("-json-", "-{text,json}-"));
    assert_eq!(names.filter(|name| !manual.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn warnings_and_errors_say_whether_a_flag_is_at_fault() {
    let warnings = load("warpDrive: 1", "--log_dir=/a").unwrap().warnings;
    assert_eq!(Vec::from_iter(warnings.iter().map(|it| it.flag.as_deref())), [None, Some("log-dir")]);
    for (body, flags, expected) in
        [("", "--proxy-mode=a", true), ("", "--a", true), ("mode: a", "-v=1", false)]
    {
        assert_eq!(load(body, flags).unwrap_err().is_in_flags(), expected, "{body} {flags}");
    }
}
