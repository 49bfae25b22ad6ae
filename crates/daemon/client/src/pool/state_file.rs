//! Saves the discovered servers, so that a node can start while its configured server is down.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::ranking::Discovered;

const NAME: &str = "api-servers.json";
const VERSION: u64 = 1;
const MAX_LEN: u64 = 256 << 10;

/// The field that every version of the format has.
#[derive(Deserialize)]
struct Header {
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Content {
    version: u64,
    /// The SHA-256 of each CA certificate that was trusted. One match is enough, so the list survives a CA
    /// rotation.
    authorities: Vec<String>,
    #[serde(flatten)]
    discovered: Discovered,
}

#[derive(Clone)]
pub struct StateFile(PathBuf);

impl StateFile {
    pub fn in_directory(directory: &Path) -> Self {
        Self(directory.join(NAME))
    }

    /// The saved servers, if they were saved with at least one of these CA fingerprints.
    pub fn load(&self, authorities: &[String]) -> Result<Discovered> {
        let path = self.0.display();
        let mut bytes = Vec::new();
        match std::fs::File::open(&self.0).and_then(|file| file.take(MAX_LEN).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!("{path} does not exist yet"),
            Err(error) => bail!("cannot read {path}: {error}"),
            Ok(_) => {}
        }
        let corrupt = || format!("{path} is corrupt, and will be written again");
        let Header { version } = serde_json::from_slice(&bytes).with_context(corrupt)?;
        ensure!(version == VERSION, "{path} is of format version {version} and this release reads {VERSION}");
        let content: Content = serde_json::from_slice(&bytes).with_context(corrupt)?;
        ensure!(
            content.authorities.iter().any(|authority| authorities.contains(authority)),
            "{path} belongs to a cluster with another certificate authority, and will be replaced"
        );
        // Updating applies the limit on the number of servers.
        Ok(content.discovered.updated(content.discovered.servers.iter().copied()))
    }

    pub fn save(&self, authorities: Vec<String>, discovered: Discovered) -> Result<()> {
        let content = serde_json::to_vec_pretty(&Content { version: VERSION, authorities, discovered })?;
        let fix = "mount a writable host directory there, or set --state-dir";
        atomic_file::replace(&self.0, &content, 0o600)
            .map_err(|error| anyhow!("cannot write {}: {error}; {fix}", self.0.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"authorities":["aa","bb"],"servers":["203.0.113.1:6443"],"former":["[2001:db8::2]:443"]}"#;

    fn load(text: &str, authority: &str) -> Result<Discovered> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(NAME), text).unwrap();
        StateFile::in_directory(directory.path()).load(&[authority.to_owned()])
    }

    #[test]
    fn version_1_is_read_and_written_unchanged() {
        let discovered = load(VERSION_1, "bb").unwrap();
        assert_eq!((discovered.servers.len(), discovered.former.len()), (1, 1));
        let directory = tempfile::tempdir().unwrap();
        let file = StateFile::in_directory(&directory.path().join("new"));
        file.save(vec!["aa".into(), "bb".into()], discovered).unwrap();
        let written: String = std::fs::read_to_string(&file.0).unwrap().split_whitespace().collect();
        assert_eq!(written, VERSION_1);
    }

    #[test]
    fn a_file_that_cannot_be_used_says_why() {
        assert!(load(VERSION_1, "cc").unwrap_err().to_string().contains("another certificate authority"));
        assert!(load(r#"{"version":2}"#, "aa").unwrap_err().to_string().contains("format version 2"));
        for len in 0..VERSION_1.len() {
            assert!(
                load(&VERSION_1[..len], "aa").unwrap_err().to_string().contains("corrupt"),
                "{len} bytes"
            );
        }
    }
}
