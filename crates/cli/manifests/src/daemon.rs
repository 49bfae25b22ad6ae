//! A daemon's command line, judged by the daemon's own parser.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use clap::Parser;
use clap::error::ErrorKind;
use proxy_config::{Invocation, flag_name};
use serde_json::Value;

use crate::servers::Server;
use crate::variables::{self, Expanded, NODE_ADDRESS, Variables};
use crate::{CONFIG_PATH, Component, Settings, Style};

/// On the node, and in the static pod.
pub(crate) const HOST_IDENTITY_FOLDER: &str = "/etc/kubernetes/nodegate";
const PORT_FLAGS: [&str; 3] = ["healthz-bind-address", "healthz-port", "app-port"];
const EXITS: &str = "one of them makes the daemon exit at once, so its pod would restart for ever; remove it";

/// What the container runs, known to be acceptable to it.
pub(crate) struct Daemon {
    pub arguments: Vec<String>,
    pub environment: Vec<Value>,
    /// The text of its configuration file.
    pub config: Option<String>,
    /// The address to probe, unless that is the node's.
    pub probe_host: Option<IpAddr>,
    pub probe_port: u16,
    pub warnings: Vec<String>,
}

/// What a daemon makes of its flags.
struct Reading {
    health: SocketAddr,
    metrics_port: u16,
    warnings: Vec<String>,
}

impl Daemon {
    pub fn new(settings: &Settings, servers: &[Server]) -> Result<Self, Vec<String>> {
        let environment = variables::environment(settings, servers.first());
        let given: Vec<_> = defaults(settings).chain(settings.arguments.iter().cloned()).collect();
        let words = expand(settings, &given, &Variables::new(&environment, !settings.env_from.is_empty()))
            .map_err(|problem| vec![about_arguments(problem)])?;
        let Reading { health, metrics_port, warnings } = match settings.component {
            Component::Proxy => read_as_proxy(settings, words)?,
            Component::Iam => read_as_iam(words).map_err(|problem| vec![about_arguments(problem)])?,
        };
        if let Some(port) = [health.port(), metrics_port].into_iter().find(|port| *port < 1024) {
            return Err(vec![format!(
                "the daemon cannot listen on port {port} with NET_ADMIN alone; use one from 1024 up"
            )]);
        }

        let kubeconfig = kubeconfig_path(settings.style);
        let carry = |text| {
            proxy_config::standalone(text, &settings.config_name, kubeconfig.as_deref().unwrap_or_default())
        };
        let config = settings.config.as_deref().map(carry).transpose().map_err(|error| lines(&error))?;
        let mut arguments = vec![settings.component.name().to_owned()];
        arguments.extend(config.as_ref().map(|_| format!("--config={CONFIG_PATH}")));
        arguments.extend(kubeconfig.map(|path| format!("--kubeconfig={path}")));
        // The one in the environment is listed too, or it would be taken for the ClusterIP and tried last.
        let unnamed = servers.iter().skip((settings.style == Style::ConfigMap).into());
        arguments.extend(unnamed.map(|server| format!("--api-server={}", server.url)));
        arguments.extend(settings.startup_taint.as_ref().map(|key| format!("--startup-taint={key}")));
        arguments.extend(given);

        let probe_host =
            Some(health.ip()).filter(|ip| !ip.is_unspecified() && ip.to_string() != NODE_ADDRESS);
        Ok(Self { arguments, environment, config, probe_host, probe_port: health.port(), warnings })
    }
}

pub(crate) fn kubeconfig_path(style: Style) -> Option<String> {
    match style {
        Style::ConfigMap => Some("/etc/nodegate/kubeconfig.conf".to_owned()),
        Style::InCluster => None,
        Style::StaticPod => Some(format!("{HOST_IDENTITY_FOLDER}/kubeconfig.conf")),
    }
}

fn is_given(settings: &Settings, name: &str) -> bool {
    settings.arguments.iter().any(|word| flag_name(word).as_deref() == Some(name))
}

