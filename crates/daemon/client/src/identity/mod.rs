//! Who we are. A daemon has only ever the identity that it was given.

mod exec;
mod from_kubeconfig;
mod keyring;
mod kube2iam;
mod operator;
mod profile;
mod tls;
mod token;

use std::path::{Path, PathBuf};

pub(crate) use keyring::{Keyring, Keys};
pub use kube2iam::Kube2iamSources;
pub use operator::{OperatorContext, OperatorSources};
use profile::Profile;
pub(crate) use profile::Source;
pub(crate) use tls::{Trust, client_config};
// TEMPORARY: other crates should import it from `kubeconfig`.
pub use kubeconfig::ServerUrl;

use crate::transport::Proxies;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";

/// The settings that an identity comes from.
#[derive(Clone, Debug, Default)]
pub struct IdentitySources {
    /// A kubeconfig, which is used if it is named.
    pub kubeconfig: Option<PathBuf>,
    /// Replaces the kubeconfig's server. Alone, it means no credentials.
    pub master: Option<String>,
    /// Further servers, for whichever identity results.
    pub api_servers: Vec<String>,
}

/// No identity could be made from the settings. The message names the cause and the mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct IdentityError(String);

/// Why a server is known before any is discovered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The kubeconfig or `--master` names it.
    Configured,
    /// The pod's environment names it.
    InCluster,
    /// `--api-server` names it.
    Listed,
}

/// A server that is never forgotten.
#[derive(Clone, Debug)]
pub(crate) struct Seed {
    pub url: ServerUrl,
    pub origin: Origin,
}

/// Credentials, the servers to try first, and how to reach and verify them.
pub struct Identity {
    pub(crate) seeds: Vec<Seed>,
    pub(crate) proxies: Proxies,
    pub(crate) keyring: Keyring,
    description: String,
}

impl Identity {
    /// Resolves the identity with kube-proxy's precedence. `$KUBECONFIG`, the home folder and the kubelet's
    /// files are never read.
    pub fn resolve(sources: &IdentitySources) -> Result<Self, IdentityError> {
        Self::from_sources(sources).map_err(IdentityError)
    }

    /// No credentials and no verification: enough to ask servers whether they are well, and nothing else.
    pub fn for_probes(api_servers: &[String]) -> Result<Self, IdentityError> {
        let profile = Profile { skips_verification: true, ..Profile::default() };
        let description = "no credentials, so health is probed anonymously and no server is discovered";
        listed(api_servers)
            .and_then(|seeds| Self::new(profile, None, seeds, description.into()))
            .map_err(IdentityError)
    }

    /// Ignores `proxy-url` and the proxies of the environment.
    pub fn without_proxies(self) -> Self {
        Self { proxies: Proxies::None, ..self }
    }

    /// Which credentials are used and why, for the log.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The servers that were named.
    pub fn servers(&self) -> impl Iterator<Item = &ServerUrl> {
        self.seeds.iter().map(|seed| &seed.url)
    }

    fn from_sources(sources: &IdentitySources) -> Result<Self, String> {
        let seeds = listed(&sources.api_servers)?;
        let (profile, origin, description) = match (&sources.kubeconfig, &sources.master) {
            (Some(path), master) => from_kubeconfig(path, master.is_some(), &seeds)?,
            (None, Some(_)) => (
                Profile::default(),
                Origin::Configured,
                "no credentials, since --master is given with no kubeconfig".into(),
            ),
            (None, None) => {
                let why =
                    "the pod's ServiceAccount (in-cluster), since neither a kubeconfig nor --master is given";
                (in_cluster(!seeds.is_empty())?, Origin::InCluster, why.into())
            }
        };
        let server = sources.master.as_ref().or(profile.server.as_ref());
        let seeds = Self::put_first(server, origin, &profile, seeds)?;
        let path = sources.kubeconfig.clone().filter(|_| origin == Origin::Configured);
        Self::new(profile, path, seeds, description)
    }

