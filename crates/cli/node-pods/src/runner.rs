//! Runs `nodegate on-node` in pods that need nothing but the image.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self as core, PodStatus};
use kube::core::ObjectMeta;
use model::{Api, BINARY, Image, ObjectRef, StringMap, Workload, WorkloadKind, status};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::owner::Owner;
use crate::temporary::Temporary;
use crate::wait::{PodError, Waiter};

const CONTAINER: &str = "check";
/// How long the pods outlast a killed command, besides the time that the work on one node may take.
const GRACE: Duration = Duration::from_secs(300);
/// The most timeouts that the work on one node may use up: a rollout moves the node between two rounds of checks.
const TIMEOUTS_PER_NODE: u32 = 5;

/// Which network a pod uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    /// Its own, without any privilege.
    Pod,
    /// The node's, with `NET_ADMIN` to read its rules.
    Host,
}

/// Runs pods of one image, in one namespace.
pub struct Runner {
    /// The cluster.
    pub api: Api,
    /// The pods' image and namespace.
    pub image: Image,
    start_timeout: Duration,
    lifetime: Duration,
    owner: Owner,
}

/// A pod in which commands can be run. It is deleted when this is dropped.
pub struct RunningPod {
    /// Its addresses, which on the host's network are the node's.
    pub addresses: Vec<IpAddr>,
    pod: Temporary,
    api: Api,
}

impl Runner {
    /// A pod may take `timeout` to start, which includes pulling the image.
    pub fn new(api: &Api, image: Image, timeout: Duration) -> Result<Self, model::Error> {
        let lifetime = GRACE + timeout * TIMEOUTS_PER_NODE;
        let owner = Owner::create(api, &unowned(&image), &image, lifetime)?;
        Ok(Self { api: api.clone(), image, start_timeout: timeout, lifetime, owner })
    }

    /// Gives pods less time to start, without shortening their life.
    pub fn starting_within(self, start_timeout: Duration) -> Self {
        Self { start_timeout, ..self }
    }

    /// The labels of every object that a runner makes.
    pub fn labels() -> StringMap {
        [("app.kubernetes.io/name", "nodegate"), ("app.kubernetes.io/component", "check")]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into()
    }

    /// The metadata of a further object that is to go when the pods do. Its name is random.
    pub fn metadata(&self) -> ObjectMeta {
        ObjectMeta { owner_references: Some(vec![self.owner.reference()]), ..unowned(&self.image) }
    }

    /// Tells the cluster that the command is still running. Call it for each node.
    pub fn renew(&self) -> Result<(), model::Error> {
        self.owner.renew(&self.api)
    }

    /// Fails unless the node could take `count` more pods.
    pub fn require_room(&self, node: &str, count: usize) -> Result<(), PodError> {
        let object: Option<core::Node> = self.api.get(&ObjectRef::of::<core::Node>("", node))?;
        let limit = object.and_then(|it| it.status?.allocatable?.get("pods")?.0.parse::<usize>().ok());
        let mut used = 0;
        self.api.for_each(&WorkloadKind::Pod.within("").on_node(node), |pod| {
            used += usize::from(!pod.has_finished)
        })?;
        match limit.filter(|limit| used + count > *limit) {
            Some(_) => Err(PodError::NoRoom(format!("under {count} of its maxPods are free"))),
            None => Ok(()),
        }
    }

    /// Runs `nodegate on-node ARGUMENTS` on the host's network, and returns its termination message.
    pub fn run_to_end(&self, node: &str, arguments: &[&str]) -> Result<String, PodError> {
        let pod = self.create(self.metadata(), node, Network::Host, "default", arguments)?;
        let waiter = Waiter::new(&self.api, &pod.object, self.start_timeout);
        loop {
            if let Some(message) = waiter.poll_success(CONTAINER)? {
                return Ok(message);
            }
        }
    }

    /// Starts `nodegate on-node ARGUMENTS`, which must keep running.
    pub fn start(
        &self,
        metadata: ObjectMeta,
        node: &str,
        network: Network,
        arguments: &[&str],
    ) -> Result<RunningPod, PodError> {
        self.wait_until_running(self.create(metadata, node, network, "default", arguments)?)
    }

    /// The same on the pod network, with another ServiceAccount than `default`. The pod gets no token of it.
    pub fn start_as(
        &self,
        account: &str,
        metadata: ObjectMeta,
        node: &str,
        arguments: &[&str],
    ) -> Result<RunningPod, PodError> {
        self.wait_until_running(self.create(metadata, node, Network::Pod, account, arguments)?)
    }

