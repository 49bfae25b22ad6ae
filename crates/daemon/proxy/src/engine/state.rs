//! The engine's state machine: what it knows about the kernel's tables. It does no I/O.

use dataplane::{Dataplane, TableSnapshot};

use super::preload::Load;
use super::reader::ReadAhead;

pub enum State {
    /// No sync has succeeded yet. Any rules of an earlier process keep serving.
    Starting {
        /// `None` once used, or if the tables may have changed.
        tables: Option<ReadAhead>,
        /// How many syncs have failed.
        failures: u32,
    },
    /// The tables were blank, and are being filled while the first lists arrive. Any trouble leads back to `Starting`.
    Preloading(Box<Load>),
    /// The kernel holds what the [`Dataplane`] records, so a change needs only a partial sync.
    Synced(Dataplane),
    /// Another process may have changed the tables, for this cause. Partial syncs go on until a full one is due.
    Drifted(Dataplane, String),
    /// A full sync is running, or a sync has failed. Only a full sync can tell what the kernel holds.
    Reconciling {
        /// Why the tables may be wrong. `None` if the full sync only retries Services that were set aside.
        cause: Option<String>,
        /// How many syncs have failed in a row.
        failures: u32,
    },
}

pub enum Event {
    /// The tables may have changed behind the engine's back, for this cause.
    Drift(String),
    /// More of the first lists is in the kernel.
    Preloaded(Box<Load>),
    /// A full sync begins. The old [`Dataplane`] is dropped now, so that two are never in memory at once.
    FullSyncStarted,
    FullSyncSucceeded(Box<Dataplane>),
    /// The kernel refused a partial or full sync.
    SyncFailed(netfilter::Error),
    /// A sync failed because someone deleted a table under it. That says nothing about the next one.
    SyncInterrupted,
}

impl State {
    /// Moves to the state after `event`. Of several causes, the first is kept.
    pub fn step(&mut self, event: Event) {
        let refused = |error| format!("the kernel refused a change ({error})");
        let old = std::mem::replace(self, Self::Starting { tables: None, failures: 0 });
        *self = match (old, event) {
            (_, Event::FullSyncSucceeded(dataplane)) => Self::Synced(*dataplane),
            (_, Event::Preloaded(load)) => Self::Preloading(load),
            (Self::Starting { .. }, Event::SyncInterrupted) | (Self::Preloading(_), _) => {
                Self::Starting { tables: None, failures: 0 }
            }
            (Self::Starting { failures, .. }, event) => Self::Starting {
                tables: None,
                failures: failures + u32::from(matches!(event, Event::SyncFailed(_))),
            },
            (Self::Synced(dataplane), Event::Drift(cause))
            | (Self::Drifted(dataplane, cause), Event::Drift(_)) => Self::Drifted(dataplane, cause),
            (state, event) => {
                let (cause, failures) = (state.drift_cause().map(str::to_owned), state.failures());
                match event {
                    Event::Drift(new) => Self::Reconciling { cause: cause.or(Some(new)), failures },
                    Event::SyncFailed(error) => {
                        Self::Reconciling { cause: cause.or(Some(refused(error))), failures: failures + 1 }
                    }
                    Event::SyncInterrupted => Self::Reconciling {
                        cause: cause.or(Some("someone deleted a table".to_owned())),
                        failures: 0,
                    },
                    _ => Self::Reconciling { cause, failures },
                }
            }
        };
    }

    pub fn is_starting(&self) -> bool {
        matches!(self, Self::Starting { .. } | Self::Preloading(_))
    }

    pub fn needs_full_sync(&self) -> bool {
        !matches!(self, Self::Synced(_))
    }

    pub fn allows_partial_sync(&self) -> bool {
        matches!(self, Self::Synced(_) | Self::Drifted(..))
    }

    pub fn dataplane(&mut self) -> Option<&mut Dataplane> {
        if let Self::Synced(dataplane) | Self::Drifted(dataplane, _) = self { Some(dataplane) } else { None }
    }

    /// Takes the tables that were read ahead, if they are still valid.
    pub fn take_tables(&mut self) -> Option<Vec<TableSnapshot>> {
        if let Self::Starting { tables, .. } = self { tables.take()?.wait() } else { None }
    }

    /// Whether the tables held no Services at start-up, and nothing has been written since.
    pub fn has_blank_tables(&self) -> bool {
        matches!(self, Self::Starting { tables: Some(ReadAhead::Blank(_)), .. })
    }

    /// Whether routes may be written before the first lists are complete.
    pub fn allows_preload(&self) -> bool {
        self.has_blank_tables() || matches!(self, Self::Preloading(_))
    }

