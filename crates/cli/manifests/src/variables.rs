//! A container's environment, and what the kubelet makes of `$(NAME)`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::servers::Server;
use crate::{Component, Settings, Style, quoted};

/// Stands for the node's address while arguments are checked. It is set aside for documentation.
pub(crate) const NODE_ADDRESS: &str = "203.0.113.253";

/// An entry for [`Settings::env`] whose value reaches the daemon as it is, whatever dollar signs it holds.
pub fn literal_variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value.replace('$', "$$")})
}

/// Ours, and then the given ones. A name keeps its first place and its last value.
pub(crate) fn environment(settings: &Settings, first_server: Option<&Server>) -> Vec<Value> {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let mut all = vec![field("NODE_NAME", "spec.nodeName"), field("HOST_IP", "status.hostIP")];
    if settings.component == Component::Iam {
        // On the host's network these are the node's, and unlike status.hostIPs every release has them.
        all.push(field("HOST_IPS", "status.podIPs"));
    }
    if let Some(server) = first_server.filter(|_| settings.style == Style::InCluster) {
        all.push(literal_variable("KUBERNETES_SERVICE_HOST", &server.host));
        all.push(literal_variable("KUBERNETES_SERVICE_PORT", &server.port));
    }
    // Server-side apply refuses a name that comes twice.
    for given in &settings.env {
        match all.iter_mut().find(|variable| variable["name"] == given["name"]) {
            Some(earlier) => earlier.clone_from(given),
            None => all.push(given.clone()),
        }
    }
    all
}

/// Text after expansion.
#[derive(Clone)]
pub(crate) enum Expanded {
    Known(String),
    /// It depends on a Secret or ConfigMap.
    Unknown,
}

/// The variables' values on a typical node.
pub(crate) struct Variables {
    values: BTreeMap<String, Expanded>,
    has_others: bool,
}

impl Variables {
    /// The kernel's limit on one argument or variable.
    const LONGEST: usize = 128 << 10;

    pub fn new(environment: &[Value], has_others: bool) -> Self {
        let mut variables = Self { values: BTreeMap::new(), has_others };
        for variable in environment {
            let text = variable["value"].as_str().unwrap_or_default();
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some(path) if path.starts_with("status.") => Expanded::Known(NODE_ADDRESS.to_owned()),
                Some("spec.nodeName") => Expanded::Known("node".to_owned()),
                _ if variable["valueFrom"].is_null() => variables.expand(text).unwrap_or(Expanded::Unknown),
                _ => Expanded::Unknown,
            };
            variables.values.insert(variable["name"].as_str().unwrap_or_default().to_owned(), value);
        }
        variables
    }

    /// The kubelet leaves a reference to no variable as it is, which nobody means.
    pub fn expand(&self, mut text: &str) -> Result<Expanded, String> {
        let mut output = String::new();
        while let Some((before, after)) = text.split_once('$') {
            let reference = after.strip_prefix('(').and_then(|rest| rest.split_once(')'));
            let (value, rest) = match reference.map(|(name, rest)| (self.values.get(name), name, rest)) {
                None => ("$", after.strip_prefix('$').unwrap_or(after)),
                Some((Some(Expanded::Known(value)), _, rest)) => (value.as_str(), rest),
                Some((None, name, _)) if !self.has_others => {
                    let name = quoted(name);
                    return Err(format!(
                        "there is no variable {name}; set it with --env, or write $$ for a dollar sign"
                    ));
                }
                Some(_) => return Ok(Expanded::Unknown),
            };
            output.extend([before, value]);
            text = rest;
            if output.len() > Self::LONGEST {
                return Err("one expands to over 128 KiB; shorten it".to_owned());
            }
        }
        Ok(Expanded::Known(output + text))
    }
}
