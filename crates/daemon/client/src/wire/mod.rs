//! Decodes lists, watches and errors, in protobuf or JSON.

mod json;
mod object;
mod protobuf;
mod reader;

pub use object::{Encoded, Encoding, PROTOBUF, WatchEvent};
pub use reader::{Reader, refusal};
