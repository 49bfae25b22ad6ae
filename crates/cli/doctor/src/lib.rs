//! `nodegate doctor`: audits the node daemons in a cluster or in manifests, or the machine that it runs on. It
//! changes nothing. `nodegate status`, in [`status`], is a summary of the same input.
//!
//! `input` reads what is to be audited. Each file in `checks` turns that into the findings of one id, with the help
//! of `shared`. `report` prints them. **To add a check, see `checks/mod.rs`.**

mod checks;
mod commands;
mod finding;
#[cfg(test)]
mod fixtures;
mod input;
mod nodes;
mod options;
mod prelude;
mod report;
mod shared;
pub mod status;

use model::Source;
use model::daemon::Program;
use terminal::counted;

use commands::Commands;
use input::{Cluster, Host};
pub use options::Options;
pub use report::Report;

/// Runs every check. `program` is what the user types to run nodegate, for use in the fixes.
pub fn audit(options: &Options, program: &str) -> anyhow::Result<Report> {
    let commands = Commands::new(&options.access, program);
    if options.local {
        let host = Host::inspect(commands);
        let title = format!("Machine {}, Linux {}", host.name, host.report.kernel);
        return Ok(Report::new(title, Vec::new(), false, checks::run_on_host(&host)));
    }
    let source = match &options.files[..] {
        [] => Source::Cluster(options.access.connect()?),
        paths => Source::Files(model::FileSet::new(files::read(paths)?, None)),
    };
    let title = match &source {
        Source::Cluster(api) => format!("Cluster {}", api.description()),
        Source::Files(files) => format!("{} from files", counted(files.objects().count(), "object")),
    };
    let cluster = Cluster::read(source, options, commands)?;
    let mut daemons = Vec::new();
    for daemon in &cluster.daemons {
        let program = if daemon.program == Program::Other { "by request" } else { daemon.program.name() };
        daemons.push(format!("{} ({program})", daemon.target.object));
    }
    if daemons.is_empty() {
        daemons.push("No kube-proxy, kube2iam, kiam or nodegate was found; --daemonset names others.".into());
    }
    let mut findings = checks::run_on_cluster(&cluster);
    if options.nodes {
        nodes::audit(&cluster, &mut findings)?;
    }
    Ok(Report::new(title, daemons, !cluster.is_live(), findings))
}
