//! A daemon's command line, checked with the daemon's own parser.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use k8s_openapi::api::core::v1::EnvVar;
use kubeconfig::ServerUrl;
use model::daemon::{ExpandError, KnownArguments, SAMPLE_NODE_ADDRESS, Variables};
use model::{Component, Lossless};
use proxy_config::{Invocation, Warning, WarningKind, flag_name};

use crate::config_map::ConfigMap;
use crate::iam_server::{self, Server};
use crate::{CONFIG_PATH, Error, Settings, Style, environment, quoted, reserved_flags, words};

/// The folder of a static pod's kubeconfig, both on the node and in the container.
pub(crate) const HOST_IDENTITY_FOLDER: &str = "/etc/kubernetes/nodegate";
const PORT_FLAGS: [&str; 4] = ["healthz-bind-address", "healthz-port", "app-port", "status-port"];
const EXITS: &str = "one of them makes the daemon exit at once, so its pod would restart for ever; remove it";

/// What the container runs, after validation.
pub(crate) struct Daemon {
    pub arguments: Vec<String>,
    pub environment: Vec<Lossless<EnvVar>>,
    /// The text of its configuration file.
    pub config: Option<String>,
    /// Where a DaemonSet's pod gets its files from.
    pub config_map: Option<ConfigMap>,
    /// The address to probe, unless that is the node's.
    pub probe_host: Option<IpAddr>,
    pub probe_port: u16,
    pub server: Option<Server>,
    pub warnings: Vec<String>,
    pub overridden_flags: Vec<Warning>,
}

/// What the objects need to know of the parsed flags.
struct Parsed {
    health: SocketAddr,
    metrics_port: u16,
    reloads_config: bool,
    warnings: Vec<String>,
    overridden_flags: Vec<Warning>,
}

