//! What a daemon makes of its flags and its configuration file, by nodegate's own parsers.

use ops::daemons::{Daemon, Program, is_unresolved};
use ops::json::{items, text};
use proxy_config::{Invocation, Loaded};

use super::files::{self, Absence, File};
use crate::inventory::Inventory;

/// Stands for the node's address in a flag. It is reserved for documentation, and never contacted.
const NODE_ADDRESS: &str = "198.51.100.1";

#[derive(Default)]
pub struct Settings {
    /// A proxy's `--config`.
    pub file: Option<Result<File, Absence>>,
    /// What is wrong with a proxy's command line.
    pub usage_error: Option<proxy_config::Error>,
    /// A proxy's file and flags together, or whichever of them can be read.
    pub loaded: Option<Result<Loaded, proxy_config::Error>>,
}

impl Settings {
    pub fn of(inventory: &Inventory, daemon: &Daemon<'_>) -> Self {
        if !daemon.program.is_proxy() {
            return Self::default();
        }
        let path = daemon.flag("config").filter(|path| !path.is_empty());
        let file = path.map(|path| files::read(inventory, daemon, path));
        let invocation = Invocation::parse(known_words(daemon));
        let loaded = match (&file, &invocation) {
            (Some(Ok(file)), Ok(invocation)) => Some(invocation.load_bytes(&file.content, &file.key)),
            (Some(Ok(file)), Err(_)) => Some(proxy_config::check_bytes(&file.content, &file.key)),
            // With no file named, nothing on this machine is read.
            (None, Ok(invocation)) if invocation.config_file.is_none() => Some(invocation.load()),
            _ => None,
        };
        Self { file, usage_error: invocation.err(), loaded }
    }

    /// The path of the daemon's kubeconfig, if it has one.
    pub fn kubeconfig(&self, daemon: &Daemon<'_>) -> Result<Option<String>, String> {
        let variable = daemon.variable("KUBECONFIG").filter(|_| daemon.program == Program::Other);
        let flag = daemon.flag("kubeconfig").or_else(|| variable?["value"].as_str());
        let flag = flag.filter(|path| !path.is_empty()).map(str::to_owned);
        match &self.file {
            None => Ok(flag),
            Some(Err(absence)) => Err(absence.reason()),
            Some(Ok(file)) => {
                let alone = proxy_config::check_bytes(&file.content, &file.key);
                let alone = alone.map_err(|_| format!("{} cannot be used", file.key))?;
                let named = alone.config.kubeconfig().map(|path| path.display().to_string());
                // Beside a file, kube-proxy ignores the flag.
                Ok(named.or(flag.filter(|_| daemon.program.is_nodegate())))
            }
        }
    }
}

/// The arguments with stand-ins for the node's name and address, and without flags that only the pod can know.
pub fn known_words(daemon: &Daemon<'_>) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for word in &daemon.arguments {
        let word = items(&daemon.container["env"]).iter().fold(word.clone(), |word, variable| {
            let stand_in = match text(&variable["valueFrom"]["fieldRef"]["fieldPath"]) {
                "spec.nodeName" => "node",
                field if field.starts_with("status.") => NODE_ADDRESS,
                _ => return word,
            };
            word.replace(&format!("$({})", text(&variable["name"])), stand_in)
        });
        if !is_unresolved(&word) {
            words.push(word);
            continue;
        }
        let is_its_flag =
            |last: &mut String| last.starts_with('-') && !last.contains('=') && !word.starts_with('-');
        if words.pop_if(is_its_flag).unwrap_or(word).starts_with("--host-ip") {
            words.push(format!("--host-ip={NODE_ADDRESS}"));
        }
    }
    words
}
