//! What a credentials server gives to whom.

use serde_json::json;
use testbed::iam::{BASE_ARN, POD_AUDIENCE, ServerSetUp, pod_object};
use testbed::{Object, eventually, eventually_eq, scratch_file};

use crate::fixture::{Fixture, annotations, assert_contains, role};
use crate::servers::{Servers, reference, runtime};
use crate::tokens::expired;

tests! {
    only_the_server_calls_sts_and_it_names_the_session,
    the_server_decides_which_pod_and_which_role_an_agent_gets,
    only_the_token_of_a_live_agent_is_accepted,
    a_kubelet_cannot_change_its_pods_roles,
    a_network_plugin_cannot_make_its_node_a_servers,
    an_agent_trusts_only_the_listed_certificates,
}

#[track_caller]
fn assert_refused(result: Result<(), String>, cause: &str) {
    assert_contains(&result.expect_err(cause), cause);
}

fn only_the_server_calls_sts_and_it_names_the_session(fixture: &mut Fixture) {
    let [name, hub, distrusting] =
        ["app", "hub", "distrusting"].map(|it| format!("{}-{it}", fixture.node.name()));
    fixture.aws.put_role_behind_hub(&name, &hub);
    fixture.aws.put_role(&distrusting, false, None);
    fixture.put_account("web", Some(&name));
    let pods = [fixture.pod_of("web", "web", None), fixture.pod(&distrusting)];
    let mut servers = Servers::new(fixture, 1);
    fixture.agent.launch();
    fixture.unready_with("lists none");

    servers.set("hub-role", &hub).set("source-identity", "pod").start();
    fixture.wait_until_ready();
    eventually_eq("the pod is served", role(&name), || fixture.role_of(&pods[0]));
    eventually_eq("STS's denial is passed on", true, || {
        fixture.role_of(&pods[1]) == Err(500) && fixture.log().contains("AccessDenied")
    });
    assert_eq!(fixture.aws.sts_calls(&fixture.node), []);
    assert!(
        !fixture.aws.metadata_requests(&fixture.node).iter().any(|it| it.contains("security-credentials"))
    );
    let calls = fixture.aws.sts_calls(&servers.nodes[0]);
    let call = calls.iter().find(|it| it["RoleArn"].ends_with(&name)).expect("the server has called");
    assert_eq!(call["SourceIdentity"], format!("{}@web", fixture.node.name()));
}

