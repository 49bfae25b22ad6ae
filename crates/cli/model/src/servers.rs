//! The addresses of API servers.

use std::net::SocketAddr;

use serde_json::Value;

use crate::json::{items, text};

/// The servers that the EndpointSlice `default/kubernetes` lists, in its order.
pub fn listed_in(slice: &Value) -> Vec<SocketAddr> {
    let port = slice["ports"][0]["port"].as_u64().and_then(|port| u16::try_from(port).ok());
    let server = |it: &Value| Some(SocketAddr::new(text(&it["addresses"][0]).parse().ok()?, port?));
    items(&slice["endpoints"]).iter().filter_map(server).collect()
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: &str) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}
