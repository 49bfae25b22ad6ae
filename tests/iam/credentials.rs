//! Fetching, caching and serving credentials.

use std::thread;
use std::time::Duration;

use serde_json::json;
use testbed::iam::{BASE_ARN, CREDENTIALS};
use testbed::{Family, eventually, eventually_eq};

use crate::fixture::{Fixture, annotations, assert_contains, get, role};

tests! {
    unmodified_boto3_gets_its_pods_role,
    the_response_has_kube2iams_format,
    no_secret_reaches_the_log_or_a_status_page,
    a_grant_is_logged_once,
    pods_with_different_external_ids_share_nothing,
    credentials_are_fetched_before_the_pod_has_an_address,
    valid_credentials_are_served_through_an_sts_outage,
    the_region_comes_from_the_metadata_service_unless_it_is_set,
    the_sdk_asks_only_the_metadata_address_that_the_flag_names,
    a_profiles_credential_source_uses_the_flags_metadata_address_too,
    a_missing_trust_is_explained_in_the_log_and_an_event,
    a_default_role_without_self_trust_fails_until_it_is_added,
    the_session_name_can_name_the_pod,
    sts_checks_the_agents_signature,
}

const WHO_AM_I: &str = "import boto3; print(boto3.client('sts', 'eu-west-2').get_caller_identity()['Arn'])";

fn unmodified_boto3_gets_its_pods_role(fixture: &mut Fixture) {
    fixture.aws.put_role("trusting", true, None);
    let (pod, aws) = (fixture.pod("trusting"), fixture.aws);
    let identity = |family| {
        let mut command = aws.command("python3");
        let endpoint = format!("http://{}", testbed::iam::metadata_address(family));
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint).env("AWS_METADATA_SERVICE_TIMEOUT", "15");
        let mut python = pod.start("boto3", command.args(["-c", WHO_AM_I]));
        assert!(python.wait_for_exit().success());
        python.log()
    };
    assert_contains(&identity(Family::V4), ":assumed-role/node/");
    fixture.agent.set("require-imdsv2", true).start();
    for family in Family::BOTH {
        assert_contains(&identity(family), "arn:aws:sts::123456789012:assumed-role/trusting/");
    }
}

fn the_response_has_kube2iams_format(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set("iam-role-session-ttl", "20m").start();
    let [answer, again] = [(); 2].map(|()| get(&pod, &format!("{CREDENTIALS}app")));
    assert_eq!(answer.body, again.body);
    assert_eq!(answer.header("Server"), Some("EC2ws"));
    assert_eq!(answer.header("Content-Type"), Some("text/plain; charset=utf-8"));
    let keys = answer.json();
    let text = |name: &str| keys[name].as_str().expect("every field is text");
    let [id, expiry, updated, secret, token] =
        ["AccessKeyId", "Expiration", "LastUpdated", "SecretAccessKey", "Token"].map(text);
    let expected = format!(
        r#"{{"AccessKeyId":"{id}","Code":"Success","Expiration":"{expiry}","LastUpdated":"{updated}","SecretAccessKey":"{secret}","Token":"{token}","Type":"AWS-HMAC"}}"#
    );
    assert_eq!(answer.body, expected + "\n");
    for time in [expiry, updated] {
        assert_eq!(time.replace(|it: char| it.is_ascii_digit(), "0"), "0000-00-00T00:00:00Z");
    }
    assert_eq!(fixture.aws.sts_calls(&fixture.node)[0]["DurationSeconds"], "2400");
}

fn no_secret_reaches_the_log_or_a_status_page(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set("log-level", "trace").set("debug", true).start();
    let keys = get(&pod, &format!("{CREDENTIALS}app")).json();
    let [id, secret, token] =
        ["AccessKeyId", "SecretAccessKey", "Token"].map(|name| keys[name].as_str().expect("text"));
    let own = get(&fixture.node, &format!("{CREDENTIALS}node")).json();
    let pages =
        ["/debug/store", "/metrics"].map(|path| fixture.agent.get(path).expect("it answers").body).concat();
    let (log, own) =
        (fixture.log(), ["SecretAccessKey", "Token"].map(|name| own[name].as_str().expect("text")));
    for secret in [id, secret, token].into_iter().chain(own) {
        assert!(!log.contains(secret) && !pages.contains(secret));
    }
}

