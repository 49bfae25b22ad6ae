//! Paths and tokens.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;
use testbed::iam::{Agent, CREDENTIALS, metadata_address, running_at};
use testbed::{Family, Object, Pod, eventually_eq};

use crate::clients::RustSdk;
use crate::scene::{Scene, TOKEN, TOKEN_TTL, ask, assert_holds, get};

tests! {
    user_data_and_the_instances_keys_are_hidden,
    a_hidden_path_can_be_opened_on_purpose,
    slashes_are_forgiven_and_other_roles_are_not,
    only_a_canonical_path_reaches_the_service,
    imdsv2_works_for_pods_and_on_a_node_that_requires_it,
    a_token_that_the_daemon_does_not_know_is_served_where_none_is_required,
    a_forwarded_request_gets_keys_only_with_a_valid_token,
    the_metadata_address_shows_no_other_tenants_roles,
    a_pod_that_is_refused_user_data_or_tags_gets_an_event,
    a_token_is_one_pods_own_and_outlasts_a_restart,
    a_token_is_asked_for_as_on_ec2,
    a_service_without_imdsv2_is_still_read,
}

const INSTANCE_ID: &str = "/latest/meta-data/instance-id";

fn token(pod: &Pod) -> String {
    let answer = ask(pod, "PUT /latest/api/token", &[(TOKEN_TTL, "600")]);
    assert_eq!((answer.status, answer.header(TOKEN_TTL)), (200, Some("600")));
    answer.body
}

/// What the daemon has asked of the service, apart from what it needs itself.
fn passed_on(scene: &Scene) -> Vec<String> {
    let own = ["/api/token", "/instance-id", "/placement/region", CREDENTIALS, "/security-credentials/node"];
    let mut requests = scene.aws.metadata_requests(&scene.node);
    requests.retain(|request| !own.iter().any(|path| request.ends_with(path)));
    requests
}

fn user_data_and_the_instances_keys_are_hidden(scene: &mut Scene) {
    let pod = scene.pod("app");
    let hidden = [
        "user-data",
        "meta-data/identity-credentials/ec2/security-credentials/ec2-instance",
        "dynamic/instance-identity/pkcs7",
    ];
    let paths =
        ["latest", "2021-07-15"].map(|version| hidden.map(|path| format!("/{version}/{path}"))).concat();
    assert!(paths.iter().all(|path| get(&pod, path).body.starts_with("secret")));
    scene.agent.start();
    for path in &paths {
        assert_eq!(get(&pod, path).status, 404, "{path}");
    }
    let info = get(&pod, "/latest/meta-data/iam/info").json();
    assert_eq!(info["InstanceProfileArn"], "arn:aws:iam::123456789012:instance-profile/app");
    assert_eq!(get(&pod, "/latest/meta-data/iam/").body, "info\nsecurity-credentials/");
    assert_eq!(passed_on(scene), [""; 0]);
    assert_eq!(get(&pod, "/latest/meta-data/placement/availability-zone").body, "eu-west-2a");
    assert_eq!(get(&pod, "/latest/dynamic/instance-identity/document").json()["region"], "eu-west-2");
}

fn a_hidden_path_can_be_opened_on_purpose(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.set("allow-route", "user-data").start();
    assert_eq!(get(&pod, "/latest/user-data").body, "secret boot script");
    assert_eq!(get(&pod, "/latest/dynamic/instance-identity/pkcs7").status, 404);
}

fn slashes_are_forgiven_and_other_roles_are_not(scene: &mut Scene) {
    let (pod, folder) = (scene.pod("app"), CREDENTIALS.trim_end_matches('/'));
    scene.agent.start();
    for path in [folder, CREDENTIALS, "//1.0/meta-data//iam/./security%2Dcredentials//"] {
        assert_eq!(get(&pod, path).body, "app", "{path}");
    }
    for tail in ["/app", "/app/", "//app", "/node/../app"] {
        assert_eq!(get(&pod, &format!("{folder}{tail}")).json()["Code"], "Success", "{tail}");
    }
    for name in ["node", "App"] {
        let answer = get(&pod, &format!("{folder}/{name}"));
        assert_eq!((answer.status, answer.body), (403, format!("Invalid role {name}\n")));
    }
}

fn only_a_canonical_path_reaches_the_service(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.start();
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
    assert_eq!(ask(&pod, "POST /latest/meta-data/mac", &[]).status, 405);
    assert_eq!(get(&pod, "/latest//meta-data/x/../placement/availability%2dzone?user-data").status, 200);
    assert_eq!(get(&pod, "/latest/meta-data/spot/instance-action").status, 404);
    let sent = ["placement/availability-zone", "spot/instance-action"];
    assert_eq!(passed_on(scene), sent.map(|item| format!("GET /latest/meta-data/{item}")));
}

fn imdsv2_works_for_pods_and_on_a_node_that_requires_it(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.aws.set_metadata(&scene.node, "v2");
    scene.agent.unset("base-role-arn").set("auto-discover-base-arn", true).start();
    assert_eq!(scene.agent.get("/healthz").expect("it answers").status, 200);
    let token = token(&pod);
    let credentials = format!("{CREDENTIALS}app");
    let status = |path: &str, token| ask(&pod, &format!("GET {path}"), &[(TOKEN, token)]).status;
    for (path, without) in [(INSTANCE_ID, 401), (CREDENTIALS, 200), (&credentials, 200)] {
        assert_eq!(
            [status(path, &token), status(path, "invalid"), get(&pod, path).status],
            [200, without, without],
            "{path}"
        );
    }
    scene.aws.forget_tokens(&scene.node);
    assert_eq!(status(INSTANCE_ID, &token), 200);
}

