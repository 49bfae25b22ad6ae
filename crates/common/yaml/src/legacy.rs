//! The old interface, for callers that are not yet ported. Nothing else in this crate uses it.

use std::path::Path;

pub use crate::tree::{Entry, Node, Value};
use crate::{Error, Source};

/// Reads every document of a file.
pub fn read(path: &Path) -> Result<Vec<Node>, Error> {
    parse(&crate::read_file(path)?, &path.display().to_string())
}

/// Like [`read`], for a file of up to `max_bytes`, which errors call `name`.
pub fn read_up_to(path: &Path, name: &str, max_bytes: usize) -> Result<Vec<Node>, Error> {
    parse(&crate::read_file_up_to(path, name, max_bytes)?, name)
}

/// Parses every document in `bytes`.
pub fn parse(bytes: &[u8], name: &str) -> Result<Vec<Node>, Error> {
    Source::new(bytes, name).documents()
}

impl Node {
    /// The line where the value starts.
    pub fn line(&self) -> usize {
        self.line
    }

    /// The value.
    pub fn value(&self) -> &Value {
        &self.value
    }
}
