//! Checks that no response of an API server causes a panic in framing, decoding or routing.
#![no_main]

use client::{Encoding, Reader, WatchEvent};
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
    client::refusal(500, &Default::default(), body);
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        // The same bytes are read as a list and as a watch.
        let (mut list, mut watch, mut objects) = (Reader::new(encoding), Reader::new(encoding), Vec::new());
        for chunk in body.chunks(usize::from(*chunk_len).max(1)) {
            list.push(chunk);
            objects.extend(std::iter::from_fn(|| list.next_item().ok()?));
            watch.push(chunk);
            while let Ok(Some(event)) = watch.next_event() {
                let (WatchEvent::Changed(object) | WatchEvent::Deleted(object) | WatchEvent::Bookmark(object)) = event;
                objects.push(object);
            }
        }
        drop(list.finish_list());
        for object in objects {
            drop(object.names());
            match encoding {
                Encoding::Protobuf => take(&object.1),
                Encoding::Json => drop(object.decode::<api::Service>()),
            }
        }
    }
});
