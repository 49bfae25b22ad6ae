//! A cluster to audit, and what doctor says of it.

use std::cell::RefCell;
use std::ops::Deref;
use std::process::{Command, Output};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};
use testbed::{Cluster, Host, Object};

use crate::NODEGATE;

pub const SYSTEM: &str = "kube-system";
pub const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets";

/// For tests that only add nodes of their own, and so can run at the same time.
pub static NODES_CLUSTER: LazyLock<Cluster> = LazyLock::new(|| Cluster::start(1));

/// A cluster as kubeadm leaves it, with helpers to change it and to audit it.
pub struct TestCluster {
    cluster: Cluster,
    /// kubeadm's DaemonSet, before any test changed it.
    kube_proxy: Value,
    /// What to delete before the next test.
    created: RefCell<Vec<Value>>,
}

impl Deref for TestCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl TestCluster {
    /// A new cluster, for a test whose changes cannot be undone.
    pub fn start(api_servers: usize) -> Self {
        let cluster = Cluster::start_with(api_servers, testbed::ApiServer::audit);
        let kube_proxy = cluster.api().get(&format!("{DAEMON_SETS}/kube-proxy"));
        Self { cluster, kube_proxy, created: RefCell::default() }
    }

    /// The cluster that tests take turns with. What the previous test `put` is gone, and kube-proxy is restored.
    pub fn shared() -> MutexGuard<'static, Self> {
        static SHARED: LazyLock<Mutex<TestCluster>> = LazyLock::new(|| TestCluster::start(1).into());
        let cluster = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        cluster.created.take().iter().for_each(|object| cluster.api().delete(object));
        cluster.api().apply(cluster.kube_proxy.clone());
        cluster
    }

    /// Creates or replaces an object, until the end of the test.
    pub fn put(&self, object: impl Object) -> Value {
        let stored = self.cluster.api().apply(object.json().clone());
        let mut created = self.created.borrow_mut();
        if !created.iter().any(|it| it["metadata"]["uid"] == stored["metadata"]["uid"]) {
            created.push(stored.clone());
        }
        stored
    }

    /// Makes kubeadm's DaemonSet what it was, but for a merge patch of its container and one of its pod's spec.
    pub fn change_kube_proxy(&self, container: Value, pod_spec: Value) {
        let container = self.kube_proxy["spec"]["template"]["spec"]["containers"][0].clone().with(container);
        let pod_spec = pod_spec.with(json!({"containers": [container]}));
        self.cluster
            .api()
            .apply(self.kube_proxy.clone().with(json!({"spec": {"template": {"spec": pod_spec}}})));
    }

    /// Runs a program as the administrator, on a machine beside the cluster.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Output {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env("KUBECONFIG", self.cluster.admin_kubeconfig())
            .env("HOME", std::env::temp_dir());
        self.cluster.gateway().run(|| command.output().unwrap())
    }

    #[track_caller]
    pub fn shell(&self, script: &str) {
        // kubectl refuses to restart a workload twice in one second.
        if script.contains("rollout restart") {
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        let output = self.run("bash", &["-eo", "pipefail", "-c", script]);
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    }

    #[track_caller]
    pub fn audit(&self, flags: &[&str]) -> Audit {
        Audit::of(&self.run(NODEGATE, &[&["doctor", "-o", "json"], flags].concat()))
    }

    /// The finding must hold these texts, and be gone after its fix has been pasted into a shell.
    #[track_caller]
    pub fn find_and_fix(&self, id: &str, severity: &str, texts: &[&str]) -> Audit {
        self.shell(self.audit(&[]).fix(id, severity, texts));
        let after = self.audit(&[]);
        after.is_quiet(id);
        after
    }
}

pub struct Audit(pub Value);

