//! Makes a real API server answer 429 to the proxy, through API Priority and Fairness.

use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use testbed::{ApiServer, eventually};

const LEVEL: &str = "throttled";

/// While this exists, the server refuses each request for objects that the proxy's ServiceAccount makes.
pub struct Throttle<'a> {
    server: &'a ApiServer,
    objects: [Value; 2],
    /// A request whose body never ends. Even a priority level without seats runs one request at a time.
    occupant: Child,
}

impl<'a> Throttle<'a> {
    pub fn start(server: &'a ApiServer, token: &str) -> Self {
        let object = |kind, spec| {
            let version = "flowcontrol.apiserver.k8s.io/v1";
            server.api().create(
                json!({"apiVersion": version, "kind": kind, "metadata": {"name": LEVEL}, "spec": spec}),
            )
        };
        let account = json!({"namespace": "kube-system", "name": "kube-proxy"});
        let rule = json!({
            "subjects": [{"kind": "ServiceAccount", "serviceAccount": account}],
            "resourceRules": [
                {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true},
            ],
        });
        let schema = json!({"priorityLevelConfiguration": {"name": LEVEL}, "matchingPrecedence": 100, "rules": [rule]});
        let limits = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
        let objects = [
            object("FlowSchema", schema),
            object("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limits})),
        ];
        // The server writes this condition once it uses the two objects together.
        eventually("the flow schema is in use", || {
            let schema =
                server.api().get(&format!("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas/{LEVEL}"));
            (schema["status"]["conditions"][0]["status"] == "False").then_some(()).ok_or(schema)
        });
        let occupy = || {
            let mut kubectl = Command::new("kubectl");
            kubectl.args(["--kubeconfig=/dev/null", "--insecure-skip-tls-verify", "--server", &server.url()]);
            kubectl.args([
                "--token",
                token,
                "create",
                "--raw=/api/v1/namespaces/default/events",
                "--filename=-",
            ]);
            server.host().namespace().spawn(kubectl.stdin(Stdio::piped())).expect("start kubectl")
        };
        let mut throttle = Self { server, objects, occupant: occupy() };
        let path = "/debug/api_priority_and_fairness/dump_priority_levels";
        eventually("a request occupies the priority level", || {
            let levels = server.api().request("GET", path, None).expect("ask the server").body;
            let level = levels.lines().find(|line| line.starts_with(LEVEL)).unwrap_or_default();
            let executing = level.split(',').nth(5).map(str::trim);
            if executing != Some("1") && throttle.occupant.try_wait().expect("poll kubectl").is_some() {
                throttle.occupant = occupy();
            }
            (executing == Some("1")).then_some(()).ok_or(levels.clone())
        });
        throttle
    }
}

impl Drop for Throttle<'_> {
    fn drop(&mut self) {
        let _ = self.occupant.kill().and_then(|()| self.occupant.wait());
        if !std::thread::panicking() {
            self.objects.iter().for_each(|object| self.server.api().delete(object));
        }
    }
}
