//! `nodegate demo`, run as a newcomer would run it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process};
use testbed::sealed;

const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");
const NOBODY: u32 = 65_534;
const SERVICE: &str = "kind: Service\nmetadata: {name: web}\n";
const SLICE: &str =
    "---\nkind: EndpointSlice\nmetadata: {name: a, labels: {kubernetes.io/service-name: web}}\n";

/// With an empty PATH, since it must need no other program.
fn demo() -> Command {
    // A script's background job ignores SIGINT, and would pass that on.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", "PATH=", NODEGATE, "demo"]).current_dir(env::temp_dir());
    command
}

fn demo_of(file: &str) -> Output {
    let mut command = demo();
    command.arg("-").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("start the demo");
    child.stdin.take().expect("it is piped").write_all(file.as_bytes()).expect("hand over the file");
    child.wait_with_output().expect("wait for the demo")
}

/// The output of a run that succeeded.
#[track_caller]
fn shown(output: Output) -> String {
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success() && output.stderr.is_empty(), "{text}{output:?}");
    // An nftables element stays on one line, however long it is.
    assert_eq!(text.lines().find(|line| line.chars().count() > 80 && !line.contains(" . ")), None);
    text
}

/// Checks that each phrase is there, however the text was wrapped.
#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(flowing.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

/// The connections that each endpoint answered, in the first chart of `frontend`.
fn spread<'a>(text: &'a str, frontend: &str) -> BTreeMap<&'a str, usize> {
    let row = |line: &'a str| {
        let mut words = line.split_whitespace().filter(|word| !word.starts_with('#'));
        let count = words.next()?.parse().ok()?;
        Some((words.next()?, count))
    };
    text.lines().skip_while(|line| !line.contains(frontend)).skip(1).map_while(row).collect()
}

#[track_caller]
fn assert_spread(text: &str, frontend: &str, endpoints: &[&str]) {
    let mut spread = spread(text, frontend);
    spread.retain(|_, count| *count > 0);
    assert_eq!(Vec::from_iter(spread.keys().copied()), endpoints, "{frontend} in:\n{text}");
    assert_eq!(spread.values().sum::<usize>(), 300, "{frontend} in:\n{text}");
}

fn assert_built_in_steps(text: &str) {
    let web = ["198.18.0.1:8080", "198.18.0.2:8080", "198.18.0.3:8080"];
    assert_spread(text, "198.19.0.1:80/TCP", &web);
    assert_spread(text, "203.0.113.1:30000/TCP", &web);
    assert_spread(text, "]:53/UDP", &["[2001:db8:2::1]:53", "[2001:db8:2::2]:53", "[2001:db8:2::3]:53"]);
    assert_eq!(Vec::from_iter(spread(text, "]:53/UDP").into_values()), [100; 3], "{text}");
    assert_eq!(spread(text, ":443/TCP").into_values().max(), Some(300), "{text}");
    assert_spread(&text[text.find("2. An endpoint").expect("a second step")..], ":80/TCP", &web[..2]);
    assert_says(
        text,
        &[
            "refused; this port has no ready endpoint",
            "round-robin: each endpoint gets a connection in turn",
            "default/web: 900 forwarded",
            ": 1 no endpoints",
            "told: delete element ip nodegate address-endpoints-1 { 198.19.0.1 . tcp . 80 . 2 } delete element \
             ip nodegate nodeport-endpoints { tcp . 30000 . 2 } default/web",
            "198.19.0.1 . tcp . 80 . 0 : 198.18.0.1 . 8080",
        ],
    );
}

/// All that the demo could leave behind in the seal.
fn traces() -> Vec<String> {
    let script = "ip -o link; ip -o address; ip route; nft list ruleset; ls -A /run /var/lib $TMPDIR; \
                  cat /proc/self/mountinfo /proc/sys/net/ipv4/ip_forward";
    let output = Command::new("sh").args(["-ec", script]).output().expect("start sh");
    assert!(output.status.success(), "{output:?}");
    let names =
        fs::read_dir("/proc").expect("list /proc").flatten().flat_map(|it| it.file_name().into_string());
    let processes = names.filter(|name| name.parse::<u32>().is_ok());
    processes.chain([String::from_utf8_lossy(&output.stdout).into_owned()]).collect()
}

#[test]
fn root_sees_every_step_and_nothing_is_left() {
    sealed(|| {
        let before = traces();
        assert_built_in_steps(&shown(demo().output().unwrap()));
        assert_eq!(traces(), before);
    });
}

