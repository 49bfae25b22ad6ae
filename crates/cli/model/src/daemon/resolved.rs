//! What a daemon makes of its flags and files, worked out with nodegate's own parsers.

use proxy_config::{Config, Invocation, Loaded, Mode};

use super::{
    Daemon, Fetch, File, Identity, KnownArguments, Program, Servers, Unresolved, Variables, has_variable,
};

/// What to do with a flag whose value is the node's name or address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PerNodeFlags {
    /// Give it a sample value, so that it is validated.
    Sample,
    /// Leave it out, so that no made-up value shows in a result.
    Omit,
}

/// A daemon with its configuration, identity and API servers. It has no `Debug`, since its files may hold a key.
pub struct Resolved {
    /// The daemon.
    pub daemon: Daemon,
    /// Its arguments, as far as they are known.
    pub arguments: KnownArguments,
    /// A proxy's `--config`, if it has that flag.
    pub config_file: Option<Result<File, Unresolved>>,
    /// What is wrong with a proxy's flags.
    pub usage_error: Option<proxy_config::Error>,
    /// A proxy's file and flags combined. If the flags are wrong it is the file alone, and without a file `None`.
    pub loaded: Option<Result<Loaded, proxy_config::Error>>,
    /// Its kubeconfig. `None` if it has none, or if its configuration file cannot be read to find out.
    pub kubeconfig: Option<Result<File, Unresolved>>,
    /// Why the daemon would refuse that kubeconfig.
    pub kubeconfig_error: Option<kubeconfig::Error>,
    /// Whom the API server will take it for.
    pub identity: Result<Identity, Unresolved>,
    /// Its API servers.
    pub servers: Servers,
}

impl Resolved {
    /// Reads the daemon's ConfigMaps and Secrets through `fetch`, and nothing else.
    pub fn new(daemon: Daemon, per_node: PerNodeFlags, fetch: Fetch<'_>) -> Self {
        let variables = Variables::new(daemon.container.env.iter().flatten(), true);
        let arguments = KnownArguments::new(&daemon.arguments, |word| {
            let word =
                if per_node == PerNodeFlags::Sample { variables.expand(word).ok()? } else { word.to_owned() };
            Some(word).filter(|word| !has_variable(word))
        });
        let is_proxy = daemon.program.is_proxy();
        let config_file =
            daemon.flag("config").filter(|_| is_proxy).map(|path| daemon.read_file(path, fetch));
        let invocation = is_proxy.then(|| Invocation::parse(&arguments.words));
        let loaded = match (&config_file, &invocation) {
            (Some(Ok(file)), Some(Ok(invocation))) => Some(invocation.load_bytes(&file.content, &file.key)),
            (Some(Ok(file)), _) => Some(proxy_config::check_bytes(&file.content, &file.key)),
            // `load` would open a file that the flags name, and that path is in the container.
            (None, Some(Ok(invocation))) if invocation.config_file.is_none() => Some(invocation.load()),
            _ => None,
        };

        let (mut kubeconfig, mut kubeconfig_error) = (None, None);
        let chosen = kubeconfig_path(&daemon, config_file.as_ref()).and_then(|path| {
            let Some(path) = path else { return Ok(None) };
            let file = kubeconfig.insert(daemon.read_file(&path, fetch)).as_ref().map_err(Clone::clone)?;
            let chosen = kubeconfig::choose(&file.content, &file.key).map_err(|error| {
                kubeconfig_error = Some(error);
                unusable(file)
            })?;
            Ok(Some((path, chosen)))
        });
        let identity = identity(&daemon, &chosen, fetch);
        let servers = Servers::of(&daemon, chosen.map(|it| Some(it?.1.cluster?.server)), fetch);
        let usage_error = invocation.and_then(Result::err);
        Self {
            daemon,
            arguments,
            config_file,
            usage_error,
            loaded,
            kubeconfig,
            kubeconfig_error,
            identity,
            servers,
        }
    }

    /// A proxy's effective configuration, if it could be read and is valid.
    pub fn config(&self) -> Option<&Config> {
        Some(&self.loaded.as_ref()?.as_ref().ok()?.config)
    }

    /// A proxy's mode. It is known from `--proxy-mode` even when an old kube-proxy has other flags that we refuse.
    pub fn mode(&self) -> Option<Mode> {
        if !self.daemon.program.is_proxy() || self.config_file.is_some() {
            return self.config().map(Config::mode);
        }
        let name = self.daemon.flag("proxy-mode").unwrap_or(Mode::Iptables.name());
        [Mode::Iptables, Mode::Ipvs, Mode::Nftables].into_iter().find(|mode| mode.name() == name)
    }
}

fn unusable(file: &File) -> Unresolved {
    Unresolved::Invalid(format!("{} cannot be used", file.key))
}

fn kubeconfig_path(
    daemon: &Daemon,
    config_file: Option<&Result<File, Unresolved>>,
) -> Result<Option<String>, Unresolved> {
    let variable =
        || daemon.variable("KUBECONFIG").filter(|_| daemon.program == Program::Other)?.value.as_deref();
    let flag = daemon.flag("kubeconfig").or_else(variable).filter(|path| !path.is_empty()).map(str::to_owned);
    let Some(file) = config_file else { return Ok(flag) };
    // The path of a configuration file on the nodes must not be mistaken for that of a kubeconfig there.
    let file = file.as_ref().map_err(|cause| Unresolved::Hidden(cause.to_string()))?;
    let in_file = match proxy_config::check_bytes(&file.content, &file.key) {
        Ok(loaded) => loaded.config.kubeconfig().map(|path| path.display().to_string()),
        // A mistake in another field does not change which kubeconfig the file names.
        Err(_) => Some(kubeconfig_in_invalid(file).ok_or_else(|| unusable(file))?),
    };
    // With --config, kube-proxy ignores --kubeconfig. nodegate uses it if the file names none.
    Ok(in_file.or(flag.filter(|_| daemon.program.is_nodegate())))
}

fn kubeconfig_in_invalid(config: &File) -> Option<String> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Configuration {
        client_connection: ClientConnection,
    }
    #[derive(serde::Deserialize)]
    struct ClientConnection {
        kubeconfig: String,
    }
    let configuration = yaml::documents::<Configuration>(&config.content, &config.key).ok()?.pop()?;
    Some(configuration.client_connection.kubeconfig).filter(|path| !path.is_empty())
}

fn identity(
    daemon: &Daemon,
    kubeconfig: &Result<Option<(String, kubeconfig::Chosen)>, Unresolved>,
    fetch: Fetch<'_>,
) -> Result<Identity, Unresolved> {
    let master = daemon.flag("master").filter(|_| daemon.program.is_proxy());
    let token = daemon
        .flag("api-token")
        .filter(|_| daemon.program.is_iam_agent() && daemon.flag("api-server").is_some());
    match (kubeconfig.as_ref().map_err(Clone::clone)?, master, token) {
        // client-go falls back to the pod's token when the kubeconfig names no cluster.
        (Some((_, chosen)), None, _) if chosen.cluster.is_none() => Ok(Identity::in_cluster(daemon)),
        (Some((path, chosen)), ..) => Identity::of_kubeconfig(daemon, path, &chosen.user, fetch),
        (_, Some(url), _) if url.starts_with("https:") => Ok(Identity::Anonymous),
        (_, Some(_), _) => {
            Err(Unresolved::Hidden("--master is plain HTTP, which carries no identity".to_owned()))
        }
        (.., Some(token)) => Identity::of_token(token),
        _ => Ok(Identity::in_cluster(daemon)),
    }
}
