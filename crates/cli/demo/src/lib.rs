//! The real data plane in private namespaces, with no cluster.
//!
//! A file's objects (`manifest`) get what a cluster would add (`plan`), and go to the proxy's own router and
//! data plane (`node`) on a node with pods (`network`). The `tour` then sends traffic and tells what happened.
//! No namespace has a name and no other process is started, so nothing can outlive this one.

mod addresses;
mod manifest;
mod network;
mod node;
mod plan;
mod rules;
mod spread;
mod tour;

use std::io::{self, Write};
use std::path::Path;

use manifest::Manifest;
use ops::terminal::{Page, printable};
use plan::Plan;

const BUILT_IN: &str = include_str!("services.yaml");

/// Why the demo could not run. Each message names the cause and the mend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be used.
    #[error("{}", printable(.0))]
    File(String),
    /// The namespaces could not be built.
    #[error("{}", explain(.0))]
    Namespace(#[from] netns::Error),
    /// The kernel cannot run the rules.
    #[error(transparent)]
    Features(#[from] host::features::Error),
    /// A pod or client could not use a socket.
    #[error("cannot use a socket in the demo's namespaces: {0}; check the limit on open files (ulimit -Hn)")]
    Socket(io::Error),
    /// Traffic did not go where the routes say.
    #[error("traffic to {0} did not follow the rules; please report this, with the output of uname -r")]
    Astray(String),
    /// The output could not be written.
    #[error("cannot write the output: {0}")]
    Output(io::Error),
}

impl From<netfilter::Error> for Error {
    fn from(error: netfilter::Error) -> Self {
        Self::Features(error.into())
    }
}

fn explain(error: &netns::Error) -> String {
    match error {
        netns::Error::Forbidden(_) => error.to_string(),
        netns::Error::Failed { source, .. } => format!(
            "{error}: {source}; the demo needs a kernel with network namespaces and veth links. Try it with \
             sudo, and in a container with --privileged"
        ),
    }
}

/// Shows the Services of `file`, or the built-in ones, on `output`.
///
/// It moves the process into private namespaces for good, so call it before any thread starts.
pub fn run(file: Option<&Path>, shows_all_rules: bool, output: &mut dyn Write) -> Result<(), Error> {
    let name = file.map_or("the built-in file".into(), Path::to_string_lossy);
    let documents = file.map_or_else(|| yaml::parse(BUILT_IN.as_bytes(), &name), yaml::read);
    let documents = documents.map_err(|error| Error::File(error.to_string()))?;
    let objects =
        ops::files::from_documents(&documents, &name).map_err(|error| Error::File(error.to_string()))?;
    let plan = Manifest::new(&objects).and_then(Plan::new);
    let plan = plan.map_err(|problem| Error::File(format!("{name}: {problem}")))?;

    netns::enter_private()?;
    let mut page = Page::new(output);
    tour::give(plan, file.is_some(), shows_all_rules, &mut page)?;
    page.finish().map_err(Error::Output)
}
