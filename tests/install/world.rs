//! A cluster with kubeadm's kube-proxy on a few nodes, and ways to look at it.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use testbed::{Cluster, NodeObject, Object, eventually_eq, sealed};

use crate::kubelets::{Kubelets, Machine, text};

pub const KUBE_PROXY: &str = "registry.k8s.io/kube-proxy:v1.34.3";
pub const V1: &str = "registry.invalid/nodegate:1";
pub const V2: &str = "registry.invalid/nodegate:2";
pub const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
/// No traffic can pass through a stand-in kubelet's pods.
const QUICK: [&str; 3] = ["--yes", "--canary-wait=1ms", "--no-check"];

pub struct World<'a> {
    pub cluster: &'a Cluster,
    kubelets: &'a Kubelets,
}

/// How a command ended. Its text is on one line, however it was wrapped.
#[derive(Debug)]
pub struct Ending {
    pub code: Option<i32>,
    pub text: String,
    pub raw: String,
}

impl Ending {
    #[track_caller]
    pub fn expect(&self, code: i32, phrases: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.raw);
        for phrase in phrases {
            assert!(self.text.contains(phrase), "no {phrase:?} in:\n{}", self.raw);
        }
    }
}

/// Runs `test` in a cluster of `node_count` nodes, named from `n1` on.
pub fn with_world(node_count: usize, test: impl FnOnce(&World<'_>) + Send) {
    sealed(|| {
        let (cluster, kubelets) = (Cluster::start(1), Kubelets::default());
        let _controllers = cluster.start_controllers(&["daemonset", "garbagecollector", "serviceaccount"]);
        std::thread::scope(|scope| {
            scope.spawn(|| kubelets.run(cluster.api()));
            let world = World { cluster: &cluster, kubelets: &kubelets };
            let settings = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nproxy: {}\n";
            let map =
                json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"ClusterConfiguration": settings}});
            cluster.api().create(map.named("kubeadm-config").in_namespace("kube-system"));
            (1..=node_count).for_each(|number| world.add_node(&format!("n{number}")));
            world.await_daemons(&vec![KUBE_PROXY; node_count]);
            world.take_histories();
            test(&world);
        });
    });
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        self.kubelets.is_stopping.store(true, Ordering::Relaxed);
    }
}

