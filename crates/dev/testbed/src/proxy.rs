//! A Service proxy, run the way kubeadm's DaemonSet runs it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::thread;

use serde_json::Value;

use crate::volume::mount_for_this_thread;
use crate::{Daemon, Failure, Family, Host, Iptables, Node, Response, Volume, eventually, ranges};

const CONFIG_MAP: &str = "/var/lib/kube-proxy";
pub(crate) const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const CONFIG: &str = "config.conf";

/// Which proxy to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Program {
    /// The `kube-proxy` on `PATH`.
    KubeProxy,
    /// `nodegate proxy`, from the binary at this path.
    Nodegate(PathBuf),
}

/// One node's proxy, made by [`Cluster::proxy`](crate::Cluster::proxy). Settings take effect at the next
/// start and last across restarts. Dropping it kills the process.
///
/// The process sees its ConfigMap at `/var/lib/kube-proxy`, its ServiceAccount at
/// `/var/run/secrets/kubernetes.io/serviceaccount`, and [`Node::var_lib`] as `/var/lib`.
#[derive(Debug)]
pub struct Proxy {
    node: Host,
    var_lib: PathBuf,
    program: Program,
    config_map: Volume,
    service_account: Volume,
    flags: Vec<String>,
    environment: BTreeMap<String, String>,
    mounts: Vec<(PathBuf, &'static str)>,
    has_piped_log: bool,
    daemon: Option<Daemon>,
}

/// Settings.
impl Proxy {
    pub(crate) fn new(node: &Node, program: Program, config_map: Volume, service_account: Volume) -> Self {
        let environment = [
            ("PATH", std::env::var("PATH").unwrap_or_default()),
            ("NODE_NAME", node.name().to_owned()),
            ("KUBERNETES_SERVICE_HOST", ranges::SERVICES.nth(1).v4.to_string()),
            ("KUBERNETES_SERVICE_PORT", "443".to_owned()),
        ];
        Self {
            node: Host::clone(node),
            var_lib: node.var_lib().to_owned(),
            program,
            config_map,
            service_account,
            flags: vec![
                format!("--config={CONFIG_MAP}/{CONFIG}"),
                format!("--hostname-override={}", node.name()),
            ],
            environment: environment.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            mounts: Vec::new(),
            has_piped_log: false,
            daemon: None,
        }
    }

    /// Changes one field of `config.conf`, such as `nftables.masqueradeAll`, and leaves the other lines as
    /// kubeadm wrote them. kubeadm leaves `mode` empty, which to kube-proxy means iptables.
    #[track_caller]
    pub fn set(&mut self, field: &str, value: impl Into<Value>) -> &mut Self {
        let config = with_field(&self.config_map.read(CONFIG), field, &value.into());
        self.config_map.write(CONFIG, &config.expect("kubeadm's config.conf has a line for the field"));
        self
    }

    /// Adds a flag to the DaemonSet's `--config` and `--hostname-override`.
    pub fn flag(&mut self, flag: impl Into<String>) -> &mut Self {
        self.flags.push(flag.into());
        self
    }

    /// Drops `--config`, so that flags alone decide.
    pub fn without_config(&mut self) -> &mut Self {
        self.flags.retain(|flag| !flag.starts_with("--config="));
        // Without the file's `maxPerCore: 0`, the proxy would change the whole machine's conntrack limit.
        self.flag("--conntrack-max-per-core=0")
    }

    /// Sets an environment variable. Besides `PATH`, there are only those that a pod would have.
    pub fn env(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.environment.insert(name.to_owned(), value.to_string());
        self
    }

    /// Chooses the back end of kube-proxy's iptables mode, by putting that `iptables` first on its `PATH`.
    pub fn iptables(&mut self, back_end: Iptables) -> &mut Self {
        self.env("PATH", back_end.path())
    }

    /// Bind-mounts a file or folder at `target` in the proxy's mount namespace.
    pub fn mount(&mut self, source: &Path, target: &'static str) -> &mut Self {
        self.mounts.push((source.to_owned(), target));
        self
    }

    /// Passes the log through a pipe, for [`Daemon::stall_log`].
    pub fn pipe_log(&mut self) -> &mut Self {
        self.has_piped_log = true;
        self
    }

    /// Unsets an environment variable.
    pub fn env_remove(&mut self, name: &str) -> &mut Self {
        self.environment.remove(name);
        self
    }

    /// The volume with `config.conf` and `kubeconfig.conf`. A running process sees changes at once.
    pub fn config_map(&mut self) -> &mut Volume {
        &mut self.config_map
    }

    /// The volume with `token`, `ca.crt` and `namespace`. A running process sees changes at once.
    pub fn service_account(&mut self) -> &mut Volume {
        &mut self.service_account
    }
}

/// The process.
impl Proxy {
    /// The default port of `/healthz`, `/livez` and `/readyz`.
    pub const HEALTH_PORT: u16 = 10256;
    /// The default port of `/metrics` and `/proxyMode`.
    pub const METRICS_PORT: u16 = 10249;

    /// Starts the proxy, without waiting for anything.
    #[track_caller]
    pub fn start(&mut self) -> &mut Self {
        assert!(!self.is_running(), "the proxy on {} is running already", self.node.name());
        let (name, mut command) = match &self.program {
            Program::KubeProxy => ("kube-proxy", Command::new("kube-proxy")),
            Program::Nodegate(binary) => {
                let mut command = Command::new(binary);
                command.arg("proxy");
                ("nodegate", command)
            }
        };
        command.args(&self.flags).env_clear().envs(&self.environment);
        // An `iptables-restore` that outlived kube-proxy would write rules after the test has stopped it.
        command.process_group(0);
        let launch = || {
            self.mount_volumes();
            let start = if self.has_piped_log { Host::start_piped } else { Host::start };
            start(&self.node, name, &mut command)
        };
        self.daemon = Some(thread::scope(|scope| scope.spawn(launch).join()).expect("start a proxy"));
        self
    }

