//! The current credentials and CA certificates. They are read again for each request, so rotation needs no timer.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;

use super::config::RestConfig;
use super::exec::PluginCredentials;
use super::source::Source;
use super::tls::{self, Verifier};
use super::token::{Token, TokenHistory};
use crate::Failure;

/// How long a request waits for the files, before it goes on with what they held last.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const SLOW_FILES: &str = "reading their files does not finish; check the disk or volume that holds them";

/// What to present to a server, and how to verify the server. The default presents nothing and trusts no server.
#[derive(Clone, Default)]
pub struct Credentials {
    pub verifier: Arc<Verifier>,
    /// The kubeconfig's `tls-server-name`.
    pub server_name: Option<ServerName<'static>>,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub token: Option<Token>,
    pub impersonation: http::HeaderMap,
}

impl Credentials {
    /// Whether every server that passed verification with `other` would also pass with these.
    pub fn trusts_all_of(&self, other: &Self) -> bool {
        self.server_name == other.server_name && self.verifier.includes(&other.verifier)
    }

    /// Whether both have the same client certificate, or neither has one.
    pub fn has_same_certificate(&self, other: &Self) -> bool {
        self.certificate.as_ref().map(|it| &it.cert) == other.certificate.as_ref().map(|it| &it.cert)
    }

    /// Reads each part again. A part that cannot be used keeps its old value, and its error is returned.
    fn reload(&mut self, config: &RestConfig) -> Vec<Error> {
        self.impersonation.clone_from(&config.impersonation);
        let name = config.server_name.clone().map(|name| {
            name.clone()
                .try_into()
                .ok()
                .with_context(|| format!("tls-server-name {name:?} is not a host name; correct it"))
        });
        let certificate = config.certificate.as_ref().map(|(chain, key)| tls::read_certificate(chain, key));
        let results = [
            self.reload_verifier(config),
            name.transpose().map(|name| self.server_name = name),
            certificate.transpose().map(|certificate| self.certificate = certificate),
            self.reload_token(config),
        ];
        results.into_iter().filter_map(Result::err).collect()
    }

    fn reload_verifier(&mut self, config: &RestConfig) -> Result<()> {
        // If the new CA bundle is unusable, falling back to no verification would be unsafe.
        if matches!(*self.verifier, Verifier::Insecure) {
            self.verifier = Arc::default();
        }
        self.verifier = Arc::new(match (&config.authority, &*self.verifier) {
            (Some(source), verifier) => verifier.reload(source)?,
            (None, _) if config.is_insecure => Verifier::Insecure,
            (None, Verifier::SystemRoots(_)) => return Ok(()),
            (None, _) => Verifier::system_roots()?,
        });
        Ok(())
    }

    fn reload_token(&mut self, config: &RestConfig) -> Result<()> {
        let fallback = config.fallback_token.as_ref().filter(|_| self.token.is_none());
        self.token = match config.token.as_ref().map(Token::read) {
            Some(Ok(token)) => Some(token),
            Some(Err(error)) => Some(fallback.and_then(|source| Token::read(source).ok()).ok_or(error)?),
            None => config.basic_auth.as_deref().and_then(Token::basic),
        };
        Ok(())
    }
}

/// Gives each request the newest usable [`Credentials`].
pub struct CredentialStore {
    kubeconfig: Option<PathBuf>,
    /// Never locked during I/O.
    state: Arc<Mutex<State>>,
    /// Locked while the files are read, so that a disk that hangs takes up only one thread.
    reading: Arc<tokio::sync::Mutex<()>>,
    tokens: Mutex<TokenHistory>,
    /// Locked while the plugin runs, so that concurrent requests share one run.
    plugin_cache: tokio::sync::Mutex<Option<PluginCredentials>>,
}

/// What the files held when they were last read.
#[derive(Clone, Default)]
struct State {
    config: RestConfig,
    /// The kubeconfig's content, if `config` is all that it says. Parsing it is most of the work of a reload.
    applied: Option<Arc<[u8]>>,
    /// The last usable value of each part.
    current: Credentials,
    /// The errors of the last reload, which are not logged again.
    warnings: BTreeSet<String>,
}

impl CredentialStore {
    /// Reads everything once. An unusable file is an error here, and only a warning afterwards.
    pub fn open(config: RestConfig, kubeconfig: Option<PathBuf>) -> Result<Self> {
        let mut state = State { config, ..State::default() };
        if let Some(error) = state.current.reload(&state.config).into_iter().next() {
            return Err(error);
        }
        let (reading, tokens, plugin_cache) = Default::default();
        Ok(Self { kubeconfig, state: Arc::new(Mutex::new(state)), reading, tokens, plugin_cache })
    }

    /// Reads the files on another thread, since the caller's also answers probes.
    async fn reload(&self) {
        let reading = Arc::clone(&self.reading).lock_owned().await;
        let (state, kubeconfig) = (Arc::clone(&self.state), self.kubeconfig.clone());
        let read = move || {
            let mut new = state.lock().clone();
            new.reload(kubeconfig.as_deref());
            *state.lock() = new;
            drop(reading);
        };
        drop(tokio::task::spawn_blocking(read).await);
    }