fn the_server_decides_which_pod_and_which_role_an_agent_gets(fixture: &mut Fixture) {
    let (api, namespace) = (fixture.api, fixture.node.name().to_owned());
    let mut servers = Servers::new(fixture, 1);
    let [own_node, far_node] = ["own", "far"].map(|it| format!("{namespace}-{it}"));
    let [own_token, far_token] = [&own_node, &far_node].map(|node| servers.set_up.add_agent_pod(node));
    let pod = |name, node, role| pod_object(&namespace, name, node, Some(role));
    let [own, far, greedy, mirror, leaving] = [
        pod("own", &own_node, "app"),
        pod("far", &far_node, "app"),
        pod("greedy", &own_node, "admin"),
        pod("mirror", &own_node, "app").with(annotations(json!({"kubernetes.io/config.mirror": "x"}))),
        pod("leaving", &own_node, "app"),
    ]
    .map(|pod| api.create(pod));
    fixture.allow(r#"["app*"]"#);
    servers.set("namespace-restrictions", "true").start();
    let ask = |token, pod, role| servers.ask(&fixture.node, token, pod, role);

    // Both pods' keys are now in the server's cache.
    assert_eq!([ask(&own_token, &own, "app"), ask(&far_token, &far, "app")], [Ok(()), Ok(())]);
    assert_refused(ask(&own_token, &far, "app"), "on another node");
    assert_refused(ask(&own_token, &own, "app-2"), "it gives the pod");
    assert_refused(ask(&own_token, &greedy, "admin"), "is not allowed");
    assert_refused(ask(&own_token, &mirror, "app"), "static pod");

    assert_eq!(ask(&own_token, &leaving, "app"), Ok(()));
    fixture.remove_pod("leaving");
    let refusal =
        eventually("a deleted pod is refused", || ask(&own_token, &leaving, "app").err().ok_or("granted"));
    assert_contains(&refusal, "has been deleted");

    let metrics = servers.daemons[0].get("/metrics").expect("the server answers").body;
    assert_contains(&metrics, r#"{reason="WrongNode"} 1"#);
    assert!(fixture.aws.sts_calls(&servers.nodes[0]).iter().all(|call| call["RoleArn"].ends_with("/app")));
}

fn only_the_token_of_a_live_agent_is_accepted(fixture: &mut Fixture) {
    let (api, signer, node) =
        (fixture.api, &fixture.cluster.servers()[0], format!("{}-own", fixture.node.name()));
    let mut servers = Servers::new(fixture, 1);
    let (token, system) = (servers.set_up.add_agent_pod(&node), servers.set_up.namespace().to_owned());
    let agent_path = format!("/api/v1/namespaces/{system}/pods/{node}");
    // An account with the agents' name, in another namespace, and another account in theirs.
    fixture.put_account("nodegate-iam", None);
    let as_agent = json!({"spec": {"serviceAccountName": "nodegate-iam"}});
    let pod = api.create(pod_object(fixture.node.name(), "web", &node, Some("app")).with(as_agent));
    let neighbour = api.create(pod_object(&system, "neighbour", &node, None));
    servers.start();
    let ask = |token: &str| servers.ask(&fixture.node, token, &pod, "app");

    assert_eq!(ask(&signer.sign_again(&token, json!({"jti": "other"}))), Ok(()));
    let unbound = json!({"audiences": [ServerSetUp::AUDIENCE]});
    for (refused, cause) in [
        (api.pod_token(&system, "nodegate-iam", &node), "not for the audience"),
        (api.projected_token(&api.get(&agent_path), POD_AUDIENCE), "not for the audience"),
        (signer.sign_again(&token, expired()), "has expired"),
        (api.request_token(&system, "nodegate-iam", unbound), "not bound to a pod"),
        (api.projected_token(&pod, ServerSetUp::AUDIENCE), "is served"),
        (api.projected_token(&neighbour, ServerSetUp::AUDIENCE), "is served"),
        ("nonsense".to_owned(), "not that of a ServiceAccount"),
    ] {
        assert_refused(ask(&refused), cause);
    }
    api.request("DELETE", &agent_path, Some(&json!({"gracePeriodSeconds": 0})))
        .expect("the API server answers");
    assert_contains(
        &eventually("a deleted agent is refused", || ask(&token).err().ok_or("granted")),
        "deleted",
    );
}

fn a_kubelet_cannot_change_its_pods_roles(fixture: &mut Fixture) {
    let _servers = Servers::new(fixture, 0);
    let (_pod, name) = (fixture.pod("app"), fixture.node.name());
    let patch = |change: serde_json::Value| {
        let mut command = std::process::Command::new("kubectl");
        command.env("HOME", "/run").arg("--kubeconfig").arg(fixture.cluster.admin_kubeconfig());
        command.args(["--as", &format!("system:node:{name}"), "--as-group=system:nodes", "-n", name]);
        // From a file, kubectl does not first read the status, which a kubelet may not.
        command.arg("patch").arg("--filename").arg(scratch_file(&fixture.object("app", None).to_string()));
        command.args(["--subresource=status", "--type=merge", "--dry-run=server", "-p"]);
        let output = fixture.node.run(|| command.arg(change.to_string()).output()).expect("run kubectl");
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into_owned())
        }
    };
    for (key, value) in [("role", json!("admin")), ("role", json!(null)), ("external-id", json!("theirs"))] {
        let change = annotations(json!({format!("iam.amazonaws.com/{key}"): value}));
        let refusal = eventually("the policy is in force", || patch(change.clone()).err().ok_or("allowed"));
        assert_contains(&refusal, "may not change the annotations that decide its AWS role");
    }
    assert_eq!(patch(annotations(json!({"other": "x"})).with(json!({"status": {"message": "x"}}))), Ok(()));
}

/// flannel and Calico may write nodes' status, with a token that is on every worker.
fn a_network_plugin_cannot_make_its_node_a_servers(fixture: &mut Fixture) {
    let _servers = Servers::new(fixture, 0);
    let label = |below: &str, key: &str| {
        let path = format!("/api/v1/nodes/{}{below}?dryRun=All", fixture.node.name());
        let answer = fixture.api.request("PATCH", &path, Some(&json!({"metadata": {"labels": {key: ""}}})));
        answer.expect("the API server answers").status
    };
    let key = "node-role.kubernetes.io/control-plane";
    eventually_eq("the policy is in force", 403, || label("/status", key));
    assert_eq!([label("/status", "other"), label("", key)], [200, 200]);
}

fn an_agent_trusts_only_the_listed_certificates(fixture: &mut Fixture) {
    let mut servers = Servers::new(fixture, 1);
    let token = servers.set_up.add_agent_pod("elsewhere");
    let pod = fixture.api.create(pod_object(fixture.node.name(), "web", "elsewhere", Some("app")));
    servers.start();
    let stale = servers.client("elsewhere", &token);
    // The same address, with new keys.
    servers.start();
    let (reference, arn) = (reference(&pod), format!("{BASE_ARN}app"));
    let result = fixture.node.run(|| runtime().block_on(stale.ask_server(&reference, &arn)));
    assert_refused(result, "invalid peer certificate");
    assert_eq!(servers.ask(&fixture.node, &token, &pod, "app"), Ok(()));
}
