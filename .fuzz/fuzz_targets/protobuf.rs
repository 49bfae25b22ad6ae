//! No answer of an API server makes the framing, the decoding or the routing of its objects panic.
#![no_main]

use prost::Message;
use routing::{Node, Router, Service, Slice};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((chunk_len, body)) = bytes.split_first() else { return };
    let mut router = Router::default();
    let mut take = |object: &[u8]| {
        if let Ok(service) = api::Service::decode(object) {
            router.set_service((&service.metadata).into(), Service::new(&service));
        }
        if let Ok(slice) = api::EndpointSlice::decode(object) {
            router.set_slice((&slice.metadata).into(), Slice::new(&slice, "node"));
        }
        drop(api::Node::decode(object).map(|node| Node::from(&node)));
        router.updates().for_each(drop);
    };
    take(body);
    client::read_arbitrary(body, (*chunk_len).into(), take);
});
