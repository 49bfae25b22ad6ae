//! Fetches credentials as soon as a pod is scheduled, so that they are cached when it starts.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::agent::Agent;
use crate::pod::{Pod, TokenVolume};

/// The pause after each pass, so that a burst of changes is handled in one.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// Each pass also marks the credentials as in use, so this must stay well below the cache's `IDLE_TIMEOUT`.
const MAX_INTERVAL: Duration = Duration::from_secs(10);

/// Runs for ever. It also warns, once each, of host-network pods that name a role, since they bypass the redirect.
pub async fn follow_pods(agent: Arc<Agent>) {
    let (mut changes, mut warned_uids) = (agent.callers.changes(), HashSet::new());
    loop {
        {
            let store = changes.borrow_and_update();
            let service = &agent.service;
            service.cache.prefetch(store.pods().filter(|pod| will_ask(&agent, pod)).filter_map(|pod| {
                Some((service.request(pod, service.assign(&store, pod).ok()?), pod.uid.as_str()))
            }));
            let with_ignored_role = || {
                store
                    .pods()
                    .filter(|pod| pod.is_on_host_network && pod.role.is_some() && !will_ask(&agent, pod))
            };
            for pod in with_ignored_role().filter(|pod| !warned_uids.contains(&pod.uid)) {
                agent.reporter.warn_of_host_network(pod);
            }
            warned_uids = with_ignored_role().map(|pod| pod.uid.clone()).collect();
        }
        tokio::time::sleep(MIN_INTERVAL).await;
        drop(tokio::time::timeout(MAX_INTERVAL, changes.changed()).await);
    }
}

/// A pod that IRSA serves asks STS itself. Its role need not trust us, so a call would only log a denial in CloudTrail.
fn will_ask(agent: &Agent, pod: &Pod) -> bool {
    match pod.token_volume {
        Some(TokenVolume::ContainerCredentials) if agent.verifier.is_some() => true,
        Some(TokenVolume::WebIdentity) if pod.role.is_none() => false,
        _ => !pod.is_on_host_network,
    }
}