#[test]
fn an_unprivileged_user_sees_the_same() {
    sealed(|| {
        // The build folder may be closed to other users.
        let copy = env::temp_dir().join("nodegate");
        fs::copy(NODEGATE, &copy).unwrap();
        let before = traces();
        let output = Command::new(&copy).arg("demo").env("PATH", "").uid(NOBODY).gid(NOBODY).output();
        // In a seal that an ordinary user made, no other user exists.
        let output = output.or_else(|_| {
            Command::new("unshare").args(["--map-user=1", "--map-group=1"]).arg(&copy).arg("demo").output()
        });
        assert_built_in_steps(&shown(output.unwrap()));
        assert_eq!(traces(), before);
    });
}

#[test]
fn an_interrupt_leaves_nothing() {
    sealed(|| {
        let before = traces();
        // All the rules do not fit in a pipe, so it cannot end before the signal.
        let mut child = demo().arg("--all-rules").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("1. The spread")));
        let descriptors = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
        let open: BTreeSet<PathBuf> = descriptors.flat_map(|it| fs::read_link(it.path())).collect();
        assert!(open.iter().any(|target| target.to_string_lossy().starts_with("net:")), "{open:?}");

        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
        // With no process and no mount left to hold them, the kernel removes the namespaces.
        assert_eq!(traces(), before);
    });
}

#[test]
fn where_user_namespaces_are_forbidden_it_says_what_to_do() {
    sealed(|| {
        // The limit belongs to the user namespace that is made here.
        let script =
            "echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all \"$0\" demo";
        let output =
            Command::new("unshare").args(["--map-root-user", "sh", "-ec", script, NODEGATE]).output();
        let Output { status, stdout, stderr } = output.unwrap();
        assert_eq!((status.code(), stdout.len()), (Some(1), 0));
        assert_says(
            &String::from_utf8_lossy(&stderr),
            &["not allowed here", "sudo", "user.max_user_namespaces"],
        );
    });
}

#[test]
fn all_the_rules_are_what_nft_reads() {
    sealed(|| {
        let text = String::from_utf8(demo().arg("--all-rules").output().unwrap().stdout).unwrap();
        let rules = Vec::from_iter(text.lines().filter(|line| line.starts_with("add "))).join("\n");
        assert!(rules.contains("add rule ip6 nodegate services") && rules.contains("default/web"), "{rules}");
        let file = env::temp_dir().join("rules.nft");
        fs::write(&file, rules + "\n").unwrap();
        let check = Command::new("nft").args(["--check", "--file"]).arg(file).output().unwrap();
        assert!(check.status.success(), "{:.2000}", String::from_utf8_lossy(&check.stderr));
    });
}

#[test]
fn manifests_get_addresses_and_pods() {
    sealed(|| {
        let text = shown(demo_of(include_str!("demo/shop.yaml")));
        let front = ["198.18.0.1:3000", "198.18.0.2:3000", "198.18.0.3:3000"];
        assert_spread(&text, "198.19.0.1:80/TCP", &front);
        assert_spread(&text, "198.51.100.1:80/TCP", &front[..2]);
        assert_spread(&text, ":30000/TCP", &front[..2]);
        assert_spread(&text, "198.19.0.2:8125/UDP", &["198.18.0.4:8125", "198.18.0.5:8125"]);
        assert_spread(&text, "]:8125/UDP", &["[2001:db8:2::1]:8125", "[2001:db8:2::2]:8125"]);
        assert_says(
            &text,
            &["1 Deployment", "db is headless", "named \"statsd\"", "the client's own address"],
        );
    });
}

#[test]
fn a_list_from_a_cluster_keeps_its_addresses() {
    sealed(|| {
        let text = shown(demo_of(include_str!("demo/cluster.yaml")));
        let ready = ["198.18.0.1:8443", "198.18.9.2:8443"];
        assert_spread(&text, "198.19.7.7:443/TCP", &ready);
        // The node takes the next address, since the load balancer has its usual one.
        assert_spread(&text, "203.0.113.2:31443/TCP", &ready);
        assert_says(&text, &["api-7d4b9-abcde", "plays worker-2", "dropped; the client is outside"]);
    });
}

/// Makes one sealed test of each `name: check;`.
macro_rules! cases {
    ($($name:ident: $check:expr;)+) => {$(
        #[test]
        fn $name() {
            sealed(|| $check);
        }
    )+};
}

const WITH_CLUSTER_IP: &str = "spec: {clusterIP: 198.19.0.9, ports: [{port: 80}]}\n";
const REMOTE_ENDPOINT: &str =
    "addressType: IPv6\nports: [{port: 80}]\nendpoints: [{addresses: ['2001:db8::9']}]";

/// `rest` follows the kind and name of a Service.
#[track_caller]
fn assert_notes(rest: &str, phrase: &str) {
    assert_says(&shown(demo_of(&format!("{SERVICE}{rest}"))), &[phrase]);
}

