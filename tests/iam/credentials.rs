//! From a role to credentials.

use std::thread;
use std::time::Duration;

use serde_json::json;
use testbed::iam::{BASE_ARN, CREDENTIALS};
use testbed::{Family, eventually, eventually_eq};

use crate::scene::{Scene, annotations, assert_holds, get, role};

tests! {
    unmodified_boto3_gets_its_pods_role,
    the_answer_has_kube2iams_shape_and_no_secret_is_logged,
    pods_with_different_external_ids_share_nothing,
    credentials_are_fetched_before_the_pod_has_an_address,
    valid_credentials_are_served_through_an_sts_outage,
    the_region_comes_from_the_metadata_service_unless_it_is_set,
    the_sdk_asks_only_the_metadata_address_that_the_flag_names,
    a_missing_trust_is_explained_in_the_log_and_an_event,
    a_default_role_without_self_trust_fails_until_it_is_added,
    the_session_name_can_name_the_pod,
    sts_checks_the_daemons_signature,
}

const WHO_AM_I: &str = "import boto3; print(boto3.client('sts', 'eu-west-2').get_caller_identity()['Arn'])";

fn unmodified_boto3_gets_its_pods_role(scene: &mut Scene) {
    scene.aws.put_role("trusting", true, None);
    let (pod, aws) = (scene.pod("trusting"), scene.aws);
    let identity = |family| {
        let mut command = aws.command("python3");
        let endpoint = format!("http://{}", testbed::iam::metadata_address(family));
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint).env("AWS_METADATA_SERVICE_TIMEOUT", "15");
        let mut python = pod.start("boto3", command.args(["-c", WHO_AM_I]));
        assert!(python.wait_for_exit().success());
        python.log()
    };
    assert_holds(&identity(Family::V4), ":assumed-role/node/");
    scene.agent.set("require-imdsv2", true).start();
    for family in Family::BOTH {
        assert_holds(&identity(family), "arn:aws:sts::123456789012:assumed-role/trusting/");
    }
}

fn the_answer_has_kube2iams_shape_and_no_secret_is_logged(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.set("log-level", "trace").set("debug", true).set("iam-role-session-ttl", "20m").start();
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
    assert_eq!(scene.aws.sts_calls(&scene.node)[0]["DurationSeconds"], "2400");

    let own = get(&scene.node, &format!("{CREDENTIALS}node")).json();
    let pages =
        ["/debug/store", "/metrics"].map(|path| scene.agent.get(path).expect("it answers").body).concat();
    let (log, own) =
        (scene.log(), ["SecretAccessKey", "Token"].map(|name| own[name].as_str().expect("text")));
    for secret in [id, secret, token].into_iter().chain(own) {
        assert!(!log.contains(secret) && !pages.contains(secret));
    }
    let grants: Vec<_> = log.lines().filter(|line| line.contains("Granted credentials")).collect();
    assert_eq!(grants.len(), 1);
    assert_holds(grants[0], &format!("pod.iam.role=\"{BASE_ARN}app\""));
}

fn pods_with_different_external_ids_share_nothing(scene: &mut Scene) {
    scene.aws.put_role("tenant", true, Some("good"));
    let pod = |scene: &Scene, name, id: Option<&str>| {
        scene.pod_with(name, Some("tenant"), annotations(json!({"iam.amazonaws.com/external-id": id})))
    };
    scene.agent.set("iam-role-error-ttl", "1m").start();
    let bad = pod(scene, "bad", Some("bad"));
    assert_eq!(scene.role_of(&bad), Err(500));
    assert_eq!(scene.role_of(&pod(scene, "good", Some("good"))), role("tenant"));
    for refused in [bad, pod(scene, "none", None), pod(scene, "empty", Some(""))] {
        assert_eq!(scene.role_of(&refused), Err(500));
    }
    let ids: Vec<_> =
        scene.aws.sts_calls(&scene.node).iter().map(|call| call.get("ExternalId").cloned()).collect();
    assert_eq!(ids, [Some("bad".to_owned()), Some("good".to_owned()), None]);
}

fn credentials_are_fetched_before_the_pod_has_an_address(scene: &mut Scene) {
    scene.agent.start();
    scene.aws.set_sts(&scene.node, "held");
    scene.api.create(scene.object("scheduled", Some("app")));
    eventually_eq("STS is asked", 1, || scene.aws.sts_calls(&scene.node).len());
    let (pod, scene) = (scene.pod("app"), &*scene);
    thread::scope(|scope| {
        for _ in 0..5 {
            scope.spawn(|| assert_eq!(scene.role_of(&pod), role("app")));
        }
        let listings = r#"kube2iam_http_request_duration_seconds_count{code="200",handler="securityCredentialsHandler",method="GET"}"#;
        eventually_eq("all five know their role", 5.0, || scene.metric(listings));
        scene.aws.set_sts(&scene.node, "up");
    });
    assert_eq!(scene.aws.sts_calls(&scene.node).len(), 1);
}

