//! What a misspelt or misplaced name was probably meant to be.

use crate::fields::Field;
use crate::flags::FLAGS;

/// The candidate nearest to `name`, if it is within one typing error, or two for a long name.
pub(crate) fn closest<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name = letters(name);
    let allowed = if name.len() < 8 { 1 } else { 2 };
    candidates
        .map(|candidate| (letters(candidate), candidate))
        .filter(|(letters, _)| letters.len().abs_diff(name.len()) <= allowed)
        .map(|(letters, candidate)| (strsim::osa_distance(&name, &letters), candidate))
        .filter(|&(distance, _)| distance <= allowed && distance < name.len())
        .min()
        .map(|(_, candidate)| candidate)
}

/// The paths that an unknown `key` may stand for. `prefix` is its section's path and a dot, or empty.
pub(crate) fn paths(prefix: &str, key: &str) -> Vec<String> {
    let all = || Field::ALL.iter().map(|field| field.path());
    let siblings = all().filter_map(|path| path.strip_prefix(prefix)?.split('.').next());
    if let Some(sibling) = closest(key, siblings) {
        return vec![format!("{prefix}{sibling}")];
    }
    // Otherwise it may be a key at the wrong indentation, a dotted path, or a flag's name.
    let is_key = |name: &str| name.eq_ignore_ascii_case(key);
    let mut paths: Vec<_> =
        all().filter(|path| is_key(path) || path.rsplit('.').next().is_some_and(is_key)).collect();
    if paths.is_empty() {
        let key = letters(key);
        let flags = FLAGS.iter().filter(|flag| letters(flag.name) == key);
        paths.extend(flags.flat_map(|flag| flag.fields()).map(Field::path));
    }
    paths.into_iter().map(str::to_owned).collect()
}

/// The letters and digits of a name, in lower case.
fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect()
}
