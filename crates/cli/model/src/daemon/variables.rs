//! How the kubelet expands `$(NAME)` in a container's arguments.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVar};
use proxy_config::{Invocation, flag_name};

/// Stands for the node's address while flags are validated. It is reserved for documentation and never contacted.
pub const SAMPLE_NODE_ADDRESS: &str = "203.0.113.253";
/// The kernel's limit on one argument. It also keeps a variable that is referenced many times from filling memory.
pub(super) const MAX_WORD_LEN: usize = 128 << 10;

/// Whether a word still holds a variable, or a command for a shell to run.
pub fn has_variable(word: &str) -> bool {
    word.contains(['$', '`'])
}

pub(super) fn find_variable<'a>(container: &'a Container, name: &str) -> Option<&'a EnvVar> {
    container.env.iter().flatten().rfind(|variable| variable.name == name)
}

/// Why a word cannot be expanded.
#[derive(Debug, PartialEq, Eq)]
pub enum ExpandError {
    /// It refers to a variable that the container does not have. The kubelet would leave the reference as it is.
    Undefined(String),
    /// Its value comes from a Secret, a ConfigMap or the pod's own fields.
    Unknown,
    /// The result is longer than the kernel accepts.
    TooLong,
}

/// A container's variables on a typical node: the node's name and address have sample values.
pub struct Variables<'a> {
    /// `None` stands for a value that is not in the manifest.
    values: BTreeMap<&'a str, Option<String>>,
    has_env_from: bool,
}

impl<'a> Variables<'a> {
    /// With `has_env_from`, the container may have any further variable.
    pub fn new(env: impl IntoIterator<Item = &'a EnvVar>, has_env_from: bool) -> Self {
        let mut variables = Self { values: BTreeMap::new(), has_env_from };
        for EnvVar { name, value, value_from } in env {
            let field = value_from.as_ref().map(|source| source.field_ref.as_ref().map(|it| &*it.field_path));
            let value = match field {
                None => variables.expand(value.as_deref().unwrap_or_default()).ok(),
                Some(Some("spec.nodeName")) => Some("node".to_owned()),
                Some(Some(path)) if path.starts_with("status.") => Some(SAMPLE_NODE_ADDRESS.to_owned()),
                Some(_) => None,
            };
            variables.values.insert(name, value);
        }
        variables
    }

    /// Replaces each `$(NAME)` by its value, and each `$$` by a dollar sign.
    pub fn expand(&self, mut text: &str) -> Result<String, ExpandError> {
        let mut output = String::new();
        while let Some((before, after)) = text.split_once('$') {
            let reference = after.strip_prefix('(').and_then(|rest| rest.split_once(')'));
            let (value, rest) = match reference.map(|(name, rest)| (self.values.get(name), name, rest)) {
                None => ("$", after.strip_prefix('$').unwrap_or(after)),
                Some((Some(Some(value)), _, rest)) => (value.as_str(), rest),
                Some((None, name, _)) if !self.has_env_from => {
                    return Err(ExpandError::Undefined(name.to_owned()));
                }
                Some(_) => return Err(ExpandError::Unknown),
            };
            output.extend([before, value]);
            text = rest;
            if output.len() > MAX_WORD_LEN {
                return Err(ExpandError::TooLong);
            }
        }
        Ok(output + text)
    }
}

/// A daemon's arguments, without those whose values are only known inside its pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KnownArguments {
    /// The words that can be given to the daemon's parser.
    pub words: Vec<String>,
    /// What was left out: a flag without its value, such as `--cluster-cidr`, or a whole word such as `$EXTRA_ARGS`.
    pub unknown: Vec<String>,
}

impl KnownArguments {
    /// `expand` gives a word's value, or `None` if that is unknown.
    pub fn new(arguments: &[String], expand: impl Fn(&str) -> Option<String>) -> Self {
        let mut known = Self::default();
        for word in arguments {
            if let Some(word) = expand(word) {
                known.words.push(word);
                continue;
            }
            let awaits_value =
                |last: &mut String| last.starts_with('-') && !last.contains('=') && !is_boolean(last);
            let flag = match word.starts_with('-') {
                true => word.split('=').next().unwrap_or_default().to_owned(),
                false => known.words.pop_if(awaits_value).unwrap_or_else(|| word.clone()),
            };
            // The IAM agent's parser would refuse the other flags without this one.
            if flag_name(&flag).as_deref() == Some("host-ip") {
                known.words.push(format!("--host-ip={SAMPLE_NODE_ADDRESS}"));
            }
            known.unknown.push(flag);
        }
        known
    }
}

/// Whether the proxy or the IAM agent accepts this flag without a value.
fn is_boolean(flag: &String) -> bool {
    let for_agent = iam_config::parse(std::slice::from_ref(flag));
    Invocation::parse([flag]).is_ok() || !matches!(for_agent, Err(iam_config::Error::Syntax(_)))
}
