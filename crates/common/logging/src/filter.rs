//! Which events a verbosity lets through.

use std::path::Path;

use tracing::level_filters::LevelFilter;

use crate::Settings;

pub(crate) const DEBUG_FROM: u32 = 2;
pub(crate) const TRACE_FROM: u32 = 5;

impl Settings {
    pub(crate) fn level_for(&self, file: &str) -> LevelFilter {
        if !is_ours(file) {
            return library_level(self.verbosity);
        }
        let stem = Path::new(file).file_stem().unwrap_or_default().as_encoded_bytes();
        let module = self.modules.iter().find(|module| matches(module.pattern.as_bytes(), stem));
        own_level(self.verbosity.max(module.map_or(0, |module| module.verbosity)))
    }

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

/// Never trace: at that level HTTP libraries print headers, and with them tokens.
fn library_level(verbosity: u32) -> LevelFilter {
    match verbosity {
        ..6 => LevelFilter::OFF,
        6..8 => LevelFilter::INFO,
        8.. => LevelFilter::DEBUG,
    }
}

/// Cargo names a library's files by absolute path, and ours relative to the workspace, except that
/// an install from Git puts the checkout's directory in front.
fn is_ours(file: &str) -> bool {
    match file!().strip_suffix("crates/common/logging/src/filter.rs") {
        Some("") | None => Path::new(file).is_relative(),
        Some(workspace) => file.starts_with(workspace),
    }
}

/// Matches `*` and `?`. Only the latest `*` is ever retried, so no pattern takes exponential time.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let (mut pattern, mut name) = (pattern, name);
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        match (pattern, name, retry) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], ..) => (pattern, retry) = (rest, Some((rest, name))),
            ([wanted, rest @ ..], [found, tail @ ..], _) if wanted == found || *wanted == b'?' => {
                (pattern, name) = (rest, tail);
            }
            (.., Some((rest, [_, tail @ ..]))) => (pattern, name, retry) = (rest, tail, Some((rest, tail))),
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Module;

    #[test]
    fn verbosity_opens_our_events_before_those_of_libraries() {
        for (verbosity, ours, theirs) in [
            (1, LevelFilter::INFO, LevelFilter::OFF),
            (2, LevelFilter::DEBUG, LevelFilter::OFF),
            (4, LevelFilter::DEBUG, LevelFilter::OFF),
            (5, LevelFilter::TRACE, LevelFilter::OFF),
            (6, LevelFilter::TRACE, LevelFilter::INFO),
            (u32::MAX, LevelFilter::TRACE, LevelFilter::DEBUG),
        ] {
            let settings = Settings { verbosity, ..Settings::default() };
            assert_eq!(settings.level_for(file!()), ours, "-v={verbosity}");
            assert_eq!(settings.level_for("/registry/h2/src/codec.rs"), theirs, "-v={verbosity}");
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
            assert_eq!(matches(pattern.as_bytes(), b"banana"), expected, "{pattern}");
        }
    }
}