    /// The credentials for one request. Runs the exec plugin if its last output has expired or was rejected.
    pub async fn get(&self) -> Result<Credentials, Failure> {
        let is_late = tokio::time::timeout(READ_TIMEOUT, self.reload()).await.is_err();
        if is_late && self.state.lock().warnings.insert(SLOW_FILES.to_owned()) {
            tracing::warn!("Keeping the last good credentials: {SLOW_FILES}");
        }
        self.last_read().await
    }

    /// Like [`Self::get`], with what the files held when they were last read.
    pub async fn last_read(&self) -> Result<Credentials, Failure> {
        let (mut credentials, plugin) = {
            let state = self.state.lock();
            (state.current.clone(), state.config.plugin.clone())
        };
        credentials.token = credentials.token.map(|token| self.tokens.lock().choose(token));
        if let Some(plugin) =
            plugin.filter(|_| credentials.token.is_none() && credentials.certificate.is_none())
        {
            let mut cache = self.plugin_cache.lock().await;
            let output = match cache.take().filter(|output| !output.has_expired()) {
                Some(output) => output,
                None => plugin.run().await.map_err(|error| Failure::Credentials(format!("{error:#}")))?,
            };
            (credentials.token, credentials.certificate) = (output.token.clone(), output.certificate.clone());
            *cache = Some(output);
        }
        Ok(credentials)
    }

    /// Records whether the server accepted `sent` or answered 401.
    pub async fn record(&self, sent: &Credentials, was_accepted: bool) {
        if let Some(token) = &sent.token {
            self.tokens.lock().record(token, was_accepted);
        }
        if !was_accepted {
            self.plugin_cache.lock().await.take_if(|output| output.token == sent.token);
        }
    }

    pub fn has_credentials(&self) -> bool {
        self.state.lock().config.has_credentials()
    }

    /// The fingerprints of the cluster's CA certificates. Empty with the system's roots or without verification.
    pub fn fingerprints(&self) -> Vec<String> {
        self.state.lock().current.verifier.fingerprints()
    }

    /// The likely cause of a 401, and its fix.
    pub fn explain_unauthorized(&self) -> String {
        let State { config, current, .. } = &*self.state.lock();
        match (&config.token, current.token.as_ref().and_then(Token::expired_at), &config.certificate) {
            (Some(source @ Source::File(_)), Some(expiry), _) => format!(
                "the token on disk expired at {expiry} ({source}); check what renews it, which for a pod is the kubelet"
            ),
            (Some(source), Some(expiry), _) => {
                format!("the token in {source} expired at {expiry}; issue a new one")
            }
            (Some(source), None, _) => {
                format!("the token in {source} is not accepted; it may be revoked, or another cluster's")
            }
            (None, _, Some((chain, _))) => {
                format!("the certificate in {chain} is not accepted; it may be expired, or another cluster's")
            }
            _ if config.plugin.is_some() => "the exec plugin's credentials are not accepted".to_owned(),
            _ if config.basic_auth.is_some() => "the user name and password are not accepted".to_owned(),
            _ => "the server requires credentials; name a kubeconfig that has some".to_owned(),
        }
    }
}

impl State {
    fn reload(&mut self, kubeconfig: Option<&Path>) {
        let error = kubeconfig.and_then(|path| {
            self.reload_config(path)
                .with_context(|| format!("cannot reload the kubeconfig {}", path.display()))
                .err()
        });
        let errors = error.into_iter().chain(self.current.reload(&self.config));
        let warnings: BTreeSet<_> = errors.map(|error| format!("{error:#}")).collect();
        for warning in warnings.difference(&self.warnings) {
            tracing::warn!("Keeping the last good credentials: {warning}");
        }
        self.warnings = warnings;
    }

    /// Applies those changes to the kubeconfig that need no restart. Any other change is an error.
    fn reload_config(&mut self, path: &Path) -> Result<()> {
        let content = std::fs::read(path).ok().map(Arc::from);
        if content.is_some() && self.applied == content {
            return Ok(());
        }
        self.applied = None;
        let (old, chosen) = (&mut self.config, kubeconfig::read(path)?);
        let mut new = RestConfig::from_kubeconfig(chosen.cluster.unwrap_or_default(), chosen.user)?;
        if old.has_insecure_flag {
            new.set_insecure_flag();
        }
        if !new.is_compatible(old) {
            // Turning verification on takes effect even when the rest of the change cannot.
            if old.is_insecure && !new.is_insecure && new.server.is_some() {
                (old.is_insecure, old.authority, old.server_name) = (false, new.authority, new.server_name);
            }
            bail!("it names another server or kind of identity, which takes a restart");
        }
        let new_proxy = std::mem::replace(&mut new.proxy_url, old.proxy_url.take());
        *old = new;
        ensure!(new_proxy == old.proxy_url, "it has another proxy-url, which takes a restart");
        self.applied = content;
        Ok(())
    }
}
