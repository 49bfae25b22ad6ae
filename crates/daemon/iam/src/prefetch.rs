//! Fetches credentials as soon as a pod is scheduled, so that they are there when it starts.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::web::Agent;

/// A burst of changes is dealt with in one pass.
const SPACING: Duration = Duration::from_millis(20);
/// Passes also keep credentials from being dropped as unwanted, so they come well within that time.
const LONGEST_SPACING: Duration = Duration::from_secs(10);

pub async fn follow_pods(agent: Arc<Agent>) {
    let (mut changes, mut warned_of) = (agent.callers.changes(), HashSet::new());
    loop {
        {
            let store = changes.borrow_and_update();
            agent.cache.keep(store.pods().filter(|pod| !pod.is_on_host_network).filter_map(|pod| {
                Some((agent.policy.assign(pod, store.allowed_roles(pod)).ok()?, pod.uid.as_str()))
            }));
            let misled = || store.pods().filter(|pod| pod.is_on_host_network && pod.role.is_some());
            for pod in misled().filter(|pod| !warned_of.contains(&pod.uid)) {
                agent.reporter.warn_of_host_network(pod);
            }
            warned_of = misled().map(|pod| pod.uid.clone()).collect();
        }
        tokio::time::sleep(SPACING).await;
        drop(tokio::time::timeout(LONGEST_SPACING, changes.changed()).await);
    }
}
