//! From the parser's events to a tree, within the limits.

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle, ScanError};

use crate::text::Text;
use crate::{Cause, Duplicate, Entry, MAX_DEPTH, Mapping, Node, Value, scalar};

const MERGE_KEY: &str = "<<";

/// How lines of the text map to lines of the file.
#[derive(Clone, Copy)]
pub(crate) enum Lines {
    From(usize),
    AllAt(usize),
}

impl Lines {
    fn in_file(self, line: usize) -> usize {
        match self {
            Self::From(first) => first + line.saturating_sub(1),
            Self::AllAt(only) => only,
        }
    }
}

/// The most that a file may hold, with aliases expanded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    pub(crate) nodes: usize,
    pub(crate) bytes: usize,
}

pub(crate) fn build(text: &Text, lines: Lines, limits: Limits) -> Result<Vec<Node>, (usize, Cause)> {
    let options = granit_parser::options! { block_scalar_eof_without_line_feed: true };
    let mut builder = Builder { lossy: text.lossy, limits, ..Builder::default() };
    for event in Parser::new_from_str_with_options(&text.content, options) {
        let (event, span) = event.map_err(|error| {
            let (line, cause) = diagnose(&error, &text.content);
            (lines.in_file(line), cause)
        })?;
        let line = lines.in_file(span.start.line());
        builder.accept(event, line).map_err(|cause| (line, cause))?;
    }
    Ok(builder.documents)
}

fn diagnose(error: &ScanError, content: &str) -> (usize, Cause) {
    let line = error.marker().line();
    let mut suspects = (1..=line).zip(content.lines()).skip(line.saturating_sub(3));
    let pasted = suspects.find_map(|(number, text)| Some((number, Cause::pasted(text)?)));
    pasted.unwrap_or_else(|| (line, Cause::from_parser(error.kind())))
}

/// What walking a node costs. Aliases share memory, but a reader still visits every copy.
#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

impl Size {
    fn include(&mut self, child: Size) {
        self.nodes += child.nodes;
        self.bytes += child.bytes;
        self.depth = self.depth.max(child.depth + 1);
    }
}

/// A collection whose end has not been seen. A mapping's children alternate between key and value.
struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
    size: Size,
}

#[derive(Default)]
struct Builder {
    lossy: bool,
    limits: Limits,
    documents: Vec<Node>,
    open: Vec<Open>,
    anchors: HashMap<usize, (Node, Size)>,
    total: Size,
}

impl Builder {
    fn accept(&mut self, event: Event<'_>, line: usize) -> Result<(), Cause> {
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                if self.lossy && text.contains(char::REPLACEMENT_CHARACTER) {
                    return Err(Cause::Encoding);
                }
                let size = self.charge(Size { nodes: 1, bytes: text.len(), depth: 0 })?;
                let mut node = Node::new(line, scalar::resolve(&text, style, tag.as_deref())?);
                node.is_literal_block = style == ScalarStyle::Literal;
                node.is_quoted = style != ScalarStyle::Plain;
                self.place(node, size, anchor);
            }
            Event::Alias(anchor) => {
                let target = self.anchors.get(&anchor).cloned();
                let (node, size) =
                    target.ok_or_else(|| Cause::syntax("an alias is inside its own anchor"))?;
                self.charge(size)?;
                self.place(node, size, 0);
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                let size = self.charge(Size { nodes: 1, bytes: 0, depth: 1 })?;
                self.open.push(Open { line, anchor, children: Vec::new(), size });
            }
            Event::SequenceEnd => self.close(|items| Ok(Value::Sequence(items)))?,
            Event::MappingEnd => self.close(|children| mapping(&children).map(Value::Mapping))?,
            _ => {}
        }
        Ok(())
    }

    fn charge(&mut self, size: Size) -> Result<Size, Cause> {
        self.total.include(size);
        if self.open.len() + size.depth > MAX_DEPTH {
            Err(Cause::TooDeep)
        } else if self.total.nodes > self.limits.nodes || self.total.bytes > self.limits.bytes {
            Err(Cause::TooManyValues { values: self.limits.nodes, bytes: self.limits.bytes })
        } else {
            Ok(size)
        }
    }

    fn close(&mut self, finish: fn(Vec<Node>) -> Result<Value, Cause>) -> Result<(), Cause> {
        if let Some(open) = self.open.pop() {
            self.place(Node::new(open.line, finish(open.children)?), open.size, open.anchor);
        }
        Ok(())
    }

    /// Hands a finished node to its parent. Anchor 0 means none.
    fn place(&mut self, node: Node, size: Size, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), size));
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.size.include(size);
                parent.children.push(node);
            }
            None if node.is_null() => {}
            None => self.documents.push(node),
        }
    }
}

/// As in Kubernetes, a merge takes effect where it stands, so it overrides the keys above it.
fn mapping(children: &[Node]) -> Result<Mapping, Cause> {
    let mut mapping = Mapping::default();
    let mut positions = HashMap::new();
    let mut written_at = HashMap::new();
    let mut set = |entry: Entry| match positions.get(&entry.key) {
        Some(&position) => mapping.entries[position] = entry,
        None => {
            positions.insert(entry.key.clone(), mapping.entries.len());
            mapping.entries.push(entry);
        }
    };
    for [key, value] in children.as_chunks().0 {
        let (line, is_quoted, key) = (key.line(), key.is_quoted, key_text(key)?);
        if key == MERGE_KEY && !is_quoted {
            // Among several sources the first wins.
            merge_sources(value)?.iter().rev().flat_map(Node::entries).cloned().for_each(&mut set);
            continue;
        }
        if let Some(dropped_line) = written_at.insert(key.clone(), line) {
            mapping.duplicates.push(Duplicate { key: key.clone(), dropped_line, line });
        }
        set(Entry { key, line, value: value.clone() });
    }
    Ok(mapping)
}

fn merge_sources(value: &Node) -> Result<&[Node], Cause> {
    let sources = match value.value() {
        Value::Sequence(items) => items,
        _ => std::slice::from_ref(value),
    };
    if sources.iter().all(|source| matches!(source.value(), Value::Mapping(_))) {
        Ok(sources)
    } else {
        Err(Cause::Syntax(format!("the << on line {} needs a mapping or a list of mappings", value.line())))
    }
}

fn key_text(key: &Node) -> Result<String, Cause> {
    Ok(match key.value() {
        Value::String(text) => text.clone(),
        Value::Null => "null".to_owned(),
        Value::Bool(boolean) => boolean.to_string(),
        Value::Integer(integer) => integer.to_string(),
        Value::Float(float) => float.to_string(),
        Value::Sequence(_) | Value::Mapping(_) => {
            return Err(Cause::Syntax(format!(
                "a key on line {} is not text; if it is a {{{{ template }}}}, render the file first",
                key.line()
            )));
        }
    })
}
