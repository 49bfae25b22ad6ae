//! Finds the proxy's configuration among the other things that a file may hold.

use yaml::Source;
use yaml::tree::{Node, Value};

use crate::Error;
use crate::fields::{API_VERSION, Field, GROUP, KIND, is_section};
use crate::report::excerpt;

/// The most values of ConfigMaps that are parsed. Each gets the whole of the parser's limits.
const MAX_EMBEDDED: usize = 8;

pub(crate) struct Found {
    pub(crate) node: Node,
    /// Whether the configuration is under `kubeProxy.config` of an old kubeadm file, where it needs no `kind`.
    pub(crate) in_kubeadm: bool,
    /// The ConfigMap's value that the configuration was found in.
    pub(crate) holder: Option<Node>,
}

/// The first configuration in the file, and the others.
pub(crate) fn locate(source: &Source<'_>, file: &str) -> Result<(Found, Vec<Found>), Error> {
    let documents = source.documents()?;
    let objects: Vec<&Node> = documents.iter().flat_map(objects_in).collect();
    let mut found: Vec<Found> = objects.iter().copied().filter_map(recognise).collect();
    let config_maps = objects.iter().filter(|object| kind(object) == Some("ConfigMap"));
    let values =
        config_maps.filter_map(|map| map.get("data")).flat_map(Node::entries).map(|entry| &entry.value);
    // Other values may be scripts or anything else, and need not parse.
    let may_hold_one = |text: &str| [KIND, GROUP, "kubeProxy"].iter().any(|mark| text.contains(mark));
    let mut unreadable = None;
    for value in values.filter(|value| value.as_str().is_some_and(may_hold_one)).take(MAX_EMBEDDED) {
        match source.embedded(value).documents() {
            Ok(embedded) => {
                let held = |found| Found { holder: Some(value.clone()), ..found };
                found.extend(embedded.iter().filter_map(recognise).map(held));
            }
            Err(error) => unreadable = unreadable.or(Some(error)),
        }
    }
    found.sort_by_key(|found| found.node.line);
    match unreadable {
        _ if !found.is_empty() => Ok((found.remove(0), found)),
        Some(error) => Err(error.into()),
        None => Err(Error::WrongKind { file: file.to_owned(), explanation: explain(&objects) }),
    }
}

fn objects_in(document: &Node) -> &[Node] {
    match (&document.value, document.get("items")) {
        (Value::Sequence(items), _) => items,
        (_, Some(items)) if kind(document).is_some_and(|kind| kind.ends_with("List")) => items.items(),
        _ => std::slice::from_ref(document),
    }
}

fn kind(object: &Node) -> Option<&str> {
    object.get("kind")?.as_str()
}

fn recognise(object: &Node) -> Option<Found> {
    let in_group =
        || object.get("apiVersion").and_then(Node::as_str).is_some_and(|text| text.starts_with(GROUP));
    if kind(object).map_or_else(in_group, |kind| kind == KIND) {
        return Some(Found { node: object.clone(), in_kubeadm: false, holder: None });
    }
    let nested = object.get("kubeProxy")?.get("config")?;
    let found = Found { node: nested.clone(), in_kubeadm: true, holder: None };
    matches!(nested.value, Value::Mapping(..)).then_some(found)
}

/// Completes a sentence that starts with the file's name. The file may hold secrets, so only a kind is quoted.
fn explain(objects: &[&Node]) -> String {
    let header = format!("'apiVersion: {API_VERSION}' and 'kind: {KIND}'");
    let Some(first) = objects.iter().find(|object| kind(object).is_some()).or(objects.first()) else {
        return format!("is empty; it needs at least {header}");
    };
    let has_kubeconfig_fields = ["clusters", "contexts", "users"].iter().any(|key| first.get(key).is_some());
    let is_setting = |key: &str| is_section(key) || Field::at(key).is_some();
    match kind(first).or(has_kubeconfig_fields.then_some("Config")) {
        Some("Config") => format!(
            "is a kubeconfig, not a {KIND}; give it to --kubeconfig or clientConnection.kubeconfig instead"
        ),
        Some("KubeletConfiguration") => {
            format!("is the kubelet's configuration; name the {KIND} file instead")
        }
        Some("ConfigMap") => {
            format!("is a ConfigMap with no {KIND} in its data; name the proxy's own ConfigMap")
        }
        Some(kind @ ("DaemonSet" | "Pod")) => format!(
            "is a {kind} manifest, not a {KIND}; name the file or ConfigMap that its --config flag points to"
        ),
        Some("ClusterConfiguration" | "InitConfiguration" | "JoinConfiguration" | "MasterConfiguration") => {
            format!("is a kubeadm configuration with no settings for the proxy; add a document with {header}")
        }
        Some(kind) => format!("holds kind {} and no {KIND}; a proxy's file has {header}", excerpt(kind)),
        None if first.entries().iter().any(|it| is_setting(&it.key)) => format!("has no kind; add {header}"),
        None => format!("is not a {KIND}; a proxy's file has {header}"),
    }
}