fn valid_credentials_are_served_through_an_sts_outage(scene: &mut Scene) {
    // Short enough to be refreshed soon, and long enough to outlast a failed refresh on a busy machine.
    scene.aws.set_lifetime(&scene.node, Duration::from_secs(45));
    let pod = scene.pod("app");
    scene.agent.start();
    let key = || get(&pod, &format!("{CREDENTIALS}app")).json()["AccessKeyId"].take();
    assert!(key().is_string());
    scene.aws.set_sts(&scene.node, "down");
    scene.wait_for_log("serving those at hand meanwhile");
    let during = key();
    assert_eq!(scene.role_of(&pod), role("app"));
    assert_eq!(scene.role_of(&scene.pod("latecomer")), Err(500));
    scene.aws.set_sts(&scene.node, "up");
    eventually_eq("the credentials are refreshed", false, || key() == during);
}

fn the_region_comes_from_the_metadata_service_unless_it_is_set(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.start();
    assert_eq!(scene.role_of(&pod), role("app"));
    scene.agent.env("AWS_DEFAULT_REGION", "us-west-1").start();
    assert_eq!(scene.role_of(&pod), role("app"));
    let calls = scene.aws.sts_calls(&scene.node);
    let calls: Vec<_> = calls.iter().map(|call| format!("{} {}", call["Action"], call["Region"])).collect();
    assert_eq!(calls, ["AssumeRole eu-west-2", "AssumeRole us-west-1"]);
}

fn the_sdk_asks_only_the_metadata_address_that_the_flag_names(scene: &mut Scene) {
    let (pod, closed_port) = (scene.pod("app"), "http://127.0.0.1:9");
    scene.agent.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", closed_port);
    scene.agent.env("HTTP_PROXY", closed_port).env("NO_PROXY", testbed::ranges::LAN.v4).start();
    assert_eq!(scene.role_of(&pod), role("app"));

    scene.aws.put_role("hop", true, None);
    let profile = format!("[default]\nrole_arn = {BASE_ARN}hop\ncredential_source = Ec2InstanceMetadata\n");
    scene.agent.service_account().write("aws-config", &profile);
    let path = scene.agent.service_account().path().join("aws-config");
    scene.agent.env("AWS_CONFIG_FILE", path.display()).launch();
    eventually("the node's keys sign for the profile's role", || {
        let calls = scene.aws.sts_calls(&scene.node);
        calls.iter().find(|call| call["RoleArn"].ends_with("/hop")).map(drop).ok_or(calls.clone())
    });
}

fn a_missing_trust_is_explained_in_the_log_and_an_event(scene: &mut Scene) {
    scene.aws.put_role("distrusting", false, None);
    let pod = scene.pod("distrusting");
    scene.extend_rights();
    scene.agent.start();
    let answer = get(&pod, &format!("{CREDENTIALS}distrusting"));
    assert_eq!(answer.status, 500);
    for text in [answer.body, scene.event("distrusting", "AssumeRoleFailed"), scene.log()] {
        assert_holds(&text, "AccessDenied");
        assert_holds(&text, "trust policy must name the node's role");
    }
    let series = format!(
        r#"kube2iam_iam_request_duration_seconds_count{{code="AccessDenied",role_arn="{BASE_ARN}distrusting"}}"#
    );
    assert!(scene.metric(&series) >= 1.0);
}

fn a_default_role_without_self_trust_fails_until_it_is_added(scene: &mut Scene) {
    let pod = scene.pod_with("plain", None, json!({}));
    scene.extend_rights();
    scene.agent.unset("base-role-arn").set("auto-discover-default-role", true).start();
    scene.wait_for_log("every pod can have the node's role");
    assert_eq!(scene.role_of(&pod), Err(500));
    assert_holds(&scene.event("plain", "AssumeRoleFailed"), "lacks self-trust");

    scene.aws.put_role("node", true, None);
    eventually_eq("the role can be had", role("node"), || scene.role_of(&pod));
    let [pods, own] = [&*pod, &*scene.node].map(|host| get(host, &format!("{CREDENTIALS}node")).json());
    assert_ne!(pods["AccessKeyId"], own["AccessKeyId"]);
}

fn the_session_name_can_name_the_pod(scene: &mut Scene) {
    let pods = ["one", "two"].map(|name| scene.pod_with(name, Some("app"), json!({})));
    scene.agent.set("iam-role-session-name", "pod").start();
    let [one, two] = pods.map(|pod| get(&pod, &format!("{CREDENTIALS}app")).json()["AccessKeyId"].take());
    assert_ne!(one, two);
    let mut names: Vec<_> =
        scene.aws.sts_calls(&scene.node).iter().map(|it| it["RoleSessionName"].clone()).collect();
    names.sort();
    assert_eq!(names, ["one", "two"].map(|name| format!("{}@{name}", scene.node.name())));
}

fn sts_checks_the_daemons_signature(scene: &mut Scene) {
    let (pod, own) = (scene.pod("app"), get(&scene.node, &format!("{CREDENTIALS}node")).json());
    let [id, token] = ["AccessKeyId", "Token"].map(|name| own[name].as_str().expect("it is text"));
    scene.agent.env("AWS_ACCESS_KEY_ID", id).env("AWS_SESSION_TOKEN", token);
    scene.agent.env("AWS_SECRET_ACCESS_KEY", "wrong").launch();
    scene.unready_with("STS cannot be used: SignatureDoesNotMatch");
    assert_holds(&get(&pod, &format!("{CREDENTIALS}app")).body, "SignatureDoesNotMatch");
}
