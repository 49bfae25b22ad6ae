//! The objects in the files, folders and standard input that `-f` names.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use yaml::Node;

/// The largest file that is read: room for `kubectl get -o yaml` of 5,000 Nodes several times over.
pub const MAX_BYTES: usize = 256 << 20;
/// The deepest that folders are searched.
const MAX_FOLDER_DEPTH: usize = 32;
/// The kinds that some command reads, so that one in the wrong case is not passed over in silence.
const KINDS: [&str; 9] =
    ["List", "Service", "EndpointSlice", "Node", "Pod", "DaemonSet", "Deployment", "ConfigMap", "Namespace"];

/// Why the files cannot be used. It names the file, the cause and the fix, and is safe to print.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file cannot be read, or holds something other than Kubernetes objects.
    #[error("{}", .0.replace(char::is_control, "?"))]
    Invalid(String),
}

/// What `-f` named.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// The objects, in the order of the input.
    pub objects: Vec<Object>,
    /// The kustomize patches, which are not complete objects and were not applied.
    pub skipped_patches: Vec<Place>,
}

/// A line of a file. Displays as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The file, as the user would name it.
    pub file: Arc<str>,
    /// The line, counted from 1.
    pub line: usize,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A Kubernetes object from a file. An absent string is empty.
#[derive(Clone, Debug)]
pub struct Object {
    /// Where the object starts.
    pub place: Place,
    /// `apiVersion`.
    pub api_version: String,
    /// `kind`.
    pub kind: String,
    /// `metadata.namespace`.
    pub namespace: String,
    /// `metadata.name`.
    pub name: String,
    json: String,
    node: Node,
}

impl Object {
    /// The object as compact JSON, without null fields.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// The object as a `T`.
    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, Error> {
        self.node.deserialize().map_err(|error| Error::Invalid(format!("{}: {error}", self.place.file)))
    }
}

/// Reads the objects in `bytes`. Errors and places call the input `name`.
pub fn parse(bytes: &[u8], name: &str) -> Result<Files, Error> {
    let documents = yaml::parse(bytes, name).map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(Files { objects: from_documents(&documents, name)?, skipped_patches: Vec::new() })
}

/// Reads the objects of each file, folder or `-`, in order. It is an error if one of them holds none.
///
/// A folder gives its `.yaml`, `.yml` and `.json` files at any depth, by name. Hidden ones are passed over,
/// and so are those in which nothing has a kind, such as a chart's values.
pub fn read(arguments: &[PathBuf]) -> Result<Files, Error> {
    let mut objects = Vec::new();
    for argument in arguments {
        let before = objects.len();
        let name = if argument == "-" { "standard input".into() } else { argument.to_string_lossy() };
        let mut is_empty_list = false;
        if argument != "-" && argument.is_dir() {
            add_folder(argument, 0, &mut objects)?;
        } else {
            let documents =
                documents(if argument == "-" { Path::new("/dev/stdin") } else { argument }, &name)?;
            is_empty_list = !documents.is_empty();
            objects.extend(from_documents(&documents, &name)?);
        }
        // What kubectl prints when it finds nothing is an answer, but an empty pipe is a failure upstream.
        if objects.len() == before && !is_empty_list {
            return Err(Error::Invalid(format!(
                "{name}: holds no Kubernetes object; give manifests, or the output of `kubectl get -o yaml`"
            )));
        }
    }
    Ok(Files { objects, skipped_patches: Vec::new() })
}

/// The objects of documents that are already parsed. Errors, and the objects, name `file`.
fn from_documents(documents: &[Node], file: &str) -> Result<Vec<Object>, Error> {
    let mut objects = Vec::new();
    for document in documents {
        add(document, None, file, &mut objects)
            .map_err(|problem| Error::Invalid(format!("{file}: {problem}")))?;
    }
    Ok(objects)
}

fn documents(path: &Path, name: &str) -> Result<Vec<Node>, Error> {
    yaml::read_up_to(path, name, MAX_BYTES).map_err(|error| Error::Invalid(error.to_string()))
}

fn add_folder(folder: &Path, depth: usize, objects: &mut Vec<Object>) -> Result<(), Error> {
    let fail = |problem: String| Error::Invalid(format!("{}: {problem}", folder.display()));
    if depth > MAX_FOLDER_DEPTH {
        return Err(fail(format!("is more than {MAX_FOLDER_DEPTH} folders deep; name a folder further in")));
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries =
        entries.map_err(|error| fail(format!("cannot be listed: {error}; check its permissions")))?;
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        let has_extension = |wanted| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(wanted));
        // Links to folders are not followed, since they can form a loop.
        if entry.file_type().is_ok_and(|it| it.is_dir()) {
            add_folder(&path, depth + 1, objects)?;
        } else if ["yaml", "yml", "json"].into_iter().any(has_extension) {
            let name = path.to_string_lossy();
            let documents = documents(&path, &name)?;
            if documents.iter().any(has_kind) {
                objects.extend(from_documents(&documents, &name)?);
            }
        }
    }
    Ok(())
}

fn has_kind(node: &Node) -> bool {
    node.get("kind").is_some() || node.items().iter().any(has_kind)
}

/// The items of a `ServiceList` do not repeat their kind and version, so they take them from the `list`.
fn add(node: &Node, list: Option<&Node>, file: &str, objects: &mut Vec<Object>) -> Result<(), String> {
    let line = node.line();
    if matches!(node.value(), yaml::Value::Sequence(_)) {
        return node.items().iter().try_for_each(|item| add(item, list, file, objects));
    }
    if let Some(repeat) = node.duplicates().first() {
        return Err(format!(
            "line {}: {} comes twice in one object; put a line of --- between objects",
            repeat.line, repeat.key
        ));
    }
    let implied = || text(list?, "kind")?.strip_suffix("List").filter(|_| !node.entries().is_empty());
    let Some(kind) = text(node, "kind").or_else(implied).filter(|kind| !kind.is_empty()) else {
        return Err(format!(
            "line {line}: this is not a Kubernetes object, as it has no kind; add one such as `kind: \
             Service`, or get the objects with `kubectl get -o yaml`"
        ));
    };
    if let Some(known) = KINDS.into_iter().find(|it| *it != kind && it.eq_ignore_ascii_case(kind.trim())) {
        return Err(format!("line {line}: there is no kind {kind:?}; write {known}"));
    }
    if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(format!(
            "line {line}: there is no kind {kind:?}; a kind has only ASCII letters and digits"
        ));
    }
    if kind.ends_with("List") && node.entries().iter().any(|entry| entry.key == "items") {
        return node.get("items").map_or(Ok(()), |items| add(items, Some(node), file, objects));
    }
    let mut value: Value = node.deserialize().map_err(|error| error.to_string())?;
    if text(node, "kind").is_none() {
        value["kind"] = kind.into();
        if let Some(version) = list.and_then(|list| text(list, "apiVersion")) {
            value["apiVersion"] = version.into();
        }
    }
    let [api_version, kind, namespace, name] =
        ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
            .map(|pointer| value.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned());
    let (place, json) = (Place { file: file.into(), line }, value.to_string());
    objects.push(Object { place, api_version, kind, namespace, name, json, node: node.clone() });
    Ok(())
}

fn text<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.get(key)?.as_str()
}
