//! The types of fields that hold several values, and whose flags may be repeated.

use std::collections::BTreeMap;

use logging::Module;
use serde_json::{Value as Json, json};
use yaml::{Node, Value};

use crate::value::{FieldValue, Mismatch, Scalar};

/// An absent list is written as `null`, and an empty one as `[]`.
pub(crate) type List = Option<Vec<String>>;
pub(crate) type Gates = BTreeMap<String, bool>;

fn sequence(node: &Node) -> Result<&[Node], Mismatch> {
    if let Value::Sequence(items) = node.value() { Ok(items) } else { Err(Mismatch) }
}

/// Splits `a=1,b=2`.
fn pairs<T: Scalar>(text: &str) -> Result<Vec<(String, T)>, Mismatch> {
    let pair = |item: &str| {
        let (name, value) = item.split_once('=')?;
        Some((name.trim().to_owned(), T::from_flag(value.trim())?))
    };
    text.split(',').filter(|item| !item.is_empty()).map(|item| pair(item).ok_or(Mismatch)).collect()
}

impl FieldValue for List {
    fn placeholder(&self) -> &'static str {
        "LIST"
    }

    fn expectation(&self) -> &'static str {
        "a list of strings, such as [198.51.100.0/24]"
    }

    fn read_node(&mut self, node: &Node) -> Result<(), Mismatch> {
        let items = sequence(node)?.iter().map(|item| String::from_value(item.value()).ok_or(Mismatch));
        *self = Some(items.collect::<Result<_, _>>()?);
        Ok(())
    }

    fn read_flag(&mut self, text: &str) -> Result<(), Mismatch> {
        let list = self.get_or_insert_default();
        // Go reads the value as a line of CSV, so an item may be in quotes.
        list.extend(
            text.split(',').filter(|_| !text.is_empty()).map(|item| item.trim_matches('"').to_owned()),
        );
        Ok(())
    }

    fn to_json(&self) -> Json {
        json!(self)
    }
}

impl FieldValue for Gates {
    fn placeholder(&self) -> &'static str {
        "NAME=BOOL,..."
    }

    fn expectation(&self) -> &'static str {
        "gate names, each set to true or false"
    }

    fn read_node(&mut self, node: &Node) -> Result<(), Mismatch> {
        let Value::Mapping(mapping) = node.value() else {
            // Up to Kubernetes 1.9 the field was spelled like the flag.
            return self.read_flag(node.as_str().ok_or(Mismatch)?);
        };
        for entry in &mapping.entries {
            let enabled = !entry.value.is_null() && bool::from_value(entry.value.value()).ok_or(Mismatch)?;
            self.insert(entry.key.clone(), enabled);
        }
        Ok(())
    }

    fn read_flag(&mut self, text: &str) -> Result<(), Mismatch> {
        pairs(text).map(|gates| self.extend(gates))
    }

    fn to_json(&self) -> Json {
        if self.is_empty() { Json::Null } else { json!(self) }
    }
}

impl FieldValue for Vec<Module> {
    fn placeholder(&self) -> &'static str {
        "PATTERN=LEVEL,..."
    }

    fn expectation(&self) -> &'static str {
        "a list of filePattern and verbosity pairs"
    }

    fn read_node(&mut self, node: &Node) -> Result<(), Mismatch> {
        let module = |item: &Node| {
            let verbosity = item.get("verbosity").map_or(Some(0), |level| u32::from_value(level.value()))?;
            Some(Module { pattern: item.get("filePattern")?.as_str()?.to_owned(), verbosity })
        };
        *self = sequence(node)?.iter().map(module).collect::<Option<_>>().ok_or(Mismatch)?;
        Ok(())
    }

    fn read_flag(&mut self, text: &str) -> Result<(), Mismatch> {
        self.extend(pairs(text)?.into_iter().map(|(pattern, verbosity)| Module { pattern, verbosity }));
        Ok(())
    }

    fn to_json(&self) -> Json {
        let item = |module: &Module| json!({"filePattern": module.pattern, "verbosity": module.verbosity});
        if self.is_empty() { Json::Null } else { self.iter().map(item).collect() }
    }
}
