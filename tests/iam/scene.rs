//! What each test starts from, and the steps that most of them take.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use testbed::iam::{self, Agent, Aws, BASE_ARN, CREDENTIALS, metadata_address, running_at};
use testbed::{Api, Cluster, Family, Host, Node, Object, Pod, Response, eventually};

pub const BINARY: &str = env!("CARGO_BIN_EXE_nodegate");
pub const TOKEN: &str = "X-aws-ec2-metadata-token";
pub const TOKEN_TTL: &str = "X-aws-ec2-metadata-token-ttl-seconds";
pub const WAIT: &str = "backoff-max-elapsed-time";

pub struct World {
    cluster: Cluster,
    aws: Aws,
}

impl World {
    pub fn new(api_servers: usize) -> Self {
        let cluster = Cluster::start(api_servers);
        iam::grant(cluster.api(), "stock", &[]);
        let extras = [
            json!({"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create"]}),
            json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "patch"]}),
            json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cilium-config"], "verbs": ["list", "watch"]}),
        ];
        iam::grant(cluster.api(), "extended", &extras);
        Self { aws: Aws::start(&cluster), cluster }
    }
}

/// A node, with a namespace of the same name and a daemon that has kube2iam's stock rights and is not started.
pub struct Scene {
    pub cluster: &'static Cluster,
    pub api: &'static Api,
    pub aws: &'static Aws,
    pub node: Node,
    pub agent: Agent,
}

impl Scene {
    pub fn new(World { cluster, aws }: &'static World) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let node = cluster.add_node(&format!("node-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        iam::add_namespace(cluster.api(), node.name());
        let mut agent = Agent::new(cluster, aws, &node, Path::new(BINARY), "stock");
        // Long enough for a busy machine. Tests that expect a refusal shorten it.
        agent.set(WAIT, "12s").set("rate-limit", 0);
        Self { cluster, api: cluster.api(), aws, node, agent }
    }

    /// Lets the daemon write Events and lift taints.
    pub fn extend_rights(&mut self) {
        self.agent.service_account().write("token", &self.api.token("kube-system", "extended"));
    }

    pub fn object(&self, name: &str, role: Option<&str>) -> Value {
        iam::pod_object(self.node.name(), name, self.node.name(), role)
    }

    /// A running pod, with the change `extra` to its object.
    pub fn pod_with(&self, name: &str, role: Option<&str>, extra: Value) -> Pod {
        let pod = self.node.add_pod(name);
        self.api.create(self.object(name, role).with(running_at(&pod)).with(extra));
        pod
    }

    /// A running pod that is named after its role.
    pub fn pod(&self, role: &str) -> Pod {
        self.pod_with(role, Some(role), json!({}))
    }

    /// Likewise, on the node's bridge.
    pub fn bridged_pod(&self, role: &str) -> Pod {
        let pod = self.node.add_bridged_pod(role);
        self.publish(&pod);
        pod
    }

    /// Creates the object of a sandbox, with a role of its name.
    pub fn publish(&self, pod: &Host) {
        self.api.create(self.object(pod.name(), Some(pod.name())).with(running_at(pod)));
    }

    /// Makes a request about this scene's namespace, or with `below` about something in it.
    #[track_caller]
    pub fn change(&self, method: &str, below: &str, body: Value) {
        let path = format!("/api/v1/namespaces/{}{below}", self.node.name());
        let answer = self.api.request(method, &path, Some(&body)).expect("the API server answers");
        assert!(answer.status < 300, "{answer:?}");
    }

    pub fn set_status(&self, pod: &str, change: Value) {
        self.change("PATCH", &format!("/pods/{pod}/status"), change);
    }

    pub fn remove_pod(&self, pod: &str) {
        self.change("DELETE", &format!("/pods/{pod}"), json!({"gracePeriodSeconds": 0}));
    }

    /// The role that the credentials which `pod` gets really belong to, or the status that refused them.
    pub fn role_of(&self, pod: &Host) -> Result<String, u16> {
        let body = |answer: Response| if answer.status == 200 { Ok(answer) } else { Err(answer.status) };
        let name = body(get(pod, CREDENTIALS))?.body;
        let credentials = body(get(pod, &format!("{CREDENTIALS}{name}")))?.json();
        let owner = self.aws.owner(credentials["AccessKeyId"].as_str().expect("credentials have a key"));
        Ok(owner.trim_start_matches(BASE_ARN).to_owned())
    }

