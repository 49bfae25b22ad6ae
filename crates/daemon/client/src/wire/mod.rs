//! Lists and watches, in the encoding that the server chose.

mod json;
pub mod protobuf;

use bytes::Bytes;
use http::HeaderValue;
use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Failure;

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// Ten times what etcd stores by default.
const MAX_OBJECT_LEN: usize = 16 << 20;

fn malformed(cause: impl ToString) -> Failure {
    Failure::Malformed(cause.to_string())
}

#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    Protobuf,
    /// What a front proxy may answer even when protobuf is asked for.
    Json,
}

impl Encoding {
    pub fn of(content_type: Option<&HeaderValue>) -> Self {
        let media_type = content_type.and_then(|value| value.to_str().ok()?.split(';').next());
        match media_type.is_some_and(|it| it.trim().eq_ignore_ascii_case("application/json")) {
            true => Self::Json,
            false => Self::Protobuf,
        }
    }
}

/// One object, not yet decoded.
#[derive(Debug, PartialEq)]
pub enum Encoded {
    Protobuf(Bytes),
    Json(Bytes),
}

/// Just enough of any object to name it when the rest cannot be read.
#[derive(Message, Deserialize)]
struct Named {
    #[prost(message, required, tag = "1")]
    metadata: Names,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Names {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "6")]
    resource_version: String,
}

impl Encoded {
    pub fn decode<M: Message + DeserializeOwned + Default>(&self) -> Result<M, String> {
        match self {
            Self::Protobuf(bytes) => M::decode(bytes.clone()).map_err(|error| error.to_string()),
            Self::Json(bytes) => json::decode(bytes).map_err(|error| error.to_string()),
        }
    }

    pub fn names(&self) -> Result<api::ObjectMeta, Failure> {
        let named = match self {
            Self::Protobuf(_) => self.decode::<Named>().map_err(malformed)?,
            // This skips the other fields, however deeply they are nested.
            Self::Json(bytes) => serde_json::from_slice(bytes).map_err(malformed)?,
        };
        let Names { name, namespace, resource_version } = named.metadata;
        Ok(api::ObjectMeta { name, namespace, resource_version, ..api::ObjectMeta::default() })
    }
}

/// One event of a watch.
#[derive(Debug, PartialEq)]
pub enum Frame {
    Changed(Encoded),
    Deleted(Encoded),
    Bookmark(Encoded),
}

impl Frame {
    /// An ERROR event becomes the failure that it describes.
    fn new(kind: &str, object: Encoded) -> Result<Self, Failure> {
        match kind {
            "ADDED" | "MODIFIED" => Ok(Self::Changed(object)),
            "DELETED" => Ok(Self::Deleted(object)),
            "BOOKMARK" => Ok(Self::Bookmark(object)),
            "ERROR" => Err(Failure::from(&object.decode::<api::Status>().map_err(malformed)?)),
            _ => Err(malformed("a watch event is of an unknown type")),
        }
    }
}

/// Reads a list as it arrives, holding one item at a time.
pub enum ListReader {
    Protobuf(protobuf::ListReader),
    Json(json::ListReader),
}

impl ListReader {
    pub fn new(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Protobuf => Self::Protobuf(Default::default()),
            Encoding::Json => Self::Json(Default::default()),
        }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        match self {
            Self::Protobuf(reader) => reader.push(chunk),
            Self::Json(reader) => reader.push(chunk),
        }
    }

    /// The next item, if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Encoded>, Failure> {
        Ok(match self {
            Self::Protobuf(reader) => reader.next()?.map(Encoded::Protobuf),
            Self::Json(reader) => reader.next()?.map(Encoded::Json),
        })
    }

    /// The list's metadata. A list that was cut short is an error, never a shorter list.
    pub fn finish(self) -> Result<api::ListMeta, Failure> {
        match self {
            Self::Protobuf(reader) => reader.finish(),
            Self::Json(reader) => reader.finish(),
        }
    }
}

/// Reads a watch as it arrives.
pub enum WatchReader {
    Protobuf(protobuf::WatchReader),
    Json(json::WatchReader),
}

impl WatchReader {
    pub fn new(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Protobuf => Self::Protobuf(Default::default()),
            Encoding::Json => Self::Json(Default::default()),
        }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        match self {
            Self::Protobuf(reader) => reader.push(chunk),
            Self::Json(reader) => reader.push(chunk),
        }
    }

    /// The next event, if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Frame>, Failure> {
        match self {
            Self::Protobuf(reader) => reader.next(),
            Self::Json(reader) => reader.next(),
        }
    }
}

/// Reads `bytes` as a list, a watch and an error in each encoding, and passes on each protobuf object found.
/// For fuzzing.
pub fn read_arbitrary(bytes: &[u8], chunk_len: usize, mut visit: impl FnMut(&[u8])) {
    let _ = Failure::from_answer(500, None, bytes);
    let mut take = |object: Encoded| {
        let _ = object.names();
        match &object {
            Encoded::Protobuf(bytes) => visit(bytes),
            Encoded::Json(_) => drop(object.decode::<api::Service>()),
        }
    };
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let (mut list, mut watch) = (ListReader::new(encoding), WatchReader::new(encoding));
        for chunk in bytes.chunks(chunk_len.max(1)) {
            list.push(chunk);
            while let Ok(Some(item)) = list.next() {
                take(item);
            }
            watch.push(chunk);
            while let Ok(Some(Frame::Changed(object) | Frame::Deleted(object) | Frame::Bookmark(object))) =
                watch.next()
            {
                take(object);
            }
        }
        let _ = list.finish();
    }
}
