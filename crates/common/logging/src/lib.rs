//! Writes `tracing` events to standard error in klog's text and JSON formats, so that log pipelines
//! built for kube-proxy go on working.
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
mod output;
mod settings;

use std::sync::LazyLock;

pub use output::{dropped_lines, flush, write_in_background};
use parking_lot::RwLock;
pub use settings::{Format, Module, Settings};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata};
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

/// The current settings. The proxy replaces them when its configuration file changes.
static SETTINGS: LazyLock<RwLock<Settings>> = LazyLock::new(RwLock::default);

/// Starts logging, or changes the settings if it has started already.
///
/// A subscriber that other code installed first is left in place.
pub fn init(settings: &Settings) {
    SETTINGS.write().clone_from(settings);
    // A failed write is ignored, because a closed standard error must not stop the daemon.
    let output = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(|| output::Output);
    let subscriber = Registry::default().with(output.event_format(KlogFormat)).with(KlogFilter);
    let _ = tracing::subscriber::set_global_default(subscriber);
    // Each call site caches whether it is enabled.
    tracing::callsite::rebuild_interest_cache();
}

struct KlogFormat;

impl FormatEvent<Registry, DefaultFields> for KlogFormat {
    fn format_event(
        &self,
        _: &FmtContext<'_, Registry, DefaultFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let format = SETTINGS.read().format;
        line::Line::of(event).write(format, &mut writer)
    }
}

struct KlogFilter;

impl<S: tracing::Subscriber> Layer<S> for KlogFilter {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        !metadata.is_span()
            && *metadata.level() <= SETTINGS.read().level_for(metadata.file().unwrap_or_default())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(SETTINGS.read().highest_level())
    }
}
