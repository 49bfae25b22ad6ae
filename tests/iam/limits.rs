//! One pod cannot spoil things for the rest.

use std::io::Read;
use std::net::TcpStream;

use testbed::iam::{CREDENTIALS, metadata_address};
use testbed::{Family, WAIT_TIMEOUT, eventually, eventually_eq};

use crate::clients::{RustSdk, python};
use crate::scene::{Scene, ask, get, role};

tests! {
    a_pod_that_asks_too_often_is_slowed_and_its_neighbour_is_not,
    a_hundred_and_fifty_processes_of_one_pod_are_served_at_once,
    eighty_sdks_that_start_in_a_row_are_served,
    oversized_and_malformed_requests_are_refused,
    idle_connections_crowd_out_only_their_own_pods,
}

fn a_pod_that_asks_too_often_is_slowed_and_its_neighbour_is_not(scene: &mut Scene) {
    let [greedy, modest] = ["greedy", "modest"].map(|name| scene.pod(name));
    scene.agent.set("rate-limit", 1).start();
    let refusal = eventually("the limit is reached", || {
        Some(get(&greedy, CREDENTIALS)).filter(|answer| answer.status == 429).ok_or("not yet")
    });
    assert_eq!(refusal.header("Retry-After"), Some("1"));
    assert_eq!(scene.role_of(&modest), role("modest"));
    assert_eq!(scene.metric(r#"nodegate_iam_denials_total{reason="RateLimited"}"#), 1.0);
    assert!((0..20).all(|_| scene.agent.get("/healthz").is_ok_and(|answer| answer.status == 200)));
}

/// Loading boto3 takes far longer than asking, so the processes are forks of one that has.
const FORKS: &str = "
import boto3, os
session = boto3.Session()
session._session.get_component('credential_provider')
for _ in range(150):
    if os.fork() == 0:
        os._exit(0 if session.get_credentials() else 1)
print('failures', sum(os.wait()[1] != 0 for _ in range(150)))
";

fn a_hundred_and_fifty_processes_of_one_pod_are_served_at_once(scene: &mut Scene) {
    let modest = scene.pod("modest");
    scene.agent.unset("rate-limit").start();
    assert_eq!(scene.role_of(&modest), role("modest"));
    // Until STS answers, each keeps its request open.
    scene.aws.set_sts(&scene.node, "held");
    let mut boto3 = python(scene, &scene.pod("crowded"), FORKS);
    let listings =
        r#"kube2iam_http_request_duration_seconds_count{code="200",handler="securityCredentialsHandler""#;
    eventually_eq("all know their role", 151.0, || scene.metric(listings));
    assert_eq!(scene.role_of(&modest), role("modest"));
    scene.aws.set_sts(&scene.node, "up");
    assert!(boto3.wait_for_exit().success());
    assert_eq!(boto3.log().trim(), "failures 0");
}

fn eighty_sdks_that_start_in_a_row_are_served(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.unset("rate-limit").start();
    for sdk in (0..80).map(|_| RustSdk::new(&pod)) {
        assert_eq!(sdk.get("/latest/meta-data/placement/region").as_deref(), Some("eu-west-2"));
        assert_eq!(sdk.role(scene).expect("it gets credentials").0, "app");
    }
    assert_eq!(scene.metric("nodegate_iam_denials_total{reason=\"RateLimited\"}"), 0.0);
}

fn oversized_and_malformed_requests_are_refused(scene: &mut Scene) {
    let (pod, listing) = (scene.pod("app"), format!("GET {CREDENTIALS}"));
    scene.agent.start();
    let send = |headers: &[(&str, &str)], body: &str| {
        pod.http(metadata_address(Family::V4), &listing, headers, body).map(|answer| answer.status)
    };
    // A server that stops reading may reset the connection before its answer is read.
    assert!(matches!(send(&[("X-Long", &"x".repeat(20_000))], ""), Ok(431) | Err(_)));
    assert_eq!(send(&[], &"x".repeat(1025)), Ok(413));
    assert_eq!(ask(&pod, "GET /a b", &[]).status, 400);
    assert_eq!(ask(&pod, &format!("MADE-UP {CREDENTIALS}"), &[]).body, "app");
    assert!(!scene.agent.get("/metrics").expect("it answers").body.contains("MADE-UP"));
}

fn idle_connections_crowd_out_only_their_own_pods(scene: &mut Scene) {
    let [hoarder, modest] = ["hoarder", "modest"].map(|name| scene.pod(name));
    scene.agent.start();
    let connect = || TcpStream::connect(metadata_address(Family::V4)).expect("connect");
    let mut held: Vec<_> = hoarder.run(|| (0..600).map(|_| connect()).collect());
    assert_eq!([scene.role_of(&modest), scene.role_of(&hoarder)], [role("modest"), role("hoarder")]);
    assert!(scene.metric("process_open_fds") < 560.0);
    held[0].set_read_timeout(Some(WAIT_TIMEOUT)).expect("set a limit");
    assert_eq!(held[0].read(&mut [0]).ok(), Some(0));
}
