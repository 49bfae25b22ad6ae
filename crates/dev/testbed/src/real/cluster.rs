//! Starting a cluster of real nodes.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::{fs, panic, thread};

use serde_json::json;

use super::mounts::MASKED_SYSCTLS;
use super::{NODEGATE, RealNode, images};
use crate::seal::require_seal;
use crate::{Authority, Cluster, Daemon, Node, eventually, scratch_file};

const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";
const CONNTRACK_SIZES: [&str; 2] =
    ["/proc/sys/net/netfilter/nf_conntrack_max", "/sys/module/nf_conntrack/parameters/hashsize"];

/// A [`Cluster`] with every controller, the scheduler and two [`RealNode`]s. It starts with no proxy.
#[derive(Debug)]
pub struct RealCluster {
    nodes: [RealNode; 2],
    _components: [Daemon; 2],
    cluster: Cluster,
    pub(super) nodegate: PathBuf,
    machine_settings: Vec<String>,
}

impl RealCluster {
    /// Starts the cluster and waits until both nodes accept pods. They hold the images [`NODEGATE`], made of the binary
    /// `nodegate`, [`KUBE2IAM`](super::KUBE2IAM), [`BROKEN`](super::BROKEN) and [`BUSYBOX`](super::BUSYBOX).
    #[track_caller]
    pub fn start(nodegate: impl AsRef<Path>) -> Self {
        require_seal();
        let user_map = fs::read_to_string("/proc/self/uid_map").expect("read /proc");
        assert!(
            user_map.split_whitespace().eq(["0", "0", "4294967295"]),
            "real nodes need real root, not a user namespace: run this test with sudo, or in a privileged container"
        );
        let (nodegate, machine_settings) = (nodegate.as_ref().to_owned(), machine_settings());
        let ((cluster, clients_ca), archives) = both(start_control_plane, || {
            [images::busybox(), images::nodegate(&nodegate, NODEGATE), images::broken()]
        });
        remove_addon(&cluster);
        let components = [cluster.start_controllers(&["*"]), cluster.start_scheduler()];

        let (first, second) =
            (cluster.add_control_plane_node(&cluster.servers()[0]), cluster.add_node("worker-1"));
        let start = |node: Node| RealNode::start(&cluster, node, &clients_ca, &archives);
        let nodes = both(|| start(first), || start(second)).into();
        let mut cluster = Self { nodes, _components: components, cluster, nodegate, machine_settings };
        cluster.wait_until_usable();
        cluster.mark_control_plane();
        cluster
    }

    /// The control-plane node, then the worker.
    pub fn nodes(&self) -> &[RealNode; 2] {
        &self.nodes
    }

    /// `control-plane-1`, the API server's machine. It has kubeadm's label and taint, and the authority's key and
    /// `admin.conf` in `/etc/kubernetes`.
    pub fn control_plane(&self) -> &RealNode {
        &self.nodes[0]
    }

    /// `worker-1`.
    pub fn worker(&self) -> &RealNode {
        &self.nodes[1]
    }

    /// Gives a loaded image another name, on both nodes. The name must include a registry and a tag.
    #[track_caller]
    pub fn tag(&self, image: &str, name: &str) {
        for node in &self.nodes {
            super::output_of(
                node.command("ctr").args(["-n", "k8s.io", "images", "tag", "--force", image, name]),
            );
        }
    }

    /// Imports an image archive on both nodes.
    pub fn load(&self, archive: &Path) {
        both(|| self.control_plane().import(archive), || self.worker().import(archive));
    }

    fn wait_until_usable(&mut self) {
        for node in &mut self.nodes {
            eventually(&format!("{} is ready and untainted", node.name()), || {
                node.assert_running();
                let object = self.cluster.api().get(&format!("/api/v1/nodes/{}", node.name()));
                let (conditions, taints) = (&object["status"]["conditions"], &object["spec"]["taints"]);
                if super::is_ready(&object) && taints.is_null() {
                    Ok(())
                } else {
                    Err(format!("{conditions} {taints}"))
                }
            });
        }
        for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            let path = format!("/api/v1/namespaces/default/{object}");
            eventually(&format!("{path} exists"), || match self.api().request("GET", &path, None) {
                Ok(response) if response.status == 200 => Ok(()),
                other => Err(other),
            });
        }
    }

    fn mark_control_plane(&self) {
        let node = self.control_plane();
        let patch = json!({
            "metadata": {"labels": {CONTROL_PLANE_ROLE: ""}},
            "spec": {"taints": [{"key": CONTROL_PLANE_ROLE, "effect": "NoSchedule"}]},
        });
        let reply = self.api().request("PATCH", &format!("/api/v1/nodes/{}", node.name()), Some(&patch));
        assert_eq!(reply.expect("mark the control plane").status, 200);
        for (source, name) in [
            (&*self.authority().folder().join("ca.key"), "pki/ca.key"),
            (self.admin_kubeconfig(), "admin.conf"),
        ] {
            fs::copy(source, node.path("/etc/kubernetes").join(name)).expect("copy kubeadm's files");
        }
    }
}

impl Deref for RealCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Drop for RealCluster {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.dump());
        } else {
            assert_eq!(machine_settings(), self.machine_settings, "the machine's own settings have changed");
        }
    }
}

/// Also returns the certificate of the CA that signed the API server's client certificate for kubelets.
fn start_control_plane() -> (Cluster, String) {
    let mut clients_ca = String::new();
    let cluster = Cluster::start_with(1, |server| {
        let authority = Authority::new(server.host());
        let client =
            authority.issue(server.host(), "/O=system:masters/CN=kube-apiserver-kubelet-client", &[]);
        server
            .set_flag("kubelet-client-certificate", scratch_file(&client.certificate).display())
            .set_flag("kubelet-client-key", scratch_file(&client.key).display())
            .set_flag("kubelet-preferred-address-types", "InternalIP");
        clients_ca = authority.certificate();
    });
    (cluster, clients_ca)
}

/// Removes kubeadm's kube-proxy addon, which [`Cluster::start_with`] installs.
fn remove_addon(cluster: &Cluster) {
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    for path in [
        "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy",
        "/api/v1/namespaces/kube-system/configmaps/kube-proxy",
        "/api/v1/namespaces/kube-system/serviceaccounts/kube-proxy",
        &format!("{rbac}/namespaces/kube-system/roles/kube-proxy"),
        &format!("{rbac}/namespaces/kube-system/rolebindings/kube-proxy"),
        &format!("{rbac}/clusterrolebindings/kubeadm:node-proxier"),
    ] {
        assert_eq!(
            cluster.api().request("DELETE", path, None).expect("remove kube-proxy").status,
            200,
            "{path}"
        );
    }
}

fn machine_settings() -> Vec<String> {
    let paths = MASKED_SYSCTLS.into_iter().map(|(path, _)| path).chain(CONNTRACK_SIZES);
    paths.map(|path| format!("{path}={}", fs::read_to_string(path).unwrap_or_default().trim())).collect()
}

/// Runs two closures in parallel.
fn both<A, B: Send>(first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}
