//! `nodegate manifests`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::{finish, print, print_to_stderr};

#[derive(clap::Args)]
#[command(mut_arg("image", |image| image.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    choices: manifests::Args,
    /// The proxy's KubeProxyConfiguration, alone or within a ConfigMap or a kubeadm configuration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A variable for the daemon; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Flags of `nodegate proxy` or `nodegate iam`, which may use $(NODE_NAME), $(HOST_IP) and any --env
    #[arg(last = true, value_name = "DAEMON FLAGS")]
    arguments: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

pub fn run(arguments: Arguments) -> ExitCode {
    finish(write(arguments))
}

fn write(Arguments { choices, config, env, arguments }: Arguments) -> anyhow::Result<()> {
    let mut settings = choices.settings()?;
    settings.arguments = arguments;
    settings.env = env.iter().map(|(name, value)| manifests::literal_variable(name, value)).collect();
    if let Some(path) = config {
        settings.config = Some(yaml::read_text(&path)?);
        settings.config_name = path.display().to_string();
    }
    let yaml = settings.to_yaml()?;
    settings.warnings().iter().for_each(|warning| print_to_stderr(format_args!("warning: {warning}")));
    print(&yaml)
}
