//! Splits a daemon's arguments into flags.

/// Groups each flag with its value, where that is a separate word. No daemon takes positional arguments.
pub fn flag_groups(words: &[String]) -> impl Iterator<Item = &[String]> {
    words.chunk_by(|_, next| !next.starts_with('-') || next[1..].starts_with(|it: char| it.is_ascii_digit()))
}

/// The name of one of [`flag_groups`], without dashes.
pub fn name_of_group(flag: &[String]) -> String {
    proxy_config::flag_name(&flag[0]).unwrap_or_else(|| flag[0].clone())
}

/// The words of the flags whose names are wanted.
pub(crate) fn only(words: &[String], is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    flag_groups(words).filter(|flag| is_wanted(&name_of_group(flag))).flatten().cloned().collect()
}
