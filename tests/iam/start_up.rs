//! Identity, the node's name, readiness, health and stopping.

use std::net::Ipv4Addr;
use std::thread;

use serde_json::json;
use testbed::iam::{BASE_ARN, CREDENTIALS, running_at};
use testbed::{Family, Object, eventually, eventually_eq};

use crate::clients::RustSdk;
use crate::gate::{Gate, Mode};
use crate::scene::{Scene, World, annotations, assert_holds, get, listed, role};

tests! {
    the_printed_manifest_runs_everywhere_with_all_the_rights_it_needs,
    stock_rights_serve_and_each_missing_extra_costs_one_warning,
    a_token_or_a_kubeconfig_comes_before_the_service_account,
    the_node_is_found_from_the_daemons_own_pod,
    pods_are_served_after_the_api_server_in_use_is_lost,
    the_start_up_taint_is_lifted_only_once_ready,
    health_follows_the_metadata_service,
    metrics_and_the_debug_page_keep_kube2iams_names,
    a_request_under_way_is_finished_on_sigterm,
    a_start_that_cannot_work_names_the_mend,
}

fn the_printed_manifest_runs_everywhere_with_all_the_rights_it_needs(scene: &mut Scene) {
    let command = "manifests --image=nodegate --component=iam --startup-taint=example.com/no-iam -- \
                   --auto-discover-base-arn";
    let manifest = scene.node.exec(env!("CARGO_BIN_EXE_nodegate"), &command.split(' ').collect::<Vec<_>>());
    let file = testbed::scratch_file(&manifest);
    let [file, kubeconfig] = [&file, scene.cluster.admin_kubeconfig()].map(|path| path.display().to_string());
    scene
        .node
        .exec("kubectl", &["--kubeconfig", &kubeconfig, "--cache-dir=/run/kubectl", "create", "-f", &file]);
    let spec = scene.api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/nodegate-iam")["spec"]["template"]["spec"].take();
    assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
    assert_eq!(spec["priorityClassName"], "system-node-critical");

    let arguments = spec["containers"][0]["args"].as_array().expect("there are arguments");
    for flag in arguments.iter().filter_map(|it| it.as_str()?.strip_prefix("--")) {
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        let value = value.replace("$(NODE_NAME)", scene.node.name());
        scene.agent.set(name, value.replace("$(HOST_IPS)", &scene.node.ips().to_string()));
    }
    let allowed = scene.pod("allowed");
    scene.change("PATCH", "", annotations(json!({"iam.amazonaws.com/allowed-roles": r#"["allowed"]"#})));
    let node = format!("/api/v1/nodes/{}", scene.node.name());
    let taints = json!({"spec": {"taints": [{"key": "example.com/no-iam", "effect": "NoSchedule"}]}});
    assert_eq!(scene.api.request("PATCH", &node, Some(&taints)).expect("it answers").status, 200);
    let own = scene.object("agent", None).in_namespace("kube-system");
    scene.api.create(own.with(json!({"spec": {"hostNetwork": true, "serviceAccountName": "nodegate-iam"}})));
    scene
        .agent
        .service_account()
        .write("token", &scene.api.pod_token("kube-system", "nodegate-iam", "agent"));
    scene.agent.unset("base-role-arn").unset("namespace-restrictions").start();
    scene.wait_for_log("The cluster's API servers are");
    assert_eq!(RustSdk::new(&allowed).role(scene).expect("it gets credentials").0, "allowed");
    let denied = scene.pod("denied");
    assert!(RustSdk::new(&denied).role(scene).is_err());
    assert_eq!(scene.role_of(&denied), Err(401));
    assert_holds(&scene.event("denied", "RoleNotAllowed"), "does not match");
    eventually_eq("the taint is lifted", json!(null), || scene.api.get(&node)["spec"]["taints"].take());
}

fn stock_rights_serve_and_each_missing_extra_costs_one_warning(scene: &mut Scene) {
    let pods = ["one", "two"].map(|name| scene.pod(name));
    scene.agent.set("verbose", true).start();
    for pod in &pods {
        assert_eq!(scene.role_of(pod), role(pod.name()));
        assert_eq!(get(pod, &format!("{CREDENTIALS}other")).status, 403);
    }
    eventually_eq("both Events are refused", 2, || scene.log().matches("An Event was not stored").count());
    scene.wait_for_log("Going on without discovering other API servers");
    let log = scene.log();
    assert_eq!(log.matches("Going on without").count(), 2, "{log}");
    assert!(!log.lines().any(|line| line.starts_with('E')), "{log}");
}

fn a_token_or_a_kubeconfig_comes_before_the_service_account(scene: &mut Scene) {
    let (pod, token) = (scene.pod("app"), scene.api.token("kube-system", "extended"));
    scene.agent.set("api-server", scene.cluster.servers()[0].url()).set("api-token", &token);
    scene.agent.launch().wait_for_log("certificate");
    assert!(!scene.log().contains("Authenticated as"));
    scene.agent.set("insecure", true).set("verbose", true).start();
    scene.wait_for_log("Authenticated as system:serviceaccount:kube-system:extended");
    assert_eq!(scene.role_of(&pod), role("app"));
    assert!(!scene.log().contains(&token));

    scene.agent.set("kubeconfig", scene.cluster.admin_kubeconfig().display()).start();
    scene.wait_for_log("Authenticated as kubernetes-super-admin");
    scene.wait_for_log("because of --insecure");
    assert!(!scene.log().contains("Keeping the last good"));
    scene.agent.unset("kubeconfig").unset("api-token").start();
    scene.wait_for_log("Authenticated as system:serviceaccount:kube-system:stock");
    assert!(!scene.log().contains("because of --insecure"));
}

fn the_node_is_found_from_the_daemons_own_pod(scene: &mut Scene) {
    let (pod, name) = (scene.pod("app"), scene.node.name().to_owned());
    assert_holds(&scene.agent.unset("node").run(&[]).1, "pass --node");

    let spec = json!({"spec": {"hostNetwork": true, "serviceAccountName": "stock"}});
    let own = scene.api.create(scene.object(&name, None).in_namespace("kube-system").with(spec));
    scene.agent.service_account().write("token", &scene.api.pod_token("kube-system", "stock", &name));
    scene.agent.start();
    assert_eq!(scene.role_of(&pod), role("app"));

    // With a token that names no pod, the address does.
    scene.api.apply(own.with(running_at(&scene.node)));
    scene.extend_rights();
    scene.agent.start();
    assert_eq!(scene.role_of(&pod), role("app"));
}

fn the_start_up_taint_is_lifted_only_once_ready(scene: &mut Scene) {
    let taint = |key, effect| json!({"key": key, "effect": effect});
    let (ours, other) = ("example.com/no-iam", taint("example.com/other", "NoSchedule"));
    let taints = json!([taint(ours, "NoSchedule"), other, taint(ours, "NoExecute")]);
    let path = format!("/api/v1/nodes/{}", scene.node.name());
    scene.api.request("PATCH", &path, Some(&json!({"spec": {"taints": taints}}))).expect("it answers");
    let (api, pod) = (scene.api, scene.pod("app"));
    let current = || api.get(&path)["spec"]["taints"].take();

    scene.extend_rights();
    scene
        .agent
        .set("startup-taint", ours)
        .set("host-interface", "cni0")
        .launch()
        .wait_for_log("add that to --host-interface");
    assert_eq!(current(), taints);
    scene.agent.service_account().write("token", &api.token("kube-system", "stock"));
    scene.agent.set("host-interface", "pod+").start().daemon().wait_for_log("list and patch nodes");
    assert_eq!(scene.role_of(&pod), role("app"));
    scene.extend_rights();
    eventually_eq("only that taint is lifted", json!([other]), current);
}

fn health_follows_the_metadata_service(scene: &mut Scene) {
    let gate = Gate::new(scene);
    gate.set(Mode::Closed);
    scene.aws.set_metadata(&scene.node, "down");
    scene.agent.env("AWS_REGION", "eu-west-2").launch();
    let health = eventually("it listens", || scene.agent.get("/healthz"));
    assert!(health.status == 500 && health.body.starts_with("Error getting instance id "), "{health:?}");
    assert_eq!(scene.metric("kube2iam_healthcheck_status"), 0.0);

    scene.aws.set_metadata(&scene.node, "both");
    let healthy =
        format!("{}\n", json!({"hostIP": scene.node.ip(Family::V4), "instanceId": "i-0123456789abcdef0"}));
    eventually_eq("it is healthy", healthy, || scene.agent.get("/healthz").expect("it answers").body);
    assert_eq!(scene.metric("kube2iam_healthcheck_status"), 1.0);
    assert_holds(&scene.agent.get("/readyz").expect("it answers").body, "have not been listed");
    gate.set(Mode::Open);
    eventually_eq("it is ready", 200, || scene.agent.get("/readyz").expect("it answers").status);
}

fn metrics_and_the_debug_page_keep_kube2iams_names(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.change("PATCH", "", annotations(json!({"iam.amazonaws.com/allowed-roles": r#"["a*"]"#})));
    // As in kube2iam, the metrics stay on their own default port.
    scene.agent.set("app-port", 8282).set("debug", true).start();
    assert_eq!([(); 2].map(|()| scene.role_of(&pod)), [role("app"), role("app")]);
    get(&pod, "/latest/meta-data/instance-id");
    let page = |path| scene.node.http_get((Ipv4Addr::LOCALHOST, 8282), path).expect("it answers");
    let (address, namespace) = (pod.ip(Family::V4).to_string(), scene.node.name());
    eventually_eq("namespaces show", json!(["a*"]), || {
        page("/debug/store").json()["rolesByNamespace"][namespace].take()
    });
    let store = page("/debug/store").json();
    assert_eq!([&store["rolesByIP"][&address], &store["namespaceByIP"][&address]], ["app", namespace]);
    assert_eq!(page("/healthz").status, 200);
    assert_eq!(scene.agent.get(CREDENTIALS).expect("it answers").status, 404);

    let metrics = scene.agent.get("/metrics").expect("it answers").body;
    for handler in ["securityCredentials", "role", "health", "debugStore", "reverseProxy"] {
        for bound in ["0.001", "8.192"] {
            let labels = format!(r#"code="200",handler="{handler}Handler",method="GET",le="{bound}""#);
            assert_holds(&metrics, &format!("kube2iam_http_request_duration_seconds_bucket{{{labels}}}"));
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
        assert_holds(&metrics, &format!("\nkube2iam_{series}"));
    }
}

fn a_request_under_way_is_finished_on_sigterm(scene: &mut Scene) {
    let (settled, pod) = (scene.pod("settled"), scene.node.add_pod("app"));
    scene.api.create(scene.object("app", Some("app")));
    scene.agent.start();
    thread::scope(|scope| {
        let request = scope.spawn(|| get(&pod, CREDENTIALS));
        eventually_eq("it waits", 1.0, || scene.metric("kube2iam_iam_k8s_pod_not_in_pod_cache"));
        let pid =
            rustix::process::Pid::from_raw(scene.agent.daemon().pid().cast_signed()).expect("a process");
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).expect("signal the daemon");
        scene.wait_for_log("Finishing the requests");
        assert_eq!(listed(&settled, Family::V4), None);
        scene.set_status("app", running_at(&pod));
        assert_eq!(request.join().expect("it is answered").body, "app");
    });
    assert!(scene.agent.daemon().wait_for_exit().success());
}

fn a_start_that_cannot_work_names_the_mend(scene: &mut Scene) {
    let fails_with = |scene: &Scene, arguments: &[&str], mend| {
        let (status, log) = scene.agent.run(arguments);
        assert_eq!(status.code(), Some(1));
        assert_holds(&log, mend);
    };
    scene.agent.start();
    fails_with(scene, &[], "stop what holds it, such as kube2iam, or change --app-port");
    scene.agent.daemon().kill();
    fails_with(scene, &["--base-role-arn=", "--default-role=short"], "add --base-role-arn");
    scene.aws.set_metadata(&scene.node, "down");
    fails_with(scene, &[], "or set AWS_REGION");
    scene.agent.env("AWS_REGION", "eu-west-2").unset("base-role-arn");
    fails_with(scene, &["--auto-discover-base-arn"], "or set --base-role-arn");
    scene.agent.env("KUBERNETES_SERVICE_HOST", "");
    fails_with(scene, &[], "both --api-server and --api-token");
}

/// The shared cluster must keep its only server, so this has one of its own.
fn pods_are_served_after_the_api_server_in_use_is_lost(_: &mut Scene) {
    let mut scene = Scene::new(Box::leak(Box::new(World::new(2))));
    let servers = scene.cluster.servers();
    scene.agent.set("api-server", format!("{},{}", servers[0].url(), servers[1].url())).start();
    let is_in_use = |url| scene.metric(&format!("nodegate_api_server_info{{server=\"{url}\"}}")) == 1.0;
    let lost = servers.iter().position(|server| is_in_use(server.url())).expect("a server is in use");
    servers[lost].kill();
    scene.api = servers[1 - lost].api();
    assert_eq!(scene.role_of(&scene.pod("late")), role("late"));
    assert_eq!(scene.metric("nodegate_api_failovers_total"), 1.0);
}
