//! `bootstrap-loop` and `single-api-server`: the addresses from which a daemon starts.

use std::net::SocketAddr;

use client::ServerUrl;
use ops::daemons::{Program, is_unresolved};
use ops::servers::authority;
use ops::terminal::short_list;

use super::control_plane::ControlPlane;
use crate::inventory::Kind;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::shell::Command;
use crate::subject::Subject;
use crate::{Report, Scene};

const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";
/// The first address of the Service ranges that installers default to.
const USUAL_CLUSTER_IPS: [&str; 8] =
    ["10.96.0.1", "10.0.0.1", "10.3.0.1", "10.32.0.1", "10.43.0.1", "10.100.0.1", "100.64.0.1", "172.20.0.1"];
/// Each may take a connection's time limit.
const MOST_TRIED: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Flag(&'static str),
    Kubeconfig,
    Environment,
}

/// A server that the daemon is told of.
struct Seed {
    url: ServerUrl,
    written: String,
    origin: Origin,
}

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, plane: &ControlPlane, report: &mut Report) {
    let (program, label) = (subject.daemon.program, &subject.label);
    let ids = [Id::SingleApiServer, Id::BootstrapLoop];
    let Some(seeds) = report.need(&ids[..=usize::from(program.is_proxy())], label, seeds(subject)) else {
        return;
    };
    let (looping, direct): (Vec<_>, Vec<_>) = seeds.iter().partition(|seed| is_service(&seed.url, plane));
    if !direct.is_empty() {
        if let (true, Err(reason)) = (program.is_proxy(), &plane.cluster_ips)
            && direct.iter().all(|seed| seed.url.address().is_some_and(|it| it.port() == 443))
        {
            report.skip(&[Id::BootstrapLoop], label, reason);
        }
        check_direct(scene, subject, &direct, plane, report);
    } else if program.is_proxy() {
        let evidence = match looping.first() {
            Some(seed) if seed.url.address().is_some() && plane.cluster_ips.is_err() => {
                format!("Its server is {}, the usual ClusterIP of the kubernetes Service.", seed.url)
            }
            Some(seed) => format!("Its server is {}, which is the kubernetes Service.", seed.url),
            None => format!(
                "No kubeconfig names its server, and it does not set {HOST_VARIABLE}, so that is the \
                 ClusterIP of the kubernetes Service."
            ),
        };
        report.add(label.finding(Id::BootstrapLoop, Severity::Critical, evidence).so(
            "That address works only once a proxy has programmed it. On a new or rebooted node the proxy \
             never syncs, and no Service works there.",
            repoint(scene, subject, looping.first().copied(), plane),
        ));
    }
}

