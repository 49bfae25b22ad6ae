//! The pods of a nodegate daemon: their status in the API, and the state that each reports through `pods/proxy`.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use iam_config::BootReport;
use jiff::{SignedDuration, Timestamp};
use manifests::BOOT_GUARD;
use model::daemon::{Program, Resolved};
use model::{Api, Error, ObjectRef, Workload, WorkloadKind, placement, revisions, status};

/// A firewall between the control plane and the nodes makes every request hang, so they all share one timeout.
const TIMEOUT_PER_200_PODS: Duration = Duration::from_secs(3);
/// For how long a pod that is not ready is taken to be starting.
const STARTUP_TIME: SignedDuration = SignedDuration::from_secs(120);

pub type Pods = Vec<DaemonPod>;

pub struct DaemonPod {
    pub reference: ObjectRef,
    pub node: String,
    pub image: String,
    /// The hash of the DaemonSet's revision that it was made from.
    pub revision: Option<String>,
    pub boot_guard: BootGuard,
    /// Why the pod is not ready, such as `CrashLoopBackOff`. `None` if it is ready.
    pub not_ready: Option<String>,
    /// Whether the pod is not ready yet, has only just been started, and is not crashing.
    pub is_starting: bool,
    pub state: Result<State, NoState>,
    is_terminating: bool,
}

/// What the IAM agent's init container did to guard the node's next boot.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum BootGuard {
    /// The pod has no such init container.
    Absent,
    NotReported,
    Installed,
    /// It could not be installed, for this reason.
    Failed(String),
}

/// A daemon's answer to `GET /state`.
#[derive(Debug, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// For how long the daemon has been out of touch with the API.
    pub data_age_seconds: f64,
    /// What keeps it from being ready.
    #[serde(default)]
    pub pending: Vec<String>,
    /// How many Services have rules that the kernel refuses.
    #[serde(default)]
    pub services_set_aside: u64,
    /// How many endpoints fail its clients.
    #[serde(default)]
    pub suspect_endpoints: u64,
    /// Whether another proxy seems to run on the node.
    #[serde(default)]
    pub rival_proxy: bool,
    /// Its release. The first releases report none of the fields from here on.
    pub version: Option<String>,
    /// The API server that it is connected to.
    pub api_server: Option<String>,
    /// Whether its configuration file has changed, and it has not applied that.
    #[serde(default)]
    pub pending_restart: bool,
    /// Whether the changed file is invalid.
    #[serde(default)]
    pub invalid_config: bool,
    /// The settings with which the node carries no traffic, although its rules are right.
    #[serde(default)]
    pub faults: Vec<String>,
    /// What an IAM agent knows about roles.
    #[serde(flatten)]
    pub roles: model::iam::RoleState,
}

/// Why some pods reported no state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum NoState {
    #[error("they have not started")]
    NotStarted,
    #[error("that is past --max-probes, though their readiness was read")]
    NotAsked,
    #[error("their --app-port is only known inside the pod")]
    UnknownPort,
    #[error("their health port listens on loopback")]
    LoopbackPort,
    #[error("no answer came through pods/proxy within {0:.0?}")]
    TimedOut(Duration),
    #[error("doctor has no permission to get pods/proxy")]
    Forbidden,
    #[error("the API server cannot reach their port")]
    Unreachable,
    #[error("another program listens on their port")]
    OtherProgram,
}

impl DaemonPod {
    pub fn new(pod: &Workload) -> Self {
        let changed = status::ready_condition(&pod.status).and_then(|it| it.last_transition_time.as_ref());
        let since = changed.or(pod.metadata.creation_timestamp.as_ref());
        let is_recent = since.is_none_or(|since| Timestamp::now().duration_since(since.0) <= STARTUP_TIME);
        let waiting = status::containers(&pod.status).find_map(|it| status::waiting(it)?.reason.as_ref());
        let is_failing = waiting.is_some_and(|reason| reason.contains("BackOff") || reason.contains("Err"));
        let (is_ready, reason) = (status::is_ready(&pod.status), waiting.or(pod.status.phase.as_ref()));
        Self {
            reference: pod.reference.clone(),
            node: placement::node_of(&pod.pod_spec).to_owned(),
            image: pod.pod_spec.containers.first().and_then(|it| it.image.clone()).unwrap_or_default(),
            revision: pod.pod_labels.get(revisions::HASH_LABEL).cloned(),
            boot_guard: BootGuard::of(pod),
            not_ready: (!is_ready).then(|| reason.cloned().unwrap_or_default()),
            is_starting: !is_ready && is_recent && !is_failing,
            state: Err(if pod.status.pod_ip.is_some() { NoState::NotAsked } else { NoState::NotStarted }),
            is_terminating: pod.is_terminating(),
        }
    }

