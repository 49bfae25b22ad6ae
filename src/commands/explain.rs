//! `nodegate explain`.

use std::path::PathBuf;
use std::process::ExitCode;

use explain::{Files, Origin, Outcome, Question, Report, Target};
use ops::terminal::printable;

use super::{print, print_aside, print_page};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every connection shown reaches an endpoint and nothing is wrong, with 1 if not, \
                        and with 2 if it could not tell."
)]
pub struct Arguments {
    /// NAMESPACE/SERVICE, SERVICE, IP:PORT or IP:PORT/PROTOCOL; an IPv6 address goes in brackets
    target: Target,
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
    /// Do not compare with nodes' kernels, which takes pods/exec
    #[arg(long)]
    skip_kernel: bool,
    /// The form of the output
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    access: ops::Access,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let outcome =
        ask(arguments).and_then(|report| show(&report, arguments.output).map(|()| report.outcome()));
    ExitCode::from(match outcome {
        Ok(Outcome::Fine) => 0,
        Ok(Outcome::Trouble) => 1,
        Ok(Outcome::Unknown) => 2,
        Err(error) => {
            print_aside(format_args!("error: {}", printable(&error.to_string())));
            2
        }
    })
}

fn ask(
    Arguments { target, node, from, namespace, files, skip_kernel, access, .. }: &Arguments,
) -> anyhow::Result<Report> {
    let target = namespace.as_ref().map_or_else(|| target.clone(), |namespace| target.within(namespace));
    // Manifests often leave the namespace to the command that applies them.
    let home = match &target {
        Target::Service(home, _) if !home.is_empty() => home,
        _ => "default",
    };
    let home = namespace.as_deref().unwrap_or(home).to_owned();
    let question = Question { target, node: node.clone(), from: *from, reads_kernels: !skip_kernel };
    Ok(match files.is_empty() {
        true => explain::explain(&access.connect()?, &question)?,
        false => explain::explain(&Files::checked(ops::files::read(files)?, &home)?, &question)?,
    })
}

fn show(report: &Report, format: Format) -> anyhow::Result<()> {
    match format {
        Format::Json => print(&serde_json::to_string_pretty(report)?),
        Format::Text => print_page(|page| report.write(page)),
    }
}
