//! Which pod a request is taken to come from.

use std::net::SocketAddr;
use std::thread;

use serde_json::json;
use testbed::iam::{self, Agent, CREDENTIALS, running_at};
use testbed::{Family, Object, eventually_eq};

use crate::scene::{Scene, TOKEN_TTL, WAIT, annotations, assert_holds, get, role};

tests! {
    two_pods_that_claim_one_sandbox_are_refused_until_one_has_finished,
    requests_made_before_the_address_is_published_wait_for_it,
    finished_pods_hold_no_address_and_terminating_ones_do,
    a_host_network_pod_holds_no_address_and_is_warned,
    only_this_nodes_pods_are_answered_on_any_metadata_route,
    a_changed_annotation_changes_the_role,
}

fn two_pods_that_claim_one_sandbox_are_refused_until_one_has_finished(scene: &mut Scene) {
    let pod = scene.pod("a");
    scene.api.create(scene.object("b", Some("b")).with(running_at(&pod)));
    scene.agent.set(WAIT, "0s").start();
    let (answer, address) = (get(&pod, CREDENTIALS), pod.ip(Family::V4));
    assert_eq!(
        (answer.status, answer.body),
        (404, format!("2 pods ([a b]) with the ip {address} indexed\n"))
    );
    assert_eq!(scene.metric("kube2iam_iam_k8s_dup_req_count"), 1.0);
    scene.set_status("a", json!({"status": {"phase": "Succeeded"}}));
    eventually_eq("the other is served", role("b"), || scene.role_of(&pod));
}

fn requests_made_before_the_address_is_published_wait_for_it(scene: &mut Scene) {
    let _first = scene.pod("first");
    scene.agent.set("default-role", "fallback").start();
    let scene = &*scene;
    for batch in 1..=10 {
        thread::scope(|scope| {
            let names = [1, 2, 3, 4, 5].map(|number| format!("job-{batch}-{number}"));
            let jobs = names.map(|name| {
                let (pod, job) = (scene.node.add_pod(&name), format!("job-{}", batch % 2));
                scene.api.create(scene.object(&name, Some(&job)));
                (name, running_at(&pod), scope.spawn(move || assert_eq!(scene.role_of(&pod), role(&job))))
            });
            let waited = || scene.metric("kube2iam_iam_k8s_pod_not_in_pod_cache");
            eventually_eq("all five are waiting", f64::from(5 * batch), waited);
            for (name, status, request) in jobs {
                assert!(!request.is_finished());
                scene.set_status(&name, status);
            }
        });
    }
    assert_eq!(scene.aws.sts_calls(&scene.node).len(), 3, "one call for each role");
}

fn finished_pods_hold_no_address_and_terminating_ones_do(scene: &mut Scene) {
    let [succeeded, failed, leaving] = ["succeeded", "failed", "leaving"].map(|name| scene.pod(name));
    scene.set_status("succeeded", json!({"status": {"phase": "Succeeded"}}));
    scene.change("DELETE", "/pods/leaving", json!({"gracePeriodSeconds": 600}));
    scene.agent.set(WAIT, "0s").set("default-role", "fallback").start();
    assert_eq!(scene.role_of(&succeeded), Err(404));
    assert_eq!(scene.role_of(&leaving), role("leaving"));
    scene.set_status("failed", json!({"status": {"phase": "Failed"}}));
    eventually_eq("the failed pod is dropped", Err(404), || scene.role_of(&failed));
}

fn a_host_network_pod_holds_no_address_and_is_warned(scene: &mut Scene) {
    let object = scene.object("host", Some("host")).with(json!({"spec": {"hostNetwork": true}}));
    scene.api.create(object.with(running_at(&scene.node)));
    scene.extend_rights();
    scene.agent.set(WAIT, "0s").start();
    let direct = scene.node.http_get((scene.node.ip(Family::V4), Agent::PORT), CREDENTIALS);
    assert_eq!(direct.expect("it answers").status, 404);
    assert_holds(&scene.event("host", "RoleIgnored"), "node's own role");
    assert_eq!(scene.aws.sts_calls(&scene.node).len(), 0);
}

fn only_this_nodes_pods_are_answered_on_any_metadata_route(scene: &mut Scene) {
    let other_node = scene.cluster.add_node(&format!("{}-other", scene.node.name()));
    let (remote, unlisted) = (other_node.add_pod("remote"), scene.node.add_pod("unlisted"));
    let object = iam::pod_object(scene.node.name(), "remote", other_node.name(), None);
    scene.api.create(object.with(running_at(&remote)));
    scene.agent.set(WAIT, "0s").set("default-role", "fallback").set("allow-route", "user-data").start();
    let port = SocketAddr::new(scene.node.ip(Family::V4), Agent::PORT);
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
    assert_eq!(scene.aws.sts_calls(&scene.node).len(), 0);
}

fn a_changed_annotation_changes_the_role(scene: &mut Scene) {
    let pod = scene.pod("before");
    scene.agent.start();
    scene.change("PATCH", "/pods/before", annotations(json!({"iam.amazonaws.com/role": "after"})));
    eventually_eq("the role changes", role("after"), || scene.role_of(&pod));
    assert_eq!(get(&pod, &format!("{CREDENTIALS}before")).status, 403);
}
