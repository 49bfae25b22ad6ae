//! Audits node daemons in a cluster or in manifests, and the machine that it runs on. It changes nothing.
//!
//! The `inventory` holds the objects, live or from files. Each daemon in it becomes a `subject`, with its
//! configuration, identity and servers worked out. The `checks` turn those into findings, each with a `mend`,
//! and whatever they could not see into a gap. `render` writes the report.

mod checks;
mod inventory;
mod mend;
mod placement;
mod render;
mod report;
mod shell;
mod subject;
mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use ops::terminal::{counted, printable};

pub use report::Report;

use inventory::Inventory;
use mend::Mender;

/// What to audit.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Audit manifests instead of a cluster: files, folders, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["kubeconfig", "context", "as_user"])]
    files: Vec<PathBuf>,
    /// Audit this machine instead of a cluster
    #[arg(long, conflicts_with_all = ["files", "daemon_sets", "kubeconfig", "context", "as_user"])]
    local: bool,
    /// Audit this DaemonSet too; may be repeated
    #[arg(long = "daemonset", value_name = "[NAMESPACE/]NAME")]
    daemon_sets: Vec<String>,
    /// For how long a nodegate daemon may have been out of touch with the API
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = ops::parse_time_limit)]
    max_data_age: Duration,
    /// How many nodegate pods of each DaemonSet to ask for their state
    #[arg(long, value_name = "N", default_value_t = 200)]
    max_probes: u16,
    #[command(flatten)]
    access: ops::Access,
}

/// Why there is no report. It is safe to print.
#[derive(Debug, thiserror::Error)]
#[error("{}", printable(.0))]
pub struct Error(String);

/// What every check works from.
struct Scene<'a> {
    options: &'a Options,
    inventory: &'a Inventory,
    subjects: Vec<subject::Subject<'a>>,
    mender: Mender,
}

/// Runs every check. `program` is what the user types to run nodegate, for use in mends.
pub fn audit(options: &Options, program: &str) -> Result<Report, Error> {
    if options.local {
        return Ok(checks::machine::audit(&host::report::NodeReport::take(), program));
    }
    let inventory = match &options.files[..] {
        [] => Inventory::from_cluster(options.access.connect().map_err(|it| Error(it.to_string()))?)?,
        files => Inventory::from_files(ops::files::read(files).map_err(|it| Error(it.to_string()))?),
    };
    let mut report = Report::new(match &inventory.api {
        Some(api) => format!("Cluster {}", api.description()),
        None => format!("{} from files", counted(inventory.file_objects().count(), "object")),
    });
    let subjects = subject::find(&inventory, &options.daemon_sets, &mut report)?;
    report.daemons = subjects.iter().map(|it| (it.daemon.program, it.label.object.clone())).collect();
    report.is_offline = inventory.api.is_none();
    let mender = Mender::new(&options.access, program, &subjects);
    checks::run(&Scene { options, inventory: &inventory, subjects, mender }, &mut report);
    report.sort();
    Ok(report)
}