    /// What keeps the daemon from following the cluster, by its own state or, if it gave none, by its readiness.
    pub fn staleness(&self, max_data_age: Duration) -> Option<String> {
        match &self.state {
            Ok(state) if state.data_age_seconds > max_data_age.as_secs_f64() => {
                Some(format!("it has been out of touch with the API for over {max_data_age:?}"))
            }
            Ok(state) if state.services_set_aside > 0 => {
                Some("the kernel refuses some Services' rules".into())
            }
            _ if self.is_starting => None,
            Ok(state) if state.pending.is_empty() => None,
            Ok(state) => Some(format!("it is not ready, pending: {}", state.pending.join("; "))),
            Err(_) => Some(format!("its pod is not ready ({})", self.not_ready.as_ref()?)),
        }
    }
}

impl BootGuard {
    /// Reads the init container's termination message. A pod template is `Absent` or `NotReported`.
    pub fn of(pod: &Workload) -> Self {
        if !pod.pod_spec.init_containers.iter().flatten().any(|it| it.name == BOOT_GUARD) {
            return Self::Absent;
        }
        let guard = status::containers(&pod.status).find(|it| it.name == BOOT_GUARD);
        let message = guard.and_then(|it| it.state.as_ref()?.terminated.as_ref()?.message.as_deref());
        match serde_json::from_str(message.unwrap_or_default()) {
            Ok(BootReport { version: 1, open }) => open.map_or(Self::Installed, Self::Failed),
            _ => Self::NotReported,
        }
    }
}

/// Lists a DaemonSet's pods, or takes the given static `pods`, and asks up to `max_probes` for their state.
pub fn fetch(api: &Api, resolved: &Resolved, mut pods: Pods, max_probes: usize) -> Result<Pods, Error> {
    let owner = &resolved.daemon.workload;
    if !owner.is_pod() {
        api.for_each(&WorkloadKind::Pod.within(owner.namespace()).labelled(&owner.match_labels), |pod| {
            let mut owners = pod.metadata.owner_references.iter().flatten();
            if owners.all(|it| Some(&it.uid) == owner.metadata.uid.as_ref()) {
                pods.push(DaemonPod::new(&pod));
            }
        })?;
    }
    pods.retain(|pod| !pod.is_terminating);
    // Pods that are not ready come first. The rest are shuffled, so that repeated runs cover a large cluster.
    fastrand::shuffle(&mut pods);
    pods.sort_by_key(|pod| pod.not_ready.is_none());
    let started = pods.iter_mut().filter(|pod| matches!(pod.state, Err(NoState::NotAsked)));
    match state_port(resolved) {
        Ok(port) => probe(api, port, started.take(max_probes).collect()),
        Err(cause) => started.for_each(|pod| pod.state = Err(cause)),
    }
    pods.sort_by(|a, b| a.node.cmp(&b.node));
    Ok(pods)
}

fn state_port(resolved: &Resolved) -> Result<u16, NoState> {
    if resolved.daemon.program == Program::NodegateIam {
        return resolved.daemon.flag("app-port").unwrap_or("8181").parse().map_err(|_| NoState::UnknownPort);
    }
    match resolved.config().map(|config| config.health_address()) {
        Some(address) if address.ip().is_loopback() => Err(NoState::LoopbackPort),
        // If the configuration cannot be read, the default port is worth a try.
        address => Ok(address.map_or(10256, |address| address.port())),
    }
}

/// Sets each pod's `state`. Requests that still hang at the timeout are abandoned.
fn probe(api: &Api, port: u16, mut pods: Vec<&mut DaemonPod>) {
    let timeout = TIMEOUT_PER_200_PODS.mul_f64((pods.len() as f64 / 200.0).max(1.0));
    pods.iter_mut().for_each(|pod| pod.state = Err(NoState::TimedOut(timeout)));
    let requests = Vec::from_iter(pods.iter().map(|pod| pod.reference.clone()).enumerate());
    let (deadline, api, (sender, answers)) = (Instant::now() + timeout, api.clone(), mpsc::channel());
    std::thread::spawn(move || {
        model::parallel(&requests, |(index, pod)| {
            if Instant::now() < deadline {
                let _ = sender.send((*index, api.proxy_get(pod, port, "/state")));
            }
        })
    });
    while let Ok((index, answer)) = answers.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        pods[index].state = answer.map_err(|error| match error {
            Error::Status { code: 403, .. } => NoState::Forbidden,
            Error::Status { code: 404, .. } | Error::UnexpectedAnswer { .. } => NoState::OtherProgram,
            _ => NoState::Unreachable,
        });
    }
}
