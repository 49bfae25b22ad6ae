//! Who an operator is, by kubectl's conventions. No daemon comes this way.

use std::path::{Path, PathBuf};

use http::{HeaderMap, HeaderValue};

use super::from_kubeconfig;
use super::{Identity, IdentityError, Origin, SERVICE_ACCOUNT, in_cluster};

/// kubectl's flags for choosing a cluster and a user.
#[derive(Clone, Debug, Default)]
pub struct OperatorSources {
    /// The one file to read, in place of `$KUBECONFIG` and `~/.kube/config`.
    pub kubeconfig: Option<PathBuf>,
    /// The context to use, in place of the current one.
    pub context: Option<String>,
    /// A user to act as.
    pub as_user: Option<String>,
    /// Groups to act in.
    pub as_groups: Vec<String>,
}

/// The names that a person knows a cluster by.
#[derive(Clone, Debug)]
pub struct OperatorContext {
    /// The kubeconfig's context and its cluster; absent inside a pod.
    pub names: Option<(String, String)>,
    /// Where an object is looked for when no namespace is given.
    pub namespace: String,
}

impl Identity {
    /// Resolves the identity as kubectl would: `--kubeconfig`, else the files of `$KUBECONFIG`, else
    /// `~/.kube/config`, else the pod's ServiceAccount.
    pub fn for_operator(sources: &OperatorSources) -> Result<(Self, OperatorContext), IdentityError> {
        resolve(sources).map_err(IdentityError)
    }
}

fn resolve(sources: &OperatorSources) -> Result<(Identity, OperatorContext), String> {
    let (mut profile, names, namespace) = match find_files(sources) {
        Ok(paths) => {
            let mut chosen = kubeconfig::read_merged(&paths, sources.context.as_deref())
                .map_err(|error| format!("cannot use the kubeconfig: {error}"))?;
            // kubectl renews this token in the file, so a person's copy is usually fresh.
            if let Some(provider) = chosen.user.auth_provider.take_if(|it| !it.config.id_token.is_empty()) {
                chosen.user.token = provider.config.id_token;
            }
            let profile = from_kubeconfig::profile(chosen.cluster.unwrap_or_default(), chosen.user)
                .map_err(|cause| format!("the kubeconfig {cause}"))?;
            (profile, Some((chosen.context_name, chosen.cluster_name)), chosen.namespace)
        }
        Err(absence) => {
            let profile = in_cluster(false).ok().filter(|_| sources.context.is_none()).ok_or(absence)?;
            let namespace = std::fs::read_to_string(Path::new(SERVICE_ACCOUNT).join("namespace"));
            (profile, None, namespace.unwrap_or_default().trim().to_owned())
        }
    };
    if let Some(plugin) = &mut profile.plugin {
        plugin.is_attended = true;
    }
    if let Some(headers) = impersonation(sources)? {
        profile.impersonation = headers;
    }
    if profile.server.is_none() {
        return Err(
            "the kubeconfig's cluster has no `server`; set it, or choose another with --context".into()
        );
    }
    let seeds = Identity::put_first(profile.server.as_ref(), Origin::Configured, &profile, Vec::new())?;
    let identity = Identity::new(profile, None, seeds, "the operator's own credentials".into())?;
    let namespace = if namespace.is_empty() { "default".to_owned() } else { namespace };
    Ok((identity, OperatorContext { names, namespace }))
}

/// The files to merge, or why there are none.
fn find_files(sources: &OperatorSources) -> Result<Vec<PathBuf>, String> {
    if let Some(path) = &sources.kubeconfig {
        return Ok(vec![path.clone()]);
    }
    let (candidates, place): (Vec<_>, _) = match std::env::var_os("KUBECONFIG").filter(|it| !it.is_empty()) {
        Some(list) => (std::env::split_paths(&list).collect(), format!("$KUBECONFIG ({})", list.display())),
        None => {
            let usual = std::env::home_dir().map(|home| home.join(".kube/config"));
            (usual.into_iter().collect(), "~/.kube/config".to_owned())
        }
    };
    // A file that cannot even be looked at is kept, so that its error is shown.
    let files: Vec<_> = candidates.into_iter().filter(|path| path.try_exists().unwrap_or(true)).collect();
    match files.is_empty() {
        true => Err(format!("there is no kubeconfig at {place}; pass --kubeconfig, or set $KUBECONFIG")),
        false => Ok(files),
    }
}

fn impersonation(sources: &OperatorSources) -> Result<Option<HeaderMap>, String> {
    let Some(user) = &sources.as_user else {
        return if sources.as_groups.is_empty() { Ok(None) } else { Err("--as-group needs --as".into()) };
    };
    let groups = sources.as_groups.iter().map(|group| ("impersonate-group", group));
    let mut headers = HeaderMap::new();
    for (name, text) in std::iter::once(("impersonate-user", user)).chain(groups) {
        let value = HeaderValue::from_bytes(text.as_bytes()).ok();
        if value.is_none_or(|value| headers.try_append(name, value).is_err()) {
            return Err(format!("{text:?} cannot be sent as a name; correct --as or --as-group"));
        }
    }
    Ok(Some(headers))
}
