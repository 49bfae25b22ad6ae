//! Identifying the pod that sent a request.

use std::net::SocketAddr;
use std::thread;

use serde_json::json;
use testbed::iam::{self, Agent, CREDENTIALS, running_at};
use testbed::{Family, Object, eventually_eq};

use crate::fixture::{Fixture, TOKEN_TTL, WAIT, annotations, assert_contains, get, role};

tests! {
    two_pods_that_claim_one_sandbox_are_refused_until_one_has_finished,
    requests_made_before_the_address_is_published_wait_for_it,
    a_pod_that_finished_before_the_agent_started_is_refused,
    a_pod_that_fails_loses_its_role,
    a_terminating_pod_keeps_its_role,
    a_host_network_pod_is_refused_and_gets_an_event,
    only_this_nodes_pods_are_answered_on_any_metadata_route,
    a_changed_annotation_changes_the_role,
}

fn two_pods_that_claim_one_sandbox_are_refused_until_one_has_finished(fixture: &mut Fixture) {
    let pod = fixture.pod("a");
    fixture.api.create(fixture.object("b", Some("b")).with(running_at(&pod)));
    fixture.agent.set(WAIT, "0s").start();
    let (answer, address) = (get(&pod, CREDENTIALS), pod.ip(Family::V4));
    assert_eq!(
        (answer.status, answer.body),
        (404, format!("2 pods ([a b]) with the ip {address} indexed\n"))
    );
    assert_eq!(fixture.metric("kube2iam_iam_k8s_dup_req_count"), 1.0);
    fixture.set_status("a", json!({"status": {"phase": "Succeeded"}}));
    eventually_eq("the other is served", role("b"), || fixture.role_of(&pod));
}

fn requests_made_before_the_address_is_published_wait_for_it(fixture: &mut Fixture) {
    let _first = fixture.pod("first");
    fixture.agent.set("default-role", "fallback").start();
    let fixture = &*fixture;
    for batch in 1..=10 {
        thread::scope(|scope| {
            let names = [1, 2, 3, 4, 5].map(|number| format!("job-{batch}-{number}"));
            let jobs = names.map(|name| {
                let (pod, job) = (fixture.node.add_pod(&name), format!("job-{}", batch % 2));
                fixture.api.create(fixture.object(&name, Some(&job)));
                (name, running_at(&pod), scope.spawn(move || assert_eq!(fixture.role_of(&pod), role(&job))))
            });
            let waited = || fixture.metric("kube2iam_iam_k8s_pod_not_in_pod_cache");
            eventually_eq("all five are waiting", f64::from(5 * batch), waited);
            for (name, status, request) in jobs {
                assert!(!request.is_finished());
                fixture.set_status(&name, status);
            }
        });
    }
    assert_eq!(fixture.aws.sts_calls(&fixture.node).len(), 3, "one call for each role");
}

fn a_pod_that_finished_before_the_agent_started_is_refused(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.set_status("app", json!({"status": {"phase": "Succeeded"}}));
    fixture.agent.set(WAIT, "0s").set("default-role", "fallback").start();
    assert_eq!(fixture.role_of(&pod), Err(404));
}

fn a_pod_that_fails_loses_its_role(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set(WAIT, "0s").set("default-role", "fallback").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
    fixture.set_status("app", json!({"status": {"phase": "Failed"}}));
    eventually_eq("the failed pod is refused", Err(404), || fixture.role_of(&pod));
}

fn a_terminating_pod_keeps_its_role(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.change("DELETE", "/pods/app", json!({"gracePeriodSeconds": 600}));
    fixture.agent.set(WAIT, "0s").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn a_host_network_pod_is_refused_and_gets_an_event(fixture: &mut Fixture) {
    let object = fixture.object("host", Some("host")).with(json!({"spec": {"hostNetwork": true}}));
    fixture.api.create(object.with(running_at(&fixture.node)));
    fixture.extend_permissions();
    fixture.agent.set(WAIT, "0s").start();
    let direct = fixture.node.http_get((fixture.node.ip(Family::V4), Agent::PORT), CREDENTIALS);
    assert_eq!(direct.expect("it answers").status, 404);
    assert_contains(&fixture.event("host", "RoleIgnored"), "node's own role");
    assert_eq!(fixture.aws.sts_calls(&fixture.node).len(), 0);
}

fn only_this_nodes_pods_are_answered_on_any_metadata_route(fixture: &mut Fixture) {
    let other_node = fixture.cluster.add_node(&format!("{}-other", fixture.node.name()));
    let (remote, unlisted) = (other_node.add_pod("remote"), fixture.node.add_pod("unlisted"));
    let object = iam::pod_object(fixture.node.name(), "remote", other_node.name(), None);
    fixture.api.create(object.with(running_at(&remote)));
    fixture.agent.set(WAIT, "0s").set("default-role", "fallback").set("allow-route", "user-data").start();
    let port = SocketAddr::new(fixture.node.ip(Family::V4), Agent::PORT);
    for caller in [&remote, &unlisted] {
        let credentials = [format!("GET {CREDENTIALS}"), format!("GET {CREDENTIALS}fallback")];
        let others =
            ["PUT /latest/api/token", "GET /latest/user-data", "GET /latest/meta-data/iam/info", "GET /"];
        for request in credentials.iter().map(String::as_str).chain(others) {
            let forged = [(TOKEN_TTL, "60"), ("X-Forwarded-For", "198.18.0.2")];
            let answer = caller.http(port, request, &forged, "").expect("it answers");
            let refusal = format!("pod with specificed IP \"{}\" not found\n", caller.ip(Family::V4));
            assert_eq!((answer.status, answer.body), (404, refusal), "{request}");
        }
    }
    assert_eq!(fixture.aws.sts_calls(&fixture.node).len(), 0);
}

fn a_changed_annotation_changes_the_role(fixture: &mut Fixture) {
    let pod = fixture.pod("before");
    fixture.agent.start();
    fixture.change("PATCH", "/pods/before", annotations(json!({"iam.amazonaws.com/role": "after"})));
    eventually_eq("the role changes", role("after"), || fixture.role_of(&pod));
    assert_eq!(get(&pod, &format!("{CREDENTIALS}before")).status, 403);
}
