//! The steps with which both the agent and the server start.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::{Duration, Instant};

use client::{Client, Kube2iamSources};
use iam_config::ApiSettings;
use runtime::server;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use crate::Error;

/// How long to wait for another agent or for a port, since the previous pod may still be stopping. Exiting at once
/// would leave pods unserved during the kubelet's restart back-off.
pub const BIND_TIMEOUT: Duration = Duration::from_secs(8);

/// A full node's pods, or a cluster's agents, may open more connections than the usual 1024 descriptors allow.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Listens on all addresses of both IP families.
pub async fn listen(port: u16, flag: &'static str) -> Result<TcpListener, Error> {
    let (start, is_in_use) = (Instant::now(), |error: &std::io::Error| error.kind() == ErrorKind::AddrInUse);
    loop {
        let result = match server::listen((Ipv6Addr::UNSPECIFIED, port).into(), true) {
            // The kernel may lack IPv6.
            Err(error) if !is_in_use(&error) => server::listen((Ipv4Addr::UNSPECIFIED, port).into(), false),
            result => result,
        };
        if !result.as_ref().is_err_and(is_in_use) || start.elapsed() > BIND_TIMEOUT {
            return result.map_err(|cause| Error::Listen { port, flag, cause });
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub fn connect(
    api: &ApiSettings,
    node: Option<&str>,
    state_dir: &Path,
    cluster_role: &'static str,
) -> Result<Client, Error> {
    let ApiSettings { kubeconfig, servers, token, is_insecure, discovers_servers } = api.clone();
    let identity = Kube2iamSources { kubeconfig, api_servers: servers, token, is_insecure }.resolve()?;
    tracing::info!("Using {}", identity.description());
    let options = client::Options {
        node_name: node.map_or_else(client::host_name, str::to_owned),
        discovers: discovers_servers,
        state_dir: state_dir.to_owned(),
        cluster_role,
        own_address: None,
        asks_for_json: false,
    };
    let client = Client::start(identity, options);
    let for_task = client.clone();
    tokio::spawn(async move { for_task.log_identity().await });
    Ok(client)
}
