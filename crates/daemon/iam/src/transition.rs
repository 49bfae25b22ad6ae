//! Halts a rollout at the first node on which stricter settings would cut off a pod that is already running.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::callers::{Pod, Store};
use crate::health::Condition;
use crate::web::Agent;
use crate::{Error, Settings};
use iam_config::TokenRequirement;

/// How far this node has come. It is saved, so that a restart neither ends a halt nor begins one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Transition {
    /// Whether restrictions have been in force with no running pod the worse for it. From then on, a pod that is
    /// refused its role is one that should be.
    has_restricted: bool,
    /// The UIDs of the pods that ran before tokens were required. `None` while they are not.
    exempt_from_tokens: Option<BTreeSet<String>>,
    /// Those of them that have since been served without one.
    tokenless: BTreeSet<String>,
}

impl Transition {
    /// Takes in this run's settings.
    pub fn begin(&mut self, settings: &Settings) {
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

    /// Notes that an exempt pod was served without a token, and says whether that is news.
    pub fn note_tokenless(&mut self, pod: &Pod) -> bool {
        self.tokenless.insert(pod.uid.clone())
    }
}

/// Returns only if the daemon must exit: kube2iam's DaemonSets have no readiness probe that could halt a rollout.
pub async fn follow(agent: Arc<Agent>) -> Error {
    let Agent { callers, health, settings, .. } = &*agent;
    callers.synced().await;
    let mut changes = callers.changes();
    let running = |store: &Store| {
        store.pods().filter(|pod| !pod.addresses.is_empty()).map(|pod| pod.uid.clone()).collect()
    };
    let inherited: BTreeSet<_> = running(&changes.borrow());
    if settings.tokens == TokenRequirement::NewPods {
        callers.edit(|store| {
            let Transition { exempt_from_tokens, tokenless, .. } = &mut store.transition;
            exempt_from_tokens.get_or_insert_with(|| inherited.clone()).retain(|it| inherited.contains(it));
            tokenless.retain(|it| inherited.contains(it));
            true
        });
    }
    loop {
        let [roles, tokens] = {
            let store = changes.borrow_and_update();
            [lost_role(&agent, &store, &inherited), missing_token(&store)]
        };
        if let Some(loss) = roles.as_ref().filter(|_| settings.is_named_kube2iam) {
            return Error::LostRoles(loss.clone());
        }
        if roles.is_none() && settings.roles.restrictions.is_some() {
            callers.edit(|store| !std::mem::replace(&mut store.transition.has_restricted, true));
        }
        health.report(Condition::Roles, roles);
        health.report(Condition::Tokens, tokens);
        drop(changes.changed().await);
    }
}

fn lost_role(agent: &Agent, store: &Store, inherited: &BTreeSet<String>) -> Option<String> {
    if store.transition.has_restricted {
        return None;
    }
    let loss = |pod: &Arc<Pod>| {
        Some(format!("{pod} ({})", agent.policy.withdrawn_role(pod, store.allowed_roles(pod))?))
    };
    let pods = listed(store.pods().filter(|pod| inherited.contains(&pod.uid)).filter_map(loss))?;
    Some(format!(
        "pods that were already running have lost their roles, which their namespaces do not allow: {pods}; allow \
         them as `nodegate doctor` advises, delete those pods, or pass --namespace-restrictions=false"
    ))
}

fn missing_token(store: &Store) -> Option<String> {
    let users = store.pods().filter(|pod| store.transition.tokenless.contains(&pod.uid));
    let pods = listed(users.map(ToString::to_string))?;
    Some(format!(
        "pods ask without an IMDSv2 token, and their successors will be refused: {pods}; update their SDKs, or pass \
         --require-imdsv2=false"
    ))
}

fn listed(names: impl Iterator<Item = String>) -> Option<String> {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    (!names.is_empty()).then(|| names.join(", "))
}
