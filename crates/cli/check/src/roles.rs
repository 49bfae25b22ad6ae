//! Finds out whether pods on a node get the AWS keys that they ask for.
//!
//! A running pod cannot be made to ask. So a stand-in does, with the same namespace, ServiceAccount and
//! annotations.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::core::ObjectMeta;
use model::daemon::{Daemon, has_variable};
use model::roles::{RoleRules, RoleUse};
use model::{Source, StringMap, Workload, WorkloadKind, iam};
use node_pods::{Failure, PodError, Runner, RunningPod};

/// How many combinations of namespace and role are tried.
const MAX_ROLES: usize = 3;
const FETCH_DURATION: Duration = Duration::from_secs(30);

/// The stand-in pods on one node.
pub struct RoleCheck {
    stand_ins: Vec<(String, RunningPod)>,
    metadata_address: String,
    /// For each stand-in that could not start, who it stood for and why.
    pub not_started: Vec<String>,
}

/// What a stand-in has in common with the pod that it stands for.
struct StandIn {
    who: String,
    namespace: String,
    account: String,
    annotations: StringMap,
}

/// What one stand-in got.
pub struct RoleResult {
    /// Such as "a pod in shop with the role web".
    pub who: String,
    /// The role whose keys it got, or why it got none.
    pub outcome: Result<String, Failure>,
}

impl RoleCheck {
    /// Starts stand-ins for a few pods that name a role, preferably those on `node`. `agent` is the one that serves now.
    /// Returns `None` if no pod has a role.
    pub fn start(runner: &Runner, node: &str, agent: &Daemon) -> Result<Option<Self>, PodError> {
        let first_address = agent.flags("metadata-addr").next().and_then(|list| list.split(',').next());
        let metadata_address = first_address.unwrap_or("169.254.169.254").to_owned();
        if has_variable(&metadata_address) {
            return Err(PodError::Failed(Failure::new("cannot be told the agent's --metadata-addr", "")));
        }
        let mut wanted = roles_in_use(runner, node, agent)?;
        if iam::has_default_role(agent) {
            wanted.push(StandIn {
                who: "a pod with the default role".to_owned(),
                namespace: runner.image.namespace.clone(),
                account: "default".to_owned(),
                annotations: StringMap::new(),
            });
        }
        // One more is for the agent's own pod, which would otherwise evict another.
        runner.require_room(node, wanted.len() + 1)?;
        let started = model::parallel(&wanted, |StandIn { namespace, account, annotations, .. }| {
            let mut metadata = ObjectMeta { namespace: Some(namespace.clone()), ..runner.metadata() };
            metadata.owner_references.take_if(|_| *namespace != runner.image.namespace);
            metadata.annotations.get_or_insert_default().extend(annotations.clone());
            runner.start_as(account, metadata, node, &["serve"])
        });
        // A policy may keep a stand-in out of one namespace.
        let (mut stand_ins, mut not_started, mut last_error) = (Vec::new(), Vec::new(), None);
        for (StandIn { who, .. }, outcome) in wanted.iter().zip(started) {
            match outcome {
                Ok(pod) => stand_ins.push((who.clone(), pod)),
                Err(error) => not_started.push(format!("{who}: {}", last_error.insert(error))),
            }
        }
        if stand_ins.is_empty() {
            return last_error.map_or(Ok(None), Err);
        }
        Ok(Some(Self { stand_ins, metadata_address, not_started }))
    }

    /// Has each stand-in ask for keys.
    pub fn run(&self) -> Result<Vec<RoleResult>, PodError> {
        let ask = |(who, pod): &(String, RunningPod)| {
            let outcome = match pod.run(&["credentials", &self.metadata_address], FETCH_DURATION) {
                Ok(role) => Ok(role.trim().to_owned()),
                Err(PodError::Failed(failure)) => Err(failure),
                Err(other) => return Err(other),
            };
            Ok(RoleResult { who: who.clone(), outcome })
        };
        model::parallel(&self.stand_ins, ask).into_iter().collect()
    }
}

/// The stand-ins for a few pods that have a role, from their own annotation or from their ServiceAccount.
fn roles_in_use(runner: &Runner, node: &str, agent: &Daemon) -> Result<Vec<StandIn>, PodError> {
    let rules = RoleRules::of(agent);
    let keys = [&*rules.role_key, agent.flag("iam-external-id").unwrap_or("iam.amazonaws.com/external-id")];
    let accounts = match agent.program.is_nodegate() {
        true => iam::account_roles(&Source::Cluster(runner.api.clone()))?,
        false => BTreeMap::new(),
    };
    let role_of = |pod: &Workload| match pod.pod_annotations.get(&rules.role_key) {
        Some(own) => RoleUse::of(pod, &rules).is_some_and(|it| it.is_running).then(|| own.clone()),
        None if pod.has_finished || pod.is_on_host_network() || iam::has_web_identity(pod) => None,
        None => accounts.get(&(pod.namespace().to_owned(), pod.service_account().to_owned())).cloned(),
    };
    let mut found = BTreeMap::new();
    // Listing every pod is slow, so it is only done if the node has none with a role.
    for query in [WorkloadKind::Pod.within("").on_node(node), WorkloadKind::Pod.within("")] {
        runner.api.for_each(&query, |mut pod| {
            let Some(role) = role_of(&pod).filter(|_| found.len() < MAX_ROLES) else { return };
            let (namespace, account) = (pod.namespace().to_owned(), pod.service_account().to_owned());
            let who = format!("a pod in {namespace} with the role {role}");
            pod.pod_annotations.retain(|key, _| keys.contains(&key.as_str()));
            found.insert(who.clone(), StandIn { who, namespace, account, annotations: pod.pod_annotations });
        })?;
        if !found.is_empty() {
            break;
        }
    }
    Ok(found.into_values().collect())
}