    fn wait_until_running(&self, pod: Temporary) -> Result<RunningPod, PodError> {
        let waiter = Waiter::new(&self.api, &pod.object, self.start_timeout);
        loop {
            if let Some(addresses) = waiter.poll("start", addresses_once_running)? {
                return Ok(RunningPod { addresses, pod, api: self.api.clone() });
            }
        }
    }

    fn create(
        &self,
        metadata: ObjectMeta,
        node: &str,
        network: Network,
        account: &str,
        arguments: &[&str],
    ) -> Result<Temporary, model::Error> {
        // A quota may refuse a pod that states no resources. Requests of zero fit any node.
        let resources =
            json!({"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "200m", "memory": "64Mi"}});
        let create = |resources| {
            let mut pod = self.pod(&metadata, node, network, arguments, resources);
            pod["spec"]["serviceAccountName"] = account.into();
            Temporary::create(&self.api, pod)
        };
        create(json!({}))
            .or_else(|error| if error.code() == Some(403) { create(resources) } else { Err(error) })
    }

    fn pod(
        &self,
        metadata: &ObjectMeta,
        node: &str,
        network: Network,
        arguments: &[&str],
        resources: Value,
    ) -> Value {
        let is_host = network == Network::Host;
        let container = json!({
            "resources": resources,
            "name": CONTAINER,
            "image": self.image.name,
            "imagePullPolicy": self.image.pull_policy,
            "command": ([&[BINARY, "on-node"], arguments].concat()),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsUser": if is_host { 0 } else { 65534 },
                "runAsNonRoot": !is_host,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"], "add": is_host.then_some(["NET_ADMIN"])},
                "readOnlyRootFilesystem": true,
                "seccompProfile": {"type": "RuntimeDefault"},
                "seLinuxOptions": is_host.then(|| json!({"type": "spc_t", "level": "s0"})),
            },
        });
        // A Secret cannot be used from another namespace, nor can an owner. A deadline then ends the pod.
        let is_elsewhere = metadata.owner_references.is_none();
        let secrets = self.image.pull_secrets.iter().filter(|_| !is_elsewhere);
        let spec = json!({
            "nodeName": node,
            "hostNetwork": is_host,
            "dnsPolicy": "ClusterFirstWithHostNet",
            "dnsConfig": {"options": [{"name": "timeout", "value": "1"}]},
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "activeDeadlineSeconds": is_elsewhere.then_some(self.lifetime.as_secs()),
            "imagePullSecrets": Vec::from_iter(secrets.map(|name| json!({"name": name}))),
            "containers": [container],
        });
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }
}

impl RunningPod {
    /// The pod's name.
    pub fn name(&self) -> &str {
        self.pod.object.name()
    }

    /// Whether the pod is gone, or on its way. A drain may have evicted it, or its node may have died.
    pub fn is_lost(&self) -> bool {
        let pod = self.api.get::<Workload>(&self.pod.object);
        pod.is_ok_and(|it| it.is_none_or(|pod| pod.is_terminating() || !status::is_ready(&pod.status)))
    }

    /// Runs `nodegate on-node ARGUMENTS` in the pod, which may take `duration`, and returns its output.
    pub fn run(&self, arguments: &[&str], duration: Duration) -> Result<String, PodError> {
        let command = [&[BINARY, "on-node"], arguments].concat();
        let execution = self.api.allowing(duration).exec(&self.pod.object, CONTAINER, &command)?;
        match execution.failure {
            None => Ok(String::from_utf8_lossy(&execution.output).into_owned()),
            Some(cause) => {
                let errors = String::from_utf8_lossy(&execution.errors);
                Err(PodError::Failed(Failure::new(format_args!("could not run a command: {cause}"), &errors)))
            }
        }
    }
}

fn unowned(image: &Image) -> ObjectMeta {
    ObjectMeta {
        name: Some(format!("nodegate-check-{:010x}", fastrand::u64(..1 << 40))),
        namespace: Some(image.namespace.clone()),
        // A service mesh's sidecar would carry the traffic in the node's place.
        annotations: Some(
            [("sidecar.istio.io/inject", "false"), ("linkerd.io/inject", "disabled")]
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .into(),
        ),
        labels: Some(Runner::labels()),
        ..ObjectMeta::default()
    }
}

fn addresses_once_running(status: &PodStatus) -> Option<Vec<IpAddr>> {
    let container = status.container_statuses.as_ref()?.iter().find(|it| it.name == CONTAINER)?;
    container.state.as_ref()?.running.as_ref().filter(|_| status::is_ready(status))?;
    let addresses = Vec::from_iter(status.pod_ips.iter().flatten().filter_map(|it| it.ip.parse().ok()));
    (!addresses.is_empty()).then_some(addresses)
}