impl Audit {
    /// Also checks the shape of each finding, and the exit status.
    #[track_caller]
    pub fn of(output: &Output) -> Self {
        let report = serde_json::from_slice(&output.stdout);
        let audit = Self(report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr))));
        for (finding, key) in
            audit.findings().iter().flat_map(|it| ["object", "message", "fix"].map(|key| (it, key)))
        {
            assert!(finding[key].as_str().unwrap().len() > 5, "{finding}");
        }
        let has_problems = audit.findings().iter().any(|finding| finding["severity"] != "note");
        assert_eq!(output.status.code(), Some(has_problems.into()));
        audit
    }

    /// Runs `doctor --local` on `host`, through the `wrapper` command if there is one.
    pub fn local(host: &Host, wrapper: &[&str]) -> Self {
        let mut command = Command::new("env");
        command.args(wrapper).args([NODEGATE, "doctor", "--local", "-o", "json"]);
        Self::of(&host.run(|| command.output().unwrap()))
    }

    pub fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().unwrap()
    }

    pub fn ids(&self) -> Vec<&str> {
        self.findings().iter().map(|finding| finding["id"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn has(&self, id: &str, severity: &str, texts: &[&str]) -> &Value {
        let is_it = |it: &&Value| {
            let words = format!("{} {}", it["object"].as_str().unwrap(), it["message"].as_str().unwrap());
            it["id"] == id && it["severity"] == severity && texts.iter().all(|text| words.contains(text))
        };
        let Some(finding) = self.findings().iter().find(is_it) else {
            panic!("no {severity} {id} with {texts:?} in {:#}", self.0)
        };
        finding
    }

    /// The fix of such a finding.
    #[track_caller]
    pub fn fix(&self, id: &str, severity: &str, texts: &[&str]) -> &str {
        self.has(id, severity, texts)["fix"].as_str().unwrap()
    }

    /// The check was made, and found nothing.
    #[track_caller]
    pub fn is_quiet(&self, id: &str) -> &Self {
        assert!(!self.ids().contains(&id) && self.not_checked(id).is_empty(), "{id} in {:#}", self.0);
        self
    }

    #[track_caller]
    pub fn is_clean(&self) {
        assert_eq!(self.0, json!({"findings": [], "notChecked": []}), "{:#}", self.0);
    }

    #[track_caller]
    pub fn skips(&self, id: &str, reason: &str) -> &Self {
        assert!(
            self.not_checked(id).iter().any(|it| it.contains(reason)),
            "{id} is not skipped for {reason}: {:#}",
            self.0
        );
        self
    }

    fn not_checked(&self, id: &str) -> Vec<&str> {
        let not_checked = self.0["notChecked"].as_array().unwrap().iter().filter(|entry| entry["id"] == id);
        not_checked.map(|entry| entry["reason"].as_str().unwrap()).collect()
    }
}

pub fn object(kind: &str, name: &str) -> Value {
    let version = match kind {
        "DaemonSet" | "Deployment" => "apps/v1",
        _ if kind.contains("Role") => "rbac.authorization.k8s.io/v1",
        _ => "v1",
    };
    let object = json!({"apiVersion": version, "kind": kind}).named(name);
    if kind.starts_with("Cluster") || kind == "Namespace" { object } else { object.in_namespace(SYSTEM) }
}

/// A DaemonSet or Deployment with a ServiceAccount of its own name, whose image is named after its first word.
pub fn workload(kind: &str, name: &str, command: &[&str], pod_spec: Value) -> Value {
    let container = json!({"name": "main", "image": format!("example/{}", command[0]), "command": command});
    let spec = json!({"serviceAccountName": name, "containers": [container]}).with(pod_spec);
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    object(kind, name).with(json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}))
}

pub fn daemon_set(name: &str, command: &[&str]) -> Value {
    workload(
        "DaemonSet",
        name,
        command,
        json!({"hostNetwork": true, "tolerations": [{"operator": "Exists"}]}),
    )
}

pub fn pod_spec(patch: Value) -> Value {
    json!({"spec": {"template": {"spec": patch}}})
}

pub fn binding(kind: &str, name: &str, role: &str, account: &str) -> Value {
    object(kind, name).with(json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM, "name": account}],
    }))
}

/// A pod of a DaemonSet, as the controller makes it from the current template.
pub fn pod_of(daemon_set: &Value) -> Value {
    let metadata = &daemon_set["metadata"];
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": metadata["name"], "uid": metadata["uid"]});
    let labels = json!({
        "controller-revision-hash": "1",
        "pod-template-generation": metadata["annotations"]["deprecated.daemonset.template.generation"],
    });
    let pod =
        object("Pod", &format!("{}-pod", daemon_set.name())).with(daemon_set["spec"]["template"].clone());
    pod.with(json!({"metadata": {"labels": labels, "ownerReferences": [owner]}}))
}

/// `pod` after a webhook has given it the address of a load balancer.
pub fn with_injected_server(mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["env"] =
        json!([{"name": "KUBERNETES_SERVICE_HOST", "value": "api.example"}]);
    pod
}
