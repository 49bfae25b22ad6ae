//! Remembers the discovered servers, so that a node can start while its configured one is down.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ranking::Members;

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
    /// The SHA-256 of each authority that was trusted. One in common is enough, so a rotation keeps the list.
    authorities: Vec<String>,
    #[serde(flatten)]
    members: Members,
}

#[derive(Clone)]
pub struct StateFile(PathBuf);

impl StateFile {
    pub fn within(folder: &Path) -> Self {
        Self(folder.join(NAME))
    }

    /// The servers of the cluster that has one of these authorities; else why not.
    pub fn load(&self, authorities: &[String]) -> Result<Members, String> {
        let path = self.0.display();
        let mut bytes = Vec::new();
        match std::fs::File::open(&self.0).and_then(|file| file.take(MAX_LEN).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(format!("{path} does not exist yet"));
            }
            Err(error) => return Err(format!("cannot read {path}: {error}")),
            Ok(_) => {}
        }
        let corrupt = || format!("{path} is corrupt, and will be written again");
        match serde_json::from_slice::<Header>(&bytes).map_err(|_| corrupt())?.version {
            VERSION => {}
            other => {
                return Err(format!("{path} is of format version {other} and this release reads {VERSION}"));
            }
        }
        let content: Content = serde_json::from_slice(&bytes).map_err(|_| corrupt())?;
        if !content.authorities.iter().any(|authority| authorities.contains(authority)) {
            return Err(format!(
                "{path} belongs to a cluster with another certificate authority, and will be replaced"
            ));
        }
        Ok(content.members.updated(content.members.servers.iter().copied()))
    }

    pub fn save(&self, authorities: Vec<String>, members: Members) -> Result<(), String> {
        let content = Content { version: VERSION, authorities, members };
        let write = || atomic_file::replace(&self.0, &serde_json::to_vec_pretty(&content)?, 0o600);
        write().map_err(|error: std::io::Error| {
            format!(
                "cannot write {}: {error}; mount a writable host folder there, or set --state-dir",
                self.0.display()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"authorities":["aa","bb"],"servers":["203.0.113.1:6443"],"former":["[2001:db8::2]:443"]}"#;

    fn load(text: &str, authority: &str) -> Result<Members, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(NAME), text).unwrap();
        StateFile::within(folder.path()).load(&[authority.to_owned()])
    }

    #[test]
    fn version_1_opens_whole_and_is_what_is_written() {
        let members = load(VERSION_1, "bb").unwrap();
        assert_eq!((members.servers.len(), members.former.len()), (1, 1));
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile::within(&folder.path().join("new"));
        file.save(vec!["aa".into(), "bb".into()], members).unwrap();
        let written: String = std::fs::read_to_string(&file.0).unwrap().split_whitespace().collect();
        assert_eq!(written, VERSION_1);
    }

    #[test]
    fn a_file_that_cannot_be_used_says_why() {
        assert!(load(VERSION_1, "cc").unwrap_err().contains("another certificate authority"));
        assert!(load(r#"{"version":2}"#, "aa").unwrap_err().contains("format version 2"));
        for len in 0..VERSION_1.len() {
            assert!(load(&VERSION_1[..len], "aa").unwrap_err().contains("corrupt"), "{len} bytes");
        }
    }
}
