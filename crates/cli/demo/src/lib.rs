//! The real data plane in private namespaces, with no cluster.
//!
//! The Services of a file (`input`) get the addresses and pods that a cluster would give them (`plan`). They go to the
//! proxy's own router and data plane (`node`), on a node with pods (`network`). Then `steps` sends traffic and prints
//! what happened. No namespace has a name and no other process is started, so nothing outlives this process.

mod addresses;
mod input;
mod network;
mod node;
mod output;
mod plan;
mod rules;
mod steps;
mod traffic;

use std::path::Path;

use anyhow::{Result, anyhow};

const BUILT_IN: &str = include_str!("services.yaml");

/// Shows the Services of `file`, or the built-in ones, on standard output. An error's message is safe to print.
///
/// It moves the process into private namespaces for good, so call it before any thread starts.
pub fn run(file: Option<&Path>, shows_all_rules: bool) -> Result<()> {
    try_run(file, shows_all_rules).map_err(|error| match error.downcast_ref() {
        Some(netns::Error::Forbidden(_)) => error,
        Some(netns::Error::Failed { source, .. }) => anyhow!(
            "{error}: {source}; the demo needs a kernel with network namespaces and veth links. Try it with sudo, \
             and in a container with --privileged"
        ),
        None => {
            let hint = error.downcast_ref().map(netfilter::Error::privilege_hint).unwrap_or_default();
            anyhow!("{}{hint}", terminal::printable(&error.to_string()))
        }
    })
}

fn try_run(file: Option<&Path>, shows_all_rules: bool) -> Result<()> {
    let name = file.map_or("the built-in file".into(), Path::to_string_lossy);
    let bytes = file.map_or(Ok(BUILT_IN.into()), yaml::read_file)?;
    let input = input::Input::read(&bytes, &name)?;
    let plan = plan::Plan::new(input).map_err(|error| anyhow!("{name}: {error}"))?;
    netns::enter_private()?;
    steps::run(plan, file.is_some(), shows_all_rules)
}