impl World<'_> {
    pub fn add_node(&self, name: &str) {
        self.machine(name, |_| {});
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        self.cluster.api().create(NodeObject::new(name).with(status));
        self.patch(&format!("/api/v1/nodes/{name}"), json!({"spec": {"taints": null}}));
    }

    pub fn machine(&self, name: &str, change: impl FnOnce(&mut Machine)) {
        change(self.kubelets.nodes.lock().expect("no earlier panic").entry(name.to_owned()).or_default());
    }

    /// What each node has run since the last call.
    pub fn take_histories(&self) -> Vec<Vec<String>> {
        let mut nodes = self.kubelets.nodes.lock().expect("no earlier panic");
        nodes.values_mut().map(|machine| std::mem::take(&mut machine.history)).collect()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) {
        let reply = self.cluster.api().request("PATCH", path, Some(&patch)).expect("the server answers");
        assert_eq!(reply.status, 200, "{}", reply.body);
    }

    pub fn get(&self, path: &str) -> Value {
        self.cluster.api().get(path)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nodegate"));
        command
            .args(arguments)
            .env("KUBECONFIG", self.cluster.admin_kubeconfig())
            .env("HOME", "/nonexistent");
        command
    }

    pub fn finish(&self, command: &mut Command, input: &str) -> Ending {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = self.cluster.gateway().run(|| {
            let mut child = command.spawn().expect("start nodegate");
            drop(child.stdin.take().expect("it is piped").write_all(input.as_bytes()));
            child.wait_with_output().expect("wait for nodegate")
        });
        let raw = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Ending { code: output.status.code(), text: Vec::from_iter(raw.split_whitespace()).join(" "), raw }
    }

    pub fn install_command(&self, image: &str, more: &[&str]) -> Command {
        self.command(&[&["install", "--image", image], &QUICK[..], more].concat())
    }

    pub fn uninstall_command(&self, more: &[&str]) -> Command {
        self.command(&[&["uninstall"], &QUICK[..], more].concat())
    }

    pub fn install(&self, image: &str, more: &[&str]) -> Ending {
        self.finish(&mut self.install_command(image, more), "")
    }

    pub fn uninstall(&self, more: &[&str]) -> Ending {
        self.finish(&mut self.uninstall_command(more), "")
    }

    /// Runs a command that changes nodes. `words` are separated by spaces.
    pub fn change(&self, words: &str) -> Ending {
        let (command, rest) = words.split_once(' ').unwrap_or((words, ""));
        self.finish(self.command(&[command]).args(QUICK).args(rest.split_whitespace()), "")
    }

    /// Runs nodegate, kubectl or helm. `line` is separated by spaces.
    pub fn run(&self, line: &str) -> Ending {
        self.run_with_input(line, "")
    }

    pub fn run_with_input(&self, line: &str, input: &str) -> Ending {
        let words = Vec::from_iter(line.split_whitespace());
        let mut command = if words[0] == "nodegate" { self.command(&[]) } else { Command::new(words[0]) };
        self.finish(command.args(&words[1..]).env("KUBECONFIG", self.cluster.admin_kubeconfig()), input)
    }

    /// nodegate's DaemonSet for the proxy.
    pub fn proxy(&self) -> Value {
        self.get(&format!("{DAEMON_SETS}/nodegate-proxy"))
    }

    /// The configuration file that a new pod of the proxy gets.
    pub fn config(&self) -> String {
        self.config_of(&self.proxy()["spec"]["template"])
    }

    /// The configuration file that a pod or a template of the proxy mounts.
    pub fn config_of(&self, pod: &Value) -> String {
        let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
        let name = volumes.find_map(|it| it["configMap"]["name"].as_str()).expect("it mounts a ConfigMap");
        text(&self.get(&format!("{CONFIG_MAPS}/{name}"))["data"]["config.conf"]).to_owned()
    }

    /// The ConfigMaps of the proxy's revisions.
    pub fn config_maps(&self) -> Vec<Value> {
        self.items(&format!(
            "{CONFIG_MAPS}?labelSelector=app.kubernetes.io/component=proxy,!nodegate/leftovers"
        ))
    }

    /// Whether `doctor` has a finding of this id.
    pub fn finds(&self, id: &str) -> bool {
        let report: Value =
            self.run("nodegate doctor -o json --max-probes=0").raw.parse().expect("it prints JSON");
        report["findings"].as_array().into_iter().flatten().any(|it| it["id"] == id)
    }

    pub fn set_reachable(&self, node: &str, is_reachable: bool) {
        let ready = json!({"type": "Ready", "status": if is_reachable { "True" } else { "Unknown" }});
        self.patch(&format!("/api/v1/nodes/{node}/status"), json!({"status": {"conditions": [ready]}}));
    }

    /// For each node, the images of its ready daemon pods, joined by `+`. Any other daemon pod shows as `?`.
    pub fn daemons(&self) -> Vec<String> {
        let names = self.items("/api/v1/nodes").into_iter().map(|node| node["metadata"]["name"].to_string());
        let mut by_node: BTreeMap<_, Vec<_>> = names.map(|name| (name, Vec::new())).collect();
        for pod in self.items("/api/v1/pods").iter().filter(|pod| pod["spec"]["restartPolicy"] == "Always") {
            let is_up = pod["status"]["containerStatuses"][0]["ready"] == true
                && pod["metadata"]["deletionTimestamp"].is_null();
            let image = if is_up { text(&pod["spec"]["containers"][0]["image"]) } else { "?" };
            by_node.entry(pod["spec"]["nodeName"].to_string()).or_default().push(image.to_owned());
        }
        by_node.values_mut().for_each(|images| images.sort());
        by_node.values().map(|images| images.join("+")).collect()
    }

    #[track_caller]
    pub fn await_daemons(&self, images: &[&str]) {
        eventually_eq("the nodes run their daemons", images, || self.daemons());
    }

    /// Everything that either command may touch, without what the server keeps about it.
    pub fn snapshot(&self) -> BTreeMap<String, Value> {
        let (rbac, admission) =
            ("/apis/rbac.authorization.k8s.io/v1", "/apis/admissionregistration.k8s.io/v1");
        let collections = [
            "/api/v1/nodes".to_owned(),
            "/apis/apps/v1/daemonsets".to_owned(),
            CONFIG_MAPS.to_owned(),
            "/api/v1/namespaces/kube-system/serviceaccounts".to_owned(),
            format!("{rbac}/clusterroles"),
            format!("{rbac}/clusterrolebindings"),
            format!("{admission}/validatingadmissionpolicies"),
            format!("{admission}/validatingadmissionpolicybindings"),
        ];
        let entries =
            collections.iter().flat_map(|path| self.items(path).into_iter().map(move |it| (path, it)));
        let authored = |(path, mut object): (&String, Value)| {
            let metadata = object["metadata"].take();
            let mut annotations = metadata["annotations"].as_object().cloned().unwrap_or_default();
            annotations.remove("deprecated.daemonset.template.generation");
            (object["metadata"], object["status"]) = (json!([metadata["labels"], annotations]), Value::Null);
            (format!("{path}/{}", text(&metadata["name"])), object)
        };
        entries.map(authored).collect()
    }

    /// The paths of the objects that differ from `earlier`.
    pub fn changes_since(&self, earlier: &BTreeMap<String, Value>) -> Vec<String> {
        let now = self.snapshot();
        let paths = now.keys().chain(earlier.keys().filter(|path| !now.contains_key(*path)));
        paths.filter(|path| now.get(*path) != earlier.get(*path)).cloned().collect()
    }

    #[track_caller]
    pub fn assert_unchanged(&self, earlier: &BTreeMap<String, Value>) {
        assert_eq!(self.changes_since(earlier), [""; 0]);
    }

    pub fn items(&self, path: &str) -> Vec<Value> {
        self.get(path)["items"].as_array().cloned().unwrap_or_default()
    }
}
