//! moto as STS, and a stand-in for the metadata service. Both run on the cluster's gateway.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::metadata_address;
use crate::{Cluster, Daemon, Family, Host};

const STS_PORT: u16 = 4566;

/// The form fields of a request to STS. `Region` holds the region that the request was signed for.
pub type StsCall = BTreeMap<String, String>;

/// One AWS account. Each node has the role `node`, which may assume any role that trusts it and do nothing
/// else. A role that [`put_role`](Self::put_role) has not created trusts everyone. The `set_` methods affect only
/// the caller that they name.
#[derive(Debug)]
pub struct Aws {
    gateway: Host,
    _daemon: Daemon,
}

impl Aws {
    /// Starts STS and the metadata service, and waits until they answer.
    #[track_caller]
    pub fn start(cluster: &Cluster) -> Self {
        let gateway = cluster.gateway().clone();
        for address in Family::BOTH.map(metadata_address) {
            gateway.namespace().add_address("lo", address.ip().into()).expect("address the metadata service");
        }
        let mut command = sdk_command("python3", &gateway);
        command.args(["-c", include_str!("aws.py")]).env("INITIAL_NO_AUTH_ACTION_COUNT", "0");
        let mut daemon = gateway.start("moto", command.env("AWS_EC2_METADATA_DISABLED", "true"));
        let sts = SocketAddr::new(gateway.ip(Family::V4), STS_PORT);
        daemon.wait_until("serving", || {
            gateway.http(sts, "POST /control/sts-calls", &[], "[0]").map(drop).map_err(|it| format!("{it:?}"))
        });
        Self { gateway, _daemon: daemon }
    }

    /// A command with a cleared environment that points an AWS SDK at these two services.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        sdk_command(program, &self.gateway)
    }

    /// Where STS listens, in plain HTTP.
    pub fn sts_address(&self) -> SocketAddr {
        SocketAddr::new(self.gateway.ip(Family::V4), STS_PORT)
    }

    /// Creates a role, or replaces its trust policy.
    pub fn put_role(&self, name: &str, trusts_node: bool, external_id: Option<&str>) {
        self.control("role", json!([name, trusts_node, external_id]));
    }

    /// Creates the role `hub`, which trusts the node, and a role that trusts only nodegate's session of the hub.
    pub fn put_role_behind_hub(&self, name: &str, hub: &str) {
        self.control("role-behind-hub", json!([name, hub]));
    }

    /// Gives the caller the role `worker` in place of `node`. STS refuses it every role.
    pub fn revoke_assume_role(&self, caller: &Host) {
        self.set(caller, "is-worker", true);
    }

    /// The ARN of the role that an access key belongs to.
    pub fn owner(&self, access_key_id: &str) -> String {
        self.control("owner", json!([access_key_id])).as_str().expect("an ARN is text").to_owned()
    }

    /// The AssumeRole requests that `caller` has made.
    pub fn sts_calls(&self, caller: &Host) -> Vec<StsCall> {
        let calls = self.control("sts-calls", json!([caller.ip(Family::V4)]));
        let calls: Vec<StsCall> = serde_json::from_value(calls).expect("calls are forms");
        calls.into_iter().filter(|call| call["Action"] == "AssumeRole").collect()
    }

    /// The method and path of each request that `caller` has made of the metadata service.
    pub fn metadata_requests(&self, caller: &Host) -> Vec<String> {
        let of = |ip| serde_json::from_value::<Vec<String>>(self.control("metadata-requests", json!([ip])));
        caller.ips().into_iter().flat_map(|ip| of(ip).expect("requests are text")).collect()
    }

    /// Sets the state of STS: `up`, `down` (503), or `held` (requests block until the state changes).
    pub fn set_sts(&self, caller: &Host, state: &str) {
        self.set(caller, "sts", state);
    }

    /// Makes STS take at least this long.
    pub fn set_latency(&self, caller: &Host, latency: Duration) {
        self.set(caller, "latency", latency.as_secs_f64());
    }

    /// Makes credentials say that they expire after this long, whatever was asked for.
    pub fn set_lifetime(&self, caller: &Host, lifetime: Duration) {
        self.set(caller, "lifetime", lifetime.as_secs());
    }

    /// Makes the metadata service speak `v1` only, `v2` only or `both`, or be `down`.
    pub fn set_metadata(&self, caller: &Host, mode: &str) {
        self.set(caller, "metadata", mode);
    }

    /// Makes the metadata service forget the tokens that it gave.
    pub fn forget_tokens(&self, caller: &Host) {
        self.control("forget-tokens", json!([caller.ip(Family::V4)]));
    }

    fn set(&self, caller: &Host, name: &str, value: impl Into<Value>) {
        self.control("set", json!([caller.ip(Family::V4), name, value.into()]));
    }

    fn control(&self, name: &str, arguments: Value) -> Value {
        let answer = self.gateway.http(
            self.sts_address(),
            &format!("POST /control/{name}"),
            &[],
            &arguments.to_string(),
        );
        answer.expect("moto is running").json()
    }
}

fn sdk_command(program: impl AsRef<std::ffi::OsStr>, gateway: &Host) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", std::env::var("PATH").unwrap_or_default())
        // Keeps the SDK from reading the user's ~/.aws.
        .env("HOME", "/run")
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{}", metadata_address(Family::V4)))
        .env("AWS_ENDPOINT_URL_STS", format!("http://{}:{STS_PORT}", gateway.ip(Family::V4)));
    command
}
