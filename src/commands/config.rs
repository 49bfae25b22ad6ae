//! `nodegate config`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::{finish, print, print_to_stderr};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the effective configuration and any warnings; exit 1 if the file cannot be used
    Check {
        /// A KubeProxyConfiguration, alone or within a ConfigMap or a kubeadm configuration; - for standard input
        file: PathBuf,
        /// The form of the output
        #[arg(short, long, value_enum, default_value_t = Format::Yaml)]
        output: Format,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

pub fn run(Command::Check { file, output }: &Command) -> ExitCode {
    finish(check(file, *output))
}

fn check(file: &Path, format: Format) -> anyhow::Result<()> {
    let loaded = if file == "-" {
        const NAME: &str = "standard input";
        proxy_config::check_bytes(
            &yaml::read_file_up_to("/dev/stdin".as_ref(), NAME, yaml::MAX_BYTES)?,
            NAME,
        )?
    } else {
        proxy_config::check(file)?
    };
    loaded.warnings.iter().for_each(|warning| print_to_stderr(format_args!("warning: {warning}")));
    print(&match format {
        Format::Yaml => loaded.config.to_yaml(),
        Format::Json => loaded.config.to_json(),
    })
}
