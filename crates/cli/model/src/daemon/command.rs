//! Finds the program and its arguments in a container's command, also behind a shell or a wrapper.

use k8s_openapi::api::core::v1::Container;

use super::variables::{MAX_WORD_LEN, find_variable};
use super::{Program, script};

const SHELLS: [&str; 4] = ["sh", "bash", "ash", "dash"];
/// Programs and shell keywords that run the rest of their line as a command.
const WRAPPERS: [&str; 10] =
    ["exec", "env", "nice", "go-runner", "tini", "dumb-init", "then", "else", "do", "{"];

/// How a container starts its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launch {
    /// The container's `command` or `args` name it.
    Direct,
    /// A shell script in the manifest starts it. A `$` or a backquote in an argument is for the shell to expand.
    Script,
    /// The image's entry point does, so the program is a guess from the image's name. The entry point may be a script
    /// that adds flags and files of its own.
    EntryPoint,
}

/// A program and the words after it and its subcommand.
pub struct CommandLine {
    pub program: Program,
    pub arguments: Vec<String>,
    pub launch: Launch,
}

/// The container's command line, if it runs a known daemon.
pub fn recognise(container: &Container, has_nodegate_label: bool) -> Option<CommandLine> {
    let image = base_name(container.image.as_deref().unwrap_or_default())
        .split([':', '@'])
        .next()
        .unwrap_or_default();
    let is_nodegate = has_nodegate_label || image.contains("nodegate");
    let (lines, launch) = command_lines(container);
    let mut lines: Vec<_> = lines.into_iter().map(|line| (line, launch)).collect();
    if container.command.iter().all(Vec::is_empty) {
        let known = ["kube-proxy", "kube2iam", "kiam"].into_iter().find(|name| image.starts_with(name));
        // The entry point of nodegate's image is known to be the binary itself.
        let guess = if is_nodegate {
            Some(("nodegate", Launch::Direct))
        } else {
            known.zip(Some(Launch::EntryPoint))
        };
        lines.extend(
            guess.map(|(program, launch)| ([vec![program.to_owned()], words(container)].concat(), launch)),
        );
    }
    lines.into_iter().find_map(|(line, launch)| {
        let head = line.iter().position(|word| !word.contains('='))?;
        let last_start = if WRAPPERS.contains(&base_name(&line[head])) { line.len() - 1 } else { head };
        (head..=last_start).filter(|start| !line[*start].starts_with('-')).find_map(|start| {
            let subcommand = line.get(start + 1).map_or("", String::as_str);
            let (program, length) = match (base_name(&line[start]), subcommand) {
                ("nodegate", "proxy") => (Program::NodegateProxy, 2),
                ("nodegate", "iam") => (Program::NodegateIam, 2),
                ("kube-proxy", _) if is_nodegate => (Program::NodegateProxy, 1),
                ("kube2iam", _) if is_nodegate => (Program::NodegateIam, 1),
                ("kube-proxy", _) => (Program::KubeProxy, 1),
                ("hyperkube", "proxy" | "kube-proxy") => (Program::KubeProxy, 2),
                ("kube2iam", _) => (Program::Kube2iam, 1),
                ("kiam", "agent") => (Program::Kiam, 2),
                ("agent", _) if image == "kiam" => (Program::Kiam, 1),
                _ => return None,
            };
            Some(CommandLine { program, arguments: line[start + length..].to_vec(), launch })
        })
    })
}

/// The command line of a container whose program is unknown. Every word counts as an argument.
pub fn of_unknown_program(container: &Container) -> CommandLine {
    let (lines, launch) = command_lines(container);
    CommandLine { program: Program::Other, arguments: lines.concat(), launch }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn words(container: &Container) -> Vec<String> {
    container
        .command
        .iter()
        .chain(&container.args)
        .flatten()
        .map(|word| expand(word, "$(", ')', container))
        .collect()
}

fn command_lines(container: &Container) -> (Vec<Vec<String>>, Launch) {
    let words = words(container);
    let is_dash_c = |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    let is_shell = words.first().is_some_and(|word| SHELLS.contains(&base_name(word)));
    let script = words.iter().skip_while(|word| !is_dash_c(word)).find(|word| !word.starts_with('-'));
    match script.filter(|_| is_shell) {
        Some(script) => (script::commands(&expand(script, "${", '}', container)), Launch::Script),
        None => (vec![words], Launch::Direct),
    }
}

/// Replaces each reference to a variable that has a literal value, and leaves the others as they are written.
fn expand(word: &str, open: &str, close: char, container: &Container) -> String {
    let mut pieces = word.split(open);
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = piece
            .split_once(close)
            .filter(|_| !expanded.ends_with('$') && expanded.len() < MAX_WORD_LEN)
            .and_then(|(name, rest)| Some([find_variable(container, name)?.value.as_deref()?, rest]));
        expanded.extend(known.unwrap_or([open, piece]));
    }
    expanded
}
