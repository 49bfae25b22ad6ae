//! Simulated agents, each with the real agent's cache and its real client of the servers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::iam::simulation::{PodRef, SimulatedAgent};
use tokio::task::JoinSet;

/// How often an agent goes through its pods when nothing changes.
const PREFETCH_INTERVAL: Duration = Duration::from_secs(10);

/// A node that has no machine.
pub struct SimulatedNode {
    pub name: String,
    pub token_file: PathBuf,
    /// Each pod with its role's ARN.
    pub pods: Vec<(PodRef, String)>,
}

pub struct Outcome {
    /// For each pod that asked while its agent had no credentials for it, how long it waited.
    pub waits: Vec<Duration>,
    pub failures: usize,
    /// The pods that had no credentials at the deadline.
    pub unserved: usize,
}

/// Starts the agents at once, and returns when each has all its pods' credentials. Meanwhile, a pod that has none yet
/// asks for them at each `ask_interval`.
pub async fn run(
    nodes: &[SimulatedNode],
    directory: &BTreeMap<String, String>,
    ask_interval: Duration,
    deadline: Instant,
) -> Outcome {
    let start =
        |node: &SimulatedNode| Arc::new(SimulatedAgent::new(&node.name, node.token_file.clone(), directory));
    let agents = Vec::from_iter(nodes.iter().map(start));
    let mut lacking = Vec::from_iter(
        nodes.iter().zip(&agents).flat_map(|(node, agent)| node.pods.iter().map(move |pod| (agent, pod))),
    );
    let (mut asks, mut random, mut next_prefetch) =
        (JoinSet::new(), fastrand::Rng::with_seed(1), Instant::now());
    let mut ticks = tokio::time::interval(ask_interval);
    loop {
        ticks.tick().await;
        if Instant::now() >= next_prefetch {
            nodes.iter().zip(&agents).for_each(|(node, agent)| agent.prefetch(&node.pods));
            next_prefetch += PREFETCH_INTERVAL;
        }
        lacking.retain(|(agent, (pod, arn))| !agent.has_credentials(pod, arn));
        let Some((agent, (pod, arn))) = random.choice(&lacking).filter(|_| Instant::now() < deadline) else {
            break;
        };
        let (agent, pod, arn, asked_at) = (Arc::clone(agent), pod.clone(), arn.clone(), Instant::now());
        asks.spawn(async move { (agent.ask(&pod, &arn).await.is_err(), asked_at.elapsed()) });
    }
    let (failed, waits): (Vec<_>, _) = asks.join_all().await.into_iter().unzip();
    Outcome { waits, failures: failed.into_iter().filter(|it| *it).count(), unserved: lacking.len() }
}
