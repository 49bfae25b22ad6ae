//! Refuses an IPVS scheduler that nodegate has no counterpart of.

use routing::Scheduler;

use crate::error::{Error, Result};
use crate::record::Objects;
use crate::snapshot::Snapshot;

/// Returns a note on what becomes of `ipvs.scheduler`, if that is in use.
pub fn check(snapshot: &Snapshot, wanted: &Objects) -> Result<Option<String>> {
    let resolved = snapshot.resolve(&wanted.daemon_set.daemon, &wanted.supporting);
    let Some(name) = resolved.config().and_then(|config| config.ipvs_scheduler()) else { return Ok(None) };
    match Scheduler::of_ipvs(name) {
        Some(scheduler) => Ok(Some(format!("IPVS's scheduler {name} becomes {scheduler}."))),
        None => Err(Error::stopped(format_args!(
            "ipvs.scheduler is '{:.40}', which nodegate does not have, so connections would go to other endpoints than \
             it asks for. Choose one with --set ipvs.scheduler=rr (round-robin), sh (source-hash) or lc \
             (least-connections), or choose at random with --set ipvs.scheduler=",
            name.escape_debug().to_string()
        ))),
    }
}

/// Whether the Services that name no scheduler will get `source-hash`, which not every kernel can run.
pub fn is_source_hash(snapshot: &Snapshot, wanted: &Objects) -> bool {
    let resolved = snapshot.resolve(&wanted.daemon_set.daemon, &wanted.supporting);
    resolved.config().is_some_and(|config| config.scheduler() == Scheduler::SourceHash)
}
