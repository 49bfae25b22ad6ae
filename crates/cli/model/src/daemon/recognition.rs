//! A workload that runs a node daemon, and that daemon's flags.

use k8s_openapi::api::core::v1::{Container, EnvVar};

use super::command::{self, CommandLine, Launch};
use super::mounts::{self, Mounted};
use super::{Program, variables};
use crate::Workload;

/// A DaemonSet or Pod, with the container that runs the daemon.
#[derive(Clone, Debug)]
pub struct Daemon {
    /// The DaemonSet or Pod.
    pub workload: Workload,
    /// The container that runs the program.
    pub container: Container,
    /// The program.
    pub program: Program,
    /// The words after the program and its subcommand. A variable with a literal value in `env` is expanded. Any
    /// other stays as written, such as `$(NODE_NAME)`.
    pub arguments: Vec<String>,
    /// How the container starts the program.
    pub launch: Launch,
}

impl Daemon {
    /// The daemon, if a container runs one of the known programs and keeps running.
    pub fn recognise(workload: &Workload) -> Option<Self> {
        let is_labelled =
            workload.pod_labels.get("app.kubernetes.io/name").is_some_and(|name| name == "nodegate");
        workload.pod_spec.containers.iter().find_map(|container| {
            let daemon = Self::new(workload, container.clone(), command::recognise(container, is_labelled)?);
            (!daemon.is_on("cleanup") && !daemon.is_on("init-only")).then_some(daemon)
        })
    }

    /// Like [`recognise`](Self::recognise), but any other workload counts as [`Program::Other`] in its first container.
    pub fn any(workload: &Workload) -> Self {
        Self::recognise(workload).unwrap_or_else(|| {
            let container = workload.pod_spec.containers.first().cloned().unwrap_or_default();
            let line = command::of_unknown_program(&container);
            Self::new(workload, container, line)
        })
    }

    fn new(
        workload: &Workload,
        container: Container,
        CommandLine { program, arguments, launch }: CommandLine,
    ) -> Self {
        Self { workload: workload.clone(), container, program, arguments, launch }
    }

    /// The container's image.
    pub fn image(&self) -> &str {
        self.container.image.as_deref().unwrap_or_default()
    }

    /// The container's entry in `env` for this variable.
    pub fn variable(&self, name: &str) -> Option<&EnvVar> {
        variables::find_variable(&self.container, name)
    }

    /// The value of the last `--name=value` or `--name value`, unless it is empty. Give `name` with hyphens;
    /// underscores match too.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags(name).last().filter(|value| !value.is_empty())
    }

    /// The values of every use of a flag.
    pub fn flags(&self, name: &str) -> impl Iterator<Item = &str> {
        self.uses(name)
            .filter_map(|(index, inline)| inline.or(self.arguments.get(index + 1).map(String::as_str)))
    }

    /// Whether a boolean flag is given and true.
    pub fn is_on(&self, name: &str) -> bool {
        self.boolean(name) == Some(true)
    }

    /// A boolean flag as Go reads it: `--name`, or `--name=VALUE`. `None` if it is not given.
    pub fn boolean(&self, name: &str) -> Option<bool> {
        let is_true = |value| ["1", "t", "T", "true", "TRUE", "True"].contains(&value);
        self.uses(name).last().map(|(_, inline)| inline.is_none_or(is_true))
    }

    /// What is mounted at a path in the container. `None` if no volume covers the path.
    pub fn mounted_at(&self, path: &str) -> Option<Mounted> {
        mounts::mounted_at(&self.workload.pod_spec, &self.container, path)
    }

    /// Each path on the node that the container mounts, after its volume's name.
    pub fn host_mounts(&self) -> Vec<(&str, String)> {
        mounts::host_mounts(&self.workload.pod_spec, &self.container)
    }

    /// The names of the ConfigMaps in the pod's volumes.
    pub fn config_maps(&self) -> impl Iterator<Item = &str> {
        mounts::config_maps(&self.workload.pod_spec)
    }

    /// The position of each use of a flag, and its value if that follows an equals sign.
    fn uses(&self, name: &str) -> impl Iterator<Item = (usize, Option<&str>)> {
        self.arguments.iter().enumerate().filter_map(move |(index, word)| {
            let word = word.strip_prefix("--")?;
            let (spelling, inline) =
                word.split_once('=').map_or((word, None), |(it, value)| (it, Some(value)));
            (spelling.replace('_', "-") == name).then_some((index, inline))
        })
    }
}
