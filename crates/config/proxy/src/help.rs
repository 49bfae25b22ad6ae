//! The text of `--help`, and the same flags as data for shell completion.

use serde_json::Value as Json;

use crate::fields::Fields;
use crate::flags::{Control, Effect, Flag};
use crate::{DEFAULT_STATE_DIR, unhonoured};

const GENERAL: &str = "General";
const OVERRIDING: &str = "Settings that win over --config";
const OVERRIDDEN: &str = "Settings that lose to --config";
const WITHOUT_EFFECT: &str = "Accepted for kube-proxy's sake, without effect";

/// A flag that `--help` shows.
#[derive(Clone, Copy, Debug)]
pub struct ListedFlag {
    /// The name, without dashes.
    pub name: &'static str,
    /// What stands for the value, such as `FILE`. A boolean flag has none.
    pub placeholder: Option<&'static str>,
    /// The line of help.
    pub help: &'static str,
}

/// Every flag that `--help` shows.
pub fn listed_flags() -> impl Iterator<Item = ListedFlag> {
    Flag::listed().map(|flag| ListedFlag {
        name: flag.name,
        placeholder: Some(flag.placeholder()).filter(|placeholder| !placeholder.is_empty()),
        help: flag.help,
    })
}

/// The text of `--help`, for a program invoked as `command`.
pub fn help(command: &str) -> String {
    let mut text = format!(
        "Routes Kubernetes Services on this node with nftables.\n\
         Takes the flags and the configuration file of kube-proxy.\n\n\
         Usage: {command} [FLAGS]\n\n\
         A switch is turned off as --name=false. A duration is written as 500ms, 30s or 1h30m.\n"
    );
    for heading in [GENERAL, OVERRIDING, OVERRIDDEN, WITHOUT_EFFECT] {
        text += &format!("\n{heading}:\n");
        text.extend(Flag::listed().filter(|flag| heading_of(flag) == heading).map(entry));
    }
    text
}

fn heading_of(flag: &Flag) -> &'static str {
    match flag.effect {
        Effect::Unused => WITHOUT_EFFECT,
        _ if flag.fields().into_iter().any(|field| unhonoured::reason(field).is_some()) => WITHOUT_EFFECT,
        Effect::Controls(_) => GENERAL,
        Effect::Overrides(_) => OVERRIDING,
        _ => OVERRIDDEN,
    }
}

fn entry(flag: &Flag) -> String {
    let short = match flag.name {
        "help" => "-h, ",
        "v" => "-v, ",
        _ => "",
    };
    let synopsis = format!("{short}--{} {}", flag.name, flag.placeholder());
    let default = default_of(flag).map(|default| format!(" [default: {default}]")).unwrap_or_default();
    format!("  {}\n        {}{default}\n", synopsis.trim_end(), flag.help)
}

fn default_of(flag: &Flag) -> Option<String> {
    if flag.effect == Effect::Controls(Control::StateDir) {
        return Some(DEFAULT_STATE_DIR.to_owned());
    }
    match Fields::default().get(*flag.fields().first()?).to_json() {
        Json::Null | Json::Bool(false) => None,
        Json::String(text) => Some(text).filter(|text| !text.is_empty()),
        other => Some(other.to_string()),
    }
}
