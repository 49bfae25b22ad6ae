//! The types of `meta/v1`, which all objects and responses share.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

messages! {
    pub struct ObjectMeta {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "3")]
        pub namespace: String,
        #[prost(string, tag = "5")]
        pub uid: String,
        #[prost(string, tag = "6")]
        pub resource_version: String,
        #[prost(message, optional, tag = "8")]
        pub creation_timestamp: Option<Time>,
        #[prost(message, optional, tag = "9")]
        pub deletion_timestamp: Option<Time>,
        #[prost(btree_map = "string, string", tag = "11")]
        pub labels: BTreeMap<String, String>,
        #[prost(btree_map = "string, string", tag = "12")]
        pub annotations: BTreeMap<String, String>,
    }

    pub struct ListMeta {
        #[prost(string, tag = "2")]
        pub resource_version: String,
        #[prost(string, tag = "3")]
        pub r#continue: String,
    }

    pub struct Status {
        #[prost(string, tag = "3")]
        pub message: String,
        #[prost(int32, tag = "6")]
        pub code: i32,
        #[prost(message, required, tag = "5")]
        pub details: StatusDetails,
    }

    pub struct StatusDetails {
        #[prost(message, repeated, tag = "4")]
        pub causes: Vec<StatusCause>,
        #[prost(int32, tag = "5")]
        pub retry_after_seconds: i32,
    }

    pub struct StatusCause {
        #[prost(string, tag = "1")]
        pub reason: String,
    }
}

/// A timestamp, in seconds since 1970.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let timestamp: jiff::Timestamp =
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)?;
        Ok(Self { seconds: timestamp.as_second() })
    }
}
