//! A daemon's identity, from its flags alone. `$KUBECONFIG`, `~/.kube` and the kubelet's files are never read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubeconfig::ServerUrl;

use super::config::RestConfig;
use super::source::Source;
use super::{Identity, IdentityError, Origin, Seed, Selection};

const IN_CLUSTER: &str = "the pod's ServiceAccount (in-cluster)";

/// The settings that the identity of the proxy or the relay comes from.
#[derive(Clone, Debug, Default)]
pub struct IdentitySources {
    /// A kubeconfig, which takes precedence over the pod's ServiceAccount.
    pub kubeconfig: Option<PathBuf>,
    /// Replaces the kubeconfig's server. Without a kubeconfig, it means that no credentials are sent.
    pub master: Option<String>,
    /// More servers, which are used with any identity.
    pub api_servers: Vec<String>,
}

/// The settings that the identity of `nodegate iam` comes from.
#[derive(Clone, Default)]
pub struct Kube2iamSources {
    /// A kubeconfig, which takes precedence over the token and the pod's ServiceAccount.
    pub kubeconfig: Option<PathBuf>,
    /// Servers, which are used with any identity.
    pub api_servers: Vec<String>,
    /// A bearer token. It is ignored if `api_servers` is empty.
    pub token: Option<String>,
    /// Do not verify servers. This never applies to the pod's ServiceAccount.
    pub is_insecure: bool,
}

impl Identity {
    /// Resolves the identity with kube-proxy's precedence: the kubeconfig, `--master`, the pod's ServiceAccount.
    pub fn resolve(sources: &IdentitySources) -> Result<Self, IdentityError> {
        open(&sources.api_servers, sources.master.as_ref(), |has_seeds| {
            match (&sources.kubeconfig, &sources.master) {
                (Some(path), master) => from_kubeconfig(path, master.is_some(), has_seeds),
                (None, Some(_)) => {
                    let description = "no credentials, since --master is given with no kubeconfig";
                    Ok(Selection::new(RestConfig::default(), Origin::Configured, description))
                }
                (None, None) => {
                    let description =
                        format!("{IN_CLUSTER}, since neither a kubeconfig nor --master is given");
                    Ok(Selection::new(RestConfig::in_cluster(has_seeds)?, Origin::InCluster, description))
                }
            }
        })
    }

    /// An identity with no credentials that verifies no server. It is only good for readiness probes.
    pub fn for_probes(api_servers: &[String]) -> Result<Self, IdentityError> {
        let config = RestConfig { is_insecure: true, ..RestConfig::default() };
        let description = "no credentials, so health is probed anonymously and no server is discovered";
        open(api_servers, None, |_| Ok(Selection::new(config, Origin::Listed, description)))
    }
}

impl Kube2iamSources {
    /// Resolves the identity with kube2iam's precedence: the kubeconfig, the token, the pod's ServiceAccount.
    pub fn resolve(&self) -> Result<Identity, IdentityError> {
        open(&self.api_servers, None, |has_seeds| self.select(has_seeds))
    }

    fn select(&self, has_seeds: bool) -> Result<Selection> {
        let mut selection = match (&self.kubeconfig, &self.token) {
            (Some(path), _) => from_kubeconfig(path, false, has_seeds)?,
            (None, Some(token)) if has_seeds => {
                let token = Some(Source::Text("--api-token", token.clone()));
                Selection::new(
                    RestConfig { token, ..RestConfig::default() },
                    Origin::Configured,
                    "--api-token",
                )
            }
            _ => {
                let config = RestConfig::in_cluster(has_seeds).ok().context(
                    "there is no identity: this is not a pod with a ServiceAccount token; set \
                     automountServiceAccountToken on the pod, or pass --kubeconfig, or both --api-server and \
                     --api-token",
                )?;
                Selection::new(config, Origin::InCluster, IN_CLUSTER)
            }
        };
        if self.is_insecure && selection.origin != Origin::InCluster {
            selection.config.set_insecure_flag();
            selection.description += ", without verifying any server, because of --insecure";
        }
        Ok(selection)
    }
}

/// Parses `--api-server`, and opens the identity that `select` chooses. `select` is told whether that flag is given.
fn open(
    api_servers: &[String],
    master: Option<&String>,
    select: impl FnOnce(bool) -> Result<Selection>,
) -> Result<Identity, IdentityError> {
    let mut seeds: Vec<Seed> = Vec::new();
    for text in api_servers {
        let url = ServerUrl::parse(text, true).context("--api-server").map_err(IdentityError)?;
        if seeds.iter().all(|seed| seed.url != url) {
            seeds.push(Seed { url, origin: Origin::Listed });
        }
    }
    select(!seeds.is_empty()).and_then(|selection| selection.open(master, seeds)).map_err(IdentityError)
}

/// Like client-go, falls back to the pod's ServiceAccount if neither the file nor `--master` gives a cluster.
fn from_kubeconfig(path: &Path, has_master: bool, has_seeds: bool) -> Result<Selection> {
    let chosen = kubeconfig::read(path).context("cannot use the kubeconfig")?;
    let file = format!("the kubeconfig {}", path.display());
    let config = RestConfig::from_kubeconfig(chosen.cluster.unwrap_or_default(), chosen.user)
        .with_context(|| format!("cannot use {file}"))?;
    if let Some(problem) = chosen.missing_cluster.filter(|_| !has_master) {
        let config = RestConfig::in_cluster(has_seeds).ok().with_context(|| format!("{file} {problem}"))?;
        return Ok(Selection::new(
            config,
            Origin::InCluster,
            format!("{IN_CLUSTER}, since {file} {problem}"),
        ));
    }
    let remark = chosen.missing_user.map(|problem| format!(", with no credentials, since it {problem}"));
    let description = file + &remark.unwrap_or_default();
    Ok(Selection { config, origin: Origin::Configured, reloaded_from: Some(path.to_owned()), description })
}
