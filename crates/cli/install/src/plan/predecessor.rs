//! Chooses the DaemonSet to replace, and backs it up.

use model::daemon::Program;
use terminal::short_list;

use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::record::Backup;
use crate::snapshot::Snapshot;
use crate::{handover, objects};

/// Fails if there are several.
pub fn at_most_one<'a>(
    daemon_sets: impl IntoIterator<Item = &'a DaemonSet>,
) -> Result<Option<&'a DaemonSet>> {
    let all = Vec::from_iter(daemon_sets);
    if all.len() < 2 {
        return Ok(all.first().copied());
    }
    Err(Error::stopped(format_args!(
        "{} do the same job, and one can be handled at most. Keep one of them, or swap the image in each",
        short_list(all.into_iter().map(DaemonSet::reference))
    )))
}

/// The predecessor that is in the cluster now.
pub fn live(snapshot: &Snapshot) -> Result<Option<&DaemonSet>> {
    let Some(live) = at_most_one(&snapshot.predecessors)? else { return Ok(None) };
    if live.daemon.program == Program::Kiam && snapshot.kiam_servers.len() > 1 {
        return Err(Error::stopped(format_args!(
            "{} are all kiam's servers, and one can be handled at most; delete those that are not in use",
            short_list(snapshot.kiam_servers.iter().map(|it| &it.workload.reference))
        )));
    }
    let in_handover =
        snapshot.record.iter().filter(|it| it.incumbent.is_some()).filter_map(|it| it.predecessor());
    at_most_one([live].into_iter().chain(in_handover.filter(|it| it.reference() != live.reference())))
}

/// The predecessor as it is now, without the changes of a handover that is under way.
pub fn back_up(snapshot: &Snapshot, live: &DaemonSet) -> Backup {
    let record = snapshot.record.as_ref();
    let mut object = objects::without_server_fields(live.object.clone());
    object.edit(|it| {
        let had_affinity = handover::remove_affinity(it, snapshot.component);
        match record.filter(|it| it.incumbent.is_some()).and_then(|it| it.predecessor()) {
            Some(earlier) => it.spec.update_strategy = earlier.update_strategy().cloned(),
            // The record of that handover is lost, and with it the original strategy.
            None if had_affinity => handover::set_update_strategy(it, "RollingUpdate"),
            None => {}
        }
    });
    let mut companions: Vec<_> =
        snapshot.predecessor_needs.iter().filter_map(|it| snapshot.object(it).cloned()).collect();
    for earlier in record.and_then(|it| it.replaced.as_ref()).into_iter().flat_map(|it| &it.companions) {
        if companions.iter().all(|it| **it != **earlier) {
            companions.push(earlier.clone());
        }
    }
    Backup { daemon_set: object.into(), companions }
}
