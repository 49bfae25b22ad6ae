//! Says where a connection to a Service goes, and why.
//!
//! The Services that a [`Question`] is about (`subject`), the Nodes (`nodes`) and their proxies' settings
//! (`proxies`) are read from a [`Cluster`]. One node of each sort (`groups`) is run through the proxy's own router
//! (`routes`), and each frontend's route (`frontends`) is followed for each kind of client (`path`). `mistakes` looks
//! at the pods, and `kernel` at what some nodes really hold.

mod api_servers;
mod cluster;
mod endpoints;
mod frontends;
mod groups;
mod kernel;
mod mistakes;
mod nodes;
pub mod on_node;
mod path;
mod proxies;
mod question;
mod report;
mod routes;
mod subject;
mod text;

pub use cluster::{Cluster, Files, Kind, Query};
pub use question::{Origin, Question, Target};
pub use report::{Outcome, Report};

use subject::Subject;

/// Why there is no answer. The message names the cause and the mend, and is safe to print.
#[derive(Debug, thiserror::Error)]
#[error("{}", ops::terminal::printable(.0))]
pub struct Error(String);

/// Answers `question`. Nothing in the cluster is changed.
pub fn explain(cluster: &dyn Cluster, question: &Question) -> Result<Report, Error> {
    if let (Target::Address(to, _), Some(Origin::Address(from))) = (&question.target, question.from)
        && to.is_ipv6() != from.is_ipv6()
    {
        return Err(Error(format!(
            "{from} cannot connect to {to}; give --from an address of the same family"
        )));
    }
    let target = question.target.within(cluster.namespace());
    let mut report = Report::new(&target);
    let subject = Subject::read(cluster, &target, &mut report)?;
    mistakes::find(cluster, &subject, &mut report);
    if !subject.has_paths() {
        return Ok(report);
    }
    let mut proxies = proxies::read(cluster, &mut report);
    let nodes = nodes::read(cluster, question.node.as_deref(), &subject, &mut proxies, &mut report)?;
    let groups = groups::explain(&subject, &nodes, question.from, &mut report);
    if question.reads_kernels {
        kernel::compare(cluster, &subject, &groups, &mut report);
    }
    Ok(report)
}
