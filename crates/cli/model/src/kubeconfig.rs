//! What a daemon's kubeconfig names. It is chosen as client-go chooses, and none of it is used.

use serde_json::Value;

use crate::json::{items, text};

/// The entries that the current context leads to. No `Debug`, since they may hold a key.
pub struct Chosen {
    /// `None` if the file gives no cluster. The daemon then turns to its pod's ServiceAccount, unless it has `--master`.
    pub server: Option<String>,
    /// The user's fields, or null if that user is not defined.
    pub user: Value,
}

/// Fails where a daemon would not start with the file. Errors quote none of it.
pub fn choose(content: &[u8], name: &str) -> Result<Chosen, String> {
    let documents = yaml::parse(content, name).map_err(|error| error.to_string())?;
    let kinds: Vec<_> = documents.iter().map(|it| it.get("kind").and_then(yaml::Node::as_str)).collect();
    let file: Value = match (kinds.iter().position(|it| it.is_none_or(|it| it == "Config")), kinds.first()) {
        (Some(index), _) => documents[index].deserialize().map_err(|error| format!("{name}: {error}"))?,
        (_, Some(Some("KubeProxyConfiguration"))) => {
            return Err(format!(
                "{name} is a KubeProxyConfiguration, not a kubeconfig; --config takes that file"
            ));
        }
        (_, Some(Some(kind))) => return Err(format!("{name} is a {kind}, not a kubeconfig")),
        _ => Value::Null,
    };
    if !(file.is_object() || file.is_null()) {
        return Err(format!("{name} is no mapping, so it is not a kubeconfig"));
    }
    // A name that is left out is the empty name, and an entry may bear that one.
    let entry = |kind: &str, wanted: &Value| {
        items(&file[format!("{kind}s")])
            .iter()
            .rfind(|it| text(&it["name"]) == text(wanted))
            .map(|it| &it[kind])
    };
    let current = &file["current-context"];
    let context = entry("context", current).or(text(current).is_empty().then_some(&Value::Null));
    let context = context.ok_or_else(|| format!("{name} does not define its current-context"))?;
    Ok(Chosen {
        server: entry("cluster", &context["cluster"]).map(|cluster| text(&cluster["server"]).to_owned()),
        user: entry("user", &context["user"]).cloned().unwrap_or_default(),
    })
}
