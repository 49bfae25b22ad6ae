//! One object or watch event, in the encoding that the server chose.

use bytes::Bytes;
use http::HeaderValue;
use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Failure;

/// The media type of Kubernetes' protobuf encoding.
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// The largest object that is read: ten times what etcd stores by default.
pub const MAX_OBJECT_LEN: usize = 16 << 20;

/// How a response's body is encoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// What API servers send when asked to.
    Protobuf,
    /// A front proxy may send this even when protobuf was requested.
    Json,
}

impl Encoding {
    pub(crate) fn of(content_type: Option<&HeaderValue>) -> Self {
        let media_type = content_type.and_then(|value| value.to_str().ok()?.split(';').next());
        let is_json = media_type.is_some_and(|it| it.trim().eq_ignore_ascii_case("application/json"));
        if is_json { Self::Json } else { Self::Protobuf }
    }
}

/// One object, not yet decoded.
#[derive(Debug, PartialEq)]
pub struct Encoded(pub Encoding, pub Bytes);

/// The part of any object that identifies it. This can be decoded even if the rest cannot.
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
    pub fn decode<M: Message + DeserializeOwned + Default>(&self) -> anyhow::Result<M> {
        Ok(match self.0 {
            Encoding::Protobuf => M::decode(self.1.clone())?,
            Encoding::Json => decode_json(&self.1)?,
        })
    }

    /// The object's name, namespace and resource version.
    pub fn names(&self) -> Result<api::ObjectMeta, Failure> {
        let named: Named = match self.0 {
            Encoding::Protobuf => self.decode().map_err(Failure::malformed)?,
            // Unlike `decode_json`, this skips the other fields, however deeply they are nested.
            Encoding::Json => serde_json::from_slice(&self.1).map_err(Failure::malformed)?,
        };
        let Names { name, namespace, resource_version } = named.metadata;
        Ok(api::ObjectMeta { name, namespace, resource_version, ..api::ObjectMeta::default() })
    }
}

/// Decodes JSON as Go does: `null` means that a field is absent, and invalid UTF-8 becomes U+FFFD.
pub fn decode_json<M: DeserializeOwned>(object: &[u8]) -> serde_json::Result<M> {
    fn remove_nulls(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(remove_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(remove_nulls),
            _ => {}
        }
    }
    let mut value = serde_json::from_str(&String::from_utf8_lossy(object))?;
    remove_nulls(&mut value);
    serde_json::from_value(value)
}

/// One event of a watch.
#[derive(Debug, PartialEq)]
pub enum WatchEvent {
    /// The object was added or modified.
    Changed(Encoded),
    /// The object was deleted.
    Deleted(Encoded),
    /// Nothing changed up to this object's resource version.
    Bookmark(Encoded),
}

impl WatchEvent {
    /// An ERROR event becomes the failure that it describes.
    pub(super) fn new(kind: &str, object: Encoded) -> Result<Self, Failure> {
        match kind {
            "ADDED" | "MODIFIED" => Ok(Self::Changed(object)),
            "DELETED" => Ok(Self::Deleted(object)),
            "BOOKMARK" => Ok(Self::Bookmark(object)),
            "ERROR" => Err(Failure::from(object.decode::<api::Status>().map_err(Failure::malformed)?)),
            _ => Err(Failure::malformed("a watch event is of an unknown type")),
        }
    }
}
