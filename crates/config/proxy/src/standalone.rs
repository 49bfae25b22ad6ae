//! Carries a configuration over to a proxy with another identity.

use serde_json::{Value, json};
use yaml::Node;

use crate::Error;
use crate::fields::{API_VERSION, KIND};
use crate::locate::locate;

/// How many mentions of the old path are tried, at the cost of a parse each.
const MAX_MENTIONS: usize = 16;

/// The configuration in `text` as a file of its own. If it names a kubeconfig, it then names `kubeconfig`.
///
/// Whatever surrounds it is left behind, since kubeadm's files hold tokens. Every other key stays, known or
/// not. So do comments and layout, unless it is nested in another object or its path cannot be changed in place.
pub fn standalone(text: &str, name: &str, kubeconfig: &str) -> Result<String, Error> {
    let (found, _) = locate(&yaml::parse(text.as_bytes(), name)?, name)?;
    let mut wanted: Value =
        found.node.deserialize().map_err(|error| Error::Invalid(vec![format!("{name}: {error}")]))?;
    if found.in_kubeadm {
        (wanted["apiVersion"], wanted["kind"]) = (json!(API_VERSION), json!(KIND));
    }
    let named = wanted.pointer_mut("/clientConnection/kubeconfig").filter(|path| *path != "");
    let old = named.map(|path| std::mem::replace(path, kubeconfig.into()));

    let text = found.holder.as_ref().and_then(Node::as_str).unwrap_or(text);
    let own_text = document_around(text, found.holder.is_none().then(|| found.node.line()));
    let edits = old.iter().filter_map(Value::as_str).flat_map(|old| replacements(own_text, old, kubeconfig));
    let says_what_is_wanted = |candidate: &String| {
        let documents = yaml::parse(candidate.as_bytes(), name).unwrap_or_default();
        matches!(&documents[..], [only] if only.deserialize::<Value>().is_ok_and(|it| it == wanted))
    };
    let kept = [text, own_text].map(str::to_owned).into_iter().chain(edits).find(says_what_is_wanted);
    Ok(kept.unwrap_or_else(|| yaml::to_yaml(&wanted)))
}

/// In a file of several documents, the text between the separators around `line`.
fn document_around(text: &str, line: Option<usize>) -> &str {
    let is_one_of_several = yaml::parse(text.as_bytes(), "").is_ok_and(|all| all.len() > 1);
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

/// `text` with one mention of `old` at a time, and any quotes around it, replaced.
fn replacements(text: &str, old: &str, new: &str) -> impl Iterator<Item = String> {
    text.match_indices(old).take(MAX_MENTIONS).map(move |(start, old)| {
        let (before, after) = (&text[..start], &text[start + old.len()..]);
        let unquoted = |quote| before.strip_suffix(quote).zip(after.strip_prefix(quote));
        let (before, after) = unquoted('"').or(unquoted('\'')).unwrap_or((before, after));
        format!("{before}{}{after}", json!(new))
    })
}
