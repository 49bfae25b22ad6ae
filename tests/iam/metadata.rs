//! Metadata paths and IMDSv2 tokens.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;
use testbed::iam::{Agent, CREDENTIALS, metadata_address, running_at};
use testbed::{Family, Object, Pod, eventually_eq};

use crate::clients::RustSdk;
use crate::fixture::{Fixture, TOKEN, TOKEN_TTL, assert_contains, get, send};

tests! {
    user_data_and_the_instances_keys_are_hidden,
    iam_info_describes_the_pods_role,
    harmless_metadata_is_forwarded,
    a_hidden_path_can_be_allowed_by_a_flag,
    extra_slashes_and_dots_in_a_path_are_accepted,
    another_roles_name_is_refused,
    only_a_canonical_path_reaches_the_service,
    imdsv2_works_for_pods_and_on_a_node_that_requires_it,
    a_token_from_before_a_restart_is_accepted_where_tokens_are_optional,
    a_token_of_the_real_service_is_accepted_where_tokens_are_optional,
    a_forwarded_request_gets_keys_only_with_a_valid_token,
    the_metadata_address_shows_no_other_tenants_roles,
    a_pod_that_is_refused_user_data_or_tags_gets_an_event,
    a_request_without_a_required_token_is_refused,
    a_token_is_refused_from_another_pod,
    a_token_outlasts_a_restart,
    a_token_is_refused_from_a_successor_of_the_same_name_and_address,
    a_token_is_asked_for_as_on_ec2,
    a_service_without_imdsv2_is_still_read,
}

const INSTANCE_ID: &str = "/latest/meta-data/instance-id";

fn token(pod: &Pod) -> String {
    let answer = send(pod, "PUT /latest/api/token", &[(TOKEN_TTL, "600")]);
    assert_eq!((answer.status, answer.header(TOKEN_TTL)), (200, Some("600")));
    answer.body
}

/// The agent's requests to the metadata service, without those that it makes for itself.
fn forwarded(fixture: &Fixture) -> Vec<String> {
    let own = ["/api/token", "/instance-id", "/placement/region", CREDENTIALS, "/security-credentials/node"];
    let mut requests = fixture.aws.metadata_requests(&fixture.node);
    requests.retain(|request| !own.iter().any(|path| request.ends_with(path)));
    requests
}

fn user_data_and_the_instances_keys_are_hidden(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    let hidden = [
        "user-data",
        "meta-data/identity-credentials/ec2/security-credentials/ec2-instance",
        "dynamic/instance-identity/pkcs7",
    ];
    let paths =
        ["latest", "2021-07-15"].map(|version| hidden.map(|path| format!("/{version}/{path}"))).concat();
    assert!(paths.iter().all(|path| get(&pod, path).body.starts_with("secret")));
    fixture.agent.start();
    for path in &paths {
        assert_eq!(get(&pod, path).status, 404, "{path}");
    }
    assert_eq!(forwarded(fixture), [""; 0]);
}

fn iam_info_describes_the_pods_role(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let info = get(&pod, "/latest/meta-data/iam/info").json();
    assert_eq!(info["InstanceProfileArn"], "arn:aws:iam::123456789012:instance-profile/app");
    assert_eq!(get(&pod, "/latest/meta-data/iam/").body, "info\nsecurity-credentials/");
    assert_eq!(forwarded(fixture), [""; 0]);
}

fn harmless_metadata_is_forwarded(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_eq!(get(&pod, "/latest/meta-data/placement/availability-zone").body, "eu-west-2a");
    assert_eq!(get(&pod, "/latest/dynamic/instance-identity/document").json()["region"], "eu-west-2");
}

fn a_hidden_path_can_be_allowed_by_a_flag(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set("allow-route", "user-data").start();
    assert_eq!(get(&pod, "/latest/user-data").body, "secret boot script");
    assert_eq!(get(&pod, "/latest/dynamic/instance-identity/pkcs7").status, 404);
}

fn extra_slashes_and_dots_in_a_path_are_accepted(fixture: &mut Fixture) {
    let (pod, folder) = (fixture.pod("app"), CREDENTIALS.trim_end_matches('/'));
    fixture.agent.start();
    for path in [folder, CREDENTIALS, "//1.0/meta-data//iam/./security%2Dcredentials//"] {
        assert_eq!(get(&pod, path).body, "app", "{path}");
    }
    for tail in ["/app", "/app/", "//app", "/node/../app"] {
        assert_eq!(get(&pod, &format!("{folder}{tail}")).json()["Code"], "Success", "{tail}");
    }
}