fn defaults(settings: &Settings) -> impl Iterator<Item = String> {
    let words: &[&str] = match settings.component {
        Component::Proxy => &["--hostname-override=$(NODE_NAME)"],
        Component::Iam => &["--node=$(NODE_NAME)", "--host-ip=$(HOST_IPS)", "--iptables"],
    };
    let tokens = (settings.component == Component::Iam && settings.requires_tokens)
        .then_some(&"--require-imdsv2=new-pods");
    let is_wanted = |word: &&&str| !flag_name(word).is_some_and(|name| is_given(settings, &name));
    words.iter().chain(tokens).filter(is_wanted).map(|word| (*word).to_owned())
}

/// The words that the daemon will see, without the flags whose values only the cluster knows.
fn expand(settings: &Settings, given: &[String], variables: &Variables) -> Result<Vec<String>, String> {
    if let Some(name) = settings.component.reserved_flags().iter().find(|name| is_given(settings, name)) {
        return Err(match *name {
            "api-server" | "boot-guard" | "config" | "startup-taint" => {
                format!("--{name} shapes the objects too; put it before --")
            }
            "state-dir" => {
                "--state-dir must stay the folder that is mounted from the node; remove it".to_owned()
            }
            _ => format!("--{name} would replace the identity that --style gives; remove it"),
        });
    }
    let mut words = Vec::new();
    for word in given {
        if let Expanded::Known(word) = variables.expand(word)? {
            words.push(word);
            continue;
        }
        let is_flag_before =
            |last: &mut String| last.starts_with('-') && !last.contains('=') && !word.starts_with('-');
        let flag = words.pop_if(is_flag_before).unwrap_or_else(|| word.clone());
        match flag_name(&flag) {
            Some(name) if PORT_FLAGS.contains(&name.as_str()) => {
                return Err(format!(
                    "the probes cannot follow --{name} into a Secret or ConfigMap; write its value"
                ));
            }
            // Without it the agent would be refused for lacking one.
            Some(name) if name == "host-ip" => words.push(format!("--host-ip={NODE_ADDRESS}")),
            _ => {}
        }
    }
    Ok(words)
}

fn read_as_proxy(settings: &Settings, words: Vec<String>) -> Result<Reading, Vec<String>> {
    let invocation = Invocation::parse(words)
        .map_err(|error| lines(&error).into_iter().map(about_arguments).collect::<Vec<_>>())?;
    if invocation.action != proxy_config::Action::Run {
        return Err(vec![about_arguments(EXITS.to_owned())]);
    }
    let loaded = match &settings.config {
        Some(text) => invocation.load_bytes(text.as_bytes(), &settings.config_name),
        None => invocation.load(),
    };
    let loaded = loaded.map_err(|error| lines(&error))?;
    Ok(Reading {
        health: loaded.config.health_address(),
        metrics_port: loaded.config.metrics_address().port(),
        warnings: loaded.warnings.iter().map(ToString::to_string).collect(),
    })
}

fn read_as_iam(words: Vec<String>) -> Result<Reading, String> {
    let options = match iam::Options::try_parse_from(std::iter::once(String::new()).chain(words)) {
        Ok(options) if options.action() == iam::Action::Serve => options,
        Err(error) if error.kind() != ErrorKind::DisplayHelp => return Err(in_one_line(&error)),
        _ => return Err(EXITS.to_owned()),
    };
    let settings = iam::Settings::try_from(options).map_err(|error| error.to_string())?;
    let (port, metrics_port) = settings.ports();
    Ok(Reading { health: (Ipv4Addr::UNSPECIFIED, port).into(), metrics_port, warnings: settings.warnings })
}

/// The cause and any tip, without the usage, which is that of another command.
fn in_one_line(error: &clap::Error) -> String {
    let text = error.to_string().replace(|c: char| c.is_control() && c != '\n', "?");
    let is_wanted = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more information");
    let parts: Vec<_> =
        text.lines().take_while(is_wanted).map(str::trim).filter(|line| !line.is_empty()).collect();
    format!("{}; see `nodegate iam --help`", parts.join("; ").trim_start_matches("error: "))
}

fn about_arguments(problem: String) -> String {
    format!("the daemon's arguments: {problem}")
}

fn lines(error: &proxy_config::Error) -> Vec<String> {
    error.to_string().lines().map(str::to_owned).collect()
}
