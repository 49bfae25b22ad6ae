//! The one place where users' YAML and JSON files are read, and where YAML is written.
//!
//! A file gives the same tree whatever its encoding and line ends, and scalars get the types that
//! Kubernetes gives them. Errors never quote a value, because kubeconfigs hold secrets.
//!
//! ```
//! let documents = yaml::parse(b"kind: Config\r\nusers: []\r\n", "kubeconfig")?;
//! assert_eq!(documents[0].get("kind").and_then(yaml::Node::as_str), Some("Config"));
//! # Ok::<(), yaml::Error>(())
//! ```

mod deserialize;
mod error;
mod node;
mod scalar;
mod text;
mod tree;
mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use deserialize::FieldError;
pub use error::{Cause, Error};
pub use node::{Duplicate, Entry, Mapping, Node, Value};
pub use scalar::parse_integer;
pub use write::to_yaml;

/// The largest file that is read, and the most text that its aliases may expand to.
pub const MAX_BYTES: usize = 4 << 20;
/// The deepest nesting of lists and mappings, with aliases expanded.
pub const MAX_DEPTH: usize = 64;
/// The most keys and values in one file, with aliases expanded.
pub const MAX_NODES: usize = 200_000;

/// Every document in `bytes` as a `T`, leaving out the empty ones. Errors call the input `name`.
pub fn documents<T: serde::de::DeserializeOwned>(bytes: &[u8], name: &str) -> Result<Vec<T>, Error> {
    let typed = |node: &Node| node.deserialize().map_err(|error| Error::new(name, None, Cause::Field(error)));
    parse(bytes, name)?.iter().map(typed).collect()
}

/// The bytes of a file of up to [`MAX_BYTES`].
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    read_bytes(path, &path.display().to_string(), MAX_BYTES)
}

/// Reads every document of a file, leaving out the empty ones.
pub fn read(path: &Path) -> Result<Vec<Node>, Error> {
    read_up_to(path, &path.display().to_string(), MAX_BYTES)
}

/// Like [`read`], for a file of up to `max_bytes`, which errors call `name`.
///
/// The limits on values grow with the file's own size, to [`MAX_NODES`] times 100, so aliases gain nothing.
pub fn read_up_to(path: &Path, name: &str, max_bytes: usize) -> Result<Vec<Node>, Error> {
    parse_at(&read_bytes(path, name, max_bytes)?, name, tree::Lines::From(1), max_bytes)
}

/// Reads a well-formed file as text, with its comments, in UTF-8 and with `\n` line ends.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let name = path.display().to_string();
    let bytes = read_bytes(path, &name, MAX_BYTES)?;
    parse(&bytes, &name)?;
    text::decode(&bytes).map(|text| text.content).map_err(|cause| Error::new(&name, None, cause))
}

fn read_bytes(path: &Path, name: &str, max_bytes: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    // The size in the metadata says nothing about pipes and devices, so bound the read itself.
    File::open(path)
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(name, None, Cause::from_io(error, path)))?;
    Ok(bytes)
}

/// Parses every document in `bytes`, leaving out the empty ones. Errors call the input `name`.
pub fn parse(bytes: &[u8], name: &str) -> Result<Vec<Node>, Error> {
    parse_at(bytes, name, tree::Lines::From(1), MAX_BYTES)
}

fn parse_at(bytes: &[u8], name: &str, lines: tree::Lines, max_bytes: usize) -> Result<Vec<Node>, Error> {
    if bytes.len() > max_bytes {
        return Err(Error::new(name, None, Cause::TooLarge(max_bytes)));
    }
    let most_nodes = if max_bytes > MAX_BYTES { MAX_NODES * 100 } else { MAX_NODES };
    // A value and its comma take at least two bytes.
    let limits = tree::Limits {
        nodes: (bytes.len() / 2).clamp(MAX_NODES, most_nodes),
        bytes: bytes.len().max(MAX_BYTES),
    };
    let text = text::decode(bytes).map_err(|cause| Error::new(name, None, cause))?;
    tree::build(&text, lines, limits).map_err(|(line, cause)| Error::new(name, Some(line), cause))
}
