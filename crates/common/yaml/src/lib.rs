//! Reads users' YAML and JSON files with serde-saphyr, and writes YAML.
//!
//! Scalars get the types that Kubernetes gives them, and a null field counts as absent. Errors never quote
//! a value, because kubeconfigs and Secrets are read here.
//!
//! ```
//! #[derive(serde::Deserialize)]
//! struct Header {
//!     kind: String,
//! }
//! let documents = yaml::documents::<Header>(b"kind: Config\r\nusers: []\r\n", "kubeconfig")?;
//! assert_eq!(documents[0].kind, "Config");
//! # Ok::<(), yaml::Error>(())
//! ```
//!
//! Code that needs line numbers or duplicate keys reads a [`Source`] into a [`tree`].

mod deserialize;
mod error;
mod limits;
mod parsed;
mod source;
pub mod tree;
mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use deserialize::FieldError;
pub use error::{Cause, Error};
pub use limits::{MAX_BYTES, MAX_DEPTH, MAX_NODES};
pub use parsed::Parsed;
pub use source::Source;
pub use write::to_yaml;

/// Every document in `bytes` as a `T`, leaving out the empty ones. Errors call the input `name`.
pub fn documents<T: serde::de::DeserializeOwned>(bytes: &[u8], name: &str) -> Result<Vec<T>, Error> {
    Source::new(bytes, name).documents()?.iter().map(|document| typed(document, name)).collect()
}

/// One document as a `T`. Errors call the input `name`.
pub fn typed<T: serde::de::DeserializeOwned>(document: &tree::Node, name: &str) -> Result<T, Error> {
    document.deserialize().map_err(|error| Error::new(name, None, Cause::Field(error)))
}

/// The bytes of a file of up to [`MAX_BYTES`].
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    read_file_up_to(path, &path.display().to_string(), MAX_BYTES)
}

/// The bytes of a file of up to `max_bytes`. Errors call the file `name`.
pub fn read_file_up_to(path: &Path, name: &str, max_bytes: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    // Pipes and devices have no size in their metadata, so the read itself is limited.
    let cause =
        match File::open(path).and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)) {
            Ok(length) if length <= max_bytes => return Ok(bytes),
            Ok(_) => Cause::TooLarge(max_bytes),
            Err(error) => Cause::from_io(error, path),
        };
    Err(Error::new(name, None, cause))
}

/// The text of a well-formed file, with its comments, in UTF-8 and with `\n` line ends.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let (bytes, name) = (read_file(path)?, path.display().to_string());
    let source = Source::new(&bytes, &name);
    source.documents()?;
    Ok(source.text().replace("\r\n", "\n").replace('\r', "\n"))
}
