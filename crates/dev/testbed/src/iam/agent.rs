//! `nodegate iam`, run the way kube2iam's DaemonSet runs it, and `nodegate iam-server`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::thread;

use serde_json::{Value, json};

use super::{Aws, BASE_ARN, container_credentials_address, metadata_address};
use crate::proxy::SERVICE_ACCOUNT;
use crate::seal::scratch_folder;
use crate::volume::{mount_for_this_thread, overlay_folder};
use crate::{Api, Cluster, Daemon, Failure, Family, Host, Node, Object, Response, Volume};

/// Creates the ServiceAccount `kube-system/NAME`, with kube2iam's default permissions and the rules in `extras`.
pub fn grant(api: &Api, name: &str, extras: &[Value]) {
    let stock =
        json!({"apiGroups": [""], "resources": ["namespaces", "pods"], "verbs": ["get", "watch", "list"]});
    let rbac = |kind| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind}).named(name);
    api.create(json!({"apiVersion": "v1", "kind": "ServiceAccount"}).named(name).in_namespace("kube-system"));
    api.create(rbac("ClusterRole").with(json!({"rules": ([&[stock], extras].concat())})));
    api.create(rbac("ClusterRoleBinding").with(json!({
        "roleRef": {"kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": name}],
    })));
}

/// One node's IAM agent, or its credentials server. Settings take effect at the next start. Dropping it kills the process.
#[derive(Debug)]
pub struct Agent {
    node: Host,
    var_lib: PathBuf,
    units: PathBuf,
    /// The program, and any subcommand.
    words: Vec<OsString>,
    is_server: bool,
    /// Holds the environment for each start.
    template: Command,
    service_account: Volume,
    flags: BTreeMap<String, String>,
    daemon: Option<Daemon>,
}

impl Agent {
    /// The default port.
    pub const PORT: u16 = 8181;
    /// A server's default status port.
    const SERVER_STATUS_PORT: u16 = 8183;

    /// Prepares `binary` to serve the pods of `node` any role, as the ServiceAccount `kube-system/ACCOUNT`.
    pub fn new(cluster: &Cluster, aws: &Aws, node: &Node, binary: &Path, account: &str) -> Self {
        Self::with_token(cluster, aws, node, binary, &cluster.api().token("kube-system", account))
    }

    pub(super) fn with_token(cluster: &Cluster, aws: &Aws, node: &Node, binary: &Path, token: &str) -> Self {
        let (server, mut template) = (cluster.servers()[0].address(), aws.command(binary));
        template.env("KUBERNETES_SERVICE_HOST", server.ip().to_string());
        template.env("KUBERNETES_SERVICE_PORT", server.port().to_string());
        let service_account =
            Volume::new(&[("token", token), ("ca.crt", &cluster.authority().certificate())]);
        let (var_lib, units, flags) = (node.var_lib().to_owned(), overlay_folder(), BTreeMap::new());
        let words = vec![binary.into(), "iam".into()];
        let mut agent = Self {
            node: Host::clone(node),
            var_lib,
            units,
            words,
            is_server: false,
            template,
            service_account,
            flags,
            daemon: None,
        };
        agent.set("node", node.name()).set("base-role-arn", BASE_ARN).set("iptables", true);
        agent.set("host-ip", node.ips()).set("namespace-restrictions", false);
        agent
    }

    /// Turns this into a credentials server.
    pub(super) fn into_server(mut self) -> Self {
        (self.words[1], self.is_server) = ("iam-server".into(), true);
        self.unset("iptables");
        self
    }

    /// Sets a flag, named without its dashes.
    pub fn set(&mut self, flag: &str, value: impl ToString) -> &mut Self {
        self.flags.insert(flag.to_owned(), value.to_string());
        self
    }

    /// Leaves a flag out. The test bed's addresses are always passed.
    pub fn unset(&mut self, flag: &str) -> &mut Self {
        self.flags.remove(flag);
        self
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.template.env(name, value.to_string());
        self
    }

    /// The volume with `token` and `ca.crt`.
    pub fn service_account(&mut self) -> &mut Volume {
        &mut self.service_account
    }

    /// The folder that the agent sees as `/etc/systemd/system`.
    pub fn units(&self) -> &Path {
        &self.units
    }

    /// The agent's state folder.
    pub fn state_dir(&self) -> PathBuf {
        self.var_lib.join("nodegate/iam")
    }

    /// Makes the agent start through a symlink named `kube2iam`.
    pub fn name_kube2iam(&mut self) -> &mut Self {
        let link = scratch_folder("link").join("kube2iam");
        std::os::unix::fs::symlink(&self.words[0], &link).expect("link to the binary");
        self.words = vec![link.into()];
        self
    }

    /// Starts the agent, without waiting for anything.
    pub fn launch(&mut self) -> &mut Daemon {
        self.daemon = None;
        let daemon = self.spawn(&[]);
        self.daemon.insert(daemon)
    }

    /// Starts the agent, replacing a running one, and waits until it is ready.
    #[track_caller]
    pub fn start(&mut self) -> &mut Self {
        let port =
            self.flags.get("app-port").map_or(self.default_port(), |port| port.parse().expect("a port"));
        let node = self.node.clone();
        self.launch().wait_until("ready", || match node.http_get((Ipv4Addr::LOCALHOST, port), "/readyz") {
            Ok(reply) if reply.status == 200 => Ok(()),
            other => Err(format!("{other:?}")),
        });
        self
    }

    /// Runs the agent with these extra arguments until it exits, and returns its exit status and output.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> (ExitStatus, String) {
        let mut daemon = self.spawn(arguments);
        (daemon.wait_for_exit(), daemon.log())
    }

    /// The process that was started last.
    #[track_caller]
    pub fn daemon(&mut self) -> &mut Daemon {
        self.daemon.as_mut().expect("the daemon has been started")
    }

    /// Fetches `path` from the default port, on the node's loopback address.
    pub fn get(&self, path: &str) -> Result<Response, Failure> {
        self.node.http_get((Ipv4Addr::LOCALHOST, self.default_port()), path)
    }

    fn default_port(&self) -> u16 {
        if self.is_server { Self::SERVER_STATUS_PORT } else { Self::PORT }
    }

    fn spawn(&self, arguments: &[&str]) -> Daemon {
        let mut command = Command::new("setpriv");
        // The only capability that the manifests grant is NET_ADMIN, to the agent.
        command.arg(if self.is_server { "--bounding-set=-all" } else { "--bounding-set=-all,+net_admin" });
        command.args(&self.words);
        command.env_clear().envs(self.template.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let [ipv4, ipv6] = Family::BOTH.map(metadata_address);
        command.arg(format!("--metadata-addr={},{}", ipv4.ip(), ipv6.ip()));
        if self.flags.contains_key("container-credentials") {
            let [ipv4, ipv6] = Family::BOTH.map(|family| container_credentials_address(family).ip());
            command.arg(format!("--container-credentials-addr={ipv4},{ipv6}"));
        }
        command.args(self.flags.iter().map(|(name, value)| format!("--{name}={value}"))).args(arguments);
        let launch = || {
            mount_for_this_thread(&[
                (&self.var_lib, "/var/lib"),
                (&self.units, "/etc/systemd/system"),
                (self.service_account.path(), SERVICE_ACCOUNT),
            ]);
            self.node.start("nodegate iam", &mut command)
        };
        thread::scope(|scope| scope.spawn(launch).join()).expect("start the daemon")
    }
}
