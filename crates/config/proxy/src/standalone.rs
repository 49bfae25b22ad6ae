//! Extracts a configuration for a proxy that runs with another kubeconfig.

use serde_json::{Map, Value, json};
use yaml::Source;
use yaml::tree::Node;

use crate::Error;
use crate::fields::{API_VERSION, KIND};
use crate::locate::locate;

/// The most occurrences of the old kubeconfig's path that are tried. Each costs a parse of the file.
const MAX_OCCURRENCES: usize = 16;

/// The configuration in `text` as a file of its own. If it names a kubeconfig, it then names `kubeconfig`.
///
/// The rest of the file is dropped, since kubeadm's files hold tokens. Every key of the configuration stays,
/// known or not. So do comments and layout, unless the configuration is nested in another object or the
/// kubeconfig's path cannot be changed in place.
pub fn standalone(text: &str, name: &str, kubeconfig: &str) -> Result<String, Error> {
    let (found, _) = locate(&Source::new(text.as_bytes(), name), name)?;
    // Any tree converts to JSON, and `locate` finds only mappings.
    let mut wanted: Map<String, Value> = found.node.deserialize().unwrap_or_default();
    if found.in_kubeadm {
        wanted.extend([("apiVersion".into(), API_VERSION.into()), ("kind".into(), KIND.into())]);
    }
    let mut wanted = Value::Object(wanted);
    let named = wanted.pointer_mut("/clientConnection/kubeconfig").filter(|path| *path != "");
    let old = named.map(|path| std::mem::replace(path, kubeconfig.into()));

    let text = found.holder.as_ref().and_then(Node::as_str).unwrap_or(text);
    let own_text = document_around(text, found.holder.is_none().then_some(found.node.line));
    let edits = old.iter().filter_map(Value::as_str).flat_map(|old| replacements(own_text, old, kubeconfig));
    let says_what_is_wanted = |candidate: &String| {
        yaml::documents::<Value>(candidate.as_bytes(), name)
            .is_ok_and(|all| all == std::slice::from_ref(&wanted))
    };
    let kept = [text, own_text].map(str::to_owned).into_iter().chain(edits).find(says_what_is_wanted);
    Ok(kept.unwrap_or_else(|| yaml::to_yaml(&wanted)))
}

/// In a file of several documents, the text between the separators around `line`.
fn document_around(text: &str, line: Option<usize>) -> &str {
    let is_one_of_several = Source::new(text.as_bytes(), "").documents().is_ok_and(|all| all.len() > 1);
    let Some(line) = line.filter(|_| is_one_of_several) else { return text };
    let (mut start, mut offset) = (0, 0);
    for (number, content) in (1..).zip(text.split_inclusive('\n')) {
        match content.trim_end() {
            "---" if number > line => break,
            "---" => start = offset + content.len(),
            _ => {}
        }
        offset += content.len();
    }
    &text[start..offset]
}

/// `text` with one occurrence of `old` at a time, and any quotes around it, replaced.
fn replacements(text: &str, old: &str, new: &str) -> impl Iterator<Item = String> {
    text.match_indices(old).take(MAX_OCCURRENCES).map(move |(start, old)| {
        let (before, after) = (&text[..start], &text[start + old.len()..]);
        let unquoted = |quote| before.strip_suffix(quote).zip(after.strip_prefix(quote));
        let (before, after) = unquoted('"').or(unquoted('\'')).unwrap_or((before, after));
        format!("{before}{}{after}", json!(new))
    })
}
