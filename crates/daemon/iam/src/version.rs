//! The version and the build's details.

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const COMMIT: &str = or_unknown(option_env!("NODEGATE_COMMIT"));
pub const BUILD_DATE: &str = or_unknown(option_env!("NODEGATE_BUILD_DATE"));

const fn or_unknown(text: Option<&'static str>) -> &'static str {
    if let Some(text) = text { text } else { "unknown" }
}

/// The output of `--version`, in kube2iam's format.
pub fn version_line() -> String {
    format!("Version: {VERSION} - Commit: {COMMIT} - Date: {BUILD_DATE}")
}
