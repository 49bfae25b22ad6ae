//! Hides credentials, since a plan and its diff end up in terminals and CI logs.

use serde_json::Value;

const HIDDEN: &str = "(hidden)";
/// The rest of a line is hidden after any of these.
const MARKERS: [&str; 5] = ["--api-token", " token:", "\"token\":", "password", "client-key-data"];
/// A variable's value is hidden if its name has any of these, in either case.
const SECRET_NAMES: [&str; 4] = ["SECRET", "TOKEN", "PASS", "CREDENTIAL"];

/// An object without its credentials.
pub fn masked(value: &Value) -> Value {
    match value {
        Value::String(text) => masked_text(text).into(),
        Value::Array(items) => {
            let before = std::iter::once(&Value::Null).chain(items);
            before
                .zip(items)
                .map(|(before, it)| if before == "--api-token" { HIDDEN.into() } else { masked(it) })
                .collect()
        }
        Value::Object(fields) => {
            let name = fields.get("name").and_then(Value::as_str).unwrap_or_default().to_uppercase();
            let mask = |key: &str, value: &Value| match (key, value.as_str()) {
                ("value", _) if SECRET_NAMES.iter().any(|word| name.contains(word)) => HIDDEN.into(),
                // A proxy's URL needs no scheme.
                ("value", Some(url)) if name.ends_with("_PROXY") => without_user_info(url).into(),
                _ if key.ends_with("/last-applied-configuration") => HIDDEN.into(),
                _ => masked(value),
            };
            fields.iter().map(|(key, it)| (key, mask(key, it))).collect()
        }
        other => other.clone(),
    }
}

/// A text without its credentials.
pub fn masked_text(text: &str) -> String {
    let mask_word = |word: &str| if word.contains("://") { without_user_info(word) } else { word.to_owned() };
    let mask_line = |line: &str| {
        let line = Vec::from_iter(line.split(' ').map(mask_word)).join(" ");
        match MARKERS.iter().find_map(|marker| Some(line.find(marker)? + marker.len())) {
            Some(start) if start < line.len() => format!("{} {HIDDEN}", &line[..start]),
            _ => line,
        }
    };
    Vec::from_iter(text.split('\n').map(mask_line)).join("\n")
}

/// Hides `user:password` in a URL. A password may hold any character, so all before the last `@` goes.
fn without_user_info(url: &str) -> String {
    let Some((before, host)) = url.rsplit_once('@') else { return url.to_owned() };
    let scheme = before.find("://").map_or("", |end| &before[..end + "://".len()]);
    format!("{scheme}{HIDDEN}@{host}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_diff_shows_no_credential() {
        let object = json!({
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"},
            "args": ["--api-token=hunter2", "--api-token", "hunter2", "--verbose"],
            "env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"}, {"name": "AWS_REGION", "value": "eu-west-2"}],
            "data": {"kubeconfig": "user:\n  token: hunter2\n  tokenFile: /token\n"},
        });
        let shown = masked(&object).to_string();
        assert!(!shown.contains("hunter2"), "{shown}");
        assert!(
            ["--verbose", "eu-west-2", "tokenFile: /token"].iter().all(|it| shown.contains(it)),
            "{shown}"
        );
    }

    #[test]
    fn a_password_in_a_url_is_hidden_and_its_host_is_not() {
        let object = json!({
            "env": [
                {"name": "HTTPS_PROXY", "value": "http://me:hunter2@a.example:3128"},
                {"name": "http_proxy", "value": "me:hun/ter2@hunter2@b.example"},
                {"name": "db_pass", "value": "hunter2"},
            ],
            "args": ["--master=https://me:hunter2@c.example"],
            "data": {"kubeconfig": "proxy-url: socks5://me:hunter2@d.example\n"},
            "image": "e.example/nodegate@sha256:0",
        });
        let shown = masked(&object).to_string();
        assert!(!shown.contains("ter2"), "{shown}");
        let hosts =
            ["@a.example:3128", "@b.example", "@c.example", "@d.example", "e.example/nodegate@sha256:0"];
        assert!(hosts.iter().all(|it| shown.contains(it)), "{shown}");
    }
}
