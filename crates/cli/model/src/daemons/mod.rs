//! Recognises a node daemon in a DaemonSet or a Pod, and reads its flags and mounts.

mod command;
mod mounts;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub use mounts::Source;

use crate::json::{items, text};

/// What a daemon runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    /// kube-proxy, also as `hyperkube proxy`.
    KubeProxy,
    /// kube2iam.
    Kube2iam,
    /// kiam's agent. Its server is no node daemon.
    Kiam,
    /// `nodegate proxy`, also under the name `kube-proxy`.
    NodegateProxy,
    /// `nodegate iam`, also under the name `kube2iam`.
    NodegateIam,
    /// Anything else.
    Other,
}

impl Program {
    /// What to call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::KubeProxy => "kube-proxy",
            Self::Kube2iam => "kube2iam",
            Self::Kiam => "kiam",
            Self::NodegateProxy => "nodegate proxy",
            Self::NodegateIam => "nodegate iam",
            Self::Other => "the daemon",
        }
    }

    /// Whether it carries Services.
    pub fn is_proxy(self) -> bool {
        matches!(self, Self::KubeProxy | Self::NodegateProxy)
    }

    /// Whether it gives pods AWS roles.
    pub fn is_iam_agent(self) -> bool {
        matches!(self, Self::Kube2iam | Self::Kiam | Self::NodegateIam)
    }

    /// Whether it is ours.
    pub fn is_nodegate(self) -> bool {
        matches!(self, Self::NodegateProxy | Self::NodegateIam)
    }
}

/// A view of a DaemonSet, of any API version, or of a Pod.
#[derive(Clone, Debug)]
pub struct Daemon<'a> {
    /// The whole object.
    pub object: &'a Value,
    /// Its pod's spec.
    pub pod_spec: &'a Value,
    /// The container that runs the program.
    pub container: &'a Value,
    /// What that is.
    pub program: Program,
    /// The words after the program and its subcommand. A variable with a literal value in `env` is expanded;
    /// any other stays as written, such as `$(NODE_NAME)`.
    pub arguments: Vec<String>,
    /// Whether the words come from a shell script, so that a `$` or a backquote left in one is the shell's.
    pub is_in_script: bool,
}

impl<'a> Daemon<'a> {
    /// The daemon, if a container runs one of the known programs.
    pub fn recognise(object: &'a Value) -> Option<Self> {
        let template = template(object);
        let is_labelled_ours = template["metadata"]["labels"]["app.kubernetes.io/name"] == "nodegate";
        items(&template["spec"]["containers"]).iter().find_map(|container| {
            let command::Found { program, arguments, is_in_script } =
                command::recognise(container, is_labelled_ours)?;
            let daemon =
                Self { object, pod_spec: &template["spec"], container, program, arguments, is_in_script };
            let does_one_job = daemon.switch("cleanup") || daemon.switch("init-only");
            (!does_one_job).then_some(daemon)
        })
    }

    /// Like [`recognise`](Self::recognise), but takes the first container for [`Program::Other`] otherwise.
    pub fn any(object: &'a Value) -> Self {
        Self::recognise(object).unwrap_or_else(|| {
            let pod_spec = &template(object)["spec"];
            let container = &pod_spec["containers"][0];
            let (arguments, is_in_script) = command::all_words(container);
            Self { object, pod_spec, container, program: Program::Other, arguments, is_in_script }
        })
    }

    /// The object's name.
    pub fn name(&self) -> &'a str {
        text(&self.object["metadata"]["name"])
    }

    /// The object's namespace; empty in a manifest that names none.
    pub fn namespace(&self) -> &'a str {
        text(&self.object["metadata"]["namespace"])
    }

    /// Whether the object is a Pod.
    pub fn is_pod(&self) -> bool {
        !self.object["spec"]["template"].is_object()
    }

    /// Whether the object is the API's mirror of a static pod.
    pub fn is_static(&self) -> bool {
        self.object["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
    }

    /// The ServiceAccount of its pods.
    pub fn service_account(&self) -> &'a str {
        let names = ["serviceAccountName", "serviceAccount"].map(|field| text(&self.pod_spec[field]));
        names.into_iter().find(|name| !name.is_empty()).unwrap_or("default")
    }

    /// The container's entry in `env` for this variable.
    pub fn variable(&self, name: &str) -> Option<&'a Value> {
        command::variable(self.container, name)
    }

    /// The value of the last `--name=value` or `--name value`. Give `name` with hyphens; underscores match too.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags(name).last()
    }

    /// The values of every use of a flag.
    pub fn flags(&self, name: &str) -> impl Iterator<Item = &str> {
        self.uses(name)
            .filter_map(|(index, inline)| inline.or(self.arguments.get(index + 1).map(String::as_str)))
    }

    /// Whether a boolean flag is on, as Go reads it: `--name` or `--name=true`.
    pub fn switch(&self, name: &str) -> bool {
        self.setting(name) == Some(true)
    }

    /// The same, or `None` if it is not given.
    pub fn setting(&self, name: &str) -> Option<bool> {
        let is_on = |value| ["1", "t", "T", "true", "TRUE", "True"].contains(&value);
        self.uses(name).last().map(|(_, inline)| inline.is_none_or(is_on))
    }

    /// Where a path in the container comes from. `None` if no volume covers it.
    pub fn source(&self, path: &str) -> Option<Source> {
        mounts::source(self.pod_spec, self.container, path)
    }

    /// Each host path that the container mounts, with its volume's name.
    pub fn host_mounts(&self) -> Vec<(&'a str, String)> {
        mounts::host_mounts(self.pod_spec, self.container)
    }

    fn uses(&self, name: &str) -> impl Iterator<Item = (usize, Option<&str>)> {
        self.arguments.iter().enumerate().filter_map(move |(index, word)| {
            let word = word.strip_prefix("--")?;
            let (spelling, inline) =
                word.split_once('=').map_or((word, None), |(it, value)| (it, Some(value)));
            (spelling.replace('_', "-") == name).then_some((index, inline))
        })
    }
}

/// Whether a word still holds a variable, or a command for a shell to run.
pub fn is_unresolved(word: &str) -> bool {
    word.contains(['$', '`'])
}

fn template(object: &Value) -> &Value {
    Some(&object["spec"]["template"]).filter(|template| template.is_object()).unwrap_or(object)
}
