//! Where a token, certificate or key is read from.

use std::fmt;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

/// The largest token, certificate bundle or key that is read.
pub const MAX_SECRET_LEN: u64 = 1 << 20;

#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    /// The name of a field or flag, and its value.
    Text(&'static str, String),
    /// The name of a field, and its value in base64.
    Base64(&'static str, String),
}

impl Source {
    pub fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::Text(_, text) => Ok(text.clone().into_bytes()),
            // The decoder's own error would quote part of the secret.
            Self::Base64(_, text) => BASE64_STANDARD
                .decode(text.split_ascii_whitespace().collect::<String>())
                .ok()
                .with_context(|| format!("{self} is not base64; encode the PEM file with `base64 -w0`")),
            Self::File(path) => {
                let mut bytes = Vec::new();
                let len = std::fs::File::open(path)
                    .and_then(|file| file.take(MAX_SECRET_LEN + 1).read_to_end(&mut bytes))
                    .map_err(|error| {
                        anyhow!("cannot read {self}: {error}; check that it is mounted and readable")
                    })?;
                ensure!(
                    len as u64 <= MAX_SECRET_LEN,
                    "{self} is larger than {MAX_SECRET_LEN} bytes; check that it is the right file"
                );
                // This follows a byte-order mark, with which Windows tools save UTF-8 and UTF-16.
                Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned().into_bytes())
            }
        }
    }
}

/// Names the source, and never shows its content.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Text(field, _) | Self::Base64(field, _) => write!(f, "the field {field}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_start_with_a_byte_order_mark() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for content in [b"\xef\xbb\xbfab".as_slice(), b"\xff\xfea\0b\0"] {
            std::fs::write(&file, content).unwrap();
            assert_eq!(Source::File(file.path().to_owned()).read().unwrap(), b"ab");
        }
    }
}
