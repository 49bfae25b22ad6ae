//! A real kube-apiserver, and the faults that a test can inject into it.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard};

use serde_json::{Value, json};

use super::{ADMIN_TOKEN, etcd};
use crate::guest::{Action, RemoteProcess};
use crate::seal::scratch_folder;
use crate::{Api, Authority, Daemon, Etcd, Family, Host, Object, eventually, ranges};

const PORT: u16 = 6443;
const FAULT_TABLE: &str = "inet testbed-fault";
const IP_CHECK_GAVE_UP: &str = "Shutting down ipallocator-repair-controller";

/// A kube-apiserver on a machine of its own, with RBAC and the Node authorizer.
#[derive(Debug)]
pub struct ApiServer {
    host: Host,
    api: Api,
    process: Mutex<Process>,
    /// In a guest, the handle on the server's process, which runs outside the guest.
    remote: Option<RemoteProcess>,
}

#[derive(Debug, Default)]
struct Process {
    flags: BTreeMap<String, String>,
    daemon: Option<Daemon>,
}

impl ApiServer {
    /// A server that is not started yet. `keys` holds the key pair that signs ServiceAccount tokens.
    pub(crate) fn new(host: Host, admin: &Host, etcd: &Etcd, authority: &Authority, keys: &Path) -> Self {
        let ip = host.ip(Family::V4);
        let api = Api::new(admin, SocketAddr::new(ip, PORT), authority);
        let server = Self { host, api, process: Mutex::default(), remote: None };

        let tokens = scratch_folder("tokens").join("tokens.csv");
        fs::write(&tokens, format!("{ADMIN_TOKEN},admin,admin,system:masters\n")).expect("write a file");
        server
            .set_flag("advertise-address", ip)
            .set_flag("allow-privileged", true)
            .set_flag("authorization-mode", "Node,RBAC")
            .set_flag("client-ca-file", authority.folder().join("ca.crt").display())
            .set_flag("enable-admission-plugins", "NodeRestriction")
            .set_flag("etcd-servers", etcd.url())
            .set_flag("service-account-issuer", "https://kubernetes.default.svc.cluster.local")
            .set_flag("service-account-key-file", keys.join("sa.pub").display())
            .set_flag("service-account-signing-key-file", keys.join("sa.key").display())
            .set_flag("service-cluster-ip-range", ranges::SERVICES)
            // Without this, open watches delay a graceful shutdown for a minute.
            .set_flag("shutdown-watch-termination-grace-period", "2s")
            .set_flag("token-auth-file", tokens.display())
            .certify_by(authority);
        server
    }

    /// A server whose process runs outside a guest, and to which `host` forwards.
    pub(crate) fn remote(host: Host, admin: &Host, authority: &Authority, remote: RemoteProcess) -> Self {
        let api = Api::new(admin, SocketAddr::new(host.ip(Family::V4), PORT), authority);
        Self { host, api, process: Mutex::default(), remote: Some(remote) }
    }

