//! `nodegate on-node`: what other commands run inside a pod.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::anyhow;
use model::Component;

use super::{finish, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print what decides whether the proxy can work on this machine, as one line of JSON
    #[command(name = "survey")]
    NodeReport {
        /// Write it to this file instead
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Wait until kube-proxy or kube2iam does its job again, and then remove our rules
    HandBack {
        component: Component,
        /// Where kube-proxy serves its metrics, or kube2iam its pods: an IP address, with or without a port
        #[arg(long)]
        address: String,
        /// The port, if the address has none
        #[arg(long)]
        port: u16,
    },
    /// Print what the kernel holds for some frontends, as one line of JSON
    Routes {
        /// IP:PORT/PROTOCOL, with 0.0.0.0 or [::] for a NodePort; or a ClusterIP, for its other ports
        frontends: Vec<String>,
    },
    /// Print the configuration that the running proxy uses
    Config {
        /// Where it serves its metrics
        address: SocketAddr,
    },
    /// Print the endpoints that the running proxy finds failing, as one line of JSON
    Suspects {
        /// Where it serves its metrics
        address: SocketAddr,
    },
    /// Print the running proxy's counts of connections, as one line of JSON
    Traffic(traffic::on_node::TrafficArguments),
    /// Print a line of JSON for each new connection to a Service, while lines arrive on standard input
    Trace(traffic::on_node::TraceArguments),
    /// Keep running, and answer each connection and datagram with this name if one is given
    Serve { name: Option<String> },
    /// Try to reach the targets of a request in JSON, and print what came of each
    Probe { request: String },
    /// Print the role for which the metadata service gives keys
    Credentials {
        #[arg(value_parser = iam_config::parse_endpoint)]
        address: SocketAddr,
    },
    /// Print which roles this node's own credentials can assume, as one line of JSON
    AssumeRoles {
        /// The metadata service
        #[arg(value_parser = iam_config::parse_endpoint)]
        address: SocketAddr,
        /// The calls to STS, as a JSON array
        requests: String,
    },
    /// Fail unless each server answers with a certificate of this authority
    ApiServers {
        /// The authority's certificates, as PEM text
        #[arg(long)]
        authority: String,
        servers: Vec<String>,
    },
}

pub fn run(command: &Command) -> ExitCode {
    finish(carry_out(command))
}

fn carry_out(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::NodeReport { report } => node_report(report.as_deref()),
        Command::HandBack { component, address, port } => hand_back(*component, address, *port),
        Command::Routes { frontends } => print(&explain::on_node::routes(frontends)?),
        Command::Config { address } => print(&runtime::fetch(*address, "/config")?),
        Command::Suspects { address } => print(&runtime::fetch(*address, "/suspects")?),
        Command::Traffic(arguments) => {
            traffic::on_node::traffic(arguments, |it| runtime::fetch(it, "/traffic"))
        }
        Command::Trace(arguments) => traffic::on_node::trace(arguments),
        Command::Serve { name } => match check::on_node::serve(name.as_deref())? {},
        Command::Probe { request } => print(&check::on_node::probe(request)?),
        Command::Credentials { address } => print(&check::on_node::fetch_credentials(*address)?),
        Command::AssumeRoles { address, requests } => {
            print(&serde_json::to_string(&iam::try_roles(*address, serde_json::from_str(requests)?)?)?)
        }
        Command::ApiServers { authority, servers } => check::on_node::reach_api_servers(servers, authority),
    }
}

fn node_report(report: Option<&Path>) -> anyhow::Result<()> {
    let json = host::report::NodeReport::take().to_json();
    let Some(path) = report else { return print(&json) };
    std::fs::write(path, json).map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}

fn hand_back(component: Component, address: &str, port: u16) -> anyhow::Result<()> {
    let with_port = || Some(SocketAddr::new(address.parse().ok()?, port));
    let address =
        address.parse().ok().or_else(with_port).ok_or_else(|| anyhow!("{address:?} is no IP address"))?;
    logging::init(&logging::Settings::default());
    match component {
        Component::Proxy => Ok(proxy::hand_back(address)?),
        Component::Iam => Ok(iam::hand_back(address)?),
    }
}
