//! The container-credentials protocol, in which a token says which pod asks.

use serde_json::{Value, json};
use testbed::iam::{POD_AUDIENCE, container_credentials_address, pod_object};
use testbed::{Family, Host, Object, Response, eventually_eq, scratch_file};

use crate::api_proxy::{ApiProxy, Mode};
use crate::fixture::{Fixture, Shared, WAIT, assert_contains};

tests! {
    a_token_gives_its_pods_role_from_any_address_and_on_the_hosts_network,
    a_token_that_is_not_a_live_pods_of_this_node_is_refused,
    the_protocol_goes_on_through_an_outage_and_a_restart_in_it,
    a_new_signing_key_is_followed_and_may_be_rsa,
}

fn send(caller: &Host, family: Family, token: &str) -> Response {
    let answer = caller.http(
        container_credentials_address(family),
        "GET /v1/credentials",
        &[("Authorization", token)],
        "",
    );
    answer.expect("the agent answers")
}

/// The role whose keys the token gets. The error is the agent's HTTP status.
fn role_for(fixture: &Fixture, token: &str) -> Result<String, u16> {
    let answer = send(&fixture.node, Family::V4, token);
    if answer.status == 200 { Ok(fixture.owner_of(&answer.json())) } else { Err(answer.status) }
}

/// Creates a host-network pod that is named after its role, and returns its token.
fn add_pod(fixture: &Fixture, role: &str) -> String {
    let pod = fixture.object(role, Some(role)).with(json!({"spec": {"hostNetwork": true}}));
    fixture.api.projected_token(&fixture.api.create(pod), POD_AUDIENCE)
}

/// A patch of a token's claims, with which it expired an hour ago.
pub fn expired() -> Value {
    let now = jiff::Timestamp::now().as_second();
    json!({"iat": now - 7200, "nbf": now - 7200, "exp": now - 3600})
}

fn a_token_gives_its_pods_role_from_any_address_and_on_the_hosts_network(fixture: &mut Fixture) {
    let (routed, bridged, token) =
        (fixture.pod("routed"), fixture.bridged_pod("bridged"), add_pod(fixture, "app"));
    fixture.agent.set("container-credentials", true).start();
    for caller in [&*routed, &*bridged, &*fixture.node] {
        for family in Family::BOTH {
            let keys = send(caller, family, &token).json();
            assert_eq!(fixture.owner_of(&keys), "app");
            assert_eq!(keys["AccountId"], "123456789012");
            let expiration = keys["Expiration"].as_str().and_then(|it| it.parse::<jiff::Timestamp>().ok());
            assert!(expiration.is_some_and(|it| it > jiff::Timestamp::now()), "{keys}");
            assert!(keys["SecretAccessKey"].is_string() && keys["Token"].is_string(), "{keys}");
        }
    }
    assert_eq!(send(&routed, Family::V4, "").status, 400, "an address is no identity here");
    assert!(!fixture.log().contains(&token));
}

fn a_token_that_is_not_a_live_pods_of_this_node_is_refused(fixture: &mut Fixture) {
    let (api, namespace, signer) =
        (fixture.api, fixture.node.name().to_owned(), &fixture.cluster.servers()[0]);
    let token = add_pod(fixture, "app");
    let far = api.create(pod_object(&namespace, "far", "elsewhere", Some("app")));
    let roleless = api.create(fixture.object("roleless", None));
    fixture.agent.set("container-credentials", true).set(WAIT, "0s").start();
    assert_eq!(role_for(fixture, &signer.sign_again(&token, json!({"jti": "other"}))), Ok("app".into()));

    let far_token = api.projected_token(&far, POD_AUDIENCE);
    let [own, foreign] = [&token, &far_token].map(|it| Vec::from_iter(it.split('.')));
    for (refused, status, cause) in [
        (api.projected_token(&fixture.stored("app"), "sts.amazonaws.com"), 401, "not for the audience"),
        (api.pod_token(&namespace, "default", "app"), 401, "not for the audience"),
        (signer.sign_again(&token, expired()), 401, "has expired"),
        (
            api.request_token(&namespace, "default", json!({"audiences": [POD_AUDIENCE]})),
            401,
            "not bound to a pod",
        ),
        ([own[0], own[1], foreign[2]].join("."), 401, "not signed by this cluster"),
        // The header is {"alg":"none"}.
        (format!("eyJhbGciOiJub25lIn0.{}.", own[1]), 400, "not that of a ServiceAccount"),
        (far_token.clone(), 401, "on another node"),
        (api.projected_token(&roleless, POD_AUDIENCE), 403, "has no role"),
    ] {
        let answer = send(&fixture.node, Family::V4, &refused);
        assert_eq!(answer.status, status, "{cause}: {answer:?}");
        assert_contains(&answer.body, cause);
    }

    fixture.remove_pod("app");
    eventually_eq("a deleted pod is refused", Err(401), || role_for(fixture, &token));
    let successor = add_pod(fixture, "app");
    eventually_eq("its successor is served", Ok("app".into()), || role_for(fixture, &successor));
    assert_eq!(role_for(fixture, &token), Err(401));
}

fn the_protocol_goes_on_through_an_outage_and_a_restart_in_it(fixture: &mut Fixture) {
    let (api_proxy, token) = (ApiProxy::new(fixture), add_pod(fixture, "app"));
    fixture.agent.set("container-credentials", true).set(WAIT, "0s").start();
    fixture.wait_until_saved(r#""app""#);
    eventually_eq("the keys are saved", true, || {
        fixture.agent.state_dir().join("signing-keys.json").exists()
    });
    api_proxy.set(Mode::Closed);
    eventually_eq("the data ages", true, || fixture.metric("nodegate_api_data_age_seconds") > 1.0);
    assert_eq!(role_for(fixture, &token), Ok("app".into()));

    let newcomer = add_pod(fixture, "newcomer");
    fixture.agent.launch();
    fixture.unready_with("have not been listed");
    eventually_eq("the data ages", true, || fixture.metric("nodegate_api_data_age_seconds") > 1.0);
    assert_eq!([&token, &newcomer].map(|it| role_for(fixture, it)), [Ok("app".into()), Err(503)]);
}

/// The shared cluster must keep its key, so this test starts a cluster of its own.
fn a_new_signing_key_is_followed_and_may_be_rsa(_: &mut Fixture) {
    let mut fixture = Fixture::new(Box::leak(Box::new(Shared::new(1))));
    let (old, server) = (add_pod(&fixture, "old"), &fixture.cluster.servers()[0]);
    fixture.agent.set("container-credentials", true).start();

    let key = fixture.node.exec("openssl", &["genrsa", "2048"]);
    let old_key = std::fs::read_to_string(server.flag("service-account-key-file")).expect("read a key");
    server.set_flag("service-account-key-file", scratch_file(&(old_key + &key)).display());
    server.set_flag("service-account-signing-key-file", scratch_file(&key).display()).restart();
    let new = add_pod(&fixture, "new");
    eventually_eq("the new key is known", Ok("new".into()), || role_for(&fixture, &new));
    assert_eq!(role_for(&fixture, &old), Ok("old".into()));
    server.kill();
}
