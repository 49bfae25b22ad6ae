//! Runs one command in several proxy pods, and merges the lines that they print.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use anyhow::Result;
use model::{Api, BINARY, Execution};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::proxies::{self, ProxyPod};
use crate::wire::VERSION;

/// The commands print a line at least every 5 s.
const TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// How many lines may wait for a slow reader. After that the nodes wait, and in the end stop.
const QUEUE_LEN: usize = 1000;

/// A node's name, and its next line or why there is none for now.
pub type Message<T> = (String, Result<T, String>);

#[derive(Deserialize)]
struct Header {
    version: u32,
}

/// Runs `on-node` with each pod's `arguments`. A command that ends is started again, in the node's pod of that time.
pub fn follow<T: DeserializeOwned + Send + 'static>(
    api: &Api,
    pods: &[ProxyPod],
    arguments: impl Fn(&ProxyPod) -> Vec<String> + Send + Sync + 'static,
) -> Result<Receiver<Message<T>>> {
    let ((sender, receiver), arguments) = (mpsc::sync_channel(QUEUE_LEN), Arc::new(arguments));
    for mut pod in pods.iter().cloned() {
        let (api, sender, arguments) = (api.clone(), sender.clone(), Arc::clone(&arguments));
        std::thread::Builder::new().spawn(move || {
            while sender.send((pod.node.clone(), Err(run(&api, &pod, &arguments(&pod), &sender)))).is_ok() {
                std::thread::sleep(RETRY_DELAY);
                pod = proxies::running(&api, Some(&pod.node)).ok().and_then(|mut it| it.pop()).unwrap_or(pod);
            }
        })?;
    }
    Ok(receiver)
}

/// Returns why the command has ended.
fn run<T: DeserializeOwned>(
    api: &Api,
    pod: &ProxyPod,
    arguments: &[String],
    sender: &SyncSender<Message<T>>,
) -> String {
    let command = Vec::from_iter([BINARY, "on-node"].into_iter().chain(arguments.iter().map(String::as_str)));
    let mut bad_line = None;
    let ended = api.follow(&pod.pod, &pod.container, &command, TIMEOUT, |line| {
        let parsed = parse(line).map_err(|cause| bad_line = Some(cause));
        match parsed.map(|line| sender.send((pod.node.clone(), Ok(line)))) {
            Ok(Ok(())) => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        }
    });
    bad_line.unwrap_or_else(|| ended.map_or_else(|error| error.to_string(), |it| cause_of_end(&it)))
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    match serde_json::from_slice(line) {
        Ok(Header { version }) if version != VERSION => {
            Err(format!("its nodegate answers in format {version}; use the release that it runs"))
        }
        _ => serde_json::from_slice(line).map_err(|_| "its answer cannot be read".to_owned()),
    }
}

fn cause_of_end(Execution { errors, failure, .. }: &Execution) -> String {
    let errors = String::from_utf8_lossy(errors);
    match errors.lines().next().or(failure.as_deref()) {
        // A release without the command shows that only in clap's message.
        Some(cause) if cause.contains("unrecognized subcommand") => {
            "its nodegate is too old; upgrade it".to_owned()
        }
        // SIGKILL, which every process in a container gets when its first one ends.
        Some(cause) if cause.ends_with("exit code 137") => {
            "the proxy's container has stopped; will try again".to_owned()
        }
        Some(cause) => format!("{:.300}", cause.trim_start_matches("error: ")),
        None => "the command there has ended".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::TraceLine;

    #[test]
    fn a_line_of_another_format_is_refused_with_the_fix() {
        let cause = parse::<TraceLine>(br#"{"version": 2}"#).err().unwrap();
        assert!(cause.contains("format 2; use the release that it runs"), "{cause}");
    }

    #[test]
    fn a_release_without_the_command_is_called_too_old() {
        let ended =
            Execution { errors: "error: unrecognized subcommand 'trace'".into(), ..Execution::default() };
        assert_eq!(cause_of_end(&ended), "its nodegate is too old; upgrade it");
    }
}