fn a_grant_is_logged_once(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_eq!([fixture.role_of(&pod), fixture.role_of(&pod)], [role("app"), role("app")]);
    let log = fixture.log();
    let grants: Vec<_> = log.lines().filter(|line| line.contains("Granted credentials")).collect();
    assert_eq!(grants.len(), 1);
    assert_contains(grants[0], &format!("pod.iam.role=\"{BASE_ARN}app\""));
}

fn pods_with_different_external_ids_share_nothing(fixture: &mut Fixture) {
    fixture.aws.put_role("tenant", true, Some("good"));
    let pod = |fixture: &Fixture, name, id: Option<&str>| {
        fixture.pod_with(name, Some("tenant"), annotations(json!({"iam.amazonaws.com/external-id": id})))
    };
    fixture.agent.set("iam-role-error-ttl", "1m").start();
    let bad = pod(fixture, "bad", Some("bad"));
    assert_eq!(fixture.role_of(&bad), Err(500));
    assert_eq!(fixture.role_of(&pod(fixture, "good", Some("good"))), role("tenant"));
    for refused in [bad, pod(fixture, "none", None), pod(fixture, "empty", Some(""))] {
        assert_eq!(fixture.role_of(&refused), Err(500));
    }
    let ids: Vec<_> =
        fixture.aws.sts_calls(&fixture.node).iter().map(|call| call.get("ExternalId").cloned()).collect();
    assert_eq!(ids, [Some("bad".to_owned()), Some("good".to_owned()), None]);
}

fn credentials_are_fetched_before_the_pod_has_an_address(fixture: &mut Fixture) {
    fixture.agent.start();
    fixture.aws.set_sts(&fixture.node, "held");
    fixture.api.create(fixture.object("scheduled", Some("app")));
    eventually_eq("STS is asked", 1, || fixture.aws.sts_calls(&fixture.node).len());
    let (pod, fixture) = (fixture.pod("app"), &*fixture);
    thread::scope(|scope| {
        for _ in 0..5 {
            scope.spawn(|| assert_eq!(fixture.role_of(&pod), role("app")));
        }
        let listings = r#"kube2iam_http_request_duration_seconds_count{code="200",handler="securityCredentialsHandler",method="GET"}"#;
        eventually_eq("all five know their role", 5.0, || fixture.metric(listings));
        fixture.aws.set_sts(&fixture.node, "up");
    });
    assert_eq!(fixture.aws.sts_calls(&fixture.node).len(), 1);
}

fn valid_credentials_are_served_through_an_sts_outage(fixture: &mut Fixture) {
    // This lifetime is short enough to be refreshed soon, and long enough to outlast a failed refresh on a busy machine.
    fixture.aws.set_lifetime(&fixture.node, Duration::from_secs(45));
    let pod = fixture.pod("app");
    fixture.agent.start();
    let key = || get(&pod, &format!("{CREDENTIALS}app")).json()["AccessKeyId"].take();
    assert!(key().is_string());
    fixture.aws.set_sts(&fixture.node, "down");
    fixture.wait_for_log("serving the cached ones meanwhile");
    let during = key();
    assert_eq!(fixture.role_of(&pod), role("app"));
    assert_eq!(fixture.role_of(&fixture.pod("latecomer")), Err(500));
    fixture.aws.set_sts(&fixture.node, "up");
    eventually_eq("the credentials are refreshed", false, || key() == during);
}

fn the_region_comes_from_the_metadata_service_unless_it_is_set(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_eq!(fixture.role_of(&pod), role("app"));
    fixture.agent.env("AWS_DEFAULT_REGION", "us-west-1").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
    let calls = fixture.aws.sts_calls(&fixture.node);
    let calls: Vec<_> = calls.iter().map(|call| format!("{} {}", call["Action"], call["Region"])).collect();
    assert_eq!(calls, ["AssumeRole eu-west-2", "AssumeRole us-west-1"]);
}

/// Points the SDK's own settings for the metadata service, and for a proxy to it, at a closed port.
fn mislead_the_sdk(fixture: &mut Fixture) {
    let closed_port = "http://127.0.0.1:9";
    fixture.agent.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", closed_port);
    fixture.agent.env("HTTP_PROXY", closed_port).env("NO_PROXY", testbed::ranges::LAN.v4);
}