fn check_direct(
    scene: &Scene<'_>,
    subject: &Subject<'_>,
    seeds: &[&Seed],
    plane: &ControlPlane,
    report: &mut Report,
) {
    let (daemon, label, id) = (&subject.daemon, &subject.label, Id::SingleApiServer);
    // A relay or a balancer on the node itself.
    let is_local =
        |it: &&Seed| it.url.address().map_or(host(&it.url) == "localhost", |it| it.ip().is_loopback());
    if seeds.iter().any(is_local) {
        return;
    }
    let Some(servers) = report.need(&[id], label, plane.servers.as_ref()) else { return };
    let fails_over = match daemon.program {
        Program::NodegateProxy => !daemon.switch("no-api-discovery"),
        Program::NodegateIam => {
            daemon.switch("api-discovery")
                || !daemon.arguments.iter().any(|it| it.starts_with("--api-discovery"))
        }
        _ => false,
    };
    let (mut pinned, mut gone, mut has_other) = (Vec::new(), Vec::new(), false);
    for (index, seed) in seeds.iter().enumerate() {
        let is_declared = [&plane.endpoint, &plane.own].into_iter().flatten().any(|it| *it == seed.url);
        let address = seed.url.address().or_else(|| server_by_node_name(scene, &seed.url, servers));
        let answer = match address {
            Some(address) if servers.contains(&address) => {
                pinned.push((address, *seed));
                continue;
            }
            Some(address) if index < MOST_TRIED => plane.answers(address).or(is_declared.then_some(true)),
            _ => (is_declared || fails_over).then_some(true),
        };
        match answer {
            Some(false) => gone.push(*seed),
            Some(true) => has_other = true,
            None => {
                has_other = true;
                report.skip(
                    &[id],
                    label,
                    format!("{} may be a load balancer, which cannot be told from here", seed.url),
                );
            }
        }
    }
    if let Some(seed) = gone.first() {
        let (urls, listed) = (short_list(gone.iter().map(|it| &it.url)), short_list(servers));
        let evidence =
            format!("It is told of {urls}, where nothing answers. The cluster's API servers are {listed}.");
        let (severity, consequence) = match (has_other || !pinned.is_empty(), fails_over) {
            (true, _) => (Severity::Note, "It has another address, but may waste time on this one."),
            (_, true) => {
                (Severity::Warning, "Nodes that remember other servers go on, but a new node finds none.")
            }
            _ => (Severity::Critical, "It hears of no changes, and cannot start on a new node."),
        };
        report.add(
            label.finding(id, severity, evidence).so(consequence, repoint(scene, subject, Some(seed), plane)),
        );
    }
    pinned.sort_by_key(|(address, _)| *address);
    pinned.dedup_by_key(|(address, _)| *address);
    if let ([(_, seed)], false, false, 2..) = (&pinned[..], has_other, fails_over, servers.len()) {
        let mend = match daemon.program.is_nodegate() || plane.balancer().is_some() {
            true => repoint(scene, subject, Some(seed), plane),
            false if daemon.program == Program::Other => {
                scene.mender.edit(subject, "Point it at a load balancer, or at `nodegate relay` on its node.")
            }
            false => Mend::new(
                "Point it at a load balancer or at `nodegate relay`; or replace it with nodegate, which \
                 fails over.",
                [scene.mender.nodegate("install --help")],
            ),
        };
        let evidence = format!("It uses only {}, which is one of {} API servers.", seed.url, servers.len());
        report.add(label.finding(id, Severity::Warning, evidence).so(
            "While that one is down it hears of no changes on any node, although the cluster is up.",
            mend,
        ));
    }
}

/// None if it is left to the address that the kubelet gives every pod.
fn seeds(subject: &Subject<'_>) -> Result<Vec<Seed>, String> {
    let daemon = &subject.daemon;
    let mut written: Vec<(String, Origin)> = Vec::new();
    let master = daemon.flag("master").filter(|url| !url.is_empty() && daemon.program.is_proxy());
    match (master, subject.access.kubeconfig.as_ref()?, &subject.access.server) {
        (Some(url), ..) => written.push((url.to_owned(), Origin::Flag("master"))),
        (_, _, Some(Ok(url))) => written.push((url.clone(), Origin::Kubeconfig)),
        (_, Some(Err(absence)), _) => return Err(absence.reason()),
        (_, Some(Ok(file)), Some(Err(_))) => return Err(format!("{} cannot be used", file.key)),
        (None, ..) => match daemon.variable(HOST_VARIABLE).map(|it| it["value"].as_str()) {
            Some(Some(host)) => {
                let port = daemon.variable(PORT_VARIABLE).map_or(Some("443"), |it| it["value"].as_str());
                let port = port.ok_or(format!("only the pod knows {PORT_VARIABLE}"))?;
                written.push((authority(host, port), Origin::Environment));
            }
            None if daemon.container["envFrom"][0].is_null() || daemon.flag("api-server").is_some() => {}
            _ => return Err(format!("only the pod knows {HOST_VARIABLE}")),
        },
    }
    // kube2iam takes the flag only together with a token.
    if daemon.program.is_nodegate()
        || daemon.program == Program::Kube2iam && daemon.flag("api-token").is_some()
    {
        let listed =
            daemon.flags("api-server").flat_map(|list| list.split(',')).filter(|url| !url.is_empty());
        written.extend(listed.map(|url| (url.to_owned(), Origin::Flag("api-server"))));
    }
    let seed = |(written, origin): (String, Origin)| match is_unresolved(&written) {
        true => Err("only the pod knows its server's address".to_owned()),
        false => Ok(Seed { url: ServerUrl::parse(&written, true)?, written, origin }),
    };
    written.into_iter().map(seed).collect()
}