    /// Takes what was preloaded, which leaves the state `Starting`.
    pub fn take_preload(&mut self) -> Option<Load> {
        match std::mem::replace(self, Self::Starting { tables: None, failures: 0 }) {
            Self::Preloading(load) => return Some(*load),
            other => *self = other,
        }
        None
    }

    /// Why the tables may need a repair. The first sync is never a repair.
    pub fn drift_cause(&self) -> Option<&str> {
        match self {
            Self::Drifted(_, cause) | Self::Reconciling { cause: Some(cause), .. } => Some(cause),
            _ => None,
        }
    }

    /// How many syncs have failed since the last success.
    pub fn failures(&self) -> u32 {
        if let Self::Starting { failures, .. } | Self::Reconciling { failures, .. } = self {
            *failures
        } else {
            0
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use dataplane::{Kernel, Layout, OnRefusal};
    use netfilter::nft::Transaction;
    use netfilter::{Errno, Error, Family};

    use super::*;

    struct NoKernel;

    impl Kernel for NoKernel {
        fn commit(&mut self, _: &Transaction) -> Result<(), Error> {
            Ok(())
        }

        fn has_table(&mut self, _: Family) -> bool {
            true
        }
    }

    fn load() -> Load {
        let loaded = Dataplane::reconcile(
            &mut NoKernel,
            vec![],
            Layout::default(),
            None,
            [].into_iter(),
            OnRefusal::Fail,
        );
        let (dataplane, written) = loaded.unwrap();
        Load { dataplane, written, has_missed_events: false }
    }

    pub fn succeeded() -> Event {
        Event::FullSyncSucceeded(load().dataplane.into())
    }

    pub fn failed() -> Event {
        Event::SyncFailed(Error { action: "commit".into(), errno: Errno::NOENT })
    }

    pub fn drift(cause: &str) -> Event {
        Event::Drift(cause.into())
    }

    pub fn after(events: impl IntoIterator<Item = Event>) -> State {
        let mut state = State::Starting { tables: Some(ReadAhead::Blank(Vec::new())), failures: 0 };
        events.into_iter().for_each(|event| state.step(event));
        state
    }

    #[test]
    fn drift_during_start_up_discards_the_tables_that_were_read_ahead_and_is_no_repair() {
        assert!(after([]).take_tables().is_some());
        let mut state = after([drift("nft")]);
        assert!(state.take_tables().is_none() && state.drift_cause().is_none());
    }

    #[test]
    fn a_failed_first_sync_is_still_start_up() {
        let state = after([Event::FullSyncStarted, failed(), Event::FullSyncStarted, failed()]);
        assert_eq!((state.is_starting(), state.failures()), (true, 2));
    }

    #[test]
    fn partial_syncs_go_on_while_a_repair_is_pending() {
        let state = after([succeeded(), drift("nft")]);
        assert!(state.needs_full_sync() && state.allows_partial_sync());
    }

    #[test]
    fn after_a_failure_only_a_full_sync_is_allowed() {
        let state = after([succeeded(), failed()]);
        assert!(state.needs_full_sync() && !state.allows_partial_sync());
        assert!(state.drift_cause().unwrap().starts_with("the kernel refused"));
    }

    #[test]
    fn the_first_cause_outlasts_later_ones_and_failures() {
        let state = after([
            succeeded(),
            drift("first"),
            drift("second"),
            Event::FullSyncStarted,
            failed(),
            drift("third"),
        ]);
        assert_eq!((state.drift_cause(), state.failures()), (Some("first"), 1));
    }

    #[test]
    fn a_full_sync_that_only_retries_services_is_no_repair() {
        assert_eq!(after([succeeded(), Event::FullSyncStarted]).drift_cause(), None);
    }

    #[test]
    fn a_success_clears_the_cause_and_the_failures() {
        let state = after([succeeded(), failed(), failed(), succeeded()]);
        assert_eq!((state.needs_full_sync(), state.drift_cause(), state.failures()), (false, None, 0));
    }

    #[test]
    fn an_interrupted_sync_is_repeated_as_if_none_had_failed() {
        let state = after([succeeded(), failed(), failed(), Event::SyncInterrupted]);
        assert_eq!((state.needs_full_sync(), state.failures()), (true, 0));
    }

    #[test]
    fn an_edit_ends_a_preload_and_leaves_the_first_sync_to_read_the_tables() {
        assert!(after([]).allows_preload() && after([Event::Preloaded(load().into())]).allows_preload());
        let mut state = after([Event::Preloaded(load().into()), drift("nft")]);
        assert!(state.is_starting() && !state.allows_preload());
        assert!(state.take_preload().is_none() && state.take_tables().is_none());
    }
}
