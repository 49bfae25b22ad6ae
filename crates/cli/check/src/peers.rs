//! The few nodes whose pods stay for the whole check, as the endpoints for every other node.

use std::collections::VecDeque;
use std::sync::Arc;

use node_pods::{PodError, Runner};

use crate::pods::NodePods;

/// Each node then has at least two others to choose from, so one broken node fails only its own check.
const COUNT: usize = 3;
/// How often more candidates are tried, to make up for nodes that are full or whose pods do not start.
const ROUNDS: usize = 2;

pub struct Peers {
    running: Vec<Arc<NodePods>>,
    candidates: VecDeque<String>,
}

impl Peers {
    /// The peers are the first of `candidates` that can run pods.
    pub fn new(candidates: VecDeque<String>) -> Self {
        Self { running: Vec::new(), candidates }
    }

    /// Replaces the peers that are lost, and returns all. Fails if there is none because pods cannot run.
    pub fn current(&mut self, runner: &Runner) -> Result<Vec<Arc<NodePods>>, PodError> {
        self.running.retain(|peer| !peer.is_lost());
        for _ in 0..ROUNDS {
            let missing = self.candidates.len().min(COUNT - self.running.len());
            let mut failure = None;
            for started in model::parallel(&Vec::from_iter(self.candidates.drain(..missing)), |it| {
                NodePods::start(runner, it)
            }) {
                match started {
                    Ok(pods) => self.running.push(Arc::new(pods)),
                    Err(PodError::NoRoom(_)) => {}
                    Err(error) => failure = Some(error),
                }
            }
            failure.filter(|_| self.running.is_empty()).map_or(Ok(()), Err)?;
        }
        Ok(self.running.clone())
    }
}
