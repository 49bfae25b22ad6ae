//! kiam's server, which is replaced along with its agent, and the flags of both in nodegate's words.

use k8s_openapi::api::apps::v1 as apps;
use manifests::{flag_groups, name_of_group};
use model::daemon::Daemon;
use model::roles::{Enforcement, RoleRules};
use model::{Object, Query, Source, Workload, WorkloadKind};

use crate::error::Result;

/// The default of the agent's `--port`.
pub const DEFAULT_PORT: &str = "3100";

/// The server, if the workload runs one.
pub fn recognise_server(workload: &Workload) -> Option<Daemon> {
    let daemon = Daemon::any(workload);
    let is_kiam =
        |path: &str| path.rsplit('/').next().and_then(|it| it.split([':', '@']).next()) == Some("kiam");
    let subcommand = match &daemon.arguments[..] {
        [program, subcommand, ..] if is_kiam(program) => subcommand,
        [subcommand, ..] if is_kiam(daemon.image()) => subcommand,
        _ => return None,
    };
    (subcommand.trim_start_matches('/') == "server").then_some(daemon)
}

/// The servers in `namespace`.
pub fn find_servers(source: &Source, namespace: &str) -> Result<Vec<Daemon>> {
    let mut servers = Vec::new();
    for kind in [WorkloadKind::DaemonSet, WorkloadKind::Deployment] {
        let query: Query<Workload> = kind.within(namespace);
        servers
            .extend(source.filter_map(&query, |it| recognise_server(&it).filter(|_| !it.is_terminating()))?);
    }
    Ok(servers)
}

/// The server among the objects of a backup.
pub fn server_among(objects: &[Object]) -> Option<Daemon> {
    let workloads = objects.iter().filter(|it| it.is::<apps::DaemonSet>() || it.is::<apps::Deployment>());
    workloads.filter_map(|it| it.cast()).find_map(|workload| recognise_server(&workload))
}

/// A switch as kiam reads it: the last of `--name` and `--no-name`.
fn is_on(daemon: &Daemon, name: &str) -> bool {
    let names = flag_groups(&daemon.arguments).map(name_of_group);
    names.filter(|it| it.strip_prefix("no-").unwrap_or(it) == name).last().is_some_and(|it| it == name)
}

/// The flags with which nodegate does what this agent and server do. It always makes the redirect itself, because a rule
/// from elsewhere would be missing on the nodes of the server.
pub fn translate(agent: &Daemon, server: &Daemon) -> Vec<String> {
    let port = agent.flag("port").unwrap_or(DEFAULT_PORT);
    let [own, servers] = [agent, server].map(|it| it.flag("prometheus-listen-addr")?.rsplit(':').next());
    // nodegate's agent also runs beside the server, which may hold that port.
    let metrics_port = own.filter(|_| own != servers || !server.workload.is_on_host_network());
    let session = iam_config::kiam_session_name(server.flag("session").unwrap_or("kiam"));
    let discovers = is_on(server, "role-base-arn-autodetect");
    let flags = [
        ("app-port", Some(port)),
        ("metrics-port", metrics_port.or(Some(port))),
        ("host-interface", agent.flag("host-interface")),
        ("log-format", is_on(agent, "json-log").then_some("json")),
        ("log-level", agent.flag("level")),
        ("auto-discover-base-arn", discovers.then_some("true")),
        ("base-role-arn", server.flag("role-base-arn").filter(|_| !discovers)),
        ("hub-role", server.flag("assume-role-arn")),
        ("iam-role-session-name", Some(&session)),
    ];
    flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))).collect()
}

/// What the server allows, given the rules of the nodegate that has its flags.
pub fn role_rules(server: &Daemon, nodegate: &RoleRules) -> RoleRules {
    nodegate.enforced(Enforcement::AsKiam { is_anchored: !is_on(server, "disable-strict-namespace-regexp") })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn workload(image: &str, line: &str) -> Workload {
        let container = json!({"image": image, "args": Vec::from_iter(line.split(' '))});
        model::Typed::from_json(json!({"kind": "Pod", "spec": {"containers": [container]}})).unwrap()
    }

    #[test]
    fn only_kiams_server_is_one() {
        for (image, line, expected) in [
            ("a.example/kiam:v4.2", "server --json-log", true),
            ("a.example/mirror", "/kiam server", true),
            ("a.example/kiam:v2", "/server", true),
            ("a.example/kiam:v4.2", "agent", false),
            ("a.example/minio", "server", false),
        ] {
            assert_eq!(recognise_server(&workload(image, line)).is_some(), expected, "{image} {line}");
        }
    }

    #[test]
    fn flags_are_translated_and_a_negated_switch_is_off() {
        let agent = Daemon::any(&workload(
            "kiam",
            "agent --json-log --no-json-log --level warn --host-interface=!eth0",
        ));
        let server = Daemon::any(&workload(
            "kiam",
            "server --role-base-arn-autodetect --assume-role-arn=hub --session=a/b",
        ));
        assert_eq!(
            translate(&agent, &server).join(" "),
            "--app-port=3100 --metrics-port=3100 --host-interface=!eth0 --log-level=warn \
             --auto-discover-base-arn=true --hub-role=hub --iam-role-session-name=kiam-a-b"
        );
    }
}
