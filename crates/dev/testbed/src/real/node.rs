//! A node with a real kubelet, containerd and the bridge CNI plugin.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::images::BUSYBOX;
use super::sandbox::Sandbox;
use crate::{Cluster, Family, Host, Node, eventually, kubeconfig, ranges};

const STATIC_PODS: &str = "/etc/kubernetes/manifests";
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

/// A [`Host`] that runs pods. It has its own `/etc`, `/run`, `/var/lib` and `/var/log`, and reads the rest of
/// the machine's files. [`Host::exec`] enters only its network namespace: `node.exec("nft", &["list ruleset"])`.
#[derive(Debug)]
pub struct RealNode {
    node: Node,
    sandbox: Sandbox,
}

impl RealNode {
    /// The bridge that holds its pods.
    pub const BRIDGE: &str = "cni0";

    /// Few, so that a test can fill a node.
    pub const MAX_PODS: usize = 12;

    /// Starts containerd, imports `images`, and starts the kubelet, which trusts client certificates of `clients_ca`.
    pub(super) fn start(cluster: &Cluster, node: Node, clients_ca: &str, images: &[PathBuf]) -> Self {
        // Otherwise a reply from a pod on the same bridge would not be translated back.
        for path in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
            node.namespace().set_sysctl(path, "1").expect("real nodes need the kernel module br_netfilter");
        }
        let mut node = Self { sandbox: Sandbox::new(&node), node };
        node.start_containerd();
        images.iter().for_each(|archive| node.import(archive));
        node.start_kubelet(cluster, clients_ca);
        node
    }

    /// Where the test sees the node's absolute `path`.
    pub fn path(&self, path: &str) -> PathBuf {
        self.sandbox.path(path)
    }

    /// Writes a file of the node's, and any folders above it.
    #[track_caller]
    pub fn write(&self, path: &str, content: impl ToString) {
        let file = self.path(path);
        fs::create_dir_all(file.parent().expect("a file is in a folder")).expect("create a node's folder");
        fs::write(file, content.to_string()).expect("write a node's file");
    }

    /// A command that runs `program` in all of the node's namespaces.
    pub fn command(&self, program: &str) -> Command {
        self.sandbox.command(program)
    }

    /// Runs a shell script in all of the node's namespaces, and returns its output. It must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        super::output_of(self.command("sh").args(["-ec", script]))
    }

    /// Gives the kubelet a static pod, in place of any from a file of that name.
    pub fn add_static_pod(&self, file_name: &str, manifest: &str) {
        // The kubelet must not see half a file.
        let draft = "/etc/kubernetes/draft";
        self.write(draft, manifest);
        fs::rename(self.path(draft), self.path(STATIC_PODS).join(file_name)).expect("add a static pod");
    }

    pub(super) fn import(&self, archive: &Path) {
        super::output_of(self.command("ctr").args(["--namespace=k8s.io", "images", "import"]).arg(archive));
    }

    pub(super) fn assert_running(&mut self) {
        self.sandbox.assert_running();
    }

    fn start_containerd(&mut self) {
        let subnets =
            Family::BOTH.map(|family| json!([{"subnet": self.node.pod_cidrs()[family].to_string()}]));
        let routes = Family::BOTH.map(|family| json!({"dst": family.everywhere().to_string()}));
        let bridge = json!({
            "type": "bridge", "bridge": Self::BRIDGE, "isGateway": true, "hairpinMode": true,
            "ipam": {"type": "host-local", "ranges": subnets, "routes": routes},
        });
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
        self.write("/etc/containerd/cni/pods.conflist", network);
        self.write("/etc/containerd/base.json", self.base_runtime_spec());
        self.write("/etc/containerd/config.toml", include_str!("containerd.toml").replace("PAUSE", BUSYBOX));
        self.sandbox.start("containerd", &[]);
        eventually("containerd listens", || {
            self.assert_running();
            fs::metadata(self.path(CONTAINERD_SOCKET))
        });
    }

    /// The base OCI spec of every container. It makes `/sys/module` read-only, because a privileged pod could
    /// otherwise resize the machine's conntrack table there.
    fn base_runtime_spec(&self) -> Value {
        let mut spec: Value = serde_json::from_str(&self.shell("ctr oci spec")).expect("ctr prints JSON");
        let modules = json!({
            "destination": "/sys/module", "source": "/sys/module", "type": "bind", "options": ["bind", "ro"],
        });
        spec["mounts"].as_array_mut().expect("containers have mounts").push(modules);
        // As for any pod: the limits are inherited, and a pod's own settings decide on privileges.
        spec["process"]["rlimits"] = json!([]);
        spec["process"]["noNewPrivileges"] = json!(false);
        spec
    }

    fn start_kubelet(&mut self, cluster: &Cluster, clients_ca: &str) {
        let subject = format!("/O=system:nodes/CN=system:node:{}", self.name());
        let identity = cluster.authority().issue(self, &subject, &[]);
        let [ca, pem, kubelet_ca] = ["ca.crt", "kubelet.pem", "kubelet-clients.crt"]
            .map(|name| format!("/etc/kubernetes/pki/{name}"));
        self.write(&ca, cluster.authority().certificate());
        self.write(&pem, identity.certificate + &identity.key);
        self.write(&kubelet_ca, clients_ca);
        let server = json!({"server": cluster.servers()[0].url(), "certificate-authority": ca});
        let user = json!({"client-certificate": pem, "client-key": pem});
        self.write("/etc/kubernetes/kubelet.conf", kubeconfig(server, user));

        let own_score = fs::read_to_string("/proc/self/oom_score_adj").expect("read /proc");
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": kubelet_ca}},
            // If a sysctl is not masked, the kubelet then exits instead of changing the machine's value.
            "protectKernelDefaults": true,
            "cgroupDriver": "cgroupfs",
            // The root of the node's cgroup namespace.
            "cgroupRoot": "/",
            "enforceNodeAllocatable": [],
            "oomScoreAdj": own_score.trim().parse::<i32>().expect("a score is a number"),
            // The kubelet must not evict pods or images because of the machine's memory and disks.
            "evictionHard": {"memory.available": "0%"},
            "failSwapOn": false,
            "maxPods": Self::MAX_PODS,
            "imageGCHighThresholdPercent": 100,
            "localStorageCapacityIsolation": false,
            "clusterDNS": [ranges::SERVICES.nth(10).v4],
            "resolvConf": "",
            "staticPodPath": STATIC_PODS,
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        });
        self.write("/var/lib/kubelet/config.yaml", config);
        fs::create_dir(self.path(STATIC_PODS)).expect("create the folder of static pods");
        let addresses = format!("--node-ip={}", self.ips());
        self.sandbox.start(
            "kubelet",
            &[
                "--config=/var/lib/kubelet/config.yaml",
                "--kubeconfig=/etc/kubernetes/kubelet.conf",
                &addresses,
            ],
        );
    }
}

impl Deref for RealNode {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.node
    }
}
