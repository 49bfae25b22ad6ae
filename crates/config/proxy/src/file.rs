//! Reads a `KubeProxyConfiguration` into a draft.

use yaml::Source;
use yaml::tree::{Entry, Node, Value};

use crate::draft::{Draft, Origin};
use crate::fields::{API_VERSION, Field, Fields, GROUP, KIND, is_section};
use crate::locate::locate;
use crate::report::{excerpt, quoted};
use crate::{Error, WarningKind, suggest};

const USERSPACE_ONLY: &str = "it served the userspace mode, which is gone; remove it";

/// The fields that kube-proxy has removed, each with what to do instead.
const RETIRED: &[(&str, &str)] = &[
    ("conntrack.max", "set conntrack.maxPerCore and conntrack.min instead"),
    ("resourceContainer", "the container runtime or systemd picks the cgroup; remove it"),
    ("udpIdleTimeout", USERSPACE_ONLY),
    ("udpTimeoutMilliseconds", USERSPACE_ONLY),
];

impl Draft {
    /// `file` is the name that messages give to `bytes`.
    pub(crate) fn from_file(bytes: &[u8], file: &str) -> Result<Self, Error> {
        let (first, others) = locate(&Source::new(bytes, file), file)?;
        let mut draft = Self::default();
        draft.file = Some(file.to_owned());
        for other in others {
            let predicate =
                format!("appears again and is ignored; the one on line {} is used", first.node.line);
            draft.warn(WarningKind::Duplicate, Origin::Line(other.node.line), KIND, predicate);
        }
        if !first.in_kubeadm {
            draft.read_header(&first.node);
        }
        draft.read_section(&first.node, "");
        Ok(draft)
    }

    fn read_header(&mut self, root: &Node) {
        for (key, expected) in [("kind", KIND), ("apiVersion", API_VERSION)] {
            let Some(node) = root.get(key) else {
                let predicate = format!("is missing, and taken to be {expected}; add it");
                self.warn(WarningKind::OldShape, Origin::Line(root.line), key, predicate);
                continue;
            };
            let (origin, shown) = (Origin::Line(node.line), shown(node));
            match node.as_str().unwrap_or_default() {
                text if text == expected => {}
                "componentconfig/v1alpha1" => {
                    let predicate = format!("has its old value {shown}; write {expected}");
                    self.warn(WarningKind::OldShape, origin, key, predicate);
                }
                text if text.split('/').next() == Some(GROUP) => {
                    let predicate = format!("is {shown}, which is unknown; the file is read as {expected}");
                    self.warn(WarningKind::Unknown, origin, key, predicate);
                }
                _ => self.fail(origin, key, format!("is {shown}, but must be {expected}")),
            }
        }
    }

    /// `prefix` is the section's path and a dot, or empty.
    fn read_section(&mut self, section: &Node, prefix: &str) {
        self.warn_about_duplicates(section, prefix);
        for entry in section.entries() {
            let path = format!("{prefix}{}", excerpt(&entry.key));
            match Field::at(&path) {
                _ if entry.key.contains('.') => self.warn_about_key(entry, prefix, &path),
                Some(field) => self.read_field(field, entry),
                None if is_section(&path) => match entry.value.value {
                    Value::Null | Value::Mapping(..) => self.read_section(&entry.value, &format!("{path}.")),
                    _ => {
                        let predicate =
                            format!("is {}, but must be a mapping of fields", shown(&entry.value));
                        self.fail(Origin::Line(entry.line), &path, predicate);
                    }
                },
                // Tools that treat every document as an object add metadata.
                None if matches!(path.as_str(), "apiVersion" | "kind" | "metadata") => {}
                None => self.warn_about_key(entry, prefix, &path),
            }
        }
    }

