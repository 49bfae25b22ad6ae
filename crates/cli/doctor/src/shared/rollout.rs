//! How far a change has come on the nodes.

use install::Progress;

use crate::prelude::*;

/// What the record of `install` says of a component. Files hold no record that counts.
pub fn progress(cluster: &Cluster, component: Component) -> Result<Option<Progress>, install::Error> {
    if cluster.is_live() { Progress::read(&cluster.source, component) } else { Ok(None) }
}

/// How many nodes lack a pod of the DaemonSet's latest template, by the controller's count.
pub fn outdated_count(daemon: &NodeDaemon) -> usize {
    let status = &daemon.workload.daemon_set_status;
    let is_counted = status.observed_generation.is_some()
        && status.observed_generation == daemon.workload.metadata.generation;
    let count = status.current_number_scheduled - status.updated_number_scheduled.unwrap_or(0);
    usize::try_from(count).ok().filter(|_| is_counted).unwrap_or(0)
}

/// Whether `install` has paused the daemon's DaemonSet, and so decides which pods change.
pub fn is_driven_by_install(cluster: &Cluster, daemon: &NodeDaemon) -> bool {
    daemon.program.component().is_some_and(|it| matches!(progress(cluster, it), Ok(Some(_))))
}
