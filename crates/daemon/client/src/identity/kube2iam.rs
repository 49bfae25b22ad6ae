//! An identity from kube2iam's flags.

use std::path::PathBuf;

use super::profile::{Profile, Source};
use super::{Identity, IdentityError, Origin, from_kubeconfig, in_cluster, listed};

/// The settings that the identity of `nodegate iam` comes from.
#[derive(Clone, Default)]
pub struct Kube2iamSources {
    /// A kubeconfig, which is used if it is named.
    pub kubeconfig: Option<PathBuf>,
    /// Servers, for whichever identity results.
    pub api_servers: Vec<String>,
    /// A bearer token, which counts only together with a server.
    pub token: Option<String>,
    /// Believe any server. The pod's ServiceAccount is never used so.
    pub is_insecure: bool,
}

impl Kube2iamSources {
    /// Resolves the identity: the kubeconfig, else the token, else the pod's ServiceAccount.
    pub fn resolve(&self) -> Result<Identity, IdentityError> {
        self.choose().map_err(IdentityError)
    }

    fn choose(&self) -> Result<Identity, String> {
        let seeds = listed(&self.api_servers)?;
        let (mut profile, origin, mut description) = match (&self.kubeconfig, &self.token) {
            (Some(path), _) => from_kubeconfig(path, false, &seeds)?,
            (None, Some(token)) if !seeds.is_empty() => {
                let token = Some(Source::Text("--api-token", token.clone()));
                (Profile { token, ..Profile::default() }, Origin::Configured, "--api-token".to_owned())
            }
            _ => {
                let profile = in_cluster(!seeds.is_empty()).map_err(|_| {
                    "there is no identity: this is not a pod with a ServiceAccount token; set \
                     automountServiceAccountToken on the pod, or pass --kubeconfig, or both --api-server and \
                     --api-token"
                })?;
                (profile, Origin::InCluster, "the pod's ServiceAccount (in-cluster)".to_owned())
            }
        };
        if self.is_insecure && origin != Origin::InCluster {
            profile = profile.waiving_verification(true);
            description += ", without verifying any server, because of --insecure";
        }
        let seeds = Identity::put_first(profile.server.as_ref(), origin, &profile, seeds)?;
        let path = self.kubeconfig.clone().filter(|_| origin == Origin::Configured);
        Identity::new(profile, path, seeds, description)
    }
}