fn host(url: &ServerUrl) -> String {
    url.authority().rsplit_once(':').unwrap_or_default().0.trim_end_matches('.').to_lowercase()
}

fn is_service(url: &ServerUrl, plane: &ControlPlane) -> bool {
    match (url.address(), &plane.cluster_ips) {
        (Some(address), Ok(cluster_ips)) => cluster_ips.contains(&address.ip()),
        (Some(address), Err(_)) => address.port() == 443 && USUAL_CLUSTER_IPS.contains(&host(url).as_str()),
        (None, _) => {
            let host = host(url);
            ["kubernetes", "kubernetes.default"].contains(&host.as_str())
                || host.starts_with("kubernetes.default.svc")
        }
    }
}

/// The server on the Node of this name. Names are not looked up, since a node may resolve them differently.
fn server_by_node_name(scene: &Scene<'_>, url: &ServerUrl, servers: &[SocketAddr]) -> Option<SocketAddr> {
    let (host, machines) = (host(url), scene.inventory.machines.as_ref().ok()?);
    let machine = machines.iter().find(|it| it.node.name == host || it.addresses.contains(&host))?;
    let is_there = |server: &SocketAddr| {
        machine.addresses.contains(&server.ip().to_string())
            && url.authority().ends_with(&format!(":{}", server.port()))
    };
    servers.iter().copied().find(is_there)
}

/// Gives a daemon that uses its ServiceAccount a server other than the ClusterIP.
pub fn set_server(scene: &Scene<'_>, subject: &Subject<'_>, authority: &str) -> Command {
    let (host, port) = authority.rsplit_once(':').unwrap_or_default();
    let command = scene.mender.on_daemon("set env", subject);
    let command =
        command.word(format!("--containers={}", ops::json::text(&subject.daemon.container["name"])));
    command
        .word(format!("{HOST_VARIABLE}={}", host.trim_matches(['[', ']'])))
        .word(format!("{PORT_VARIABLE}={port}"))
}

fn repoint(scene: &Scene<'_>, subject: &Subject<'_>, seed: Option<&Seed>, plane: &ControlPlane) -> Mend {
    let mender = &scene.mender;
    let (Some(best), Ok(servers)) = (plane.best(), &plane.servers) else {
        let advice = format!(
            "Give it the address of the API servers' load balancer, or of one of these, in its kubeconfig \
             or in {HOST_VARIABLE} and {PORT_VARIABLE}."
        );
        return Mend::new(advice, [mender.kubectl("default", "get endpointslice kubernetes")]);
    };
    let origin = seed.map_or(Origin::Environment, |seed| seed.origin);
    let is_alive = seed.and_then(|it| it.url.address()).is_some_and(|address| servers.contains(&address));
    if subject.daemon.program.is_nodegate() && (is_alive || origin == Origin::Flag("api-server")) {
        let flags: Vec<_> = servers.iter().map(|server| format!("--api-server=https://{server}")).collect();
        return mender.change(
            subject,
            "Name each API server.",
            [mender.flags(subject, &["api-server"], &flags)],
        );
    }
    let (advice, url) = (format!("Point it at {best}."), format!("https://{best}"));
    match (origin, seed, &subject.access.kubeconfig) {
        (Origin::Environment, ..) => mender.change(subject, advice, [set_server(scene, subject, &best)]),
        (Origin::Flag(name), ..) => {
            mender.change(subject, advice, [mender.flags(subject, &[name], &[format!("--{name}={url}")])])
        }
        (_, Some(seed), Ok(Some(Ok(file)))) if file.holder.0 == Kind::CONFIG_MAP => {
            let replace = mender.replace_text(subject.home(), &file.holder.1, &seed.written, &url);
            mender.change(subject, advice, [replace, mender.on_daemon("rollout restart", subject)])
        }
        _ if subject.daemon.program.is_proxy() => {
            mender.change(subject, advice, [mender.flags(subject, &[], &[format!("--master={url}")])])
        }
        _ => mender.change(
            subject,
            format!("Set the server in its kubeconfig's Secret to {url}, and then restart it."),
            [mender.on_daemon("rollout restart", subject)],
        ),
    }
}
