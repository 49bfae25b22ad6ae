//! How far this node has come in adopting namespace restrictions and IMDSv2.

use std::collections::BTreeSet;

use iam_config::{Settings, TokenRequirement};
use serde::{Deserialize, Serialize};

use crate::pod::Pod;

/// This is saved in the state file, so that a restart neither resumes a halted rollout nor halts one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutState {
    /// Whether restrictions have been on without taking a role from any running pod. After that, a pod that is
    /// denied its role no longer affects readiness.
    pub has_restricted: bool,
    /// The UIDs of the pods that ran before tokens were required. `None` while tokens are optional for all.
    pub exempt_from_tokens: Option<BTreeSet<String>>,
    /// The UIDs of the exempt pods that have since been served without a token.
    pub tokenless: BTreeSet<String>,
}

impl RolloutState {
    /// Updates the saved state for the flags of this run.
    pub fn apply_settings(&mut self, settings: &Settings) {
        self.has_restricted &= settings.roles.restrictions.is_some();
        self.exempt_from_tokens = match settings.tokens {
            TokenRequirement::NoPod => None,
            TokenRequirement::NewPods => return,
            TokenRequirement::EveryPod => Some(BTreeSet::new()),
        };
        self.tokenless.clear();
    }

    pub fn requires_token_of(&self, pod: &Pod) -> bool {
        self.exempt_from_tokens.as_ref().is_some_and(|exempt| !exempt.contains(&pod.uid))
    }
}