fn the_sdk_asks_only_the_metadata_address_that_the_flag_names(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    mislead_the_sdk(fixture);
    fixture.agent.start();
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn a_profiles_credential_source_uses_the_flags_metadata_address_too(fixture: &mut Fixture) {
    mislead_the_sdk(fixture);
    fixture.aws.put_role("hop", true, None);
    let profile = format!("[default]\nrole_arn = {BASE_ARN}hop\ncredential_source = Ec2InstanceMetadata\n");
    fixture.agent.service_account().write("aws-config", &profile);
    let path = fixture.agent.service_account().path().join("aws-config");
    fixture.agent.env("AWS_CONFIG_FILE", path.display()).launch();
    eventually("the node's keys sign for the profile's role", || {
        let calls = fixture.aws.sts_calls(&fixture.node);
        calls.iter().find(|call| call["RoleArn"].ends_with("/hop")).map(drop).ok_or(calls.clone())
    });
}

fn a_missing_trust_is_explained_in_the_log_and_an_event(fixture: &mut Fixture) {
    fixture.aws.put_role("distrusting", false, None);
    let pod = fixture.pod("distrusting");
    fixture.extend_permissions();
    fixture.agent.start();
    let answer = get(&pod, &format!("{CREDENTIALS}distrusting"));
    assert_eq!(answer.status, 500);
    for text in [answer.body, fixture.event("distrusting", "AssumeRoleFailed"), fixture.log()] {
        assert_contains(&text, "AccessDenied");
        assert_contains(&text, "trust policy must name the caller's role");
    }
    let series = format!(
        r#"kube2iam_iam_request_duration_seconds_count{{code="AccessDenied",role_arn="{BASE_ARN}distrusting"}}"#
    );
    assert!(fixture.metric(&series) >= 1.0);
}

fn a_default_role_without_self_trust_fails_until_it_is_added(fixture: &mut Fixture) {
    let pod = fixture.pod_with("plain", None, json!({}));
    fixture.extend_permissions();
    fixture.agent.unset("base-role-arn").set("auto-discover-default-role", true).start();
    fixture.wait_for_log("every pod can have the node's role");
    assert_eq!(fixture.role_of(&pod), Err(500));
    assert_contains(&fixture.event("plain", "AssumeRoleFailed"), "lacks self-trust");

    fixture.aws.put_role("node", true, None);
    eventually_eq("the role can be had", role("node"), || fixture.role_of(&pod));
    let [pods, own] = [&*pod, &*fixture.node].map(|host| get(host, &format!("{CREDENTIALS}node")).json());
    assert_ne!(pods["AccessKeyId"], own["AccessKeyId"]);
}

fn the_session_name_can_name_the_pod(fixture: &mut Fixture) {
    let pods = ["one", "two"].map(|name| fixture.pod_with(name, Some("app"), json!({})));
    fixture.agent.set("iam-role-session-name", "pod").start();
    let [one, two] = pods.map(|pod| get(&pod, &format!("{CREDENTIALS}app")).json()["AccessKeyId"].take());
    assert_ne!(one, two);
    let mut names: Vec<_> =
        fixture.aws.sts_calls(&fixture.node).iter().map(|it| it["RoleSessionName"].clone()).collect();
    names.sort();
    assert_eq!(names, ["one", "two"].map(|name| format!("{}@{name}", fixture.node.name())));
}

fn sts_checks_the_agents_signature(fixture: &mut Fixture) {
    let (pod, own) = (fixture.pod("app"), get(&fixture.node, &format!("{CREDENTIALS}node")).json());
    let [id, token] = ["AccessKeyId", "Token"].map(|name| own[name].as_str().expect("it is text"));
    fixture.agent.env("AWS_ACCESS_KEY_ID", id).env("AWS_SESSION_TOKEN", token);
    fixture.agent.env("AWS_SECRET_ACCESS_KEY", "wrong").launch();
    fixture.unready_with("STS cannot be used: SignatureDoesNotMatch");
    assert_contains(&get(&pod, &format!("{CREDENTIALS}app")).body, "SignatureDoesNotMatch");
}
