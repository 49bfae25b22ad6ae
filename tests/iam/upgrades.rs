//! Stricter defaults halt a rollout at the first node on which they would cut off a running pod.

use serde_json::json;
use testbed::iam::CREDENTIALS;
use testbed::{Pod, eventually_eq};

use crate::fixture::{Fixture, annotations, assert_blocked, assert_contains, get, role};

tests! {
    a_running_pod_that_loses_its_role_to_the_default_fails_readiness,
    a_pod_that_was_always_refused_holds_up_no_later_start,
    a_role_that_only_a_loose_match_allowed_fails_readiness,
    under_kube2iams_name_namespace_restrictions_must_be_chosen,
    under_kube2iams_name_a_lost_role_ends_the_agent,
    new_deployments_require_tokens_and_exempt_pods_that_ran_without,
}

fn a_running_pod_that_loses_its_role_to_the_default_fails_readiness(fixture: &mut Fixture) {
    let [web, admin] = ["web", "admin"].map(|name| fixture.pod(name));
    fixture.allow(r#"["web"]"#);
    fixture.agent.start();
    assert_eq!(fixture.role_of(&admin), role("admin"));
    // The second start shows that a restart does not resume the rollout.
    for _ in 0..2 {
        fixture.agent.unset("namespace-restrictions").launch();
        let pending = fixture.unready_with("/admin (arn:aws:iam::123456789012:role/admin)");
        assert_contains(&pending, "--namespace-restrictions=false");
        assert!(!pending.contains("/web "));
        assert_eq!([fixture.role_of(&web), fixture.role_of(&admin)], [role("web"), Err(404)]);
    }
    fixture.allow(r#"["web", "admin"]"#);
    fixture.wait_until_ready();
}

fn a_pod_that_was_always_refused_holds_up_no_later_start(fixture: &mut Fixture) {
    fixture.agent.unset("namespace-restrictions").start();
    assert_eq!(fixture.role_of(&fixture.pod("admin")), Err(404));
    fixture.wait_until_saved(r#""hasRestricted":true"#);
    fixture.agent.start();
}

fn a_role_that_only_a_loose_match_allowed_fails_readiness(fixture: &mut Fixture) {
    let foreign = "arn:aws:iam::999999999999:role/prod-db-admin";
    let pods =
        [fixture.pod("db"), fixture.pod_with("intruder", Some(foreign), json!({})), fixture.pod("other")];
    fixture.allow(r#"["web|db"]"#);
    fixture.agent.set("namespace-restrictions", true).set("namespace-restriction-format", "RegExp").launch();
    assert!(!fixture.unready_with(foreign).contains("/other "), "kube2iam refused that one too");
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [role("db"), Err(404), Err(404)]);

    fixture.change("PATCH", "", annotations(json!({"iam.amazonaws.com/permitted": "web"})));
    fixture.unready_with("/db (");
    fixture.remove_pod("intruder");
    fixture.remove_pod("db");
    fixture.wait_until_ready();
}

fn under_kube2iams_name_namespace_restrictions_must_be_chosen(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    let (status, log) = fixture.agent.name_kube2iam().unset("namespace-restrictions").run(&[]);
    assert_eq!(status.code(), Some(1));
    assert_contains(&log, "pass --namespace-restrictions, or");
    assert_contains(&log, "with --namespace-restrictions=false");
    assert_blocked(fixture.aws, &pod);
    for (choice, expected) in [(true, Err(404)), (false, role("app"))] {
        fixture.agent.set("namespace-restrictions", choice).start();
        assert_eq!(fixture.role_of(&pod), expected);
    }
}

fn under_kube2iams_name_a_lost_role_ends_the_agent(fixture: &mut Fixture) {
    let pod = fixture.pod("team-a");
    fixture.allow(r#"["team-"]"#);
    fixture
        .agent
        .name_kube2iam()
        .set("namespace-restrictions", true)
        .set("namespace-restriction-format", "regexp");
    let (status, log) = fixture.agent.run(&[]);
    assert_eq!(status.code(), Some(1));
    assert_contains(&log, "/team-a (arn:aws:iam::123456789012:role/team-a)");
    fixture.allow(r#"["team-.*"]"#);
    fixture.agent.start();
    assert_eq!(fixture.role_of(&pod), role("team-a"));
}

fn new_deployments_require_tokens_and_exempt_pods_that_ran_without(fixture: &mut Fixture) {
    let status = |pod: &Pod| get(pod, &format!("{CREDENTIALS}{}", pod.name())).status;
    let old = fixture.pod("old");
    fixture.extend_permissions();
    fixture.agent.set("require-imdsv2", "new-pods").start();
    let new = fixture.pod("new");
    assert_eq!([&old, &new].map(|pod| get(pod, "/latest/meta-data/instance-id").status), [200, 401]);
    assert_contains(&fixture.unready_with("/old; update their SDKs"), "--require-imdsv2=false");
    assert_contains(&fixture.event("new", "InvalidToken"), "IMDSv2 is required");

    // After a restart the agent is still unready, and the new pod is still not exempt.
    fixture.wait_until_saved(r#""name":"new""#);
    fixture.wait_until_saved(r#""tokenless":[""#);
    fixture.agent.launch();
    fixture.unready_with("/old; update their SDKs");
    assert_eq!([status(&old), status(&new)], [200, 401]);
    fixture.agent.set("require-imdsv2", true).start();
    eventually_eq("no pod is exempt", 401, || status(&old));
}
