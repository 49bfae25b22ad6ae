//! Loads Services into blank tables while the first lists are still arriving.
//!
//! On a node without rules there is nothing that a partial list could wrongly remove. So the kernel's work can overlap
//! the API server's, and the `kubernetes` and DNS Services need not wait for the rest.

use dataplane::{Dataplane, Layout, OnRefusal, TableSnapshot, Written};
use netfilter::Error;
use netfilter::nft::{Connection, Mute};
use routing::Update;

use super::View;

/// The outcome of a full sync, or of the part of a first one that is done.
pub struct Load {
    pub dataplane: Dataplane,
    pub written: Written,
    /// Whether another process committed while the monitor was muted.
    pub has_missed_events: bool,
}

/// The layout until the lists are complete. An address that no Service has so far may yet turn out to have one.
pub fn layout(view: &View) -> Layout {
    Layout { drops_unallocated: false, ..view.layout.clone() }
}

impl Load {
    /// Writes the fixed chains into blank tables.
    pub fn begin(
        connection: &mut Connection,
        mute: &Mute,
        tables: Vec<TableSnapshot>,
        layout: Layout,
    ) -> Result<Self, Error> {
        let write = |it: &mut Connection| {
            Dataplane::reconcile(it, tables, layout, None, [].into_iter(), OnRefusal::Fail)
        };
        let ((dataplane, written), has_missed_events) = mute.during(connection, write)?;
        Ok(Self { dataplane, written, has_missed_events })
    }

    /// Writes more routes.
    pub fn extend(
        mut self,
        connection: &mut Connection,
        mute: &Mute,
        layout: &Layout,
        updates: impl Iterator<Item = Update>,
    ) -> Result<Self, Error> {
        let (written, has_missed_events) = mute.during(connection, |connection| {
            let written = self.dataplane.apply(connection, updates)?;
            self.dataplane.set_layout(connection, layout)?;
            self.dataplane.store_versions(connection)?;
            Ok(written)
        })?;
        self.written.steps += written.steps;
        self.written.longest = self.written.longest.max(written.longest);
        self.has_missed_events |= has_missed_events;
        Ok(self)
    }
}
