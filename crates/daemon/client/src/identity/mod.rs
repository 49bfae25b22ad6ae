//! Who the process is to an API server, which servers it tries first, and how it verifies them.

mod config;
mod credentials;
mod daemon;
mod exec;
mod operator;
mod source;
mod tls;
mod token;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kubeconfig::ServerUrl;

use crate::transport::Proxies;
use config::RestConfig;
pub(crate) use credentials::{CredentialStore, Credentials};
pub use daemon::{IdentitySources, Kube2iamSources};
pub use operator::{OperatorContext, OperatorSources};
pub(crate) use source::Source;
pub(crate) use tls::{Verifier, client_config};

/// The settings give no usable identity. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct IdentityError(anyhow::Error);

/// The setting that names a seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The kubeconfig, or `--master`.
    Configured,
    /// `KUBERNETES_SERVICE_HOST`.
    InCluster,
    /// `--api-server`.
    Listed,
}

/// An API server that the settings name. Unlike a discovered one, it is never forgotten.
#[derive(Clone, Debug)]
pub(crate) struct Seed {
    pub url: ServerUrl,
    pub origin: Origin,
}

/// Credentials, the servers to try first, and how to reach and verify them.
pub struct Identity {
    pub(crate) seeds: Vec<Seed>,
    pub(crate) proxies: Proxies,
    pub(crate) credentials: CredentialStore,
    description: String,
}

/// What the settings select, before any credential is read.
struct Selection {
    config: RestConfig,
    /// Where `config.server` comes from.
    origin: Origin,
    /// The kubeconfig to read again before each request.
    reloaded_from: Option<PathBuf>,
    description: String,
}

impl Selection {
    fn new(config: RestConfig, origin: Origin, description: impl Into<String>) -> Self {
        Self { config, origin, reloaded_from: None, description: description.into() }
    }

    /// Reads the credentials. The first seed is `master`, or else the selected server, and `seeds` follow it.
    fn open(mut self, master: Option<&String>, mut seeds: Vec<Seed>) -> Result<Identity> {
        let mut config = self.config;
        if let Some(server) = master.or(config.server.as_ref()) {
            let has_tls_settings =
                config.authority.is_some() || config.certificate.is_some() || config.is_insecure;
            let url = ServerUrl::parse(server, has_tls_settings)?;
            if seeds.iter().all(|seed| seed.url != url) {
                seeds.insert(0, Seed { url, origin: self.origin });
            }
        }
        ensure!(
            !seeds.is_empty(),
            "no API server is named; set the kubeconfig's `server`, or pass --api-server"
        );
        let proxies = Proxies::new(config.proxy_url.as_deref())?;
        if seeds.iter().all(|seed| !seed.url.is_tls()) {
            if self.reloaded_from.take().is_some() {
                self.description += ", without its credentials, which are never sent over plain HTTP";
            }
            config = RestConfig {
                is_insecure: true,
                impersonation: config.impersonation,
                ..RestConfig::default()
            };
        }
        let credentials = CredentialStore::open(config, self.reloaded_from)?;
        Ok(Identity { seeds, proxies, credentials, description: self.description })
    }
}

impl Identity {
    /// No credentials at all, for finding out whether `server` has a certificate of the authority in this PEM text.
    pub fn anonymous(server: &str, authority: &str) -> Result<Self, IdentityError> {
        let authority = Some(Source::Text("certificate-authority", authority.to_owned()));
        let config = RestConfig { server: Some(server.to_owned()), authority, ..RestConfig::default() };
        Selection::new(config, Origin::Configured, "no credentials")
            .open(None, Vec::new())
            .map_err(IdentityError)
    }

    /// Ignores `proxy-url` and the proxy variables of the environment.
    pub fn without_proxies(self) -> Self {
        Self { proxies: Proxies::None, ..self }
    }

    /// Which credentials are used and why, for the log.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The servers that the settings name.
    pub fn servers(&self) -> impl Iterator<Item = &ServerUrl> {
        self.seeds.iter().map(|seed| &seed.url)
    }
}
