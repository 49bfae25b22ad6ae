//! The fixture that each test gets, and the helpers that most of them use.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use testbed::iam::{self, Agent, Aws, BASE_ARN, CREDENTIALS, metadata_address, running_at};
use testbed::{Api, Cluster, Failure, Family, Host, Node, Object, Pod, Response, eventually};

pub const BINARY: &str = env!("CARGO_BIN_EXE_nodegate");
pub const TOKEN: &str = "X-aws-ec2-metadata-token";
pub const TOKEN_TTL: &str = "X-aws-ec2-metadata-token-ttl-seconds";
/// The flag that sets how long a request waits for its pod to become known.
pub const WAIT: &str = "backoff-max-elapsed-time";

/// The cluster and the AWS stand-ins, which tests share. It has the ServiceAccounts `stock` and `extended`.
pub struct Shared {
    cluster: Cluster,
    aws: Aws,
}

impl Shared {
    pub fn new(api_servers: usize) -> Self {
        let cluster = Cluster::start(api_servers);
        iam::grant(cluster.api(), "stock", &[]);
        let extras = [
            json!({"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create"]}),
            json!({"apiGroups": [""], "resources": ["serviceaccounts"], "verbs": ["list", "watch"]}),
            json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "patch"]}),
            json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cilium-config"], "verbs": ["list", "watch"]}),
        ];
        iam::grant(cluster.api(), "extended", &extras);
        Self { aws: Aws::start(&cluster), cluster }
    }
}

/// One test's node, a namespace of the same name, and an agent with kube2iam's stock permissions that is not started.
pub struct Fixture {
    pub cluster: &'static Cluster,
    pub api: &'static Api,
    pub aws: &'static Aws,
    pub node: Node,
    pub agent: Agent,
}

impl Fixture {
    pub fn new(Shared { cluster, aws }: &'static Shared) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let node = cluster.add_node(&format!("node-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        iam::add_namespace(cluster.api(), node.name());
        let mut agent = Agent::new(cluster, aws, &node, Path::new(BINARY), "stock");
        // The wait is long enough for a busy machine. Tests that expect a refusal shorten it.
        agent.set(WAIT, "12s").set("rate-limit", 0);
        Self { cluster, api: cluster.api(), aws, node, agent }
    }

    /// Lets the agent create Events, remove taints, and read ServiceAccounts and Cilium's ConfigMap.
    pub fn extend_permissions(&mut self) {
        self.agent.service_account().write("token", &self.api.token("kube-system", "extended"));
    }

    pub fn object(&self, name: &str, role: Option<&str>) -> Value {
        iam::pod_object(self.node.name(), name, self.node.name(), role)
    }

    /// A running pod, with `extra` merged into its object.
    pub fn pod_with(&self, name: &str, role: Option<&str>, extra: Value) -> Pod {
        let pod = self.node.add_pod(name);
        self.api.create(self.object(name, role).with(running_at(&pod)).with(extra));
        pod
    }

    /// A running pod that is named after its role.
    pub fn pod(&self, role: &str) -> Pod {
        self.pod_with(role, Some(role), json!({}))
    }

    /// Creates a ServiceAccount, or changes the role that it names.
    pub fn put_account(&self, name: &str, role: Option<&str>) {
        let account =
            json!({"apiVersion": "v1", "kind": "ServiceAccount"}).named(name).in_namespace(self.node.name());
        let role = role.map(|role| format!("{BASE_ARN}{role}"));
        self.api.apply(
            account
                .with(annotations(json!({})))
                .with(annotations(json!({"eks.amazonaws.com/role-arn": role}))),
        );
    }

    /// A running pod of the ServiceAccount `account`.
    pub fn pod_of(&self, account: &str, name: &str, role: Option<&str>) -> Pod {
        self.pod_with(name, role, json!({"spec": {"serviceAccountName": account}}))
    }

    /// The Pod object of this name, as stored.
    pub fn stored(&self, pod: &str) -> Value {
        self.api.get(&format!("/api/v1/namespaces/{}/pods/{pod}", self.node.name()))
    }

