//! Rulesets in a form that can be compared.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::Target;
use crate::objects::items;

/// A command for `nft --json` that adds the element for `frontend` and index `slot` to nodegate's endpoint map, or
/// deletes it if `endpoint` is `None`. Only nft's JSON syntax can name these maps, because their names end in a space.
pub fn set_endpoint_slot(frontend: Target, slot: u32, endpoint: Option<SocketAddr>) -> String {
    let (family, last_byte) = match frontend.address.ip() {
        IpAddr::V4(address) => ("ip", address.octets()[3]),
        IpAddr::V6(address) => ("ip6", address.octets()[15]),
    };
    let protocol = frontend.protocol.to_string().to_lowercase();
    let key = json!({"concat": [frontend.address.ip(), protocol, frontend.address.port(), slot]});
    let name = format!("address-endpoints-{} ", last_byte % 8);
    let element =
        |it| json!({"element": {"family": family, "table": "nodegate", "name": name, "elem": [it]}});
    let command = match endpoint {
        Some(endpoint) => json!({"add": element(json!([key, {"concat": [endpoint.ip(), endpoint.port()]}]))}),
        None => json!({"delete": element(key)}),
    };
    json!({"nftables": [command]}).to_string()
}

/// Each object in the output of `nft --json list ruleset`, without what depends on history: handles, the clients that
/// affinity has learnt, resource versions, and which endpoint has which slot.
pub fn ruleset_contents(listing: &str) -> BTreeSet<String> {
    // A set that `nft` made lacks the space at the end of its name.
    let listing: Value = serde_json::from_str(&listing.replace(" \",", "\",").replace(" \"}", "\"}"))
        .expect("nft prints JSON");
    let objects = listing["nftables"].as_array().expect("nft lists its objects under this key");
    let (mut contents, mut position) = (BTreeSet::new(), (Value::Null, 0));
    for (kind, object) in objects.iter().filter_map(Value::as_object).flatten() {
        let mut object = object.as_object().expect("nft lists objects").clone();
        object.shift_remove("handle");
        // The kernel gives a set a size when a rule first updates it, and keeps the size after the rule is deleted.
        object.shift_remove("size");
        let (elements, chain) =
            (object.shift_remove("elem"), object.get("chain").cloned().unwrap_or_default());
        position = (chain.clone(), if chain == position.0 && kind == "rule" { position.1 + 1 } else { 0 });
        let object = Value::from(object);
        contents.insert(format!("{kind} {} {object}", position.1));
        let is_learnt =
            object["flags"].to_string().contains("timeout") || object["name"] == "resource-versions";
        for mut element in elements.iter().filter(|_| !is_learnt).flat_map(items).cloned() {
            let place = format!("{} {}", object["family"], object["name"]);
            if place.contains("-endpoints") {
                contents.insert(format!("{place} {}", element[0]));
                element[0]["concat"].as_array_mut().expect("a key ends in its slot").pop();
            }
            contents.insert(format!("{place} {element}"));
        }
    }
    contents
}
