//! `nodegate demo`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::finish;

#[derive(clap::Args)]
pub struct Arguments {
    /// Manifests or `kubectl get -o yaml` output to use instead of the built-in Services; - for standard input
    file: Option<PathBuf>,
    /// Print every rule, in the form that `nft -f` reads
    #[arg(long)]
    all_rules: bool,
}

pub fn run(Arguments { file, all_rules }: &Arguments) -> ExitCode {
    let file = file.as_deref().map(|file| if file == "-" { Path::new("/dev/stdin") } else { file });
    finish(demo::run(file, *all_rules))
}