    /// A running pod on the node's bridge that is named after its role.
    pub fn bridged_pod(&self, role: &str) -> Pod {
        let pod = self.node.add_bridged_pod(role);
        self.publish(&pod);
        pod
    }

    /// Creates the Pod object for an existing sandbox, with a role of the same name.
    pub fn publish(&self, pod: &Host) {
        self.api.create(self.object(pod.name(), Some(pod.name())).with(running_at(pod)));
    }

    /// Sends an API request to the path of this test's namespace, followed by `below`. It must succeed.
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

    /// Fetches credentials as `pod`, and asks STS which role they belong to. The error is the agent's HTTP status.
    pub fn role_of(&self, pod: &Host) -> Result<String, u16> {
        let body = |answer: Response| if answer.status == 200 { Ok(answer) } else { Err(answer.status) };
        let name = body(get(pod, CREDENTIALS))?.body;
        Ok(self.owner_of(&body(get(pod, &format!("{CREDENTIALS}{name}")))?.json()))
    }

    /// The name of the role that STS says these credentials belong to.
    pub fn owner_of(&self, credentials: &Value) -> String {
        let owner = self.aws.owner(credentials["AccessKeyId"].as_str().expect("credentials have a key"));
        owner.trim_start_matches(BASE_ARN).to_owned()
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

    /// The sum of the series that start with `series`. A metric that is named without labels must exist.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.agent.get("/metrics").expect("the agent answers");
        let found = page.series(series);
        assert!(series.contains('{') || !found.is_empty(), "there is no metric {series}");
        found.iter().map(|(_, value)| value).sum()
    }

    /// Waits until the agent is not ready for a reason that contains `text`, and returns all its reasons.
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

    /// Waits until the agent's state file contains `text`.
    #[track_caller]
    pub fn wait_until_saved(&self, text: &str) {
        let read = || std::fs::read_to_string(self.agent.state_dir().join("pods.json")).unwrap_or_default();
        eventually(&format!("{text} is saved"), || read().find(text).ok_or_else(read));
    }

    /// Sets the namespace's allowed roles.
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

/// The result of [`Fixture::role_of`] for a pod that gets this role.
pub fn role(name: &str) -> Result<String, u16> {
    Ok(name.to_owned())
}

/// Sends a request to the test bed's metadata address.
#[track_caller]
pub fn send(caller: &Host, request: &str, headers: &[(&str, &str)]) -> Response {
    caller.http(metadata_address(Family::V4), request, headers, "").expect("the metadata address answers")
}

#[track_caller]
pub fn get(caller: &Host, path: &str) -> Response {
    send(caller, &format!("GET {path}"), &[])
}

/// The role that is listed at the metadata address: the pod's own by the agent, or `node` by the metadata service.
/// `None` means an explicit refusal, by TCP, ICMP or HTTP. A timeout proves no refusal, and so fails the test.
#[track_caller]
pub fn listed_role(caller: &Host, family: Family) -> Option<String> {
    match caller.http_get(metadata_address(family), CREDENTIALS) {
        Err(Failure::TimedOut) => {
            panic!("{} got neither an answer nor a refusal over {family}", caller.name())
        }
        result => result.ok().filter(|answer| answer.status == 200).map(|answer| answer.body),
    }
}

/// Asserts that this role is listed over both IP families.
#[track_caller]
pub fn assert_lists(caller: &Host, role: &str) {
    assert_eq!(
        [listed_role(caller, Family::V4).as_deref(), listed_role(caller, Family::V6).as_deref()],
        [Some(role); 2]
    );
}

/// Asserts that the pod is refused over both IP families, and that the metadata service sees neither request.
#[track_caller]
pub fn assert_blocked(aws: &Aws, pod: &Host) {
    let before = aws.metadata_requests(pod);
    assert_eq!([listed_role(pod, Family::V4), listed_role(pod, Family::V6)], [None, None]);
    assert_eq!(aws.metadata_requests(pod), before);
}

/// A Pod's status with a container that started this many seconds ago.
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

/// A patch that sets these annotations.
pub fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
