//! Choosing a pod's role, and namespace restrictions.

use serde_json::json;
use testbed::iam::{BASE_ARN, CREDENTIALS};
use testbed::{Family, eventually_eq};

use crate::fixture::{Fixture, WAIT, annotations, assert_contains, get, role};

tests! {
    names_keep_their_path_and_foreign_roles_their_arn,
    a_pod_without_a_role_is_refused_at_once_but_can_read_metadata,
    only_a_pod_with_no_annotation_gets_the_default_role,
    a_namespace_allows_roles_by_glob_and_can_withdraw_them,
    kiams_annotation_is_enforced_and_anchored,
    the_annotations_can_have_other_keys,
    a_malformed_annotation_harms_only_its_pod_and_is_escaped,
}

fn names_keep_their_path_and_foreign_roles_their_arn(fixture: &mut Fixture) {
    let (whole, foreign) = (format!("{BASE_ARN}app"), "arn:aws:iam::210987654321:role/guest");
    fixture.agent.start();
    for (name, annotation, expected) in
        [("a", "team/app", "team/app"), ("b", &whole, "app"), ("c", foreign, foreign)]
    {
        let pod = fixture.pod_with(name, Some(annotation), json!({}));
        assert_eq!(get(&pod, CREDENTIALS).body, expected);
        assert_eq!(get(&pod, &format!("{CREDENTIALS}{annotation}")).status, 200);
    }
    let calls = fixture.aws.sts_calls(&fixture.node);
    let asked: Vec<_> = calls.iter().map(|call| call["RoleArn"].trim_start_matches(BASE_ARN)).collect();
    assert_eq!(asked, ["team/app", "app", foreign]);
}

fn a_pod_without_a_role_is_refused_at_once_but_can_read_metadata(fixture: &mut Fixture) {
    let plain = fixture.pod_with("plain", None, json!({}));
    // If the agent waited before refusing, the request would time out.
    fixture.agent.set(WAIT, "5m").start();
    let answer = get(&plain, CREDENTIALS);
    assert_eq!(
        (answer.status, answer.body),
        (404, format!("unable to find role for IP {}\n", plain.ip(Family::V4)))
    );
    assert_eq!(get(&plain, "/latest/meta-data/instance-id").status, 200);
}

fn only_a_pod_with_no_annotation_gets_the_default_role(fixture: &mut Fixture) {
    let (plain, empty) =
        (fixture.pod_with("plain", None, json!({})), fixture.pod_with("empty", Some(""), json!({})));
    fixture.agent.set(WAIT, "5m");
    fixture.agent.set("default-role", "fallback").set("namespace-restrictions", true).start();
    assert_eq!([fixture.role_of(&plain), fixture.role_of(&empty)], [role("fallback"), Err(404)]);
}

fn a_namespace_allows_roles_by_glob_and_can_withdraw_them(fixture: &mut Fixture) {
    let [web, db] = ["shop-web", "db"].map(|name| fixture.pod(name));
    fixture.extend_permissions();
    fixture.agent.set(WAIT, "5m").set("namespace-restrictions", true).start();
    let (answer, address, namespace) = (get(&db, CREDENTIALS), db.ip(Family::V4), fixture.node.name());
    let refusal = format!(
        "role requested {BASE_ARN}db not valid for namespace of pod at {address} with namespace {namespace}\n"
    );
    assert_eq!((answer.status, answer.body), (404, refusal));
    assert_contains(&fixture.event("db", "RoleNotAllowed"), "is missing");

    fixture.allow(r#"["shop-*"]"#);
    eventually_eq("the role is allowed", role("shop-web"), || fixture.role_of(&web));
    assert_eq!(get(&db, &format!("{CREDENTIALS}db")).status, 404);
    assert_eq!(fixture.aws.sts_calls(&fixture.node).len(), 1, "a role that is not allowed is not fetched");
    fixture.allow("shop-*");
    eventually_eq("broken JSON allows nothing", Err(404), || fixture.role_of(&web));
}

fn kiams_annotation_is_enforced_and_anchored(fixture: &mut Fixture) {
    fixture.change("PATCH", "", annotations(json!({"iam.amazonaws.com/permitted": "ap+|db"})));
    fixture.extend_permissions();
    fixture.agent.unset("namespace-restrictions").start();
    let pods = ["app", "app-admin"].map(|name| fixture.pod(name));
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [role("app"), Err(404)]);
    assert_contains(&fixture.event("app-admin", "RoleNotAllowed"), "iam.amazonaws.com/permitted");
}

fn the_annotations_can_have_other_keys(fixture: &mut Fixture) {
    let pod = fixture.pod_with("web", Some("usual"), annotations(json!({"role": "custom", "id": "ours"})));
    fixture.change("PATCH", "", annotations(json!({"allowed": r#"["custom"]"#})));
    fixture.agent.set("iam-role-key", "role").set("iam-external-id", "id").set("namespace-key", "allowed");
    fixture.agent.set("namespace-restrictions", true).start();
    assert_eq!(fixture.role_of(&pod), role("custom"));
    assert_eq!(fixture.aws.sts_calls(&fixture.node)[0]["ExternalId"], "ours");
}

fn a_malformed_annotation_harms_only_its_pod_and_is_escaped(fixture: &mut Fixture) {
    let odd = fixture.pod_with("odd", Some("app\r\nX-Extra: 1"), json!({}));
    let (quoting, sound) = (fixture.pod_with("quoting", Some(r#"a"},\"#), json!({})), fixture.pod("app"));
    fixture.extend_permissions();
    fixture.agent.set("log-format", "json").start();
    assert_eq!([fixture.role_of(&odd), fixture.role_of(&sound)], [Err(404), role("app")]);
    assert_contains(&fixture.event("odd", "InvalidAnnotation"), "look for spaces");
    let info = get(&quoting, "/latest/meta-data/iam/info").json();
    assert_eq!(info["InstanceProfileArn"], r#"arn:aws:iam::123456789012:instance-profile/a"},\"#);
    assert_eq!(get(&quoting, &format!("{CREDENTIALS}x%0a")).status, 403);
    fixture.wait_for_log("WrongRole");
    for line in fixture.log().split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        assert!(serde_json::from_str::<serde_json::Value>(line).is_ok(), "{line}");
    }
}
