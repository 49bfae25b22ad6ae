//! Restarting over rules that are right, and repairing rules that are not.

use std::thread;
use std::time::Duration;

use netfilter::nft::Connection;

use super::measures::{ELEMENT_REPAIR, RESTART};
use super::{AFTERMATH, CutOff, Turn};
use crate::reading::Stopwatch;
use crate::table::Unit;
use crate::usage::{self, PeakMemory};
use crate::verdict::Target;

impl Turn<'_> {
    pub fn time_restart(&mut self) -> Result<(), CutOff> {
        self.station.proxy.stop();
        let before = self.nftables_generation();
        let stopwatch = Stopwatch::start(self.cut_off);
        let proxy = self.station.proxy.start();
        let ready = stopwatch.until(|| proxy.is_synced());
        self.require(RESTART, ready)?;
        thread::sleep(AFTERMATH);
        if self.station.contender.uses_nftables() {
            let commits = self.nftables_generation().wrapping_sub(before) as usize;
            self.add_judged(
                "nftables transactions in that restart",
                Unit::Count,
                commits,
                Target::AtMost(0.0),
            );
        }
        Ok(())
    }

    pub fn time_element_repair(&mut self) {
        let (contender, sample) = (self.station.contender, self.workload.sample());
        let last = &sample[..1];
        if let Some(deletion) = contender.element_deletion(last[0].frontend) {
            let stopwatch = Stopwatch::start(self.effort.repair_cut_off);
            self.station.node.exec("nft", &[&deletion]);
            let repaired = self.station.client.time_until(stopwatch, last);
            self.add(ELEMENT_REPAIR, Unit::Seconds, repaired);
            thread::sleep(AFTERMATH);
        }
    }

    pub fn time_flush_repair(&mut self) {
        let (sample, stopwatch) = (self.workload.sample(), Stopwatch::start(self.effort.repair_cut_off));
        self.station.contender.flush(&self.station.node);
        let repaired = self.station.client.time_until(stopwatch, &sample);
        self.add("All rules flushed, until Services answer", Unit::Seconds, repaired);
    }

    pub fn note_cost_of_recovery(&mut self, peak: PeakMemory, rest: Duration) {
        // Traffic moves before a repair has ended, and only its end updates the metric.
        thread::sleep(rest);
        self.note_longest_transaction("Longest kernel transaction in the repairs");
        self.add("Resident memory in the restart and repairs, peak", Unit::Bytes, peak.stop());
        let resident = usage::resident_bytes(self.pid());
        self.add("Resident memory after them", Unit::Bytes, resident);
    }

    fn nftables_generation(&self) -> u32 {
        self.station.node.run(|| Connection::open()?.foreign_generation()).expect("ask nftables")
    }
}
