//! Recognises the `kubernetes` Service among a daemon's API servers, and points a daemon at a better address.

use k8s_openapi::api::core::v1::ConfigMap;
use kubeconfig::ServerUrl;
use model::control_plane::is_service_name;
use model::daemon::{HOST_VARIABLE, PORT_VARIABLE, Server, ServerOrigin};

use crate::prelude::*;

/// The first address of each Service range that an installer defaults to.
const USUAL_CLUSTER_IPS: [&str; 8] =
    ["10.96.0.1", "10.0.0.1", "10.3.0.1", "10.32.0.1", "10.43.0.1", "10.100.0.1", "100.64.0.1", "172.20.0.1"];

/// The daemon's servers other than the `kubernetes` Service. If some are unknown, the check is skipped.
pub fn direct<'a>(cluster: &Cluster, daemon: &'a NodeDaemon, out: &mut Findings) -> Option<Vec<&'a Server>> {
    let servers = &daemon.resolved.servers;
    out.require(servers.unresolved.as_ref().map_or(Ok(()), Err))?;
    Some(servers.known.iter().filter(|server| !is_service(cluster, &server.url)).collect())
}

fn is_service(cluster: &Cluster, url: &ServerUrl) -> bool {
    match (url.address(), &cluster.control_plane.cluster_ips) {
        (Some(address), Ok(cluster_ips)) => cluster_ips.contains(&address.ip()),
        (Some(address), Err(_)) => address.port() == 443 && USUAL_CLUSTER_IPS.contains(&url.host()),
        (None, _) => is_service_name(url),
    }
}

/// Sets the variables from which a daemon without a kubeconfig takes its server. `authority` is `HOST:PORT`.
pub fn set_variables(daemon: &NodeDaemon, authority: &str) -> Command {
    let (host, port) = authority.rsplit_once(':').unwrap_or_default();
    let host = host.trim_matches(['[', ']']);
    let command = daemon.kubectl("set env").arg(format!("--containers={}", daemon.container.name));
    command.arg(format!("{HOST_VARIABLE}={host}")).arg(format!("{PORT_VARIABLE}={port}"))
}

/// Replaces `server` by the best known address, in the place where it is configured. `None` stands for the
/// ClusterIP that the kubelet gives every pod.
pub fn replace(cluster: &Cluster, daemon: &NodeDaemon, server: Option<&Server>) -> Fix {
    let control_plane = &cluster.control_plane;
    let (Some(best), Ok(all)) = (control_plane.best_address(), &control_plane.servers) else {
        let advice = "Give it the address of the API servers' load balancer, or of one of these, in its \
                      kubeconfig or in KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT.";
        return Fix::new(advice, [cluster.commands.kubectl("default", "get endpointslice kubernetes")]);
    };
    let origin = server.map_or(ServerOrigin::Environment, |server| server.origin);
    let is_one_of_all = server.and_then(|it| it.url.address()).is_some_and(|it| all.contains(&it));
    if daemon.program.is_nodegate() && (is_one_of_all || origin == ServerOrigin::Flag("api-server")) {
        let flags = Vec::from_iter(all.iter().map(|server| format!("--api-server=https://{server}")));
        return daemon.fix("Name each API server.", [daemon.patch_flags(&["api-server"], &flags)]);
    }
    let (url, restart) = (format!("https://{best}"), daemon.kubectl("rollout restart"));
    let commands = match (origin, server, &daemon.resolved.kubeconfig) {
        (ServerOrigin::Environment, ..) => vec![set_variables(daemon, &best)],
        (ServerOrigin::Flag(name), ..) => vec![daemon.patch_flags(&[name], &[format!("--{name}={url}")])],
        (_, Some(server), Some(Ok(file))) if file.object.is::<ConfigMap>() => {
            vec![cluster.commands.replace_text(&daemon.holder_of(file), &server.written, &url), restart]
        }
        _ if daemon.program.is_proxy() => vec![daemon.patch_flags(&[], &[format!("--master={url}")])],
        _ => {
            let advice = format!("Set the server in its kubeconfig's Secret to {url}, and then restart it.");
            return daemon.fix(advice, [restart]);
        }
    };
    daemon.fix(format!("Point it at {best}."), commands)
}