    /// Waits until the proxy has written the rules of both families for the first time since it started.
    #[track_caller]
    pub fn wait_until_synced(&mut self) -> &mut Self {
        let check = self.sync_check();
        self.daemon().wait_until("synced", check);
        self
    }

    /// Whether [`wait_until_synced`](Self::wait_until_synced) would return at once.
    pub fn is_synced(&self) -> bool {
        self.sync_check()().is_ok()
    }

    fn sync_check(&self) -> impl Fn() -> Result<(), String> + use<> {
        let (port, path, is_synced): (_, _, fn(&Response) -> bool) = match self.program {
            Program::KubeProxy => (Self::METRICS_PORT, "/metrics", has_sync_times),
            Program::Nodegate(_) => (Self::HEALTH_PORT, "/readyz", |reply| reply.status == 200),
        };
        let node = self.node.clone();
        move || match node.http_get((Ipv4Addr::LOCALHOST, port), path) {
            Ok(reply) if is_synced(&reply) => Ok(()),
            Ok(reply) => Err(format!("{} {:.200}", reply.status, reply.body)),
            Err(failure) => Err(format!("{failure:?}")),
        }
    }

    /// Sends SIGTERM and waits for the proxy to exit.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.daemon().stop()
    }

    /// Sends SIGKILL and waits for the proxy to exit.
    pub fn kill(&mut self) {
        self.daemon().kill();
    }

    /// Stops the proxy, starts it again and waits until it has synced.
    #[track_caller]
    pub fn restart(&mut self) -> &mut Self {
        self.stop();
        self.start().wait_until_synced()
    }

    /// Whether the proxy has been started and has not ended.
    pub fn is_running(&mut self) -> bool {
        self.daemon.as_mut().is_some_and(|daemon| daemon.exit_status().is_none())
    }

    /// The process that was started last, with its ID, log and exit status.
    #[track_caller]
    pub fn daemon(&mut self) -> &mut Daemon {
        self.daemon.as_mut().expect("the proxy has been started")
    }

    /// Fetches `path` from `port` on the node's loopback address.
    pub fn get(&self, port: u16, path: &str) -> Result<Response, Failure> {
        self.node.http_get((Ipv4Addr::LOCALHOST, port), path)
    }

    /// The HTTP status of `path` on the health port. Waits until the port is open.
    #[track_caller]
    pub fn health(&self, path: &str) -> u16 {
        eventually("the health port answers", || self.get(Self::HEALTH_PORT, path)).status
    }

    /// The proxy's `/metrics` page. Waits until the port is open.
    #[track_caller]
    pub fn metrics(&self) -> Response {
        eventually("the metrics port answers", || self.get(Self::METRICS_PORT, "/metrics"))
    }

    /// The sum of the series that begin with `prefix`.
    #[track_caller]
    pub fn metric(&self, prefix: &str) -> f64 {
        self.metrics().series(prefix).iter().map(|(_, value)| value).sum()
    }

    /// The proxy's node.
    pub fn node(&self) -> &Host {
        &self.node
    }

    fn mount_volumes(&self) {
        let usual = [
            (self.var_lib.as_path(), "/var/lib"),
            (self.config_map.path(), CONFIG_MAP),
            (self.service_account.path(), SERVICE_ACCOUNT),
        ];
        let further = self.mounts.iter().map(|(source, target)| (source.as_path(), *target));
        mount_for_this_thread(&Vec::from_iter(usual.into_iter().chain(further)));
    }
}

/// kube-proxy has no readiness route, and its health routes report an update before there has been one.
fn has_sync_times(metrics: &Response) -> bool {
    let series = |family| format!("sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{family}\"}}");
    Family::BOTH.into_iter().all(|family| metrics.body.contains(&series(family)))
}

/// Replaces the line of a dotted `field` in YAML that is indented by two spaces a level.
fn with_field(yaml: &str, field: &str, value: &Value) -> Option<String> {
    let mut lines: Vec<String> = yaml.lines().map(str::to_owned).collect();
    let (mut position, mut key) = (0, String::new());
    for (depth, name) in field.split('.').enumerate() {
        let indent = "  ".repeat(depth);
        key = format!("{indent}{name}:");
        let mut section = lines[position..].iter().take_while(|line| line.starts_with(&indent));
        position += section.position(|line| line.starts_with(&key))? + 1;
    }
    // JSON on one line is YAML too.
    lines[position - 1] = format!("{key} {value}");
    Some(lines.join("\n") + "\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::with_field;

    const CONFIG: &str = "iptables:\n  syncPeriod: 0s\nmode: \"\"\nnftables:\n  masqueradeAll: false\n";

    #[test]
    fn replaces_only_the_named_line() {
        let edited = with_field(CONFIG, "nftables.masqueradeAll", &json!(true));
        assert_eq!(edited, Some(CONFIG.replace("false", "true")));
    }

    #[test]
    fn does_not_look_past_the_end_of_a_section() {
        assert_eq!(with_field(CONFIG, "iptables.masqueradeAll", &json!(true)), None);
    }
}
