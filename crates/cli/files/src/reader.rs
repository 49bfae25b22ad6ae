//! Finds the objects in the documents of one file.

use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;

use yaml::tree::{Node, Value};
use yaml::{Cause, Source};

use crate::error::{Error, Problem};
use crate::list::{self, End, Header};
use crate::object::{Object, Place, text_at};
use crate::{patches, split};

/// An object from an API server takes over 140 bytes, so no dump within the size limit has this many.
const MAX_OBJECTS: usize = 2_000_000;
/// Twice the limit on a file's size, which in practice only aliases can reach.
const MAX_JSON_BYTES: usize = 512 << 20;
/// The kinds that some command reads. One of these in the wrong case is an error, not an unknown kind.
const KINDS: [&str; 10] = [
    "List",
    "Service",
    "EndpointSlice",
    "Endpoints",
    "Node",
    "Pod",
    "DaemonSet",
    "Deployment",
    "ConfigMap",
    "Namespace",
];

/// What one or more files hold.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) objects: Vec<Object>,
    pub(crate) patches: Vec<Place>,
    /// kubectl prints an empty list when it finds nothing. That is an answer, whereas no output is a failure.
    pub(crate) has_list: bool,
    has_kustomization: bool,
}

impl Contents {
    pub(crate) fn of_patch(place: Place) -> Self {
        Self { patches: vec![place], ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.patches.is_empty() && !self.has_list && !self.has_kustomization
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.objects.extend(other.objects);
        self.patches.extend(other.patches);
        self.has_list |= other.has_list;
        self.has_kustomization |= other.has_kustomization;
    }
}

/// What to do with a file in which nothing has a kind.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kindless {
    Refuse,
    IgnoreFile,
}

pub(crate) fn read(bytes: &[u8], name: &str, kindless: Kindless) -> Result<Contents, Error> {
    let source = Source::new(bytes, name);
    let mut reader = Reader { file: name.into(), contents: Contents::default(), json_bytes: 0 };
    let mut first_kindless = None;
    for (range, line) in split::documents(source.text()) {
        match reader.add_document(&source.part(range, line)) {
            Ok(()) => {}
            Err(error @ Error::Malformed { problem: Problem::NoKind, .. })
                if kindless == Kindless::IgnoreFile =>
            {
                first_kindless.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    match first_kindless {
        Some(error) if !reader.contents.is_empty() => Err(error),
        _ => Ok(reader.contents),
    }
}

struct Reader {
    file: Arc<str>,
    contents: Contents,
    json_bytes: usize,
}

impl Reader {
    fn add_document(&mut self, source: &Source<'_>) -> Result<(), Error> {
        match source.stream(PhantomData) {
            Ok(None) => Ok(()),
            Ok(Some(document)) => self.add(source.resolve(document)?, &Header::default()),
            Err(error) if matches!(error.cause(), Cause::ObjectTooLarge) => {
                self.add_large_list(source, error)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// `too_large` is the error to give if the document turns out not to be a list.
    fn add_large_list(&mut self, source: &Source<'_>, too_large: yaml::Error) -> Result<(), Error> {
        let mut later_header = None;
        let mut add_item = |item: Node, header: &Header| {
            // In YAML `kind` comes after `items`, so the items of a typed list need a pass of their own for it.
            if later_header.is_none()
                && header.kind.is_empty()
                && item.get("kind").is_none()
                && item.get("metadata").is_some()
            {
                later_header = match list::for_each_item(source, &mut |_, _| ControlFlow::Continue(()))? {
                    End::Complete(header) => Some(header),
                    End::DuplicateKey(key) => return Err(self.duplicate(&key)),
                    End::NotAList | End::Stopped => None,
                };
            }
            self.add(item, later_header.as_ref().unwrap_or(header))
        };
        let mut outcome = Ok(());
        let end = list::for_each_item(source, &mut |item, header| {
            outcome = add_item(item, header);
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        match end {
            End::Stopped => outcome,
            End::Complete(header) if header.kind.ends_with("List") => Ok(()),
            End::Complete(_) | End::NotAList => Err(too_large.into()),
            End::DuplicateKey(key) => Err(self.duplicate(&key)),
        }
    }

    /// Adds an object, or the items of a list. `list` is the list that `node` is in, if any.
    fn add(&mut self, mut node: Node, list: &Header) -> Result<(), Error> {
        if let Value::Sequence(items) = node.value {
            self.contents.has_list |= items.is_empty();
            return items.into_iter().try_for_each(|item| self.add(item, list));
        }
        inherit_type(&mut node, list);
        let header = Header {
            kind: text_at(&node, &["kind"]).to_owned(),
            api_version: text_at(&node, &["apiVersion"]).to_owned(),
        };
        self.check(&node, &header.kind)?;
        if header.kind.ends_with("List")
            && let Value::Mapping(entries, _) = &mut node.value
            && let Some(position) = entries.iter().position(|entry| entry.key == "items")
        {
            self.contents.has_list = true;
            let items = entries.swap_remove(position).value;
            return if items.is_null() { Ok(()) } else { self.add(items, &header) };
        }
        if patches::is_kustomization(&header.kind, &header.api_version) {
            self.contents.has_kustomization = true;
        } else if patches::has_directive(&node) {
            self.contents.patches.push(Place { file: self.file.clone(), line: node.line });
        } else {
            let object = Object::new(node, self.file.clone());
            self.json_bytes += object.json().len();
            self.contents.objects.push(object);
        }
        if self.contents.objects.len() + self.contents.patches.len() > MAX_OBJECTS
            || self.json_bytes > MAX_JSON_BYTES
        {
            return Err(Error::TooManyObjects {
                name: self.file.to_string(),
                objects: MAX_OBJECTS,
                bytes: MAX_JSON_BYTES,
            });
        }
        Ok(())
    }

    fn check(&self, node: &Node, kind: &str) -> Result<(), Error> {
        let meant = KINDS.into_iter().find(|known| *known != kind && known.eq_ignore_ascii_case(kind.trim()));
        let problem = if kind.is_empty() {
            Problem::NoKind
        } else if let Some(duplicate) = node.duplicates().first() {
            return Err(self.malformed(duplicate.line, Problem::DuplicateKey(duplicate.key.clone())));
        } else if let Some(meant) = meant {
            Problem::MisspeltKind { found: kind.to_owned(), meant }
        } else if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            Problem::InvalidKind(kind.to_owned())
        } else {
            return Ok(());
        };
        Err(self.malformed(node.line, problem))
    }

    fn duplicate(&self, key: &Node) -> Error {
        self.malformed(key.line, Problem::DuplicateKey(key.as_str().unwrap_or_default().to_owned()))
    }

    fn malformed(&self, line: usize, problem: Problem) -> Error {
        Error::Malformed { name: self.file.to_string(), line, problem }
    }
}

/// The items of a typed list, such as a `PodList`, do not repeat their kind and version.
fn inherit_type(item: &mut Node, list: &Header) {
    let Some(kind) = list.kind.strip_suffix("List").filter(|_| item.get("kind").is_none()) else { return };
    for (key, text) in [("kind", kind), ("apiVersion", &list.api_version)] {
        if !text.is_empty() && !item.entries().is_empty() {
            item.set(&[key], text);
        }
    }
}
