//! What to log, and in which format.

/// The `-v` level from which nodegate's debug events are logged.
pub(crate) const DEBUG_FROM: u32 = 2;
/// The `-v` level from which nodegate's trace events are logged.
pub(crate) const TRACE_FROM: u32 = 5;

/// The log flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The format of each line.
    pub format: Format,
    /// The `-v` level. From 2 it adds debug events and from 5 trace events. Libraries are silent
    /// below 6, and add their debug events from 8.
    pub verbosity: u32,
    /// `--vmodule`: higher levels for single source files. The first match applies.
    pub modules: Vec<Module>,
    /// If set, events that are less severe are left out, whatever the verbosity.
    pub least_severity: Option<tracing::Level>,
}

/// The format of a log line.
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
