//! Roles on ServiceAccounts.

use serde_json::json;
use testbed::eventually_eq;

use crate::api_proxy::{ApiProxy, Mode};
use crate::fixture::{Fixture, WAIT, assert_contains, role};

tests! {
    the_pod_comes_before_its_account_and_that_before_the_default_role,
    a_namespace_binds_an_accounts_role_and_no_default_replaces_it,
    a_switch_forbids_the_pods_own_annotation,
    without_permission_there_is_one_warning_and_pods_keep_their_roles,
    a_huge_annotation_is_refused_and_not_kept,
    a_restart_without_any_permission_gives_no_default_role,
    a_pod_that_irsa_serves_causes_no_call,
    an_accounts_role_outlasts_a_restart_during_an_outage,
}

fn the_pod_comes_before_its_account_and_that_before_the_default_role(fixture: &mut Fixture) {
    fixture.put_account("shop", Some("of-account"));
    let pods = [("shop", "own", Some("of-pod")), ("shop", "plain", None), ("default", "other", None)]
        .map(|(account, name, role)| fixture.pod_of(account, name, role));
    fixture.extend_permissions();
    fixture.agent.set(WAIT, "0s").set("default-role", "fallback").start();
    assert_eq!(
        pods.each_ref().map(|pod| fixture.role_of(pod)),
        ["of-pod", "of-account", "fallback"].map(role)
    );

    fixture.put_account("shop", Some("changed"));
    eventually_eq("the pod follows its account", role("changed"), || fixture.role_of(&pods[1]));
    fixture.change("DELETE", "/serviceaccounts/shop", json!({}));
    eventually_eq("a deleted account gives no default role", Err(503), || fixture.role_of(&pods[1]));

    fixture.put_account("shop", Some("of-account"));
    fixture.agent.set("service-account-roles", false).start();
    assert_eq!(fixture.role_of(&pods[1]), role("fallback"));
}

fn a_namespace_binds_an_accounts_role_and_no_default_replaces_it(fixture: &mut Fixture) {
    fixture.allow(r#"["shop-*"]"#);
    let pods = ["shop-web", "admin"].map(|name| {
        fixture.put_account(name, Some(name));
        fixture.pod_of(name, name, None)
    });
    fixture.extend_permissions();
    fixture.agent.unset("namespace-restrictions").set("default-role", "fallback").start();
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [role("shop-web"), Err(404)]);
    assert_contains(&fixture.event("admin", "RoleNotAllowed"), "the role of the ServiceAccount admin");
}

fn a_switch_forbids_the_pods_own_annotation(fixture: &mut Fixture) {
    fixture.put_account("shop", Some("app"));
    let pods = [("plain", None), ("same", Some("app")), ("other", Some("admin"))]
        .map(|(name, role)| fixture.pod_of("shop", name, role));
    fixture.extend_permissions();
    fixture.agent.set("pod-roles", false).start();
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [role("app"), role("app"), Err(404)]);
    assert_contains(&fixture.event("other", "RoleNotAllowed"), "--pod-roles=false");
}

fn without_permission_there_is_one_warning_and_pods_keep_their_roles(fixture: &mut Fixture) {
    fixture.put_account("shop", Some("of-account"));
    let pods =
        [("own", Some("of-pod")), ("plain", None)].map(|(name, role)| fixture.pod_of("shop", name, role));
    fixture.agent.set("default-role", "fallback").start();
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), ["of-pod", "fallback"].map(role));
    fixture.wait_for_log("roles on ServiceAccounts");
    let warnings = fixture.agent.daemon().lines_with("roles on ServiceAccounts");
    assert!(warnings.len() == 1 && warnings[0].contains("serviceaccounts"), "{warnings:?}");
}

fn a_huge_annotation_is_refused_and_not_kept(fixture: &mut Fixture) {
    let huge = "a".repeat(100_000);
    fixture.put_account("shop", Some(&huge));
    let pods = [fixture.pod_of("shop", "plain", None), fixture.pod_with("own", Some(&huge), json!({}))];
    fixture.extend_permissions();
    fixture.agent.set("default-role", "fallback").start();
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [Err(404), Err(404)]);
    fixture.wait_until_saved(r#""shop""#);
    assert!(fixture.agent.state_dir().join("pods.json").metadata().is_ok_and(|it| it.len() < 10_000));
}

fn a_restart_without_any_permission_gives_no_default_role(fixture: &mut Fixture) {
    fixture.put_account("shop", Some("of-account"));
    let pod = fixture.pod_of("shop", "web", None);
    fixture.extend_permissions();
    fixture.agent.set("default-role", "fallback").start();
    fixture.wait_until_saved("of-account");
    fixture.agent.service_account().write("token", &fixture.api.token(fixture.node.name(), "default"));
    fixture.agent.launch().wait_for_log("may not list");
    assert_eq!(fixture.role_of(&pod), role("of-account"));
}

fn a_pod_that_irsa_serves_causes_no_call(fixture: &mut Fixture) {
    fixture.put_account("served", Some("for-irsa"));
    fixture.put_account("missed", Some("for-us"));
    let volumes = json!([{"name": "aws-iam-token", "emptyDir": {}}]);
    fixture.pod_with("served", None, json!({"spec": {"serviceAccountName": "served", "volumes": volumes}}));
    let missed = fixture.pod_of("missed", "missed", None);
    fixture.extend_permissions();
    fixture.agent.set("default-role", "fallback").start();
    assert_eq!(fixture.role_of(&missed), role("for-us"));
    assert_eq!(fixture.aws.sts_calls(&fixture.node).len(), 1);
}

fn an_accounts_role_outlasts_a_restart_during_an_outage(fixture: &mut Fixture) {
    let api_proxy = ApiProxy::new(fixture);
    fixture.put_account("shop", Some("of-account"));
    let pod = fixture.pod_of("shop", "web", None);
    fixture.agent.set("default-role", "fallback").start();
    fixture.wait_until_saved("of-account");
    api_proxy.set(Mode::Closed);
    fixture.agent.launch();
    fixture.unready_with("have not been listed");
    assert_eq!(fixture.role_of(&pod), role("of-account"));
}
