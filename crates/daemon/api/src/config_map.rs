//! ConfigMaps. The IAM agent reads Cilium's, and that of its servers.

use std::collections::BTreeMap;

use crate::ObjectMeta;

messages! {
    pub struct ConfigMap {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
        #[prost(btree_map = "string, string", tag = "2")]
        pub data: BTreeMap<String, String>,
    }
}
