//! Identity, the node's name, readiness, health and stopping.

use std::net::Ipv4Addr;
use std::thread;

use serde_json::{Value, json};
use testbed::iam::{BASE_ARN, CREDENTIALS, running_at};
use testbed::{Family, Object, eventually, eventually_eq};

use crate::api_proxy::{ApiProxy, Mode};
use crate::clients::RustSdk;
use crate::fixture::{Fixture, Shared, annotations, assert_contains, get, listed_role, role};

tests! {
    the_printed_manifest_runs_everywhere_with_all_the_permissions_it_needs,
    stock_permissions_suffice_with_one_warning_for_each_missing_extra,
    an_event_in_a_terminating_namespace_causes_no_warning_about_permissions,
    a_token_is_not_sent_to_an_unverified_server,
    a_token_comes_before_the_service_account,
    a_kubeconfig_comes_before_a_token,
    insecure_does_not_apply_to_the_service_account,
    the_node_is_found_from_the_pod_that_the_token_names,
    the_node_is_found_from_the_address_of_a_host_network_pod,
    pods_are_served_after_the_api_server_in_use_is_lost,
    the_start_up_taint_is_removed_only_once_ready,
    health_follows_the_metadata_service,
    metrics_and_the_debug_page_keep_kube2iams_names,
    a_request_under_way_is_finished_on_sigterm,
    a_node_that_cannot_be_found_names_the_fix,
    a_port_in_use_names_the_fix,
    a_second_agent_leaves_the_first_ones_rules_alone,
    a_default_role_without_a_base_names_the_fix,
    a_region_that_cannot_be_discovered_names_the_fix,
    a_base_that_cannot_be_discovered_names_the_fix,
    a_missing_identity_names_the_fix,
}

