//! `pods.json`, the saved copy of the store. With it a restarted agent remembers each pod's sandbox, and can serve
//! running pods while no API server answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use iam_config::NamespaceAnnotations;
use serde::{Deserialize, Serialize};

use super::accounts::Accounts;
use super::bindings::Bindings;
use super::rollout_state::RolloutState;
use super::store::Store;
use crate::pod::Pod;

const NAME: &str = "pods.json";
const VERSION: u64 = 1;

/// Why the state file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0} is corrupt or cannot be read, and will be written again")]
    Corrupt(PathBuf),
    #[error("{0} is of format version {1} and this release reads {VERSION}")]
    Version(PathBuf, u64),
}

/// The one field that every version of the format has.
#[derive(Deserialize)]
struct Header {
    version: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedState {
    version: u64,
    boot_id: String,
    pub node: String,
    pub pods: Vec<Pod>,
    pub bindings: Bindings,
    /// Only the namespaces that have a pod on this node.
    pub namespaces: BTreeMap<String, NamespaceAnnotations>,
    /// Only the ServiceAccounts that have a pod on this node.
    #[serde(default, skip_serializing_if = "Accounts::is_pending")]
    pub accounts: Accounts,
    #[serde(rename = "transition")]
    pub rollout: RolloutState,
}

impl SavedState {
    /// The node's name, if it was saved during the current boot.
    pub fn current_node(&self, file: &StateFile) -> Option<String> {
        (self.boot_id == file.boot_id && !self.node.is_empty()).then(|| self.node.clone())
    }
}

#[derive(Clone)]
pub struct StateFile {
    pub path: PathBuf,
    boot_id: String,
}

impl StateFile {
    pub fn within(folder: &Path) -> std::io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        Ok(Self { path: folder.join(NAME), boot_id })
    }

    /// Returns an empty state if there is no file. Bindings from an earlier boot are marked as such.
    pub fn load(&self) -> Result<SavedState, LoadError> {
        if !self.path.exists() {
            return Ok(SavedState::default());
        }
        let corrupt = || LoadError::Corrupt(self.path.clone());
        // Reading anything but a regular file, such as a pipe, might never end.
        let bytes =
            self.path.is_file().then(|| std::fs::read(&self.path).ok()).flatten().ok_or_else(corrupt)?;
        let Header { version } = serde_json::from_slice(&bytes).map_err(|_| corrupt())?;
        if version != VERSION {
            return Err(LoadError::Version(self.path.clone(), version));
        }
        let mut saved: SavedState = serde_json::from_slice(&bytes).map_err(|_| corrupt())?;
        if saved.boot_id != self.boot_id {
            saved.bindings.mark_rebooted();
        }
        saved.pods.iter_mut().for_each(|pod| pod.node.clone_from(&saved.node));
        Ok(saved)
    }

    pub fn encode(&self, node: &str, store: &Store) -> serde_json::Result<Vec<u8>> {
        let mut pods: Vec<_> = store.pods().map(|pod| Pod::clone(pod)).collect();
        pods.sort_by(|one, other| one.uid.cmp(&other.uid));
        let annotations =
            |pod: &Pod| Some((pod.namespace.clone(), store.allowed_roles(pod)?.annotations.clone()));
        serde_json::to_vec(&SavedState {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            node: node.to_owned(),
            namespaces: pods.iter().filter_map(annotations).collect(),
            accounts: store.accounts.used_by(&pods),
            pods,
            bindings: store.bindings.clone(),
            rollout: store.rollout.clone(),
        })
    }

    /// Only the owner may read the file, because it holds external IDs.
    pub fn write(&self, content: &[u8]) -> std::io::Result<()> {
        atomic_file::replace(&self.path, content, 0o600)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::callers::SandboxMatch;

    const VERSION_1: &str = include_str!("pods-format-1.json");

    fn load(text: &str, boot_id: &str) -> Result<(SavedState, StateFile), LoadError> {
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile { path: folder.path().join(NAME), boot_id: boot_id.to_owned() };
        file.write(text.as_bytes()).unwrap();
        Ok((file.load()?, file))
    }

    #[test]
    fn version_1_opens_whole_and_is_what_is_written() {
        let (SavedState { node, pods, bindings, namespaces, accounts, rollout, .. }, file) =
            load(VERSION_1, "b1").unwrap();
        let mut store = Store::default();
        store.restore(pods, namespaces, accounts);
        (store.bindings, store.rollout) = (bindings, rollout);
        let written: Value = serde_json::from_slice(&file.encode(&node, &store).unwrap()).unwrap();
        assert_eq!(written, VERSION_1.parse::<Value>().unwrap());
    }

    #[test]
    fn no_sandbox_outlasts_a_reboot() {
        let (saved, file) = load(VERSION_1, "b2").unwrap();
        let pod = &saved.pods[0];
        assert_eq!(saved.bindings.sandbox(pod, pod.addresses[0]), Some(&SandboxMatch::EarlierBoot));
        assert_eq!(saved.current_node(&file), None);
    }

    #[test]
    fn a_newer_format_is_named() {
        assert!(matches!(load(r#"{"version":2}"#, "b1"), Err(LoadError::Version(_, 2))));
    }

    #[test]
    fn a_truncated_file_is_corrupt() {
        for len in (0..VERSION_1.trim_end().len()).step_by(37) {
            assert!(matches!(load(&VERSION_1[..len], "b1"), Err(LoadError::Corrupt(_))), "{len} bytes");
        }
    }
}
