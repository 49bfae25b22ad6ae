//! From a pod to its role.

use serde_json::json;
use testbed::iam::{BASE_ARN, CREDENTIALS};
use testbed::{Family, eventually_eq};

use crate::scene::{Scene, WAIT, annotations, assert_holds, get, role};

tests! {
    names_keep_their_path_and_foreign_roles_their_arn,
    only_a_pod_with_no_annotation_gets_the_default_role,
    a_namespace_allows_roles_by_glob_and_can_withdraw_them,
    kiams_annotation_is_enforced_and_anchored,
    the_annotations_can_have_other_keys,
    a_malformed_annotation_harms_only_its_pod_and_stays_text,
}

fn names_keep_their_path_and_foreign_roles_their_arn(scene: &mut Scene) {
    let (whole, foreign) = (format!("{BASE_ARN}app"), "arn:aws:iam::210987654321:role/guest");
    scene.agent.start();
    for (name, annotation, listed) in
        [("a", "team/app", "team/app"), ("b", &whole, "app"), ("c", foreign, foreign)]
    {
        let pod = scene.pod_with(name, Some(annotation), json!({}));
        assert_eq!(get(&pod, CREDENTIALS).body, listed);
        assert_eq!(get(&pod, &format!("{CREDENTIALS}{annotation}")).status, 200);
    }
    let calls = scene.aws.sts_calls(&scene.node);
    let asked: Vec<_> = calls.iter().map(|call| call["RoleArn"].trim_start_matches(BASE_ARN)).collect();
    assert_eq!(asked, ["team/app", "app", foreign]);
}

fn only_a_pod_with_no_annotation_gets_the_default_role(scene: &mut Scene) {
    let (plain, empty) =
        (scene.pod_with("plain", None, json!({})), scene.pod_with("empty", Some(""), json!({})));
    // A refusal that waited for this long would never arrive.
    scene.agent.set(WAIT, "5m").start();
    let answer = get(&plain, CREDENTIALS);
    assert_eq!(
        (answer.status, answer.body),
        (404, format!("unable to find role for IP {}\n", plain.ip(Family::V4)))
    );
    assert_eq!(get(&plain, "/latest/meta-data/instance-id").status, 200);
    scene.agent.set("default-role", "fallback").set("namespace-restrictions", true).start();
    assert_eq!([scene.role_of(&plain), scene.role_of(&empty)], [role("fallback"), Err(404)]);
}

fn a_namespace_allows_roles_by_glob_and_can_withdraw_them(scene: &mut Scene) {
    let [web, db] = ["shop-web", "db"].map(|name| scene.pod(name));
    scene.extend_rights();
    scene.agent.set(WAIT, "5m").set("namespace-restrictions", true).start();
    let (answer, address, namespace) = (get(&db, CREDENTIALS), db.ip(Family::V4), scene.node.name());
    let refusal = format!(
        "role requested {BASE_ARN}db not valid for namespace of pod at {address} with namespace {namespace}\n"
    );
    assert_eq!((answer.status, answer.body), (404, refusal));
    assert_holds(&scene.event("db", "RoleNotAllowed"), "is missing");

    scene.allow(r#"["shop-*"]"#);
    eventually_eq("the role is allowed", role("shop-web"), || scene.role_of(&web));
    assert_eq!(get(&db, &format!("{CREDENTIALS}db")).status, 404);
    assert_eq!(scene.aws.sts_calls(&scene.node).len(), 1, "a role that is not allowed is not fetched");
    scene.allow("shop-*");
    eventually_eq("broken JSON allows nothing", Err(404), || scene.role_of(&web));
}

fn kiams_annotation_is_enforced_and_anchored(scene: &mut Scene) {
    scene.change("PATCH", "", annotations(json!({"iam.amazonaws.com/permitted": "ap+|db"})));
    scene.extend_rights();
    scene.agent.unset("namespace-restrictions").start();
    let pods = ["app", "app-admin"].map(|name| scene.pod(name));
    assert_eq!(pods.each_ref().map(|pod| scene.role_of(pod)), [role("app"), Err(404)]);
    assert_holds(&scene.event("app-admin", "RoleNotAllowed"), "iam.amazonaws.com/permitted");
}

fn the_annotations_can_have_other_keys(scene: &mut Scene) {
    let pod = scene.pod_with("web", Some("usual"), annotations(json!({"role": "custom", "id": "ours"})));
    scene.change("PATCH", "", annotations(json!({"allowed": r#"["custom"]"#})));
    scene.agent.set("iam-role-key", "role").set("iam-external-id", "id").set("namespace-key", "allowed");
    scene.agent.set("namespace-restrictions", true).start();
    assert_eq!(scene.role_of(&pod), role("custom"));
    assert_eq!(scene.aws.sts_calls(&scene.node)[0]["ExternalId"], "ours");
}

fn a_malformed_annotation_harms_only_its_pod_and_stays_text(scene: &mut Scene) {
    let odd = scene.pod_with("odd", Some("app\r\nX-Extra: 1"), json!({}));
    let (quoting, sound) = (scene.pod_with("quoting", Some(r#"a"},\"#), json!({})), scene.pod("app"));
    scene.extend_rights();
    scene.agent.set("log-format", "json").start();
    assert_eq!([scene.role_of(&odd), scene.role_of(&sound)], [Err(404), role("app")]);
    assert_holds(&scene.event("odd", "InvalidAnnotation"), "look for spaces");
    let info = get(&quoting, "/latest/meta-data/iam/info").json();
    assert_eq!(info["InstanceProfileArn"], r#"arn:aws:iam::123456789012:instance-profile/a"},\"#);
    assert_eq!(get(&quoting, &format!("{CREDENTIALS}x%0a")).status, 403);
    for line in scene.log().split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        assert!(serde_json::from_str::<serde_json::Value>(line).is_ok(), "{line}");
    }
}
