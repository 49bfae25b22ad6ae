//! Which events `-v` and `--vmodule` enable.

use std::path::Path;

use tracing::level_filters::LevelFilter;
use wildmatch::WildMatch;

use crate::settings::{DEBUG_FROM, Settings, TRACE_FROM};

impl Settings {
    /// The most verbose level that is logged for events in this source file.
    pub(crate) fn level_for(&self, file: &str) -> LevelFilter {
        let stem = Path::new(file).file_stem().unwrap_or_default().to_string_lossy();
        let module = self.modules.iter().find(|module| WildMatch::new(&module.pattern).matches(&stem));
        let level = match is_in_workspace(file) {
            true => own_level(self.verbosity.max(module.map_or(0, |module| module.verbosity))),
            false => library_level(self.verbosity),
        };
        level.min(self.least_severity.map_or(LevelFilter::TRACE, Into::into))
    }

    /// An upper bound of [`Self::level_for`] over all files.
    pub(crate) fn highest_level(&self) -> LevelFilter {
        own_level(self.modules.iter().map(|module| module.verbosity).fold(self.verbosity, u32::max))
    }
}

fn own_level(verbosity: u32) -> LevelFilter {
    match verbosity {
        ..DEBUG_FROM => LevelFilter::INFO,
        DEBUG_FROM..TRACE_FROM => LevelFilter::DEBUG,
        TRACE_FROM.. => LevelFilter::TRACE,
    }
}

/// Dependencies never log at trace level, at which HTTP libraries print headers, including tokens.
fn library_level(verbosity: u32) -> LevelFilter {
    match verbosity {
        ..6 => LevelFilter::OFF,
        6..8 => LevelFilter::INFO,
        8.. => LevelFilter::DEBUG,
    }
}

/// Cargo names a dependency's files by absolute path, and the workspace's by relative path. The exception is
/// `cargo install --git`, which prefixes the workspace's files with the checkout's directory.
fn is_in_workspace(file: &str) -> bool {
    match file!().strip_suffix("crates/common/logging/src/filter.rs") {
        Some("") | None => Path::new(file).is_relative(),
        Some(workspace) => file.starts_with(workspace),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Module;

    #[test]
    fn verbosity_enables_workspace_events_before_those_of_libraries() {
        for (verbosity, workspace, library) in [
            (1, LevelFilter::INFO, LevelFilter::OFF),
            (2, LevelFilter::DEBUG, LevelFilter::OFF),
            (4, LevelFilter::DEBUG, LevelFilter::OFF),
            (5, LevelFilter::TRACE, LevelFilter::OFF),
            (6, LevelFilter::TRACE, LevelFilter::INFO),
            (u32::MAX, LevelFilter::TRACE, LevelFilter::DEBUG),
        ] {
            let settings = Settings { verbosity, ..Settings::default() };
            assert_eq!(settings.level_for(file!()), workspace, "-v={verbosity}");
            assert_eq!(settings.level_for("/registry/h2/src/codec.rs"), library, "-v={verbosity}");
        }
    }

    #[test]
    fn the_first_matching_module_raises_the_level() {
        let modules = [("watch", 0), ("wa*", 5)]
            .map(|(pattern, verbosity)| Module { pattern: pattern.to_owned(), verbosity })
            .to_vec();
        let settings = Settings { verbosity: 2, modules, ..Settings::default() };
        assert_eq!(settings.level_for("src/watch.rs"), LevelFilter::DEBUG);
        assert_eq!(settings.level_for("src/wait.rs"), LevelFilter::TRACE);
        assert_eq!(settings.level_for("src/sync.rs"), LevelFilter::DEBUG);
        assert_eq!(settings.highest_level(), LevelFilter::TRACE);
    }

    #[test]
    fn wildcards_match_whole_names() {
        for (pattern, expected) in [
            ("*", true),
            ("ba*na", true),
            ("*an?", true),
            ("banana**", true),
            ("ban", false),
            ("*nan", false),
        ] {
            let modules = vec![Module { pattern: pattern.to_owned(), verbosity: 2 }];
            let level = Settings { modules, ..Settings::default() }.level_for("src/banana.rs");
            assert_eq!(level == LevelFilter::DEBUG, expected, "{pattern}");
        }
    }
}