cases! {
    sctp_is_not_tried: assert_notes("spec: {ports: [{port: 80, protocol: SCTP}]}", "does not speak SCTP");
    a_misspelt_field_is_noted:
        assert_notes("spec: {ports: [{port: 80, targetport: 81}]}", "line 1: ignored spec.ports.0.targetport");
    another_kind_is_noted: assert_notes("spec: {ports: [{port: 80}]}\n---\nkind: Ingress", "1 Ingress");
    a_conflict_is_noted: assert_notes(
        &format!("{WITH_CLUSTER_IP}---\nkind: Service\nmetadata: {{name: app}}\n{WITH_CLUSTER_IP}"), "also claimed by"
    );
    a_repeated_service_is_noted:
        assert_notes(&format!("{WITH_CLUSTER_IP}---\n{SERVICE}{WITH_CLUSTER_IP}"), "comes again on line 5");
    a_service_that_a_list_repeats_is_noted: assert_notes(
        &format!("{WITH_CLUSTER_IP}---\nkind: List\nitems: [{{kind: Service, metadata: {{name: web}}, spec: {{ports: [{{port: 1}}]}}}}]"),
        "comes again on line 6"
    );
    a_repeated_key_is_noted: assert_notes("spec:\n  ports: []\n  ports: [{port: 80}]", "Line 4: ignored \"ports\"");
    a_local_policy_without_a_local_endpoint_drops: assert_notes(
        &format!("spec: {{internalTrafficPolicy: Local, ports: [{{port: 80}}]}}\n{SLICE}{REMOTE_ENDPOINT}"),
        "dropped; the policy is Local"
    );
}

#[track_caller]
fn assert_refused(file: &str, phrase: &str) {
    let Output { status, stdout, stderr } = demo_of(file);
    assert_eq!((status.code(), stdout.len()), (Some(1), 0), "{file}");
    assert_says(&String::from_utf8_lossy(&stderr), &["error: /dev/stdin", phrase]);
}

fn spec(fields: &str) -> String {
    format!("{SERVICE}spec: {{{fields}}}\n")
}

fn endpoints(list: &str) -> String {
    format!("{}{SLICE}addressType: IPv4\nendpoints: [{list}]", spec("ports: [{port: 80}]"))
}

fn many(item: fn(usize) -> String) -> String {
    Vec::from_iter((1..=251).map(item)).join(",")
}

cases! {
    an_empty_file_is_refused: assert_refused("", "holds no Kubernetes object; give manifests");
    a_file_without_a_service_is_refused: assert_refused("kind: Deployment", "holds no Service, only 1 Deployment");
    kubectls_table_is_refused: assert_refused("NAME TYPE\nweb ClusterIP", "kubectl get -o yaml");
    a_bad_kind_is_escaped: assert_refused("kind: \"\\e[2J\"", "no kind \"\\u{1b}[2J\"");
    a_lower_case_kind_is_refused: assert_refused("kind: service", "write Service");
    broken_yaml_is_refused: assert_refused("kind: [", "not valid YAML");
    objects_without_a_separator_are_refused: assert_refused(&SERVICE.repeat(2), "put a line of --- between");
    a_bad_name_is_escaped:
        assert_refused("kind: Service\nmetadata: {name: \"\\e[2J\"}", "\\u{1b}[2J: metadata.name");
    a_service_without_a_port_is_refused: assert_refused(&spec(""), "stdin:1: Service default/web: it has no port");
    only_a_headless_service_is_refused: assert_refused(&spec("clusterIP: None"), "is headless");
    a_misspelt_type_is_refused: assert_refused(&spec("type: nodeport"), "use one of ClusterIP, NodePort");
    a_bad_cluster_ip_is_refused: assert_refused(&spec("clusterIP: 198.19.0"), "is not an IP address");
    a_bad_load_balancer_ip_is_refused: assert_refused(&spec("loadBalancerIP: lb"), "is not an IP address");
    a_quoted_port_is_refused:
        assert_refused(&spec("ports: [{port: '80'}]"), "line 3: spec.ports[0].port: expected a whole number");
    a_target_port_out_of_range_is_refused:
        assert_refused(&spec("ports: [{port: 80, targetPort: 70000}]"), "targetPort is 70000");
    two_unnamed_ports_are_refused: assert_refused(&spec("ports: [{port: 80}, {port: 81}]"), "a name of its own");
    too_many_ports_are_refused:
        assert_refused(&spec(&format!("ports: [{}]", many(|n| format!("{{name: p{n}, port: {n}}}")))), "limit of 200");
    a_loopback_endpoint_is_refused: assert_refused(&endpoints("{addresses: [127.0.0.1]}"), "loopback");
    an_endpoint_of_the_other_family_is_refused:
        assert_refused(&endpoints("{addresses: ['2001:db8::1']}"), "not an IPv4 address");
    too_many_pods_are_refused:
        assert_refused(&endpoints(&many(|n| format!("{{addresses: [198.18.0.{n}]}}"))), "limit of 250 pods");
}
