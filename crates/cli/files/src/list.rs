//! Reads a list that is too large for one tree, an item at a time.

use std::fmt;
use std::ops::ControlFlow;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use yaml::Source;
use yaml::tree::Node;

/// The fields of a list, from which the items of a typed list such as a `PodList` take their own.
#[derive(Clone, Default)]
pub(crate) struct Header {
    pub(crate) kind: String,
    pub(crate) api_version: String,
}

/// How the reading of a list ended.
pub(crate) enum End {
    /// Every item was read. A bare sequence has the kind `List`.
    Complete(Header),
    /// The caller stopped it.
    Stopped,
    /// The document has a field that no list has.
    NotAList,
    /// The list has this key a second time, as when two dumps were joined.
    DuplicateKey(Node),
}

/// Is given each item, and as much of the header as came before it.
type OnItem<'a> = &'a mut dyn FnMut(Node, &Header) -> ControlFlow<()>;

/// Reads a document that is a sequence, or a mapping with `items`.
pub(crate) fn for_each_item(source: &Source<'_>, on_item: OnItem<'_>) -> Result<End, yaml::Error> {
    let mut list = List { source, on_item, header: Header::default(), keys: Vec::new(), early_end: None };
    let outcome = source.stream(&mut list);
    if list.keys.is_empty() {
        list.header.kind = "List".to_owned();
    }
    list.early_end.unwrap_or_else(|| outcome.map(|()| End::Complete(list.header)))
}

struct List<'a> {
    source: &'a Source<'a>,
    on_item: OnItem<'a>,
    header: Header,
    keys: Vec<String>,
    /// A visitor can stop the parser only with an error made of text, so the real reason is kept here.
    early_end: Option<Result<End, yaml::Error>>,
}

impl List<'_> {
    fn stop<E: de::Error>(&mut self, reason: Result<End, yaml::Error>) -> E {
        self.early_end = Some(reason);
        E::custom("stopped")
    }

    fn resolve<E: de::Error>(&mut self, parsed: yaml::Parsed) -> Result<Node, E> {
        self.source.resolve(parsed).map_err(|error| self.stop(Err(error)))
    }
}

impl<'de> DeserializeSeed<'de> for &mut List<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut List<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            let item = self.resolve(item)?;
            if (self.on_item)(item, &self.header).is_break() {
                return Err(self.stop(Ok(End::Stopped)));
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key()? {
            let key = self.resolve(key)?;
            let name = key.as_str().unwrap_or_default().to_owned();
            if self.keys.contains(&name) {
                return Err(self.stop(Ok(End::DuplicateKey(key))));
            }
            self.keys.push(name.clone());
            let mut text = || Ok(self.resolve(fields.next_value()?)?.as_str().unwrap_or_default().to_owned());
            match name.as_str() {
                "kind" => self.header.kind = text()?,
                "apiVersion" => self.header.api_version = text()?,
                "metadata" => drop(text()?),
                "items" => fields.next_value_seed(&mut *self)?,
                _ => return Err(self.stop(Ok(End::NotAList))),
            }
        }
        Ok(())
    }
}