fn another_roles_name_is_refused(fixture: &mut Fixture) {
    let (pod, folder) = (fixture.pod("app"), CREDENTIALS.trim_end_matches('/'));
    fixture.agent.start();
    for name in ["node", "App"] {
        let answer = get(&pod, &format!("{folder}/{name}"));
        assert_eq!((answer.status, answer.body), (403, format!("Invalid role {name}\n")));
    }
}

fn only_a_canonical_path_reaches_the_service(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    for path in [
        "/latest/meta-data/IAM/security-credentials/node",
        "/latest/meta-data/iam/security%252Dcredentials/node",
        "/latest/meta-data/iam/security-credentials-extended/",
        "/latest/meta-data/iam/security-credentials-extended/node",
        "/latest/meta-data/placement/%2e%2e/%2e%2e/user-data",
        "/latest/meta-data/placement/%252e%252e/%252e%252e/user-data",
        "/latest/meta-data/placement/..;/..;/user-data",
        "http://198.51.100.254/latest/user-data",
        "/latest/%ff",
        "/debug/store",
    ] {
        assert_eq!(get(&pod, path).status, 404, "{path}");
    }
    assert_eq!(send(&pod, "POST /latest/meta-data/mac", &[]).status, 405);
    assert_eq!(get(&pod, "/latest//meta-data/x/../placement/availability%2dzone?user-data").status, 200);
    assert_eq!(get(&pod, "/latest/meta-data/spot/instance-action").status, 404);
    let sent = ["placement/availability-zone", "spot/instance-action"];
    assert_eq!(forwarded(fixture), sent.map(|item| format!("GET /latest/meta-data/{item}")));
}

fn imdsv2_works_for_pods_and_on_a_node_that_requires_it(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.aws.set_metadata(&fixture.node, "v2");
    fixture.agent.unset("base-role-arn").set("auto-discover-base-arn", true).start();
    assert_eq!(fixture.agent.get("/healthz").expect("it answers").status, 200);
    let token = token(&pod);
    let credentials = format!("{CREDENTIALS}app");
    let status = |path: &str, token| send(&pod, &format!("GET {path}"), &[(TOKEN, token)]).status;
    for (path, without) in [(INSTANCE_ID, 401), (CREDENTIALS, 200), (&credentials, 200)] {
        assert_eq!(
            [status(path, &token), status(path, "invalid"), get(&pod, path).status],
            [200, without, without],
            "{path}"
        );
    }
    fixture.aws.forget_tokens(&fixture.node);
    assert_eq!(status(INSTANCE_ID, &token), 200);
}

fn a_token_from_before_a_restart_is_accepted_where_tokens_are_optional(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set("state-dir", "/proc/unwritable").start();
    let sdk = RustSdk::new(&pod);
    for _ in 0..2 {
        assert_eq!(sdk.role(fixture).expect("it gets credentials").0, "app");
        assert_eq!(sdk.get(INSTANCE_ID).as_deref(), Some("i-0123456789abcdef0"));
        fixture.agent.start();
    }
}

fn a_token_of_the_real_service_is_accepted_where_tokens_are_optional(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    // kube2iam forwarded token requests, so after a migration pods still hold tokens that were issued to the node.
    fixture.aws.set_metadata(&fixture.node, "v2");
    let instances = send(&fixture.node, "PUT /latest/api/token", &[(TOKEN_TTL, "600")]).body;
    for path in [INSTANCE_ID, &format!("{CREDENTIALS}app")] {
        assert_eq!(send(&pod, &format!("GET {path}"), &[(TOKEN, &instances)]).status, 200, "{path}");
    }
}

fn a_forwarded_request_gets_keys_only_with_a_valid_token(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    let status = |token| {
        send(&pod, &format!("GET {CREDENTIALS}app"), &[("X-Forwarded-For", "203.0.113.9"), (TOKEN, token)])
            .status
    };
    assert_eq!([status(""), status("invalid"), status(&token(&pod))], [401, 401, 200]);
}