fn a_token_that_the_daemon_does_not_know_is_served_where_none_is_required(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.set("state-dir", "/proc/unwritable").start();
    let sdk = RustSdk::new(&pod);
    for _ in 0..2 {
        assert_eq!(sdk.role(scene).expect("it gets credentials").0, "app");
        assert_eq!(sdk.get(INSTANCE_ID).as_deref(), Some("i-0123456789abcdef0"));
        scene.agent.start();
    }
    // kube2iam passed on the instance's own tokens, which it fetched from the node's address.
    scene.aws.set_metadata(&scene.node, "v2");
    let instances = ask(&scene.node, "PUT /latest/api/token", &[(TOKEN_TTL, "600")]).body;
    for path in [INSTANCE_ID, &format!("{CREDENTIALS}app")] {
        assert_eq!(ask(&pod, &format!("GET {path}"), &[(TOKEN, &instances)]).status, 200, "{path}");
    }
}

fn a_forwarded_request_gets_keys_only_with_a_valid_token(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.start();
    let status = |token| {
        ask(&pod, &format!("GET {CREDENTIALS}app"), &[("X-Forwarded-For", "203.0.113.9"), (TOKEN, token)])
            .status
    };
    assert_eq!([status(""), status("invalid"), status(&token(&pod))], [401, 401, 200]);
}

fn the_metadata_address_shows_no_other_tenants_roles(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.set("debug", true).start();
    for (path, family) in
        ["/metrics", "/debug/store", "/state", "/readyz"].into_iter().zip(Family::BOTH.into_iter().cycle())
    {
        // The header does not decide it.
        let mut stream = pod.run(|| TcpStream::connect(metadata_address(family))).expect("connect");
        write!(stream, "GET {path} HTTP/1.0\r\nHost: elsewhere\r\n\r\n").expect("send");
        assert_holds(&std::io::read_to_string(stream).expect("read"), " 404 ");
        assert_eq!(pod.http_get((scene.node.ip(family), Agent::PORT), path).expect("it answers").status, 200);
    }
}

fn a_pod_that_is_refused_user_data_or_tags_gets_an_event(scene: &mut Scene) {
    scene.extend_rights();
    scene.agent.start();
    for (name, path) in [("data", "/latest/user-data"), ("tags", "/latest/meta-data/tags/instance/Name")] {
        let pod = scene.pod(name);
        // SDKs try this one first, and it earns no Event.
        assert_eq!(get(&pod, "/latest/meta-data/iam/security-credentials-extended/").status, 404);
        assert_eq!(get(&pod, path).status, 404);
        assert_eq!(scene.event(name, "HiddenPath"), format!("{path} is hidden; see --allow-route"));
    }
}

fn a_token_is_one_pods_own_and_outlasts_a_restart(scene: &mut Scene) {
    let [owner, other] = ["owner", "other"].map(|name| scene.pod(name));
    scene.agent.set("require-imdsv2", true).start();
    let token = token(&owner);
    let status = |pod: &Pod| ask(pod, &format!("GET {CREDENTIALS}"), &[(TOKEN, &token)]).status;
    assert_eq!([status(&owner), status(&other)], [200, 401]);
    assert_eq!([CREDENTIALS, INSTANCE_ID].map(|path| get(&owner, path).status), [401; 2]);
    scene.agent.start();
    assert_eq!(status(&owner), 200);
    scene.remove_pod("owner");
    scene.api.create(scene.object("owner", Some("owner")).with(running_at(&owner)));
    eventually_eq("a successor of the same name and address is refused", 401, || status(&owner));
}

fn a_token_is_asked_for_as_on_ec2(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.start();
    for (request, headers, status) in [
        ("PUT /latest/api/token", &[(TOKEN_TTL, "21600")][..], 200),
        ("PUT /latest/api/token", &[], 400),
        ("PUT /latest/api/token", &[(TOKEN_TTL, "0")], 400),
        ("PUT /latest/api/token", &[(TOKEN_TTL, "21601")], 400),
        ("PUT /latest/api/token", &[(TOKEN_TTL, "60"), ("X-Forwarded-For", "203.0.113.9")], 403),
        ("PUT /2021-07-15/api/token", &[(TOKEN_TTL, "60")], 403),
        ("GET /latest/api/token", &[(TOKEN_TTL, "60")], 405),
    ] {
        assert_eq!(ask(&pod, request, headers).status, status, "{request} {headers:?}");
    }
}

fn a_service_without_imdsv2_is_still_read(scene: &mut Scene) {
    let pod = scene.pod_with("plain", None, json!({}));
    scene.aws.set_metadata(&scene.node, "v1");
    // The SDK takes the node's own credentials only by IMDSv2, which every instance offers.
    scene.agent.launch();
    scene.unready_with("the node has no credentials of its own");
    assert_eq!(get(&pod, INSTANCE_ID).body, "i-0123456789abcdef0");
}
