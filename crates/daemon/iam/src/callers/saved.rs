//! `pods.json`: what is known of this node's pods, so that a restart forgets no sandbox and needs no API server.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Bindings, Pod, Store};
use crate::transition::Transition;
use iam_config::NamespaceAnnotations;

const NAME: &str = "pods.json";
const VERSION: u64 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    version: u64,
    boot_id: String,
    pub node: String,
    pub pods: Vec<Pod>,
    pub bindings: Bindings,
    /// Only those that have a pod here.
    pub namespaces: BTreeMap<String, NamespaceAnnotations>,
    pub transition: Transition,
}

impl Saved {
    /// The node's name, if it was saved since the machine started.
    pub fn current_node(&self, file: &SavedFile) -> Option<String> {
        (self.boot_id == file.boot_id && !self.node.is_empty()).then(|| self.node.clone())
    }
}

#[derive(Clone)]
pub struct SavedFile {
    path: PathBuf,
    boot_id: String,
}

impl SavedFile {
    pub fn within(folder: &Path) -> std::io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        Ok(Self { path: folder.join(NAME), boot_id })
    }

    /// Empty if there is no file. Sandboxes of an earlier boot are marked so.
    pub fn load(&self) -> Result<Saved, String> {
        if !self.path.exists() {
            return Ok(Saved::default());
        }
        let path = self.path.display();
        // The parser's advice is for files that people write.
        let corrupt = || format!("{path} is corrupt or cannot be read, and will be written again");
        let text = yaml::read_text(&self.path).map_err(|_| corrupt())?;
        let content: Value = serde_json::from_str(&text).map_err(|_| corrupt())?;
        if let Some(other) = content["version"].as_u64().filter(|version| *version != VERSION) {
            return Err(format!("{path} is of format version {other} and this release reads {VERSION}"));
        }
        let mut saved = Saved::deserialize(content).map_err(|_| corrupt())?;
        if saved.boot_id != self.boot_id {
            saved.bindings.note_reboot();
        }
        Ok(saved)
    }

    pub fn encode(&self, node: &str, store: &Store) -> serde_json::Result<Vec<u8>> {
        let mut pods: Vec<_> =
            store.pods().filter(|pod| !pod.addresses.is_empty()).map(|pod| Pod::clone(pod)).collect();
        pods.sort_by(|one, other| one.uid.cmp(&other.uid));
        let annotations =
            |pod: &Pod| Some((pod.namespace.clone(), store.allowed_roles(pod)?.annotations.clone()));
        serde_json::to_vec(&Saved {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            node: node.to_owned(),
            namespaces: pods.iter().filter_map(annotations).collect(),
            pods,
            bindings: store.bindings.clone(),
            transition: store.transition.clone(),
        })
    }

    /// It holds external IDs, and so is for its owner alone.
    pub fn write(&self, content: &[u8]) -> Result<(), String> {
        atomic_file::replace(&self.path, content, 0o600).map_err(|error| {
            format!(
                "cannot write {}: {error}; mount a writable host folder there, or set --state-dir",
                self.path.display()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::callers::Sighting;

    const VERSION_1: &str = include_str!("pods-format-1.json");

    fn load(text: &str, boot_id: &str) -> Result<(Saved, SavedFile), String> {
        let folder = tempfile::tempdir().unwrap();
        let file = SavedFile { path: folder.path().join(NAME), boot_id: boot_id.to_owned() };
        file.write(text.as_bytes())?;
        Ok((file.load()?, file))
    }

    #[test]
    fn version_1_opens_whole_and_is_what_is_written() {
        let (Saved { node, pods, bindings, namespaces, transition, .. }, file) =
            load(VERSION_1, "b1").unwrap();
        let mut store = Store::default();
        store.restore(pods, namespaces);
        (store.bindings, store.transition) = (bindings, transition);
        let written: Value = serde_json::from_slice(&file.encode(&node, &store).unwrap()).unwrap();
        assert_eq!(written, VERSION_1.parse::<Value>().unwrap());
    }

    #[test]
    fn no_sandbox_outlasts_a_reboot() {
        let (saved, file) = load(VERSION_1, "b2").unwrap();
        let pod = &saved.pods[0];
        assert_eq!(saved.bindings.sighting(pod, pod.addresses[0]), Some(&Sighting::EarlierBoot));
        assert_eq!(saved.current_node(&file), None);
    }

    #[test]
    fn a_file_that_cannot_be_used_says_why() {
        assert!(load(r#"{"version":2}"#, "b1").err().unwrap().contains("format version 2"));
        for len in (0..VERSION_1.trim_end().len()).step_by(37) {
            assert!(load(&VERSION_1[..len], "b1").err().unwrap().contains("corrupt"), "{len} bytes");
        }
    }
}
