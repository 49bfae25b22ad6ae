//! `single-api-server`: a daemon that depends on one of several API servers, or on an address that is gone.

use std::net::SocketAddr;

use kubeconfig::ServerUrl;
use model::daemon::Server;

use crate::prelude::*;
use crate::shared::servers;

/// How many of a daemon's addresses doctor connects to. Each attempt may take until its timeout.
const MAX_CONNECTIONS: usize = 4;

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let Some(direct) = servers::direct(cluster, daemon, out) else { return };
    if direct.is_empty() || direct.iter().any(|server| is_on_own_node(&server.url)) {
        return;
    }
    let (plane, fails_over) = (&cluster.control_plane, discovers_servers(daemon));
    let Some(all) = out.require(plane.servers.as_ref()) else { return };
    // Each address is an API server's own, or is gone, or may be a load balancer.
    let (mut pinned, mut gone, mut has_balancer) = (BTreeMap::new(), Vec::new(), false);
    for (index, server) in direct.into_iter().enumerate() {
        let url = &server.url;
        let is_known = [&plane.endpoint, &plane.in_use].into_iter().flatten().any(|it| it == url);
        let is_listening = match url.address().or_else(|| server_on_named_node(cluster, url, all)) {
            Some(address) if all.contains(&address) => {
                pinned.entry(address).or_insert(server);
                continue;
            }
            Some(address) if index < MAX_CONNECTIONS => {
                plane.is_listening(address).or(is_known.then_some(true))
            }
            _ => (is_known || fails_over).then_some(true),
        };
        if is_listening.is_none() {
            out.skip(format!("{url} may be a load balancer, which cannot be told from here"));
        }
        if is_listening == Some(false) { gone.push(server) } else { has_balancer = true }
    }
    if let Some(server) = gone.first() {
        let (urls, all) = (short_list(gone.iter().map(|it| &it.url)), short_list(all));
        let found = format!("It is pointed at {urls}, where nothing answers. The API servers are {all}.");
        let (severity, impact) = match (has_balancer || !pinned.is_empty(), fails_over) {
            (true, _) => (Note, "It has another address, but may waste time on this one."),
            (_, true) => (Warning, "Nodes that remember other servers work on, but a new node finds none."),
            _ => (Critical, "It receives no updates, and cannot start on a new node."),
        };
        let fix = servers::replace(cluster, daemon, Some(server));
        out.add(severity, found, impact, fix).unless(daemon.hidden_flags());
    }
    if let [server] = Vec::from_iter(pinned.into_values())[..]
        && !(has_balancer || fails_over || all.len() == 1)
    {
        let found = format!("It uses only {}, which is one of {} API servers.", server.url, all.len());
        let impact = "While that server is down it gets no updates on any node, although the cluster is up.";
        out.add(Warning, found, impact, unpin(cluster, daemon, server));
    }
}

/// Whether the address is that of a relay or a load balancer on the daemon's own node.
fn is_on_own_node(url: &ServerUrl) -> bool {
    url.address().map_or(host(url) == "localhost", |address| address.ip().is_loopback())
}

fn host(url: &ServerUrl) -> String {
    url.host().trim_end_matches('.').to_lowercase()
}

fn discovers_servers(daemon: &NodeDaemon) -> bool {
    match daemon.program {
        Program::NodegateProxy => !daemon.is_on("no-api-discovery"),
        Program::NodegateIam => daemon.boolean("api-discovery").unwrap_or(true),
        _ => false,
    }
}

/// The API server on the Node that `url` names. DNS is not asked, since a node may resolve a name differently.
fn server_on_named_node(cluster: &Cluster, url: &ServerUrl, all: &[SocketAddr]) -> Option<SocketAddr> {
    let host = host(url);
    let node = cluster.nodes.iter().flatten().find(|it| it.name == host || it.addresses.contains(&host))?;
    all.iter().copied().find(|it| it.port() == url.port() && node.addresses.contains(&it.ip().to_string()))
}

fn unpin(cluster: &Cluster, daemon: &NodeDaemon, server: &Server) -> Fix {
    const ADVICE: &str = "Point it at a load balancer, or at `nodegate relay` on its node.";
    if daemon.program.is_nodegate() || cluster.control_plane.load_balancer().is_some() {
        servers::replace(cluster, daemon, Some(server))
    } else if daemon.program == Program::Other {
        daemon.fix_by_editing(ADVICE)
    } else {
        let advice = format!("{ADVICE} Or replace it with nodegate, which fails over.");
        Fix::new(advice, [cluster.commands.nodegate("install --help")])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    const SLICE: &str =
        "{kind: EndpointSlice, metadata: {name: kubernetes, namespace: default}, ports: [{port: 6443}],
        endpoints: [{addresses: [203.0.113.2]}, {addresses: [203.0.113.3]}]}";
    const NODE: &str =
        "{kind: Node, metadata: {name: master}, status: {addresses: [{address: 203.0.113.2}]}}";

    fn check_master(program: &str, host: &str) -> Outcome {
        let container = format!("command: [{program}, '--master=https://{host}:6443']");
        check("single-api-server", &[SLICE, NODE, &daemon_set("proxy", &container, "")])
    }

    #[test]
    fn one_of_two_servers_is_a_warning() {
        check_master("kube-proxy", "203.0.113.2").assert_finds(Warning, "one of 2 API servers");
    }

    #[test]
    fn a_server_is_recognised_by_its_nodes_name() {
        check_master("kube-proxy", "master").assert_finds(Warning, "one of 2 API servers");
    }

    #[test]
    fn nodegate_fails_over() {
        check_master("nodegate, proxy", "203.0.113.2").assert_passes();
    }

    #[test]
    fn a_relay_on_the_node_passes() {
        check_master("kube-proxy", "localhost").assert_passes();
    }

    #[test]
    fn an_address_from_a_file_is_not_contacted() {
        check_master("kube-proxy", "203.0.113.9").assert_no_finding().assert_skips("may be a load balancer");
    }
}
