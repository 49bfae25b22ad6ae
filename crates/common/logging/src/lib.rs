//! Writes `tracing` events to standard error in the shapes that Kubernetes components use, so that
//! log pipelines built for kube-proxy go on working.
//!
//! ```text
//! I1225 04:03:00.123456    4321 sync.rs:12] "Synced" services=3 family="IPv4"
//! {"ts":1798171380123.456,"caller":"proxy/sync.rs:12","msg":"Synced","v":0,"services":3,"family":"IPv4"}
//! ```
//!
//! Spans are ignored. Double quotes inside a message are escaped, so a message that should be easy
//! to search for keeps its values in fields.

mod filter;
mod line;

use std::io::Write;
use std::sync::{LazyLock, Once, PoisonError, RwLock};

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// What to log, and in which shape.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The shape of each line.
    pub format: Format,
    /// The `-v` level. From 2 it adds debug events and from 5 trace events. Libraries are silent
    /// below 6, and add their debug events from 8.
    pub verbosity: u32,
    /// Higher levels for single source files. The first match applies.
    pub modules: Vec<Module>,
    /// If set, events that are less severe are left out, whatever the verbosity.
    pub least_severity: Option<tracing::Level>,
}

/// The shape of a log line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// klog's header, a quoted message, then `key="value"` pairs.
    #[default]
    Text,
    /// One JSON object a line.
    Json,
}

/// One `--vmodule` entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// A source file's name without `.rs`, in which `*` and `?` are wildcards.
    pub pattern: String,
    /// The `-v` level for the files that match.
    pub verbosity: u32,
}

static SETTINGS: LazyLock<RwLock<Settings>> = LazyLock::new(RwLock::default);

/// Starts logging, or changes the settings if it has started already.
///
/// A subscriber that something else installed first is left in place.
pub fn init(settings: &Settings) {
    static INSTALL: Once = Once::new();
    SETTINGS.write().unwrap_or_else(PoisonError::into_inner).clone_from(settings);
    INSTALL.call_once(|| drop(tracing::subscriber::set_global_default(Logger)));
    // Each call site remembers whether it is enabled.
    tracing::callsite::rebuild_interest_cache();
}

fn with_settings<T>(read: impl FnOnce(&Settings) -> T) -> T {
    read(&SETTINGS.read().unwrap_or_else(PoisonError::into_inner))
}

struct Logger;

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let file = metadata.file().unwrap_or_default();
        let level = *metadata.level();
        !metadata.is_span()
            && with_settings(|settings| {
                level <= settings.level_for(file)
                    && settings.least_severity.is_none_or(|least| level <= least)
            })
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(with_settings(Settings::highest_level))
    }

    fn event(&self, event: &Event<'_>) {
        let format = with_settings(|settings| settings.format);
        let line = line::Line::of(event).render(format);
        // There is nowhere left to report a failure, and losing the log must not stop the daemon.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