    fn put_first(
        server: Option<&String>,
        origin: Origin,
        profile: &Profile,
        mut seeds: Vec<Seed>,
    ) -> Result<Vec<Seed>, String> {
        if let Some(server) = server {
            let speaks_of_tls =
                profile.authority.is_some() || profile.certificate.is_some() || profile.skips_verification;
            let url = ServerUrl::parse(server, speaks_of_tls)?;
            if seeds.iter().all(|seed| seed.url != url) {
                seeds.insert(0, Seed { url, origin });
            }
        }
        Ok(seeds)
    }

    fn new(
        mut profile: Profile,
        mut path: Option<PathBuf>,
        seeds: Vec<Seed>,
        mut description: String,
    ) -> Result<Self, String> {
        if seeds.is_empty() {
            return Err(
                "no API server is named; set the kubeconfig's `server`, or pass --api-server".to_owned()
            );
        }
        let proxies = Proxies::new(profile.proxy_url.as_deref())?;
        if seeds.iter().all(|seed| !seed.url.is_tls()) {
            if path.take().is_some() {
                description += ", without its credentials, which are never sent over plain HTTP";
            }
            let impersonation = profile.impersonation;
            profile = Profile { skips_verification: true, impersonation, ..Profile::default() };
        }
        Ok(Self { seeds, proxies, keyring: Keyring::open(profile, path)?, description })
    }
}

fn listed(api_servers: &[String]) -> Result<Vec<Seed>, String> {
    let mut seeds: Vec<Seed> = Vec::new();
    for text in api_servers {
        let url = ServerUrl::parse(text, true).map_err(|cause| format!("--api-server: {cause}"))?;
        if seeds.iter().all(|seed| seed.url != url) {
            seeds.push(Seed { url, origin: Origin::Listed });
        }
    }
    Ok(seeds)
}

/// Like client-go, turns to the pod's own ServiceAccount if neither the file nor `--master` gives a cluster.
fn from_kubeconfig(
    path: &Path,
    has_master: bool,
    seeds: &[Seed],
) -> Result<(Profile, Origin, String), String> {
    let ((profile, cluster_gap, user_gap), file) =
        (from_kubeconfig::read(path)?, format!("the kubeconfig {}", path.display()));
    if let Some(gap) = cluster_gap.filter(|_| !has_master) {
        let profile = in_cluster(!seeds.is_empty()).map_err(|_| format!("{file} {gap}"))?;
        return Ok((
            profile,
            Origin::InCluster,
            format!("the pod's ServiceAccount (in-cluster), since {file} {gap}"),
        ));
    }
    let remark = user_gap.map(|gap| format!(", with no credentials, since it {gap}"));
    Ok((profile, Origin::Configured, file + &remark.unwrap_or_default()))
}

fn in_cluster(has_other_servers: bool) -> Result<Profile, String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let server = variable(HOST_VARIABLE).zip(variable(PORT_VARIABLE)).map(|(host, port)| {
        let needs_brackets = host.parse::<std::net::Ipv6Addr>().is_ok();
        if needs_brackets { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") }
    });
    let folder = Path::new(SERVICE_ACCOUNT);
    let has_token = folder.join("token").exists();
    if server.is_none() && !(has_other_servers && has_token) {
        return Err(format!(
            "no kubeconfig or --master is given, and {HOST_VARIABLE} and {PORT_VARIABLE} are not both set, as they \
             are in a pod; pass --kubeconfig, or set clientConnection.kubeconfig in the --config file"
        ));
    }
    if !has_token {
        return Err(format!(
            "no kubeconfig or --master is given, and there is no ServiceAccount token at {SERVICE_ACCOUNT}/token; \
             set automountServiceAccountToken on the pod, or pass --kubeconfig"
        ));
    }
    let file = |name| Some(Source::File(folder.join(name)));
    // As in client-go, a token that is mounted alone goes with the machine's roots.
    let authority = file("ca.crt").filter(|_| folder.join("ca.crt").try_exists().unwrap_or(true));
    Ok(Profile { server, authority, token: file("token"), ..Profile::default() })
}
