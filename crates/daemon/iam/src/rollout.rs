//! Halts a rollout at the first node on which stricter settings would cut off a pod that is already running.
//!
//! The agent halts the rollout by staying unready. Its progress is in [`RolloutState`].

use std::collections::BTreeSet;

use iam_config::TokenRequirement;

use crate::Error;
use crate::agent::Agent;
use crate::callers::{RolloutState, Store};
use crate::health::Condition;

/// Keeps the conditions `Roles` and `Tokens` up to date. It returns only if the agent must exit to halt the rollout,
/// which is so under the name `kube2iam`, whose DaemonSets have no readiness probe.
pub async fn check_running_pods(agent: &Agent) -> Error {
    let Agent { callers, readiness, settings, .. } = agent;
    callers.synced().await;
    let mut changes = callers.changes();
    // The UIDs of the pods that ran before this agent did.
    let existing: BTreeSet<_> =
        callers.store().pods().filter(|pod| !pod.addresses.is_empty()).map(|pod| pod.uid.clone()).collect();
    if settings.tokens == TokenRequirement::NewPods {
        callers.update_rollout(|RolloutState { exempt_from_tokens, tokenless, .. }| {
            exempt_from_tokens.get_or_insert_with(|| existing.clone()).retain(|it| existing.contains(it));
            tokenless.retain(|it| existing.contains(it));
            true
        });
    }
    loop {
        let (lost_roles, missing_tokens) = {
            let store = changes.borrow_and_update();
            (lost_roles(agent, &store, &existing), missing_tokens(&store))
        };
        match lost_roles {
            Some(error) if settings.is_named_kube2iam => return error,
            None if settings.roles.restrictions.is_some() => {
                callers.update_rollout(|state| !std::mem::replace(&mut state.has_restricted, true));
            }
            _ => {}
        }
        readiness.report(Condition::Roles, lost_roles.map(|error| error.to_string()));
        readiness.report(Condition::Tokens, missing_tokens);
        drop(changes.changed().await);
    }
}

fn lost_roles(agent: &Agent, store: &Store, existing: &BTreeSet<String>) -> Option<Error> {
    let pods = store.pods().filter(|pod| !store.rollout.has_restricted && existing.contains(&pod.uid));
    let losses = pods.filter_map(|pod| {
        Some(format!(
            "{pod} ({})",
            agent.service.policy.withdrawn_role(&pod.facts(), store.allowed_roles(pod))?
        ))
    });
    sorted_list(losses).map(Error::LostRoles)
}

fn missing_tokens(store: &Store) -> Option<String> {
    let pods = store.pods().filter(|pod| store.rollout.tokenless.contains(&pod.uid));
    let pods = sorted_list(pods.map(ToString::to_string))?;
    Some(format!(
        "pods ask without an IMDSv2 token, and their successors will be refused: {pods}; update their SDKs, or pass \
         --require-imdsv2=false"
    ))
}

/// The names joined by commas, or `None` if there is none.
fn sorted_list(names: impl Iterator<Item = String>) -> Option<String> {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    (!names.is_empty()).then(|| names.join(", "))
}
