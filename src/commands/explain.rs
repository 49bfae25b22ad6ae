//! `nodegate explain`.

use std::path::PathBuf;
use std::process::ExitCode;

use explain::{Exec, Origin, Outcome, OverviewQuestion, Question, Target};
use model::Source;
use terminal::Page;

use super::{Format, finish_report, print_json};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every connection shown reaches an endpoint and nothing is wrong, with 1 if not, \
                        and with 2 if it could not tell. With --pod, 0 means that the pod gets its role."
)]
pub struct Arguments {
    /// NAMESPACE/SERVICE, SERVICE, svc/SERVICE, a DNS name or an IP address, with an optional :PORT; or IP:PORT/PROTOCOL
    #[arg(required_unless_present_any = ["files", "all", "pod"])]
    target: Option<Target>,
    /// Check every Service, or those of -n, and list the broken ones
    #[arg(long, conflicts_with_all = ["target", "node", "from"])]
    all: bool,
    /// Say which AWS role this pod gets, or why it gets none, and print the trust policy that the role needs
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with_all = ["target", "all", "node", "from", "all_nodes", "skip_kernel"])]
    pod: Option<String>,
    /// The node that handles the connection [default: all, grouped]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// Who connects: pod, node, external or an IP address [default: each kind]
    #[arg(long, value_name = "CLIENT")]
    from: Option<Origin>,
    /// The namespace of a Service, or of an object in a file, that names none [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Read these files or folders instead of a cluster; - for standard input
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// Compare with the kernel of every node, and not just of five
    #[arg(long, conflicts_with_all = ["skip_kernel", "files", "node"])]
    all_nodes: bool,
    /// Do not compare with nodes' kernels, which takes pods/exec
    #[arg(long)]
    skip_kernel: bool,
    /// The form of the output
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    access: model::Access,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let outcome = match &arguments.pod {
        Some(pod) => explain_role(arguments, pod),
        None if arguments.all => check_all(arguments),
        None => answer(arguments),
    };
    finish_report(outcome.map(|outcome| match outcome {
        Outcome::Fine => 0,
        Outcome::Trouble => 1,
        Outcome::Unknown => 2,
    }))
}

fn answer(arguments: &Arguments) -> anyhow::Result<Outcome> {
    let (target, files) = match (&arguments.target, &arguments.files[..]) {
        (Some(target), files) => (target.clone(), files),
        // -f takes every word that follows it, so a target that comes last is among them.
        (None, [files @ .., last]) if !files.is_empty() && !last.exists() => {
            (last.to_string_lossy().parse()?, files)
        }
        (None, _) => {
            anyhow::bail!("name a Service or an address, as in `explain shop/web -f FILE`; or pass --all")
        }
    };
    let question = Question {
        target,
        namespace: arguments.namespace.clone(),
        node: arguments.node.clone(),
        from: arguments.from,
        asks_all_nodes: arguments.all_nodes,
        details_all_groups: arguments.output == Format::Json,
    };
    let source = open(arguments, files, question.namespace_for_files())?;
    let report = explain::explain(&source, &question, exec(arguments, &source).as_deref())?;
    show(arguments.output, &report, |page| report.write(page))?;
    Ok(report.outcome())
}

fn check_all(arguments: &Arguments) -> anyhow::Result<Outcome> {
    let question =
        OverviewQuestion { namespace: arguments.namespace.clone(), asks_all_nodes: arguments.all_nodes };
    let source = open(arguments, &arguments.files, question.namespace.as_deref().unwrap_or("default"))?;
    let overview = explain::explain_all(&source, &question, exec(arguments, &source).as_deref())?;
    show(arguments.output, &overview, |page| overview.write(page))?;
    Ok(overview.outcome())
}

fn explain_role(arguments: &Arguments, pod: &str) -> anyhow::Result<Outcome> {
    let namespace = arguments.namespace.as_deref();
    let for_files = pod.split_once('/').map(|(namespace, _)| namespace).or(namespace).unwrap_or("default");
    let report = explain::explain_role(&open(arguments, &arguments.files, for_files)?, pod, namespace)?;
    show(arguments.output, &report, |page| report.write(page))?;
    Ok(report.outcome())
}

/// `namespace` is for the objects in `files` that name none.
fn open(arguments: &Arguments, files: &[PathBuf], namespace: &str) -> anyhow::Result<Source> {
    match files {
        [] => Ok(Source::Cluster(arguments.access.connect()?)),
        paths => explain::source_from_files(files::read(paths)?, namespace),
    }
}

fn exec<'a>(arguments: &Arguments, source: &'a Source) -> Option<Box<Exec<'a>>> {
    let api = source.api().filter(|_| !arguments.skip_kernel)?;
    Some(Box::new(|pod, name, command| api.exec(pod, name, command)))
}

fn show(format: Format, report: &impl serde::Serialize, write: impl FnOnce(&mut Page)) -> anyhow::Result<()> {
    if format == Format::Json { print_json(report) } else { Ok(Page::of(write).print()?) }
}