impl Daemon {
    pub fn new(settings: &Settings, servers: &[ServerUrl]) -> Result<Self, Error> {
        let environment = environment::of(settings, servers.first());
        let given: Vec<_> = defaults(settings).chain(settings.arguments.iter().cloned()).collect();
        let variables = Variables::new(environment.iter().map(|it| &**it), !settings.env_from.is_empty());
        let known = expand(settings, &given, &variables)?;
        let for_daemon = |all: &[String]| {
            let own = settings
                .iam_server
                .as_ref()
                .map(|_| format!("--iam-server-namespace={}", settings.namespace));
            let given = words::only(all, |name| own.is_none() || !iam_server::is_server_only_flag(name));
            Vec::from_iter(own.into_iter().chain(given))
        };
        let words = for_daemon(&known.words);
        let Parsed { health, metrics_port, reloads_config, mut warnings, overridden_flags } =
            match settings.component {
                Component::Proxy => parse_as_proxy(settings, words)?,
                Component::Iam => parse_as_iam(&words)?,
            };
        if let Some(port) = [health.port(), metrics_port].into_iter().find(|port| *port < 1024) {
            return Err(Error(vec![format!(
                "the daemon cannot listen on port {port} with NET_ADMIN alone; use one from 1024 up"
            )]));
        }

        let kubeconfig = kubeconfig_path(settings.style);
        let carry = |text| {
            proxy_config::standalone(text, &settings.config_name, kubeconfig.as_deref().unwrap_or_default())
        };
        let config = settings.config.as_deref().map(carry).transpose().map_err(config_error)?;
        let mut arguments = vec![settings.component.name().to_owned()];
        arguments.extend(config.as_ref().map(|_| format!("--config={CONFIG_PATH}")));
        arguments.extend(kubeconfig.map(|path| format!("--kubeconfig={path}")));
        // The server in the environment is listed too. Otherwise the daemon takes it for the ClusterIP, and tries it last.
        let unnamed = servers.iter().skip((settings.style == Style::ConfigMap).into());
        arguments.extend(unnamed.map(|server| format!("--api-server={server}")));
        let server = (settings.component == Component::Iam && settings.iam_server.is_some())
            .then(|| Server::new(settings, &arguments[1..], &given, &known, [health.port(), metrics_port]))
            .transpose()?;
        warnings.extend(iam_server::coverage_warning(settings));
        arguments.extend(settings.startup_taint.as_ref().map(|key| format!("--startup-taint={key}")));
        arguments.extend(for_daemon(&given));

        let probe_host =
            Some(health.ip()).filter(|ip| !ip.is_unspecified() && ip.to_string() != SAMPLE_NODE_ADDRESS);
        let first = servers.first().filter(|_| settings.style == Style::ConfigMap);
        let config_map = ConfigMap::new(settings.component, config.clone(), first, reloads_config);
        let probe_port = health.port();
        Ok(Self {
            arguments,
            environment,
            config,
            config_map,
            probe_host,
            probe_port,
            server,
            warnings,
            overridden_flags,
        })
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
fn expand(settings: &Settings, given: &[String], variables: &Variables<'_>) -> Result<KnownArguments, Error> {
    if let Some(name) = reserved_flags(settings.component).iter().find(|name| is_given(settings, name)) {
        return Err(argument_error(match *name {
            "api-server" | "boot-guard" | "config" | "iam-server" | "iam-server-nodes" | "namespace"
            | "startup-taint" => {
                format!("--{name} shapes the objects too; put it before --")
            }
            "agent-service-account" | "iam-server-namespace" | "iam-server-token-file" => {
                format!("--{name} follows from --iam-server, which goes before --; remove it")
            }
            "state-dir" => {
                "--state-dir must stay the folder that is mounted from the node; remove it".to_owned()
            }
            _ => format!("--{name} would replace the identity that --style gives; remove it"),
        }));
    }
    let is_misplaced = |name: &String| settings.iam_server.is_none() && iam_server::is_server_only_flag(name);
    if let Some(name) = given.iter().filter_map(|word| flag_name(word)).find(is_misplaced) {
        return Err(argument_error(format_args!(
            "--{name} is a flag of the credentials servers; remove it, or add --component iam --iam-server"
        )));
    }
    match given.iter().filter_map(|word| variables.expand(word).err()).find(|it| *it != ExpandError::Unknown)
    {
        Some(ExpandError::Undefined(name)) => {
            let fix = "set it with --env, or write $$ for a dollar sign";
            return Err(argument_error(format_args!("there is no variable {}; {fix}", quoted(&name))));
        }
        Some(_) => return Err(argument_error("one expands to over 128 KiB; shorten it")),
        None => {}
    }
    let known = KnownArguments::new(given, |word| variables.expand(word).ok());
    match known.unknown.iter().filter_map(|flag| flag_name(flag)).find(|name| PORT_FLAGS.contains(&&**name)) {
        Some(name) => Err(argument_error(format_args!(
            "the probes cannot follow --{name} into a Secret or ConfigMap; write its value"
        ))),
        None => Ok(known),
    }
}

fn parse_as_proxy(settings: &Settings, words: Vec<String>) -> Result<Parsed, Error> {
    let invocation = Invocation::parse(words).map_err(argument_error)?;
    if invocation.action != proxy_config::Action::Run {
        return Err(argument_error(EXITS));
    }
    let loaded = match &settings.config {
        Some(text) => invocation.load_bytes(text.as_bytes(), &settings.config_name),
        None => invocation.load(),
    };
    let loaded = loaded.map_err(config_error)?;
    Ok(Parsed {
        health: loaded.config.health_address(),
        metrics_port: loaded.config.metrics_address().port(),
        reloads_config: invocation.reload_config,
        warnings: loaded.warnings.iter().map(ToString::to_string).collect(),
        overridden_flags: loaded
            .warnings
            .into_iter()
            .filter(|it| it.kind == WarningKind::Overridden)
            .collect(),
    })
}

fn parse_as_iam(words: &[String]) -> Result<Parsed, Error> {
    use iam_config::{Action, Error::*};
    match iam_config::parse(words) {
        Ok((Action::Serve, settings)) => {
            let (port, metrics_port) = settings.ports();
            Ok(Parsed {
                health: (Ipv4Addr::UNSPECIFIED, port).into(),
                metrics_port,
                reloads_config: false,
                warnings: settings.warnings,
                overridden_flags: Vec::new(),
            })
        }
        Err(error @ Syntax(_)) => Err(argument_error(format_args!("{error}; see `nodegate iam --help`"))),
        Err(error @ Invalid { action: Action::Serve, .. }) => Err(argument_error(error)),
        _ => Err(argument_error(EXITS)),
    }
}

/// `problems` has one on each line.
fn argument_error(problems: impl std::fmt::Display) -> Error {
    Error(problems.to_string().lines().map(|problem| format!("the daemon's arguments: {problem}")).collect())
}

fn config_error(error: proxy_config::Error) -> Error {
    Error(error.to_string().lines().map(str::to_owned).collect())
}