    /// The server's machine.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// The server's advertised address.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.host.ip(Family::V4), PORT)
    }

    /// The server's URL, for a kubeconfig.
    pub fn url(&self) -> String {
        format!("https://{}", self.address())
    }

    /// An administrator's client that uses this server and no other.
    pub fn api(&self) -> &Api {
        &self.api
    }

    /// Sets a flag, named without its dashes, from the next start on.
    pub fn set_flag(&self, name: &str, value: impl ToString) -> &Self {
        self.process().flags.insert(name.to_owned(), value.to_string());
        self
    }

    /// The value of a flag, named without its dashes.
    pub fn flag(&self, name: &str) -> String {
        self.process().flags[name].clone()
    }

    /// `token` with a patch merged into its claims, signed with this server's key. No server would issue a token that
    /// expires within ten minutes.
    pub fn sign_again(&self, token: &str, patch: Value) -> String {
        let (pem, der) = (self.flag("service-account-signing-key-file"), scratch_folder("key").join("der"));
        let arguments = ["pkcs8", "-topk8", "-nocrypt", "-outform", "DER", "-in", &pem, "-out"];
        self.host.exec("openssl", &[&arguments[..], &[&der.to_string_lossy()]].concat());
        let key = jsonwebtoken::EncodingKey::from_ec_der(&fs::read(der).expect("openssl wrote the key"));
        let token = jsonwebtoken::dangerous::insecure_decode::<Value>(token).expect("it is a token");
        jsonwebtoken::encode(&token.header, &token.claims.with(patch), &key).expect("the key is P-256")
    }

    /// Turns on the audit log, for [`requests_from`](Self::requests_from), from the next start on.
    pub fn audit(&self) {
        let policy = scratch_folder("audit").join("policy.json");
        let content = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [{"level": "None", "userGroups": ["system:masters"]}, {"level": "Metadata"}],
        });
        fs::write(&policy, content.to_string()).expect("write a file");
        self.set_flag("audit-policy-file", policy.display()).set_flag("audit-log-path", "-");
    }

    /// The verb and URI of each authenticated request that `client` has made since the server last started.
    pub fn requests_from(&self, client: &Host) -> Vec<String> {
        assert!(
            self.process().flags.contains_key("audit-log-path"),
            "call ApiServer::audit before the server starts"
        );
        let log = self.log();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let own = events.filter(|event| event["sourceIPs"][0] == client.ip(Family::V4).to_string());
        own.filter_map(|event| Some(format!("{} {}", event["verb"].as_str()?, event["requestURI"].as_str()?)))
            .collect()
    }

    /// Serves with a new certificate from `authority`, from the next start on.
    pub fn certify_by(&self, authority: &Authority) -> &Self {
        let folder = authority.certify_api_server(&self.host);
        self.api.trust(authority);
        self.set_flag("tls-cert-file", folder.join("apiserver.crt").display())
            .set_flag("tls-private-key-file", folder.join("apiserver.key").display())
    }

    /// Starts the stopped server and waits until it is ready.
    #[track_caller]
    pub fn start(&self) {
        if let Some(remote) = &self.remote {
            return remote.perform(Action::Start);
        }
        self.launch();
        self.wait_until_ready();
    }

    /// Stops the server with SIGTERM, so that it leaves the `kubernetes` Service and ends its watches.
    #[track_caller]
    pub fn stop(&self) {
        if let Some(remote) = &self.remote {
            return remote.perform(Action::Stop);
        }
        self.process().daemon().stop();
    }

    /// Kills the server with SIGKILL. Its machine stays up, and resets its connections.
    pub fn kill(&self) {
        if let Some(remote) = &self.remote {
            return remote.perform(Action::Kill);
        }
        self.process().daemon().kill();
    }

    /// Kills the server, starts it again and waits until it is ready.
    #[track_caller]
    pub fn restart(&self) {
        self.kill();
        self.start();
    }

    /// Drops every packet to or from the server's machine.
    pub fn black_hole(&self) {
        self.drop_packets("iif != lo", "oif != lo");
    }

    /// Drops the server's traffic with etcd in both directions. Clients still reach the server.
    pub fn cut_off_from_etcd(&self) {
        let port = etcd::CLIENT_PORT;
        self.drop_packets(&format!("tcp sport {port}"), &format!("tcp dport {port}"));
    }

    /// Undoes [`black_hole`](Self::black_hole) and [`cut_off_from_etcd`](Self::cut_off_from_etcd).
    pub fn reconnect(&self) {
        self.host.exec("nft", &[&format!("add table {FAULT_TABLE}; delete table {FAULT_TABLE}")]);
    }

    /// Waits until the server's `/readyz` returns 200.
    ///
    /// If the first run of its ClusterIP repair controller races with a new Service, a server never becomes ready,
    /// and exits after a minute. This restarts such a server, as a kubelet would.
    #[track_caller]
    pub fn wait_until_ready(&self) {
        let ended = eventually(&format!("kube-apiserver on {} is ready", self.host.name()), || {
            if let Some(status) = self.process().daemon().exit_status() {
                return Ok(Some(status));
            }
            match self.api.request("GET", "/readyz", None) {
                Ok(response) if response.status == 200 => Ok(None),
                _ if self.log().contains(IP_CHECK_GAVE_UP) => {
                    self.kill();
                    self.launch();
                    Err("its first check of ClusterIPs failed".to_owned())
                }
                other => Err(format!("{other:?}")),
            }
        });
        assert_eq!(ended, None, "kube-apiserver on {} ended before it was ready", self.host.name());
    }

    /// The server's log since it last started.
    pub fn log(&self) -> String {
        self.process().daemon().log()
    }

    /// Starts the stopped server, without waiting for anything.
    #[track_caller]
    pub fn launch(&self) {
        let mut process = self.process();
        let running = process.daemon.as_mut().is_some_and(|daemon| daemon.exit_status().is_none());
        assert!(!running, "the API server on {} is running already", self.host.name());
        let mut command = Command::new("kube-apiserver");
        command.args(process.flags.iter().map(|(name, value)| format!("--{name}={value}")));
        process.daemon = Some(self.host.start("kube-apiserver", &mut command));
    }

    fn drop_packets(&self, incoming: &str, outgoing: &str) {
        let chain =
            |hook, rule| format!("chain {hook} {{ type filter hook {hook} priority 0; {rule} drop; }};");
        let chains = [chain("input", incoming), chain("output", outgoing)].concat();
        self.host.exec("nft", &[&format!("table {FAULT_TABLE} {{ {chains} }}")]);
    }

    #[track_caller]
    fn process(&self) -> MutexGuard<'_, Process> {
        assert!(
            self.remote.is_none(),
            "in a guest, only Cluster::start_with gives a test a server's flags and log"
        );
        self.process.lock().expect("no earlier panic")
    }
}

impl Process {
    fn daemon(&mut self) -> &mut Daemon {
        self.daemon.as_mut().expect("a cluster starts all its API servers")
    }
}
