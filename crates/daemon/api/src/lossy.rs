//! A re-export of prost for the derived decoders, with one change: a string need not be UTF-8.
//!
//! Go stores any bytes in an annotation, a node's address or a pod's phase. Each invalid sequence becomes U+FFFD,
//! as it does in the API server's JSON. That can make two invalid strings equal to each other, but never to an ASCII
//! string. This is safe, because every name, key, label, address and role that nodegate acts on is ASCII.

pub use prost::*;

pub mod encoding {
    pub use prost::encoding::*;

    pub mod string {
        use prost::DecodeError;
        use prost::bytes::Buf;
        pub use prost::encoding::string::{encode, encode_repeated, encoded_len, encoded_len_repeated};
        use prost::encoding::{DecodeContext, WireType, bytes};

        pub fn merge(
            wire_type: WireType,
            value: &mut String,
            buffer: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            // `Bytes` shares the buffer's memory, so the text is copied only once.
            let mut raw = prost::bytes::Bytes::new();
            bytes::merge(wire_type, &mut raw, buffer, context)?;
            *value = String::from_utf8_lossy(&raw).into_owned();
            Ok(())
        }

        pub fn merge_repeated(
            wire_type: WireType,
            values: &mut Vec<String>,
            buffer: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            merge(wire_type, values.push_mut(String::new()), buffer, context)
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use crate::{Node, NodeAddress};

    #[test]
    fn invalid_bytes_in_any_kind_of_field_are_replaced_and_never_dropped() {
        let node = |odd: char| {
            let mut node = Node::default();
            node.metadata.annotations.insert("role".into(), format!("ad{odd}min"));
            node.spec.pod_cidrs = vec!["sound".into(), odd.into()];
            node.status.addresses.push(NodeAddress { r#type: "Hostname".into(), address: odd.into() });
            node
        };
        let bytes = node('~').encode_to_vec().into_iter().map(|byte| if byte == b'~' { 0xff } else { byte });
        assert_eq!(Node::decode(&*bytes.collect::<Vec<_>>()), Ok(node(char::REPLACEMENT_CHARACTER)));
    }
}
