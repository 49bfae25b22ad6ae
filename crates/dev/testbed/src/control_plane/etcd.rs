//! A one-member etcd, in memory.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::seal::scratch_folder;
use crate::{Daemon, Family, Host};

pub(super) const CLIENT_PORT: u16 = 2379;
/// The default of etcd's `--max-txn-ops`.
const OPERATIONS_PER_TRANSACTION: usize = 128;

/// The store that all of a cluster's API servers share.
#[derive(Debug)]
pub struct Etcd {
    host: Host,
    daemon: Mutex<Daemon>,
}

/// The content of etcd at one moment.
#[derive(Debug)]
pub struct Snapshot(String);

impl Etcd {
    /// Starts etcd without waiting for it, since an API server takes longer to start anyway.
    pub(crate) fn start(host: &Host) -> Self {
        Self { host: host.clone(), daemon: Mutex::new(launch(host, &new_data_folder())) }
    }

    /// Saves a snapshot.
    pub fn snapshot(&self) -> Snapshot {
        let file = scratch_folder("snapshot").join("etcd.db").display().to_string();
        self.host.exec("etcdctl", &["--endpoints", &self.url(), "snapshot", "save", &file]);
        Snapshot(file)
    }

    /// Restores `snapshot`, revision included, and waits until etcd serves again. API servers that
    /// are left running keep their caches, so an orderly restore stops them first.
    pub fn restore(&self, Snapshot(file): &Snapshot) {
        let data = new_data_folder();
        // etcd 3.6 took this command out of etcdctl, and 3.4 has no etcdutl.
        let tool =
            if Command::new("etcdutl").arg("version").output().is_ok() { "etcdutl" } else { "etcdctl" };
        self.host.exec(tool, &["snapshot", "restore", file, &format!("--data-dir={}", data.display())]);

        let mut daemon = self.daemon.lock().expect("no earlier panic");
        daemon.kill();
        *daemon = launch(&self.host, &data);
        daemon.wait_until("healthy", || match self.host.http_get(address(&self.host), "/health") {
            Ok(response) if response.status == 200 => Ok(()),
            other => Err(format!("{other:?}")),
        });
    }

    /// Stores objects under these keys, bypassing the API servers and their validation.
    pub fn put(&self, objects: &[(String, Value)]) {
        let put = |(key, object): &(String, Value)| {
            let [key, value] = [key, &object.to_string()].map(|it| BASE64_STANDARD.encode(it));
            json!({"requestPut": {"key": key, "value": value}})
        };
        for batch in objects.chunks(OPERATIONS_PER_TRANSACTION) {
            let body = json!({"success": Vec::from_iter(batch.iter().map(put))}).to_string();
            let reply = self.host.http(address(&self.host), "POST /v3/kv/txn", &[], &body);
            assert!(reply.as_ref().is_ok_and(|it| it.status == 200), "etcd answered {reply:?}");
        }
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}", address(&self.host))
    }
}

fn new_data_folder() -> PathBuf {
    scratch_folder("etcd").join("data")
}

fn address(host: &Host) -> SocketAddr {
    SocketAddr::new(host.ip(Family::V4), CLIENT_PORT)
}

fn launch(host: &Host, data: &Path) -> Daemon {
    let url = format!("http://{}", address(host));
    let mut command = Command::new("etcd");
    command.arg("--data-dir").arg(data).args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
    command.args(["--listen-peer-urls", "http://127.0.0.1:2380"]);
    host.start("etcd", &mut command)
}