    /// Waits for an Event with this reason about a pod, and returns its note.
    #[track_caller]
    pub fn event(&self, pod: &str, reason: &str) -> String {
        let path = format!("/apis/events.k8s.io/v1/namespaces/{}/events", self.node.name());
        eventually(&format!("{pod} has an Event {reason}"), || {
            let events = self.api.get(&path);
            let mut items = events["items"].as_array().into_iter().flatten();
            let found = items.find(|it| it["regarding"]["name"] == pod && it["reason"] == reason);
            found.and_then(|event| event["note"].as_str()).map(str::to_owned).ok_or(events.clone())
        })
    }

    /// The sum of the series that begin so.
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.agent.get("/metrics").expect("the daemon answers");
        page.series(series).iter().map(|(_, value)| value).sum()
    }

    /// Waits until the daemon is not ready for a reason that holds `text`, and returns all its reasons.
    #[track_caller]
    pub fn unready_with(&self, text: &str) -> String {
        eventually(&format!("/readyz says {text:?}"), || match self.agent.get("/readyz") {
            Ok(answer) if answer.status == 503 && answer.body.contains(text) => Ok(answer.body),
            other => Err(other),
        })
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        eventually("it is ready", || match self.agent.get("/readyz") {
            Ok(answer) if answer.status == 200 => Ok(()),
            other => Err(other),
        });
    }

    /// Waits until the daemon's file of pods holds `text`.
    #[track_caller]
    pub fn wait_until_saved(&self, text: &str) {
        let read = || std::fs::read_to_string(self.agent.state_dir().join("pods.json")).unwrap_or_default();
        eventually(&format!("{text} is saved"), || read().find(text).ok_or_else(read));
    }

    pub fn allow(&self, patterns: &str) {
        self.change("PATCH", "", annotations(json!({"iam.amazonaws.com/allowed-roles": patterns})));
    }

    pub fn nft(&self, script: &str) -> String {
        self.node.exec("nft", &[script])
    }

    pub fn log(&mut self) -> String {
        self.agent.daemon().log()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.agent.daemon().wait_for_log(text);
    }
}

pub fn role(name: &str) -> Result<String, u16> {
    Ok(name.to_owned())
}

/// Makes a request of the metadata address.
#[track_caller]
pub fn ask(caller: &Host, request: &str, headers: &[(&str, &str)]) -> Response {
    caller.http(metadata_address(Family::V4), request, headers, "").expect("the metadata address answers")
}

#[track_caller]
pub fn get(caller: &Host, path: &str) -> Response {
    ask(caller, &format!("GET {path}"), &[])
}

/// The role that is listed at the metadata address, by whoever answers there.
pub fn listed(caller: &Host, family: Family) -> Option<String> {
    let answer = caller.http_get(metadata_address(family), CREDENTIALS).ok();
    answer.filter(|answer| answer.status == 200).map(|answer| answer.body)
}

#[track_caller]
pub fn assert_lists(pod: &Host, expected: Option<&str>) {
    assert_eq!(Family::BOTH.map(|family| listed(pod, family)), [(); 2].map(|()| expected.map(str::to_owned)));
}

/// The change to a Pod by which the kubelet says that its container started this many seconds ago.
pub fn started(seconds_ago: i64) -> Value {
    let time = jiff::Timestamp::now() - jiff::SignedDuration::from_secs(seconds_ago);
    let state = json!({"running": {"startedAt": format!("{time:.0}")}});
    json!({"status": {"containerStatuses": [{"name": "main", "image": "none", "imageID": "", "state": state}]}})
}

/// Runs a command line whose words hold no spaces.
#[track_caller]
pub fn run(host: &Host, line: &str) -> String {
    let words: Vec<_> = line.split_whitespace().collect();
    host.exec(words[0], &words[1..])
}

pub fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

#[track_caller]
pub fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
