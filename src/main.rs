//! The `nodegate` binary: argument parsing and wiring.

mod commands;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

/// A Kubernetes node agent that replaces kube-proxy and kube2iam
#[derive(Parser)]
#[command(name = "nodegate", version)]
enum Command {
    /// Carry this node's Services; takes kube-proxy's flags and configuration file
    #[command(disable_help_flag = true)]
    Proxy,
    /// Serve a node-local port in front of the API servers
    Relay(commands::relay::Arguments),
    /// Give each pod its own AWS role; takes kube2iam's flags
    Iam(Box<iam::Options>),
    /// Assume pods' AWS roles for the IAM agents, so that workers need not
    IamServer(Box<iam::ServerOptions>),
    /// Take a cluster over from kube-proxy, kube2iam or kiam, or upgrade it, node by node
    Install(Box<install::InstallOptions>),
    /// Return to the previous image and settings, or abandon a half-done run, node by node
    Rollback(Box<install::RollbackOptions>),
    /// Restore what install replaced, and remove any rules that nodegate left
    Uninstall(Box<install::UninstallOptions>),
    /// Hand what install made to a Helm release, and print its values
    ToHelm(Box<install::HelmOptions>),
    /// Print the Kubernetes objects that run the proxy or the IAM agent
    Manifests(Box<commands::manifests::Arguments>),
    /// Show what runs on each node, and whether it is healthy
    Status(Box<commands::status::Arguments>),
    /// Send real traffic on each node, and say which path fails and why
    Check(Box<commands::check::Arguments>),
    /// Say what is wrong with a cluster's node daemons, and how to fix it; exit 1 with findings
    Doctor(Box<commands::doctor::Arguments>),
    /// Show where a connection to a Service goes, or which AWS role a pod gets, and why
    Explain(Box<commands::explain::Arguments>),
    /// Show the Services' connections and failures a second, live
    Top(Box<commands::top::Arguments>),
    /// Follow a Service's new connections as they happen
    Trace(Box<commands::trace::Arguments>),
    /// Work with a proxy's configuration file
    #[command(subcommand)]
    Config(commands::config::Command),
    /// Send real traffic through the data plane, in private namespaces and with no cluster
    Demo(commands::demo::Arguments),
    /// Print a script that completes nodegate's commands and flags in a shell
    Completions {
        /// The shell that will read it
        shell: commands::completions::Shell,
    },
    #[command(subcommand, hide = true)]
    OnNode(commands::on_node::Command),
}

fn main() -> ExitCode {
    let words: Vec<OsString> = std::env::args_os().collect();
    let program = words.first().and_then(|path| Path::new(path).file_name()).unwrap_or_default();
    // The proxy's flags are Go's, so it parses them itself.
    if program == "kube-proxy" {
        return commands::proxy::run("kube-proxy", &words[1..]);
    }
    if program == "kube2iam" {
        return commands::iam::run(iam::Options::parse().named_kube2iam());
    }
    let name = if program == "kubectl-nodegate" { "kubectl nodegate" } else { "nodegate" };
    let is_proxy = words.get(1).is_some_and(|word| word == "proxy");
    match if is_proxy { Command::Proxy } else { parse(name) } {
        Command::Proxy => commands::proxy::run(&format!("{name} proxy"), &words[2..]),
        Command::Relay(arguments) => commands::relay::run(&arguments),
        Command::Iam(options) => commands::iam::run(*options),
        Command::IamServer(options) => commands::iam::run_server(*options),
        Command::Install(options) => commands::install::finish(install::install(&options)),
        Command::Uninstall(options) => commands::install::finish(install::uninstall(&options)),
        Command::Rollback(options) => commands::install::finish(install::rollback(&options)),
        Command::ToHelm(options) => commands::install::to_helm(&options),
        Command::Status(arguments) => commands::status::run(name, &arguments),
        Command::Check(arguments) => commands::check::run(&arguments),
        Command::Manifests(arguments) => commands::manifests::run(*arguments),
        Command::Doctor(arguments) => commands::doctor::run(name, &arguments),
        Command::Explain(arguments) => commands::explain::run(&arguments),
        Command::Top(arguments) => commands::top::run(&arguments),
        Command::Trace(arguments) => commands::trace::run(&arguments),
        Command::Config(command) => commands::config::run(&command),
        Command::Demo(arguments) => commands::demo::run(&arguments),
        Command::Completions { shell } => commands::completions::run(shell, &Command::command()),
        Command::OnNode(command) => commands::on_node::run(&command),
    }
}

/// Help and usage errors call the program `name`.
fn parse(name: &'static str) -> Command {
    Command::from_arg_matches(&Command::command().bin_name(name).get_matches())
        .unwrap_or_else(|error| error.exit())
}
