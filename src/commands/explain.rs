//! `nodegate explain`.

use std::path::PathBuf;
use std::process::ExitCode;

use explain::{Exec, Origin, Outcome, Question, Target};
use model::Source;
use terminal::Page;

use super::{Format, finish_report, print_json};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every connection shown reaches an endpoint and nothing is wrong, with 1 if not, \
                        and with 2 if it could not tell."
)]
pub struct Arguments {
    /// NAMESPACE/SERVICE, SERVICE, svc/SERVICE, a DNS name or an IP address, with an optional :PORT; or IP:PORT/PROTOCOL
    #[arg(required_unless_present = "files")]
    target: Option<Target>,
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
    finish_report(answer(arguments).map(|outcome| match outcome {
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
        (None, _) => anyhow::bail!("name a Service or an address, as in `explain shop/web -f FILE`"),
    };
    let question = Question {
        target,
        namespace: arguments.namespace.clone(),
        node: arguments.node.clone(),
        from: arguments.from,
        asks_all_nodes: arguments.all_nodes,
        details_all_groups: arguments.output == Format::Json,
    };
    let source = match files {
        [] => Source::Cluster(arguments.access.connect()?),
        paths => explain::source_from_files(files::read(paths)?, question.namespace_for_files())?,
    };
    let api = source.api().filter(|_| !arguments.skip_kernel);
    let exec =
        api.map(|api| -> Box<Exec<'_>> { Box::new(|pod, name, command| api.exec(pod, name, command)) });
    let report = explain::explain(&source, &question, exec.as_deref())?;
    if arguments.output == Format::Json {
        print_json(&report)?;
    } else {
        Page::of(|page| report.write(page)).print()?;
    }
    Ok(report.outcome())
}
