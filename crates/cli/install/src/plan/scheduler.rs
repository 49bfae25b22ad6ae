//! Refuses an IPVS scheduler that nodegate has no counterpart of.

use proxy_config::Mode;
use routing::Scheduler;

use crate::error::{Error, Result};
use crate::record::Objects;
use crate::snapshot::Snapshot;

/// Returns a note on what becomes of `ipvs.scheduler`, in ipvs mode.
pub fn check(snapshot: &Snapshot, wanted: &Objects) -> Result<Option<String>> {
    let resolved = snapshot.resolve(&wanted.daemon_set.daemon, &wanted.supporting);
    let Some(config) = resolved.config() else { return Ok(None) };
    let Some(name) = config.ipvs_scheduler() else {
        let is_first = snapshot.nodegate.is_empty() && config.mode() == Mode::Ipvs;
        return Ok((is_first && config.scheduler() == Scheduler::Random).then(|| {
            "ipvs.scheduler is empty, so endpoints will be chosen at random, where IPVS took them in turn. To keep \
             that, add --set ipvs.scheduler=rr."
                .to_owned()
        }));
    };
    match Scheduler::of_ipvs(name) {
        Some(scheduler) => Ok(Some(format!("IPVS's scheduler {name} becomes {scheduler}."))),
        None => Err(Error::stopped(format_args!(
            "ipvs.scheduler is '{:.40}', which is none of the IPVS schedulers that nodegate has, so connections would go to other endpoints than \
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