fn the_printed_manifest_runs_everywhere_with_all_the_permissions_it_needs(fixture: &mut Fixture) {
    let command = "manifests --image=nodegate --component=iam --startup-taint=example.com/no-iam -- \
                   --auto-discover-base-arn";
    let manifest = fixture.node.exec(env!("CARGO_BIN_EXE_nodegate"), &command.split(' ').collect::<Vec<_>>());
    let file = testbed::scratch_file(&manifest);
    let [file, kubeconfig] =
        [&file, fixture.cluster.admin_kubeconfig()].map(|path| path.display().to_string());
    fixture
        .node
        .exec("kubectl", &["--kubeconfig", &kubeconfig, "--cache-dir=/run/kubectl", "create", "-f", &file]);
    let spec = fixture.api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/nodegate-iam")["spec"]["template"]["spec"].take();
    assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
    assert_eq!(spec["priorityClassName"], "system-node-critical");

    let arguments = spec["containers"][0]["args"].as_array().expect("there are arguments");
    for flag in arguments.iter().filter_map(|it| it.as_str()?.strip_prefix("--")) {
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        let value = value.replace("$(NODE_NAME)", fixture.node.name());
        fixture.agent.set(name, value.replace("$(HOST_IPS)", &fixture.node.ips().to_string()));
    }
    let allowed = fixture.pod("allowed");
    fixture.change("PATCH", "", annotations(json!({"iam.amazonaws.com/allowed-roles": r#"["allowed"]"#})));
    let node = format!("/api/v1/nodes/{}", fixture.node.name());
    let taints = json!({"spec": {"taints": [{"key": "example.com/no-iam", "effect": "NoSchedule"}]}});
    assert_eq!(fixture.api.request("PATCH", &node, Some(&taints)).expect("it answers").status, 200);
    let own = fixture.object("agent", None).in_namespace("kube-system");
    fixture
        .api
        .create(own.with(json!({"spec": {"hostNetwork": true, "serviceAccountName": "nodegate-iam"}})));
    fixture
        .agent
        .service_account()
        .write("token", &fixture.api.pod_token("kube-system", "nodegate-iam", "agent"));
    fixture.agent.unset("base-role-arn").unset("namespace-restrictions").start();
    fixture.wait_for_log("The cluster's API servers are");
    assert_eq!(RustSdk::new(&allowed).role(fixture).expect("it gets credentials").0, "allowed");
    let denied = fixture.pod("denied");
    assert!(RustSdk::new(&denied).role(fixture).is_err());
    assert_eq!(fixture.role_of(&denied), Err(401));
    assert_contains(&fixture.event("denied", "RoleNotAllowed"), "does not match");
    eventually_eq("the taint is removed", json!(null), || fixture.api.get(&node)["spec"]["taints"].take());
}

fn stock_permissions_suffice_with_one_warning_for_each_missing_extra(fixture: &mut Fixture) {
    let pods = ["one", "two"].map(|name| fixture.pod(name));
    fixture.agent.set("verbose", true).start();
    for pod in &pods {
        assert_eq!(fixture.role_of(pod), role(pod.name()));
        assert_eq!(get(pod, &format!("{CREDENTIALS}other")).status, 403);
    }
    eventually_eq("both Events are refused", 2, || fixture.log().matches("An Event was not stored").count());
    fixture.wait_for_log("Going on without discovering other API servers");
    let log = fixture.log();
    assert_eq!(log.matches("Going on without").count(), 2, "{log}");
    assert!(!log.lines().any(|line| line.starts_with('E')), "{log}");
}

fn an_event_in_a_terminating_namespace_causes_no_warning_about_permissions(fixture: &mut Fixture) {
    let pods = ["one", "two"].map(|name| fixture.pod(name));
    fixture.change("DELETE", "", json!({}));
    fixture.extend_permissions();
    fixture.agent.set("verbose", true).start();
    for pod in &pods {
        assert_eq!(get(pod, &format!("{CREDENTIALS}other")).status, 403);
    }
    // Events are posted in order, so by the second refusal any warning about the first has been logged.
    eventually_eq("both Events are refused", 2, || fixture.log().matches("An Event was not stored").count());
    assert!(!fixture.log().contains("Going on without Events"));
}

/// Passes `--api-server` and the token of the ServiceAccount `extended`, which it returns.
fn pass_token(fixture: &mut Fixture) -> String {
    let token = fixture.api.token("kube-system", "extended");
    fixture.agent.set("api-server", fixture.cluster.servers()[0].url()).set("api-token", &token);
    token
}

fn a_token_is_not_sent_to_an_unverified_server(fixture: &mut Fixture) {
    pass_token(fixture);
    fixture.agent.launch().wait_for_log("certificate");
    assert!(!fixture.log().contains("Authenticated as"));
}

fn a_token_comes_before_the_service_account(fixture: &mut Fixture) {
    let (pod, token) = (fixture.pod("app"), pass_token(fixture));
    fixture.agent.set("insecure", true).set("verbose", true).start();
    fixture.wait_for_log("Authenticated as system:serviceaccount:kube-system:extended");
    assert_eq!(fixture.role_of(&pod), role("app"));
    assert!(!fixture.log().contains(&token));
}

fn a_kubeconfig_comes_before_a_token(fixture: &mut Fixture) {
    pass_token(fixture);
    fixture.agent.set("insecure", true).set("verbose", true);
    fixture.agent.set("kubeconfig", fixture.cluster.admin_kubeconfig().display()).start();
    fixture.wait_for_log("Authenticated as kubernetes-super-admin");
    fixture.wait_for_log("because of --insecure");
    assert!(!fixture.log().contains("Keeping the last good"));
}

fn insecure_does_not_apply_to_the_service_account(fixture: &mut Fixture) {
    pass_token(fixture);
    fixture.agent.unset("api-token").set("insecure", true).set("verbose", true).start();
    fixture.wait_for_log("Authenticated as system:serviceaccount:kube-system:stock");
    assert!(!fixture.log().contains("because of --insecure"));
}

/// The agent's own Pod object, which is named after the node.
fn agents_pod(fixture: &Fixture) -> Value {
    let spec = json!({"spec": {"hostNetwork": true, "serviceAccountName": "stock"}});
    fixture.object(fixture.node.name(), None).in_namespace("kube-system").with(spec)
}

fn the_node_is_found_from_the_pod_that_the_token_names(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.api.create(agents_pod(fixture));
    let token = fixture.api.pod_token("kube-system", "stock", fixture.node.name());
    fixture.agent.service_account().write("token", &token);
    fixture.agent.unset("node").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn the_node_is_found_from_the_address_of_a_host_network_pod(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.api.create(agents_pod(fixture).with(running_at(&fixture.node)));
    fixture.agent.unset("node").start();
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn the_start_up_taint_is_removed_only_once_ready(fixture: &mut Fixture) {
    let taint = |key, effect| json!({"key": key, "effect": effect});
    let (key, other) = ("example.com/no-iam", taint("example.com/other", "NoSchedule"));
    let taints = json!([taint(key, "NoSchedule"), other, taint(key, "NoExecute")]);
    let path = format!("/api/v1/nodes/{}", fixture.node.name());
    fixture.api.request("PATCH", &path, Some(&json!({"spec": {"taints": taints}}))).expect("it answers");
    let (api, pod) = (fixture.api, fixture.pod("app"));
    let current = || api.get(&path)["spec"]["taints"].take();

    fixture.extend_permissions();
    fixture
        .agent
        .set("startup-taint", key)
        .set("host-interface", "cni0")
        .launch()
        .wait_for_log("add that to --host-interface");
    assert_eq!(current(), taints);
    fixture.agent.service_account().write("token", &api.token("kube-system", "stock"));
    fixture.agent.set("host-interface", "pod+").start().daemon().wait_for_log("list and patch nodes");
    assert_eq!(fixture.role_of(&pod), role("app"));
    fixture.extend_permissions();
    eventually_eq("only that taint is removed", json!([other]), current);
}

fn health_follows_the_metadata_service(fixture: &mut Fixture) {
    let api_proxy = ApiProxy::new(fixture);
    api_proxy.set(Mode::Closed);
    fixture.aws.set_metadata(&fixture.node, "down");
    fixture.agent.env("AWS_REGION", "eu-west-2").launch();
    let health = eventually("it listens", || fixture.agent.get("/healthz"));
    assert!(health.status == 500 && health.body.starts_with("Error getting instance id "), "{health:?}");
    assert_eq!(fixture.metric("kube2iam_healthcheck_status"), 0.0);

    fixture.aws.set_metadata(&fixture.node, "both");
    let healthy =
        format!("{}\n", json!({"hostIP": fixture.node.ip(Family::V4), "instanceId": "i-0123456789abcdef0"}));
    eventually_eq("it is healthy", healthy, || fixture.agent.get("/healthz").expect("it answers").body);
    assert_eq!(fixture.metric("kube2iam_healthcheck_status"), 1.0);
    assert_contains(&fixture.agent.get("/readyz").expect("it answers").body, "have not been listed");
    api_proxy.set(Mode::Open);
    eventually_eq("it is ready", 200, || fixture.agent.get("/readyz").expect("it answers").status);
}

fn metrics_and_the_debug_page_keep_kube2iams_names(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.change("PATCH", "", annotations(json!({"iam.amazonaws.com/allowed-roles": r#"["a*"]"#})));
    // As in kube2iam, changing --app-port leaves the metrics on port 8181.
    fixture.agent.set("app-port", 8282).set("debug", true).start();
    assert_eq!([(); 2].map(|()| fixture.role_of(&pod)), [role("app"), role("app")]);
    get(&pod, "/latest/meta-data/instance-id");
    let page = |path| fixture.node.http_get((Ipv4Addr::LOCALHOST, 8282), path).expect("it answers");
    let (address, namespace) = (pod.ip(Family::V4).to_string(), fixture.node.name());
    eventually_eq("namespaces show", json!(["a*"]), || {
        page("/debug/store").json()["rolesByNamespace"][namespace].take()
    });
    let store = page("/debug/store").json();
    assert_eq!([&store["rolesByIP"][&address], &store["namespaceByIP"][&address]], ["app", namespace]);
    assert_eq!(page("/healthz").status, 200);
    assert_eq!(fixture.agent.get(CREDENTIALS).expect("it answers").status, 404);

    let metrics = fixture.agent.get("/metrics").expect("it answers").body;
    for handler in ["securityCredentials", "role", "health", "debugStore", "reverseProxy"] {
        for bound in ["0.001", "8.192"] {
            let labels = format!(r#"code="200",handler="{handler}Handler",method="GET",le="{bound}""#);
            assert_contains(&metrics, &format!("kube2iam_http_request_duration_seconds_bucket{{{labels}}}"));
        }
    }
    for series in [
        &format!(r#"iam_request_duration_seconds_count{{code="Success",role_arn="{BASE_ARN}app"}} 1"#),
        &format!(r#"iam_cache_hits_total{{role_arn="{BASE_ARN}app"}}"#),
        "iam_k8s_dup_req_count 0",
        "iam_k8s_dup_req_success_count 0",
        "iam_k8s_pod_not_in_pod_cache 0",
        "info{build_date=",
    ] {
        assert_contains(&metrics, &format!("\nkube2iam_{series}"));
    }
}

fn a_request_under_way_is_finished_on_sigterm(fixture: &mut Fixture) {
    let (settled, pod) = (fixture.pod("settled"), fixture.node.add_pod("app"));
    fixture.api.create(fixture.object("app", Some("app")));
    fixture.agent.start();
    thread::scope(|scope| {
        let request = scope.spawn(|| get(&pod, CREDENTIALS));
        eventually_eq("it waits", 1.0, || fixture.metric("kube2iam_iam_k8s_pod_not_in_pod_cache"));
        let pid =
            rustix::process::Pid::from_raw(fixture.agent.daemon().pid().cast_signed()).expect("a process");
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).expect("signal the agent");
        fixture.wait_for_log("Finishing the requests");
        assert_eq!(listed_role(&settled, Family::V4), None);
        fixture.set_status("app", running_at(&pod));
        assert_eq!(request.join().expect("it is answered").body, "app");
    });
    assert!(fixture.agent.daemon().wait_for_exit().success());
}

#[track_caller]
fn assert_exits_with(fixture: &Fixture, arguments: &[&str], fix: &str) {
    let (status, log) = fixture.agent.run(arguments);
    assert_eq!(status.code(), Some(1), "{log}");
    assert_contains(&log, fix);
}

fn a_node_that_cannot_be_found_names_the_fix(fixture: &mut Fixture) {
    let _pod = fixture.pod("app");
    fixture.agent.unset("node");
    assert_exits_with(fixture, &[], "pass --node");
}

fn a_port_in_use_names_the_fix(fixture: &mut Fixture) {
    let _holder = fixture.node.serve(testbed::iam::Agent::PORT);
    assert_exits_with(fixture, &[], "stop what holds it, such as kube2iam, or change --app-port");
}

fn a_second_agent_leaves_the_first_ones_rules_alone(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_exits_with(fixture, &["--app-port=8182"], "another nodegate IAM agent is running on this node");
    assert_eq!(fixture.role_of(&pod), role("app"));
    assert!(!fixture.log().contains("Repaired"), "{}", fixture.log());
}

fn a_default_role_without_a_base_names_the_fix(fixture: &mut Fixture) {
    assert_exits_with(fixture, &["--base-role-arn=", "--default-role=short"], "add --base-role-arn");
}

fn a_region_that_cannot_be_discovered_names_the_fix(fixture: &mut Fixture) {
    fixture.aws.set_metadata(&fixture.node, "down");
    assert_exits_with(fixture, &[], "or set AWS_REGION");
}

fn a_base_that_cannot_be_discovered_names_the_fix(fixture: &mut Fixture) {
    fixture.aws.set_metadata(&fixture.node, "down");
    fixture.agent.env("AWS_REGION", "eu-west-2").unset("base-role-arn");
    assert_exits_with(fixture, &["--auto-discover-base-arn"], "or set --base-role-arn");
}

fn a_missing_identity_names_the_fix(fixture: &mut Fixture) {
    fixture.agent.env("KUBERNETES_SERVICE_HOST", "");
    assert_exits_with(fixture, &[], "both --api-server and --api-token");
}

/// The shared cluster must keep its only server, so this test starts a cluster of its own.
fn pods_are_served_after_the_api_server_in_use_is_lost(_: &mut Fixture) {
    let mut fixture = Fixture::new(Box::leak(Box::new(Shared::new(2))));
    let servers = fixture.cluster.servers();
    fixture.agent.set("api-server", format!("{},{}", servers[0].url(), servers[1].url())).start();
    let is_in_use = |url| fixture.metric(&format!("nodegate_api_server_info{{server=\"{url}\"}}")) == 1.0;
    let lost = servers.iter().position(|server| is_in_use(server.url())).expect("a server is in use");
    servers[lost].kill();
    fixture.api = servers[1 - lost].api();
    assert_eq!(fixture.role_of(&fixture.pod("late")), role("late"));
    assert_eq!(fixture.metric("nodegate_api_failovers_total"), 1.0);
}
