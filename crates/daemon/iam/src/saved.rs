//! Small state files with what a daemon last read from the API, so that it can start while no API server answers.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;
const MAX_LEN: u64 = 2 << 20;

#[derive(Serialize, Deserialize)]
struct File<T> {
    version: u64,
    content: T,
}

/// `None` if there is no usable file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let metadata = path.metadata().ok()?;
    // Reading anything but a regular file, such as a pipe, might never end.
    let bytes = (metadata.is_file() && metadata.len() <= MAX_LEN).then(|| std::fs::read(path).ok()).flatten();
    let file = bytes.and_then(|bytes| serde_json::from_slice::<File<T>>(&bytes).ok());
    let content = file.filter(|file| file.version == VERSION).map(|file| file.content);
    if content.is_none() {
        tracing::warn!(
            "{} is corrupt or not of format version {VERSION}, and will be written again",
            path.display()
        );
    }
    content
}

pub async fn save(path: PathBuf, content: &impl Serialize) {
    let Ok(bytes) = serde_json::to_vec(&File { version: VERSION, content }) else { return };
    let write = move || {
        if let Err(error) = atomic_file::replace(&path, &bytes, 0o600) {
            tracing::warn!(
                "A restart will need an API server: cannot write {}: {error}; mount a writable folder there, or set \
                 --state-dir",
                path.display()
            );
        }
    };
    drop(tokio::task::spawn_blocking(write).await);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_whole_file_of_version_1_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file.json");
        save(path.clone(), &[7]).await;
        assert_eq!(std::fs::read_to_string(&path).unwrap(), r#"{"version":1,"content":[7]}"#);
        assert_eq!(load(&path), Some([7]));
        for text in ["", r#"{"version":1,"content":[7"#, r#"{"version":2,"content":[7]}"#] {
            std::fs::write(&path, text).unwrap();
            assert_eq!(load::<[u8; 1]>(&path), None);
        }
    }
}
