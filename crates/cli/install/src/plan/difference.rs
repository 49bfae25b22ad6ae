//! What a request would do to an object, in the server's own judgement.

use manifests::Component;
use ops::json::text;
use ops::terminal::{Page, Style};
use ops::{Api, ApiError, with_query};
use serde_json::Value;

use crate::{Error, Result, daemon_set, gate, objects};

/// An object before and after. Null stands for none.
pub struct Difference {
    before: Value,
    after: Value,
}

impl Difference {
    pub fn of_applying(api: &Api, object: &Value) -> Result<Option<Self>> {
        let live = api.get(&objects::path(object))?;
        let mut outcome = api.apply(&dry(&objects::path(object)), object);
        if let Some(applied) = outcome.as_mut().ok().filter(|_| object["kind"] == "DaemonSet") {
            daemon_set::copy_placement(object, applied);
        }
        Self::new(live, outcome, object)
    }

    pub fn of_creating(api: &Api, object: &Value) -> Result<Option<Self>> {
        match api.get(&objects::path(object))? {
            Some(_) => Ok(None),
            None => Self::new(None, api.create(&dry(&objects::collection(object)), object), object),
        }
    }

    pub fn of_editing(api: &Api, reference: &Value, change: impl Fn(&mut Value)) -> Result<Option<Self>> {
        let Some(live) = api.get(&objects::path(reference))? else { return Ok(None) };
        let mut changed = live.clone();
        change(&mut changed);
        Self::new(Some(live), api.replace(&dry(&objects::path(reference)), &changed), reference)
    }

    pub fn of_deleting(api: &Api, reference: &Value) -> Result<Option<Self>> {
        let live = api.get(&objects::path(reference))?;
        Ok(live.map(|live| Self { before: objects::authored(live), after: Value::Null }))
    }

    fn new(live: Option<Value>, outcome: Result<Value, ApiError>, object: &Value) -> Result<Option<Self>> {
        let refusal = |error: ApiError| match error.code() {
            Some(400..500) => {
                Error::Stopped(format!("the server would refuse {}: {error}", objects::title(object)))
            }
            _ => error.into(),
        };
        let (before, after) =
            (objects::authored(live.unwrap_or_default()), objects::authored(outcome.map_err(refusal)?));
        Ok((before != after).then_some(Self { before, after }))
    }

    pub fn object(&self) -> &Value {
        if self.after.is_null() { &self.before } else { &self.after }
    }

    pub fn is_deletion(&self) -> bool {
        self.after.is_null()
    }

    pub fn is_change(&self) -> bool {
        !self.before.is_null() && !self.after.is_null()
    }

    /// Whether a DaemonSet's pods would be other than they are.
    pub fn changes_pods(&self, component: Component) -> bool {
        let [before, after] = [&self.before, &self.after].map(|object| {
            let mut object = object.clone();
            gate::open(&mut object, component);
            object["spec"]["template"].clone()
        });
        before != after
    }

    pub fn summarise(&self, page: &mut Page<'_>) {
        let (style, verb) = match (self.before.is_null(), self.after.is_null()) {
            (true, _) => (Style::Good, "create"),
            (_, true) => (Style::Bad, "delete"),
            _ => (Style::Warning, "change"),
        };
        page.labelled(2, style, verb, objects::title(self.object()));
    }

    /// A unified diff. That of a deletion would only repeat the object.
    pub fn detail(&self, page: &mut Page<'_>) {
        if self.is_deletion() {
            return;
        }
        let [before, after] = [&self.before, &self.after]
            .map(|it| if it.is_null() { String::new() } else { yaml::to_yaml(&masked(it)) });
        let title = objects::title(self.object());
        let diff = similar::TextDiff::from_lines(&before, &after);
        page.blank();
        for line in diff
            .unified_diff()
            .header(&format!("{title}, now"), &format!("{title}, afterwards"))
            .to_string()
            .lines()
        {
            page.verbatim(line);
        }
    }
}

/// Hides what a diff, which ends up in terminals and CI logs, must not show.
fn masked(value: &Value) -> Value {
    const HIDDEN: &str = "(hidden)";
    const MARKERS: [&str; 5] = ["--api-token", " token:", "\"token\":", "password", "client-key-data"];
    let is_secret = |name: &str| ["SECRET", "TOKEN", "PASSWORD"].iter().any(|word| name.contains(word));
    let mask_line =
        |line: &str| match MARKERS.iter().find_map(|marker| Some(line.find(marker)? + marker.len())) {
            Some(start) if start < line.len() => format!("{} {HIDDEN}", &line[..start]),
            _ => line.to_owned(),
        };
    match value {
        Value::String(text) => Vec::from_iter(text.split('\n').map(mask_line)).join("\n").into(),
        Value::Array(items) => {
            let before = std::iter::once(&Value::Null).chain(items);
            before
                .zip(items)
                .map(|(before, it)| if before == "--api-token" { HIDDEN.into() } else { masked(it) })
                .collect()
        }
        Value::Object(fields) => {
            let hides = |key: &str| {
                key == "value" && is_secret(text(&value["name"]))
                    || key.ends_with("/last-applied-configuration")
            };
            fields
                .iter()
                .map(|(key, it)| (key, if hides(key) { HIDDEN.into() } else { masked(it) }))
                .collect()
        }
        other => other.clone(),
    }
}

fn dry(path: &str) -> String {
    with_query(path, &[("dryRun", "All")])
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
}