    fn read_field(&mut self, field: Field, entry: &Entry) {
        let (node, origin) = (&entry.value, Origin::Line(entry.line));
        if field == Field::FeatureGates && node.as_str().is_some() {
            let predicate = "is a string, its old shape; write it as a mapping of names to true or false";
            self.warn(WarningKind::OldShape, origin, field.path(), predicate);
        }
        if node.is_null() || node.as_str() == Some("") {
            return;
        }
        self.warn_about_duplicates(node, &format!("{}.", field.path()));
        let slot = self.fields.get_mut(field);
        if !slot.read_node(node) {
            let predicate =
                format!("is {}, but must be {}{}", shown(node), slot.expectation(), hint(field, node));
            self.fail(origin, field.path(), predicate);
            self.fields.reset(field);
            self.unreadable.insert(field);
        } else if !field.keeps_zero() && slot.is_zero() {
            self.fields.reset(field);
        } else {
            self.origins.insert(field, origin);
            let items = node.items().iter().filter_map(|item| Some((item.as_str()?, item.line)));
            let keys = node.entries().iter().map(|entry| (entry.key.as_str(), entry.line));
            self.item_lines.extend(items.chain(keys).map(|(text, line)| ((field, text.to_owned()), line)));
        }
    }

    fn warn_about_duplicates(&mut self, mapping: &Node, prefix: &str) {
        for duplicate in mapping.duplicates() {
            let path = format!("{prefix}{}", excerpt(&duplicate.key));
            let dropped = duplicate.dropped_line;
            let predicate = format!("is given twice, so all that line {dropped} sets is dropped; keep one");
            self.warn(WarningKind::Duplicate, Origin::Line(duplicate.line), &path, predicate);
        }
    }

    fn warn_about_key(&mut self, entry: &Entry, prefix: &str, path: &str) {
        let origin = Origin::Line(entry.line);
        if let Some((_, advice)) = RETIRED.iter().find(|(retired, _)| *retired == path) {
            let predicate = format!("was retired from kube-proxy and is ignored: {advice}");
            return self.warn(WarningKind::Retired, origin, path, predicate);
        }
        let meant = suggest::paths(prefix, &entry.key).join(" or ");
        let (kind, advice) = match meant.as_str() {
            "" => (WarningKind::Unknown, "it may belong to a newer release".to_owned()),
            _ if meant == path => {
                (WarningKind::Typo, "write each part of the path as a nested key".to_owned())
            }
            _ => (WarningKind::Typo, format!("did you mean {meant}?")),
        };
        self.warn(kind, origin, path, format!("is not a known field and is ignored; {advice}"));
    }
}

/// The fix for a value of the wrong type, if adding or removing quotes would make it valid.
fn hint(field: Field, node: &Node) -> &'static str {
    let accepts = |text: &str| {
        let documents = Source::new(text.as_bytes(), "").documents().unwrap_or_default();
        documents.first().is_some_and(|node| Fields::default().get_mut(field).read_node(node))
    };
    match &node.value {
        Value::String(text) if accepts(text) => "; remove the quotes",
        Value::Bool(_) | Value::Integer(_) | Value::Float(_) if accepts("text") => "; put it in quotes",
        _ => "",
    }
}

/// A value as messages show it. Collections inside it are shown only by their type.
fn shown(node: &Node) -> String {
    const MOST_ITEMS: usize = 8;
    let scalar = |node: &Node| match &node.value {
        Value::String(text) => quoted(text),
        Value::Bool(boolean) => boolean.to_string(),
        Value::Integer(integer) => integer.to_string(),
        Value::Float(float) => format!("{float:?}"),
        other => other.type_name().to_owned(),
    };
    let joined = |mut items: Vec<String>| {
        if items.len() > MOST_ITEMS {
            items.splice(MOST_ITEMS.., ["...".to_owned()]);
        }
        items.join(", ")
    };
    let pair = |entry: &Entry| format!("{}: {}", excerpt(&entry.key), scalar(&entry.value));
    match &node.value {
        Value::Sequence(items) => format!("[{}]", joined(items.iter().map(scalar).collect())),
        Value::Mapping(entries, _) => format!("{{{}}}", joined(entries.iter().map(pair).collect())),
        _ => scalar(node),
    }
}
