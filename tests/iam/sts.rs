//! Reaching STS: HTTP proxies, CA roots and readiness.

use std::sync::Once;

use testbed::iam::Agent;
use testbed::{Family, scratch_file, set_hosts};

use crate::clients::{RustSdk, python};
use crate::fixture::{Fixture, assert_contains, role};

tests! {
    a_new_agent_is_not_ready_until_sts_has_answered_once,
    all_proxy_is_ignored_as_in_go,
    no_proxy_takes_a_wildcard,
    no_proxy_takes_a_port,
    no_proxy_with_another_port_does_not_apply,
    a_proxy_gets_its_password_and_resolves_the_name,
    aws_ca_bundle_names_the_roots_for_sts,
    an_invalid_aws_ca_bundle_stops_the_agent,
    keys_outlive_what_sdks_are_told_by_a_quarter_of_an_hour,
}

const CLOSED_PORT: &str = "http://127.0.0.1:9";
const ENDPOINT: &str = "AWS_ENDPOINT_URL_STS";

fn a_new_agent_is_not_ready_until_sts_has_answered_once(fixture: &mut Fixture) {
    fixture.aws.set_sts(&fixture.node, "down");
    fixture.agent.launch();
    fixture.unready_with("STS cannot be used");
    fixture.aws.set_sts(&fixture.node, "up");
    fixture.wait_until_ready();
    fixture.aws.set_sts(&fixture.node, "down");
    assert_eq!(fixture.role_of(&fixture.pod("app")), Err(500));
    assert_eq!(fixture.agent.get("/readyz").expect("it answers").status, 200);
}

/// Makes the agent reach STS as `sts.example`, since Go's rules for `NO_PROXY` are about names.
fn name_sts(fixture: &mut Fixture) -> &mut Agent {
    static HOSTS_FILE: Once = Once::new();
    let sts = fixture.aws.sts_address();
    HOSTS_FILE.call_once(|| set_hosts(&format!("127.0.0.1 localhost\n{} sts.example\n", sts.ip())));
    fixture.agent.env(ENDPOINT, format!("http://sts.example:{}", sts.port()))
}

fn all_proxy_is_ignored_as_in_go(fixture: &mut Fixture) {
    name_sts(fixture).env("ALL_PROXY", CLOSED_PORT).start();
    assert_eq!(fixture.role_of(&fixture.pod("app")), role("app"));
}

fn no_proxy_takes_a_wildcard(fixture: &mut Fixture) {
    name_sts(fixture).env("HTTP_PROXY", CLOSED_PORT).env("NO_PROXY", "*.example").start();
    assert_eq!(fixture.role_of(&fixture.pod("app")), role("app"));
}

fn no_proxy_takes_a_port(fixture: &mut Fixture) {
    let exception = format!("sts.example:{}", fixture.aws.sts_address().port());
    name_sts(fixture).env("HTTP_PROXY", CLOSED_PORT).env("NO_PROXY", exception).start();
    assert_eq!(fixture.role_of(&fixture.pod("app")), role("app"));
}

fn no_proxy_with_another_port_does_not_apply(fixture: &mut Fixture) {
    name_sts(fixture).env("HTTP_PROXY", CLOSED_PORT).env("NO_PROXY", "sts.example:443").launch();
    fixture.unready_with("STS cannot be used");
    fixture.wait_for_log("through the proxy 127.0.0.1:9");
}

fn a_proxy_gets_its_password_and_resolves_the_name(fixture: &mut Fixture) {
    let (pod, sts) = (fixture.pod("app"), fixture.aws.sts_address());
    let wants_login = "http-request deny unless { req.hdr(proxy-authorization) -m end dTpw }";
    let _proxy = fixture
        .node
        .haproxy(&format!("listen out\n  mode http\n  bind :3128\n  {wants_login}\n  server sts {sts}"));
    fixture.agent.env(ENDPOINT, "http://only-the-proxy-knows.example");
    fixture.agent.env("HTTP_PROXY", "u:p@127.0.0.1:3128").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn aws_ca_bundle_names_the_roots_for_sts(fixture: &mut Fixture) {
    let (pod, authority, address) =
        (fixture.pod("app"), fixture.cluster.authority(), fixture.node.ip(Family::V4));
    let pair = authority.issue(&fixture.node, "/CN=sts", &[&format!("IP:{address}")]);
    let pem = scratch_file(&(pair.certificate + &pair.key));
    let front = format!(
        "listen sts\n  bind :8443 ssl crt {}\n  server sts {}",
        pem.display(),
        fixture.aws.sts_address()
    );
    let _front = fixture.node.haproxy(&front);
    fixture.agent.env(ENDPOINT, format!("https://{address}:8443")).launch();
    fixture.wait_for_log("not from an authority that we trust");

    fixture.agent.env("AWS_CA_BUNDLE", scratch_file(&authority.certificate()).display()).start();
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn an_invalid_aws_ca_bundle_stops_the_agent(fixture: &mut Fixture) {
    let (status, log) = fixture.agent.env("AWS_CA_BUNDLE", scratch_file("no PEM").display()).run(&[]);
    assert_eq!(status.code(), Some(1));
    assert_contains(&log, "AWS_CA_BUNDLE: ");
}

fn keys_outlive_what_sdks_are_told_by_a_quarter_of_an_hour(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let (name, left) = RustSdk::new(&pod).role(fixture).expect("it gets credentials");
    let script = "import boto3; print(int(boto3.Session().get_credentials()._seconds_remaining()))";
    let mut boto3 = python(fixture, &pod, script);
    assert!(boto3.wait_for_exit().success());
    assert_eq!(
        (name.as_str(), fixture.aws.sts_calls(&fixture.node)[0]["DurationSeconds"].as_str()),
        ("app", "3600")
    );
    for seconds in [left.as_secs(), boto3.log().trim().parse().expect("a number")] {
        assert!((40 * 60..=45 * 60).contains(&seconds), "{seconds}");
    }
}
