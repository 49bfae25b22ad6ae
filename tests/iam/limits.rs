//! Limits on requests and connections, by which no pod can starve the others.

use std::io::Read;
use std::net::TcpStream;

use testbed::iam::{CREDENTIALS, metadata_address};
use testbed::{Failure, Family, WAIT_TIMEOUT, eventually, eventually_eq};

use crate::clients::{RustSdk, python};
use crate::fixture::{Fixture, WAIT, get, role, send};

tests! {
    a_pod_that_asks_too_often_is_slowed_and_its_neighbour_is_not,
    a_hundred_and_fifty_processes_of_one_pod_are_served_at_once,
    eighty_sdks_that_start_in_a_row_are_served,
    an_oversized_header_is_refused,
    an_oversized_body_is_refused,
    a_malformed_request_line_is_refused,
    an_invented_method_creates_no_metric_series,
    idle_connections_evict_only_connections_of_the_same_pod,
}

fn a_pod_that_asks_too_often_is_slowed_and_its_neighbour_is_not(fixture: &mut Fixture) {
    let [greedy, modest] = ["greedy", "modest"].map(|name| fixture.pod(name));
    fixture.agent.set("rate-limit", 1).start();
    let refusal = eventually("the limit is reached", || {
        Some(get(&greedy, CREDENTIALS)).filter(|answer| answer.status == 429).ok_or("not yet")
    });
    assert_eq!(refusal.header("Retry-After"), Some("1"));
    assert_eq!(fixture.role_of(&modest), role("modest"));
    assert_eq!(fixture.metric(r#"nodegate_iam_denials_total{reason="RateLimited"}"#), 1.0);
    assert!((0..20).all(|_| fixture.agent.get("/healthz").is_ok_and(|answer| answer.status == 200)));
}

/// Importing boto3 takes far longer than a request, so one process imports it and then forks.
const FORKS: &str = "
import boto3, os
session = boto3.Session()
session._session.get_component('credential_provider')
for _ in range(150):
    if os.fork() == 0:
        os._exit(0 if session.get_credentials() else 1)
print('failures', sum(os.wait()[1] != 0 for _ in range(150)))
";

fn a_hundred_and_fifty_processes_of_one_pod_are_served_at_once(fixture: &mut Fixture) {
    let modest = fixture.pod("modest");
    fixture.agent.unset("rate-limit").set(WAIT, "5m").start();
    assert_eq!(fixture.role_of(&modest), role("modest"));
    // The agent gives STS 12 seconds from when the Pod appears, and starting the processes can take longer on a busy
    // machine. So the Pod is created only once every process is waiting for it.
    let crowded = fixture.node.add_pod("crowded");
    let mut boto3 = python(fixture, &crowded, FORKS);
    eventually_eq("all are waiting", 150.0, || fixture.metric("kube2iam_iam_k8s_pod_not_in_pod_cache"));
    // Until STS answers, each process keeps its request for credentials open.
    fixture.aws.set_sts(&fixture.node, "held");
    fixture.publish(&crowded);
    let listings =
        r#"kube2iam_http_request_duration_seconds_count{code="200",handler="securityCredentialsHandler""#;
    eventually_eq("all know their role", 151.0, || fixture.metric(listings));
    assert_eq!(fixture.role_of(&modest), role("modest"));
    fixture.aws.set_sts(&fixture.node, "up");
    assert!(boto3.wait_for_exit().success());
    assert_eq!(boto3.log().trim(), "failures 0");
}

fn eighty_sdks_that_start_in_a_row_are_served(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.unset("rate-limit").start();
    for sdk in (0..80).map(|_| RustSdk::new(&pod)) {
        assert_eq!(sdk.get("/latest/meta-data/placement/region").as_deref(), Some("eu-west-2"));
        assert_eq!(sdk.role(fixture).expect("it gets credentials").0, "app");
    }
    assert_eq!(fixture.metric("nodegate_iam_denials_total{reason=\"RateLimited\"}"), 0.0);
}

fn an_oversized_header_is_refused(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let header = [("X-Long", &*"x".repeat(20_000))];
    let result = pod.http(metadata_address(Family::V4), &format!("GET {CREDENTIALS}"), &header, "");
    // A server that stops reading may reset the connection before its response is read.
    let status = result.map(|answer| answer.status);
    assert!(matches!(status, Ok(431) | Err(Failure::Other(_))), "{status:?}");
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn an_oversized_body_is_refused(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let result =
        pod.http(metadata_address(Family::V4), &format!("GET {CREDENTIALS}"), &[], &"x".repeat(1025));
    assert_eq!(result.map(|answer| answer.status), Ok(413));
}

fn a_malformed_request_line_is_refused(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_eq!(send(&pod, "GET /a b", &[]).status, 400);
}

fn an_invented_method_creates_no_metric_series(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_eq!(send(&pod, &format!("MADE-UP {CREDENTIALS}"), &[]).body, "app");
    let page = fixture.agent.get("/metrics").expect("it answers").body;
    assert!(page.contains("method=\"OTHER\"") && !page.contains("MADE-UP"), "{page}");
}

fn idle_connections_evict_only_connections_of_the_same_pod(fixture: &mut Fixture) {
    let [hoarder, modest] = ["hoarder", "modest"].map(|name| fixture.pod(name));
    fixture.agent.start();
    let connect = || TcpStream::connect(metadata_address(Family::V4)).expect("connect");
    let mut idle: Vec<_> = hoarder.run(|| (0..600).map(|_| connect()).collect());
    assert_eq!([fixture.role_of(&modest), fixture.role_of(&hoarder)], [role("modest"), role("hoarder")]);
    assert!(fixture.metric("process_open_fds") < 560.0);
    idle[0].set_read_timeout(Some(WAIT_TIMEOUT)).expect("set a limit");
    assert_eq!(idle[0].read(&mut [0]).ok(), Some(0));
}
