//! How long a proxy takes to restart when its rules are intact, and to repair rules that were deleted.

use std::thread;
use std::time::Duration;

use netfilter::nft::Connection;

use super::measures::{ELEMENT_REPAIR, RECOVERY_MEMORY, RESTART};
use super::turn::{CutOff, SETTLE_TIME, Turn};
use crate::comparison::Target;
use crate::reading::Stopwatch;
use crate::unit::Unit;
use crate::usage::{self, PeakMemory};

/// The pause after the repairs, which spans one of nodegate's releases of free memory.
const REST: Duration = Duration::from_secs(12);

impl Turn<'_> {
    pub fn time_restart(&mut self) -> Result<(), CutOff> {
        self.proxy_node.proxy.stop();
        let before = self.nftables_generation();
        let stopwatch = Stopwatch::start(self.cut_off);
        let proxy = self.proxy_node.proxy.start();
        let ready = stopwatch.until(|| proxy.is_synced());
        self.require(RESTART, ready)?;
        thread::sleep(SETTLE_TIME);
        if self.proxy_node.contender.uses_nftables() {
            let commits = self.nftables_generation().wrapping_sub(before) as usize;
            self.add_with_target(
                "nftables transactions in that restart",
                Unit::Count,
                commits,
                Target::AtMost(0.0),
            );
        }
        Ok(())
    }

    pub fn time_element_repair(&mut self) {
        let (contender, sample) = (self.proxy_node.contender, self.workload.sample());
        let last = &sample[..1];
        if let Some(deletion) = contender.element_deletion(last[0].frontend) {
            let stopwatch = Stopwatch::start(self.limits.repair_cut_off);
            self.proxy_node.node.exec("nft", &[&deletion]);
            let repaired = self.proxy_node.client.time_until(stopwatch, last);
            self.add(ELEMENT_REPAIR, Unit::Seconds, repaired);
            thread::sleep(SETTLE_TIME);
        }
    }

    pub fn time_flush_repair(&mut self) {
        let (sample, stopwatch) = (self.workload.sample(), Stopwatch::start(self.limits.repair_cut_off));
        self.proxy_node.contender.flush(&self.proxy_node.node);
        let repaired = self.proxy_node.client.time_until(stopwatch, &sample);
        self.add("All rules flushed, until Services answer", Unit::Seconds, repaired);
    }

    pub fn record_peak_memory_since_restart(&mut self) {
        let peak = PeakMemory::watch(self.pid()).stop();
        self.add(RECOVERY_MEMORY, Unit::Bytes, peak);
    }

    pub fn record_cost_of_recovery(&mut self, peak: PeakMemory) {
        // Traffic moves before a repair has ended, but the transaction metric is updated only at the end.
        thread::sleep(REST);
        self.record_longest_transaction("Longest kernel transaction in the repairs");
        self.add(RECOVERY_MEMORY, Unit::Bytes, peak.stop());
        let resident = usage::resident_bytes(self.pid());
        self.add("Resident memory after them", Unit::Bytes, resident);
    }

    fn nftables_generation(&self) -> u32 {
        self.proxy_node.node.run(|| Connection::open()?.foreign_generation()).expect("ask nftables")
    }
}
