//! Finds the IAM agent that serves a pod, and asks it and its servers what only they know.

use anyhow::{Context, Result, bail};
use model::daemon::{Daemon, PerNodeFlags, Program, Resolved};
use model::iam::{self, AgentPolicy, RoleState};
use model::{Api, ObjectRef, Source, Workload, WorkloadKind, status};

pub struct Agent {
    pub reference: ObjectRef,
    pub policy: AgentPolicy,
    /// The role that calls STS, if that is known.
    pub principal: Option<String>,
    /// Whether it has a pod on the node. `None` in files, and for a pod that has no node yet.
    pub covers_node: Option<bool>,
    /// Whether it uses credentials servers, and none is known to be ready. False in files.
    pub lacks_server: bool,
    /// Whether a pod of the agent has reported its state.
    pub has_reported: bool,
}

impl Agent {
    /// The one on `node`, or else any.
    pub fn find(source: &Source, node: Option<&str>) -> Result<Self> {
        let agents = source.filter_map(&WorkloadKind::DaemonSet.within(""), |it| {
            Daemon::recognise(&it).filter(|it| it.program.is_iam_agent())
        })?;
        let mut found = Vec::new();
        for agent in agents {
            let pods = source.api().map(|api| pods_of(api, &agent.workload, node)).transpose()?;
            found.push((agent, pods));
        }
        let best = found.into_iter().min_by_key(|(agent, pods)| {
            (pods.as_ref().is_some_and(Vec::is_empty), agent.program != Program::NodegateIam)
        });
        let (daemon, pods) =
            best.context("no DaemonSet runs an IAM agent, so on EC2 every pod gets its node's own role")?;
        let reference = daemon.workload.reference.clone();
        if daemon.program != Program::NodegateIam {
            bail!(
                "the pod is served by the {reference}, which runs {} and not nodegate",
                daemon.program.name()
            );
        }
        let state = source
            .api()
            .zip(pods.as_deref())
            .and_then(|(api, pods)| ask(api, pods, &daemon, "app-port", 8181));
        let (caller, lacks_server) = match (iam::server_of(&daemon), source.api()) {
            (Some(server), Some(api)) => match api.get::<Workload>(&server)? {
                Some(server) => (ask_server(api, &server), server.daemon_set_status.number_ready == 0),
                None => (None, true),
            },
            _ => (state.clone(), false),
        };
        let resolved = Resolved::new(daemon, PerNodeFlags::Sample, &|it| source.require(it));
        let policy = AgentPolicy::new(&resolved, state.as_ref())
            .map_err(|error| anyhow::anyhow!("the flags of the {reference} cannot be used: {error}"))?;
        Ok(Self {
            reference,
            policy,
            principal: caller.and_then(|it| it.principal),
            covers_node: pods.filter(|_| node.is_some()).map(|pods| !pods.is_empty()),
            lacks_server,
            has_reported: state.is_some(),
        })
    }
}

/// Those that are ready come first.
fn pods_of(api: &Api, daemon_set: &Workload, node: Option<&str>) -> Result<Vec<Workload>, model::Error> {
    let query = WorkloadKind::Pod.within(daemon_set.namespace()).labelled(&daemon_set.match_labels);
    let mut pods = api.list(&node.into_iter().fold(query, |query, node| query.on_node(node)))?;
    pods.sort_by_key(|pod| !status::is_ready(&pod.status));
    Ok(pods)
}

fn ask(
    api: &Api,
    pods: &[Workload],
    daemon: &Daemon,
    port_flag: &str,
    default_port: u16,
) -> Option<RoleState> {
    let port = daemon.flag(port_flag).map_or(Some(default_port), |it| it.parse().ok())?;
    api.proxy_get(&pods.first()?.reference, port, "/state").ok()
}

fn ask_server(api: &Api, server: &Workload) -> Option<RoleState> {
    ask(api, &pods_of(api, server, None).ok()?, &Daemon::any(server), "status-port", 8183)
}
