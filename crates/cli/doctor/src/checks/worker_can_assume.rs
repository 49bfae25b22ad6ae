//! `worker-can-assume`: workers whose own role can still assume pods' roles, although credentials servers do that.
//!
//! Only AWS knows. So a few workers ask STS for a few roles with their own credentials, as an intruder there would.

use iam_config::{Account, AssumeReport, PodFacts, RoleRequest, SERVER_NAME};
use model::iam::{self, AgentPolicy};
use model::{Api, BINARY, Workload, placement};

use crate::input::DaemonPod;
use crate::prelude::*;

/// Each denial is an entry in CloudTrail, so the numbers are small.
const MAX_WORKERS: usize = 5;
const MAX_ROLES: usize = 8;
const IMPACT: &str = "Whoever breaks into such a worker, or runs a host-network pod there, has those roles.";
const ADVICE: &str = "Take sts:AssumeRole out of the workers' IAM policy, and the workers' role out of those roles' \
                      trust policies. `nodegate explain --pod` prints the trust policy that a pod's role needs.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let Some(server) = iam::server_of(daemon) else { return };
    let Some((pods, api)) = daemon.require_pods(out).zip(cluster.source.api()) else { return };
    if cluster.options.max_probes == 0 {
        return out.skip("--max-probes=0 forbids asking any pod");
    }
    let state = pods.iter().find_map(|pod| Some(&pod.state.as_ref().ok()?.roles));
    let Some(agent) = out.require(AgentPolicy::new(&daemon.resolved, state)) else { return };
    if !agent.is_base_known {
        return out.skip("no agent has told its base ARN, which takes pods/proxy");
    }
    let Some(server) = out.require(cluster.source.require::<Workload>(&server)) else { return };
    let Some(requests) = out.require(roles_in_use(cluster, &agent)) else { return };
    if requests.is_empty() {
        return out.skip("no workload has a role to try");
    }
    let workers = sample(pods, cluster.nodes.as_deref().unwrap_or_default(), &server);
    let arguments = [agent.settings.upstream.to_string(), json!(requests).to_string()];
    let reports = model::parallel(&workers, |pod| ask(api, pod, &daemon.container.name, &arguments));
    let mut exposed = BTreeMap::<String, Vec<&str>>::new();
    for (pod, report) in workers.iter().zip(reports) {
        let Some(AssumeReport { assumed, undecided, .. }) = out.require(report) else { continue };
        undecided
            .iter()
            .for_each(|cause| out.skip(format_args!("STS gave no verdict on {}: {cause}", pod.node)));
        assumed.into_iter().for_each(|role| exposed.entry(role).or_default().push(&pod.node));
    }
    if !exposed.is_empty() {
        let found = format!(
            "With their own role, workers can assume {}, in a trial of {} on {}.",
            counted(exposed.len(), "role"),
            requests.len(),
            counted(workers.len(), "worker")
        );
        let roles = exposed.iter().map(|(role, nodes)| format!("{role} (from {})", short_list(nodes)));
        out.add(Warning, found, IMPACT, Fix::advice(ADVICE)).affecting("Roles", roles);
    }
}

/// The hub role, and the calls that the servers would make for some workloads. A worker could send the same tags and
/// external ID, so a trust policy's conditions do not keep it out.
fn roles_in_use(cluster: &Cluster, agent: &AgentPolicy) -> Result<Vec<RoleRequest>, model::Error> {
    let accounts = iam::account_roles(&cluster.source)?;
    let namespaces = cluster.namespaces.as_ref().map_err(Clone::clone)?;
    let namespaces = BTreeMap::from_iter(namespaces.iter().map(|it| (it.metadata.name.as_deref(), it)));
    let mut by_arn = BTreeMap::new();
    for workload in &cluster.workloads {
        let (namespace, name) = (workload.reference.namespace(), workload.reference.name());
        let service_account = &workload.service_account;
        let pod = PodFacts {
            namespace,
            name,
            service_account,
            uid: "doctor",
            node: "doctor",
            ..PodFacts::default()
        };
        let role = accounts.get(&(namespace.to_owned(), service_account.clone()));
        let account = role.map_or(Account::NoRole, |role| Account::Role(role));
        let pod = agent.annotated(pod, &workload.pod_annotations);
        if let Ok((request, _)) = agent.assign(&pod, account, namespaces.get(&Some(namespace)).copied()) {
            by_arn.entry(request.arn.clone()).or_insert(request);
        }
    }
    let mut requests = Vec::from_iter(by_arn.into_values());
    // Repeated runs then cover a cluster with many roles.
    fastrand::shuffle(&mut requests);
    let hub = agent.policy.hub_arn().map(|arn| RoleRequest {
        arn,
        session_name: SERVER_NAME.into(),
        ..Default::default()
    });
    Ok(hub.into_iter().chain(requests).take(MAX_ROLES).collect())
}

/// A few agents, at random, on nodes that run no server.
fn sample<'a>(pods: &'a [DaemonPod], nodes: &[placement::Node], server: &Workload) -> Vec<&'a DaemonPod> {
    let trusted =
        Vec::from_iter(nodes.iter().filter(|it| placement::runs_on(&server.pod_spec, it)).map(|it| &it.name));
    let mut workers = Vec::from_iter(pods.iter().filter(|pod| !trusted.contains(&&pod.node)));
    fastrand::shuffle(&mut workers);
    workers.sort_by_key(|pod| pod.not_ready.is_some());
    workers.truncate(MAX_WORKERS);
    workers
}

fn ask(
    api: &Api,
    pod: &DaemonPod,
    container: &str,
    [address, requests]: &[String; 2],
) -> Result<AssumeReport, String> {
    let command = [BINARY, "on-node", "assume-roles", address, requests];
    let execution =
        api.exec(&pod.reference, container, &command).map_err(|error| format!("pods/exec: {error}"))?;
    let report = serde_json::from_slice::<AssumeReport>(&execution.output).ok().filter(|it| it.version == 1);
    report.ok_or_else(|| {
        let errors = String::from_utf8_lossy(&execution.errors);
        format!("the agent on {} gave no report: {}", pod.node, errors.lines().last().unwrap_or("no output"))
    })
}