fn the_metadata_address_shows_no_other_tenants_roles(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.set("debug", true).start();
    for (path, family) in
        ["/metrics", "/debug/store", "/state", "/readyz"].into_iter().zip(Family::BOTH.into_iter().cycle())
    {
        // The original destination must hide the page, whatever the Host header says.
        let mut stream = pod.run(|| TcpStream::connect(metadata_address(family))).expect("connect");
        write!(stream, "GET {path} HTTP/1.0\r\nHost: elsewhere\r\n\r\n").expect("send");
        assert_contains(&std::io::read_to_string(stream).expect("read"), " 404 ");
        assert_eq!(
            pod.http_get((fixture.node.ip(family), Agent::PORT), path).expect("it answers").status,
            200
        );
    }
}

fn a_pod_that_is_refused_user_data_or_tags_gets_an_event(fixture: &mut Fixture) {
    fixture.extend_permissions();
    fixture.agent.start();
    for (name, path) in [("data", "/latest/user-data"), ("tags", "/latest/meta-data/tags/instance/Name")] {
        let pod = fixture.pod(name);
        // SDKs try this hidden path first, so it must cause no Event.
        assert_eq!(get(&pod, "/latest/meta-data/iam/security-credentials-extended/").status, 404);
        assert_eq!(get(&pod, path).status, 404);
        assert_eq!(fixture.event(name, "HiddenPath"), format!("{path} is hidden; see --allow-route"));
    }
}

/// Starts an agent that requires IMDSv2, and returns a pod named `owner` with its token.
fn pod_with_token(fixture: &mut Fixture) -> (Pod, String) {
    let owner = fixture.pod("owner");
    fixture.agent.set("require-imdsv2", true).start();
    let token = token(&owner);
    assert_eq!(status_with(&owner, &token), 200);
    (owner, token)
}

fn status_with(pod: &Pod, token: &str) -> u16 {
    send(pod, &format!("GET {CREDENTIALS}"), &[(TOKEN, token)]).status
}

fn a_request_without_a_required_token_is_refused(fixture: &mut Fixture) {
    let (owner, _) = pod_with_token(fixture);
    assert_eq!([CREDENTIALS, INSTANCE_ID].map(|path| get(&owner, path).status), [401; 2]);
}

fn a_token_is_refused_from_another_pod(fixture: &mut Fixture) {
    let (_owner, token) = pod_with_token(fixture);
    assert_eq!(status_with(&fixture.pod("other"), &token), 401);
}

fn a_token_outlasts_a_restart(fixture: &mut Fixture) {
    let (owner, token) = pod_with_token(fixture);
    fixture.agent.start();
    assert_eq!(status_with(&owner, &token), 200);
}

fn a_token_is_refused_from_a_successor_of_the_same_name_and_address(fixture: &mut Fixture) {
    let (owner, token) = pod_with_token(fixture);
    fixture.remove_pod("owner");
    fixture.api.create(fixture.object("owner", Some("owner")).with(running_at(&owner)));
    eventually_eq("the successor is refused", 401, || status_with(&owner, &token));
}

fn a_token_is_asked_for_as_on_ec2(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    for (request, headers, status) in [
        ("PUT /latest/api/token", &[(TOKEN_TTL, "21600")][..], 200),
        ("PUT /latest/api/token", &[], 400),
        ("PUT /latest/api/token", &[(TOKEN_TTL, "0")], 400),
        ("PUT /latest/api/token", &[(TOKEN_TTL, "21601")], 400),
        ("PUT /latest/api/token", &[(TOKEN_TTL, "60"), ("X-Forwarded-For", "203.0.113.9")], 403),
        ("PUT /2021-07-15/api/token", &[(TOKEN_TTL, "60")], 403),
        ("GET /latest/api/token", &[(TOKEN_TTL, "60")], 405),
    ] {
        assert_eq!(send(&pod, request, headers).status, status, "{request} {headers:?}");
    }
}

fn a_service_without_imdsv2_is_still_read(fixture: &mut Fixture) {
    let pod = fixture.pod_with("plain", None, json!({}));
    fixture.aws.set_metadata(&fixture.node, "v1");
    // The SDK takes the node's own credentials only by IMDSv2, which every instance offers.
    fixture.agent.launch();
    fixture.unready_with("the node has no credentials of its own");
    assert_eq!(get(&pod, INSTANCE_ID).body, "i-0123456789abcdef0");
}
