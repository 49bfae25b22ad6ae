//! An operator's identity, by kubectl's conventions. No daemon uses this file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kubeconfig::{PluginPolicy, User};
use percent_encoding::percent_decode_str;

use super::config::{RestConfig, SERVICE_ACCOUNT, impersonation};
use super::{Identity, IdentityError, Origin, Selection};

/// kubectl's flags for choosing a cluster and a user.
#[derive(Clone, Debug, Default)]
pub struct OperatorSources {
    /// The only file to read, instead of `$KUBECONFIG` and `~/.kube/config`.
    pub kubeconfig: Option<PathBuf>,
    /// The context to use, instead of the current one.
    pub context: Option<String>,
    /// A user to impersonate.
    pub as_user: Option<String>,
    /// Groups to impersonate.
    pub as_groups: Vec<String>,
}

/// The kubeconfig context that was chosen.
#[derive(Clone, Debug)]
pub struct OperatorContext {
    /// The names of the context and its cluster. `None` if the pod's ServiceAccount is used.
    pub names: Option<(String, String)>,
    /// The namespace to use when a command names none.
    pub namespace: String,
}

impl Identity {
    /// Resolves the identity as kubectl would: `--kubeconfig`, else the files of `$KUBECONFIG`, else
    /// `~/.kube/config`, else the pod's ServiceAccount.
    pub fn for_operator(sources: &OperatorSources) -> Result<(Self, OperatorContext), IdentityError> {
        resolve(sources).map_err(IdentityError)
    }
}

fn resolve(sources: &OperatorSources) -> Result<(Identity, OperatorContext)> {
    let (mut config, mut context) = match find_files(sources) {
        Ok(paths) => read(&paths, sources.context.as_deref()).context("cannot use the kubeconfig")?,
        Err(error) => {
            let config =
                RestConfig::in_cluster(false).ok().filter(|_| sources.context.is_none()).ok_or(error)?;
            let namespace = std::fs::read_to_string(Path::new(SERVICE_ACCOUNT).join("namespace"));
            (
                config,
                OperatorContext { names: None, namespace: namespace.unwrap_or_default().trim().to_owned() },
            )
        }
    };
    ensure!(sources.as_user.is_some() || sources.as_groups.is_empty(), "--as-group needs --as");
    if let Some(name) = sources.as_user.clone() {
        let user = User { r#as: name, as_groups: sources.as_groups.clone(), ..User::default() };
        config.impersonation =
            impersonation(&user).context("--as or --as-group cannot be sent as a header; correct it")?;
    }
    let has_static_credentials = config.has_static_credentials();
    config.plugin.take_if(|_| has_static_credentials);
    if let Some(plugin) = config.plugin.as_mut().map(Arc::make_mut) {
        plugin.exec.command = PluginPolicy::from_kuberc()?.authorize(&plugin.exec.command)?;
        plugin.is_operator = true;
    }
    let identity = Selection::new(config, Origin::Configured, "the operator's own credentials")
        .open(None, Vec::new())?;
    if context.namespace.is_empty() {
        context.namespace = "default".to_owned();
    }
    Ok((identity, context))
}

/// The kubeconfig files to merge. It is an error if none exists.
fn find_files(sources: &OperatorSources) -> Result<Vec<PathBuf>> {
    if let Some(path) = &sources.kubeconfig {
        return Ok(vec![path.clone()]);
    }
    let (mut files, place): (Vec<_>, _) = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())
    {
        Some(list) => (std::env::split_paths(&list).collect(), format!("$KUBECONFIG ({})", list.display())),
        None => (
            Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
            "~/.kube/config".into(),
        ),
    };
    // A file in an unreadable directory is kept, so that reading it reports the error.
    files.retain(|path| path.try_exists().unwrap_or(true));
    ensure!(!files.is_empty(), "there is no kubeconfig at {place}; pass --kubeconfig, or set $KUBECONFIG");
    Ok(files)
}

/// Merges the files. Also accepts two settings that work with kubectl but that a daemon refuses.
fn read(paths: &[PathBuf], context: Option<&str>) -> Result<(RestConfig, OperatorContext)> {
    let mut chosen = kubeconfig::read_merged(paths, context)?;
    // kubectl renews an OIDC token in the file, so the one there is usually valid.
    if let Some(provider) = chosen.user.auth_provider.take_if(|provider| !provider.config.id_token.is_empty())
    {
        chosen.user.token = provider.config.id_token;
    }
    let mut config = RestConfig::from_kubeconfig(chosen.cluster.unwrap_or_default(), chosen.user)?;
    let server = config
        .server
        .as_mut()
        .context("its cluster has no `server`; set it, or choose another with --context")?;
    // Go sends a URL's `user:password@` as basic authentication, and client-go then leaves out the token.
    if let Some(user_info) = take_user_info(server) {
        let (user, password) = user_info.split_once(':').unwrap_or((&user_info, ""));
        config.basic_auth = Some(percent_decode_str(&format!("{user}:{password}")).collect());
        (config.token, config.fallback_token) = (None, None);
    }
    let names = Some((chosen.context_name, chosen.cluster_name));
    Ok((config, OperatorContext { names, namespace: chosen.namespace }))
}

/// Removes `user:password@` from a URL, and returns it without the `@`.
fn take_user_info(url: &mut String) -> Option<String> {
    let user_info = url.parse::<http::Uri>().ok()?.authority()?.as_str().rsplit_once('@')?.0.to_owned();
    *url = url.replacen(&format!("{user_info}@"), "", 1);
    Some(user_info)
}
