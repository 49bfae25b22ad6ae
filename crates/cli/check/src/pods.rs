//! The two pods that a check needs on a node.

use std::net::IpAddr;
use std::time::Duration;

use host::report::NodeReport;
use node_pods::{Failure, Network, PodError, Runner, RunningPod};

use crate::on_node::probe::{Probe, Reply, Request};
use crate::path::Family;

/// These two, and one that a rollout may need for the daemon. Without that room, the daemon's pod would evict another.
const ROOM: usize = 3;
/// A probe may overrun its timeout by one attempt. For a look-up, that is a second for each name server and domain.
const OVERRUN: Duration = Duration::from_secs(30);

pub struct NodePods {
    pub node: String,
    /// On the node's own network. It opens no port.
    pub on_host: RunningPod,
    /// On the pod network. It is a client and a server.
    pub server: RunningPod,
    /// The node's settings before `server` was started. The bridge plugin, for one, turns forwarding on for each new
    /// pod, which would hide that the node had none.
    pub first_report: Option<NodeReport>,
}

impl NodePods {
    pub fn start(runner: &Runner, node: &str) -> Result<Self, PodError> {
        runner.require_room(node, ROOM)?;
        let on_host = runner.start(runner.metadata(), node, Network::Host, &["serve"])?;
        let (first_report, metadata) = (report(&on_host), runner.metadata());
        let name = metadata.name.clone().unwrap_or_default();
        let server = runner.start(metadata, node, Network::Pod, &["serve", &name])?;
        Ok(Self { node: node.to_owned(), on_host, server, first_report })
    }

    pub fn is_lost(&self) -> bool {
        self.on_host.is_lost() || self.server.is_lost()
    }
}

/// The settings of the node of a pod on the host's network.
pub fn report(on_host: &RunningPod) -> Option<NodeReport> {
    NodeReport::from_json(&on_host.run(&["survey"], Duration::ZERO).ok()?).ok()
}

/// The pod's address of one family.
pub fn address(pod: &RunningPod, family: Family) -> Option<IpAddr> {
    pod.addresses.iter().copied().find(|ip| Family::of(*ip) == family)
}

/// Makes the probes from `pod`, each for up to `timeout`. Returns one reply for each.
pub fn probe(pod: &RunningPod, probes: Vec<Probe>, timeout: Duration) -> Result<Vec<Reply>, PodError> {
    let (count, timeout_millis) = (probes.len(), timeout.as_millis() as u64);
    let request = serde_json::json!(Request { timeout_millis, probes }).to_string();
    let replies = serde_json::from_str::<Vec<Reply>>(&pod.run(&["probe", &request], timeout + OVERRUN)?).ok();
    let unreadable = || Failure::new("gave an answer that cannot be read; use this release's image", "");
    replies.filter(|it| it.len() == count).ok_or_else(|| PodError::Failed(unreadable()))
}
