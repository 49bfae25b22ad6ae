//! Stricter defaults halt a rollout at the first node on which they would cut off a running pod.

use serde_json::json;
use testbed::iam::CREDENTIALS;
use testbed::{Pod, eventually_eq};

use crate::scene::{Scene, annotations, assert_holds, get, role};

tests! {
    a_running_pod_that_loses_its_role_to_the_default_fails_readiness,
    a_pod_that_was_always_refused_holds_up_no_later_start,
    a_role_that_only_a_loose_match_allowed_fails_readiness,
    under_kube2iams_name_the_choice_must_be_made,
    under_kube2iams_name_a_lost_role_ends_the_daemon,
    new_deployments_require_tokens_and_spare_pods_that_ran_without,
}

fn a_running_pod_that_loses_its_role_to_the_default_fails_readiness(scene: &mut Scene) {
    let [web, admin] = ["web", "admin"].map(|name| scene.pod(name));
    scene.allow(r#"["web"]"#);
    scene.agent.start();
    assert_eq!(scene.role_of(&admin), role("admin"));
    // A restart does not end the halt.
    for _ in 0..2 {
        scene.agent.unset("namespace-restrictions").launch();
        let pending = scene.unready_with("/admin (arn:aws:iam::123456789012:role/admin)");
        assert_holds(&pending, "--namespace-restrictions=false");
        assert!(!pending.contains("/web "));
        assert_eq!([scene.role_of(&web), scene.role_of(&admin)], [role("web"), Err(404)]);
    }
    scene.allow(r#"["web", "admin"]"#);
    scene.wait_until_ready();
}

fn a_pod_that_was_always_refused_holds_up_no_later_start(scene: &mut Scene) {
    scene.agent.unset("namespace-restrictions").start();
    assert_eq!(scene.role_of(&scene.pod("admin")), Err(404));
    scene.wait_until_saved(r#""hasRestricted":true"#);
    scene.agent.start();
}

fn a_role_that_only_a_loose_match_allowed_fails_readiness(scene: &mut Scene) {
    let foreign = "arn:aws:iam::999999999999:role/prod-db-admin";
    let pods = [scene.pod("db"), scene.pod_with("intruder", Some(foreign), json!({})), scene.pod("other")];
    scene.allow(r#"["web|db"]"#);
    scene.agent.set("namespace-restrictions", true).set("namespace-restriction-format", "RegExp").launch();
    assert!(!scene.unready_with(foreign).contains("/other "), "kube2iam refused that one too");
    assert_eq!(pods.each_ref().map(|pod| scene.role_of(pod)), [role("db"), Err(404), Err(404)]);

    scene.change("PATCH", "", annotations(json!({"iam.amazonaws.com/permitted": "web"})));
    scene.unready_with("/db (");
    scene.remove_pod("intruder");
    scene.remove_pod("db");
    scene.wait_until_ready();
}

fn under_kube2iams_name_the_choice_must_be_made(scene: &mut Scene) {
    let pod = scene.pod("app");
    let (status, log) = scene.agent.name_kube2iam().unset("namespace-restrictions").run(&[]);
    assert_eq!(status.code(), Some(1));
    assert_holds(&log, "pass --namespace-restrictions, or");
    assert_holds(&log, "with --namespace-restrictions=false");
    crate::scene::assert_lists(&pod, None);
    for (choice, expected) in [(true, Err(404)), (false, role("app"))] {
        scene.agent.set("namespace-restrictions", choice).start();
        assert_eq!(scene.role_of(&pod), expected);
    }
}

fn under_kube2iams_name_a_lost_role_ends_the_daemon(scene: &mut Scene) {
    let pod = scene.pod("team-a");
    scene.allow(r#"["team-"]"#);
    scene
        .agent
        .name_kube2iam()
        .set("namespace-restrictions", true)
        .set("namespace-restriction-format", "regexp");
    let (status, log) = scene.agent.run(&[]);
    assert_eq!(status.code(), Some(1));
    assert_holds(&log, "/team-a (arn:aws:iam::123456789012:role/team-a)");
    scene.allow(r#"["team-.*"]"#);
    scene.agent.start();
    assert_eq!(scene.role_of(&pod), role("team-a"));
}

fn new_deployments_require_tokens_and_spare_pods_that_ran_without(scene: &mut Scene) {
    let status = |pod: &Pod| get(pod, &format!("{CREDENTIALS}{}", pod.name())).status;
    let old = scene.pod("old");
    scene.extend_rights();
    scene.agent.set("require-imdsv2", "new-pods").start();
    let new = scene.pod("new");
    assert_eq!([&old, &new].map(|pod| get(pod, "/latest/meta-data/instance-id").status), [200, 401]);
    assert_holds(&scene.unready_with("/old; update their SDKs"), "--require-imdsv2=false");
    assert_holds(&scene.event("new", "InvalidToken"), "IMDSv2 is required");

    // A restart neither ends the halt nor spares the new pod.
    scene.wait_until_saved(r#""name":"new""#);
    scene.wait_until_saved(r#""tokenless":[""#);
    scene.agent.launch();
    scene.unready_with("/old; update their SDKs");
    assert_eq!([status(&old), status(&new)], [200, 401]);
    scene.agent.set("require-imdsv2", true).start();
    eventually_eq("no pod is spared", 401, || status(&old));
}
