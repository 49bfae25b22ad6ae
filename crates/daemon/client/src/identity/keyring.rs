//! The current credentials and roots. They are read again for each use, so rotation needs no timer.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;

use super::exec::Issued;
use super::from_kubeconfig;
use super::profile::{Profile, Source};
use super::tls::{self, Trust};
use super::token::{Token, Verdicts};
use crate::Failure;

/// What to present to a server, and how to verify it.
#[derive(Clone)]
pub struct Keys {
    pub trust: Arc<Trust>,
    /// The name to verify, if it is not the server's own.
    pub server_name: Option<ServerName<'static>>,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub token: Option<Token>,
    pub impersonation: http::HeaderMap,
}

impl Keys {
    /// With nothing to present.
    pub fn anonymous(trust: Arc<Trust>) -> Self {
        Self {
            trust,
            server_name: None,
            certificate: None,
            token: None,
            impersonation: http::HeaderMap::new(),
        }
    }
}

pub struct Keyring {
    kubeconfig: Option<PathBuf>,
    state: Mutex<State>,
    /// Held while the plugin runs, so that it runs once for all who wait.
    issued: tokio::sync::Mutex<Option<Issued>>,
}

struct State {
    profile: Profile,
    /// The last good value of each part.
    keys: Keys,
    verdicts: Verdicts,
    complaints: BTreeSet<String>,
}

impl Keyring {
    /// Reads everything once. Only now is a file that cannot be used an error.
    pub fn open(profile: Profile, kubeconfig: Option<PathBuf>) -> Result<Self, String> {
        let mut keys = Keys::anonymous(Trust::nobody().into());
        if let Some(problem) = keys.refresh(&profile).into_iter().next() {
            return Err(problem);
        }
        let state = State { profile, keys, verdicts: Verdicts::default(), complaints: BTreeSet::new() };
        Ok(Self { kubeconfig, state: Mutex::new(state), issued: tokio::sync::Mutex::default() })
    }

    pub async fn keys(&self) -> Result<Keys, Failure> {
        let (profile, mut keys) = self.reread();
        if let Some(plugin) =
            profile.plugin.as_ref().filter(|_| keys.token.is_none() && keys.certificate.is_none())
        {
            let mut cached = self.issued.lock().await;
            let issued = match cached.as_ref().filter(|issued| !issued.has_expired()) {
                Some(issued) => issued.clone(),
                None => cached.insert(plugin.run(&profile).await.map_err(Failure::Credentials)?).clone(),
            };
            (keys.token, keys.certificate) = (issued.token, issued.certificate);
        }
        Ok(keys)
    }

    fn reread(&self) -> (Profile, Keys) {
        let state = &mut *self.state.lock();
        let mut problems = BTreeSet::new();
        if let Some(path) = &self.kubeconfig {
            problems.extend(from_kubeconfig::read(path).and_then(|new| state.adopt(new.0)).err());
        }
        problems.extend(state.keys.refresh(&state.profile));
        for problem in problems.difference(&state.complaints) {
            tracing::warn!("Keeping the last good credentials: {problem}");
        }
        state.complaints = problems;
        let token = state.keys.token.clone().map(|read| state.verdicts.choose(read));
        (state.profile.clone(), Keys { token, ..state.keys.clone() })
    }

    /// Notes whether the server recognised `sent`.
    pub async fn note(&self, sent: &Keys, was_accepted: bool) {
        if let Some(token) = &sent.token {
            self.state.lock().verdicts.note(token, was_accepted);
        }
        if !was_accepted {
            self.issued.lock().await.take_if(|issued| issued.token == sent.token);
        }
    }

    pub fn has_credentials(&self) -> bool {
        self.state.lock().profile.has_credentials()
    }

    /// The fingerprints of the cluster's own authorities.
    pub fn fingerprints(&self) -> Vec<String> {
        self.state.lock().keys.trust.fingerprints()
    }

    /// Why a server may have answered 401, and what to do.
    pub fn explain_refusal(&self) -> String {
        let state = self.state.lock();
        let expiry: Option<Timestamp> = state.keys.token.as_ref().and_then(Token::expired_at);
        match (&state.profile.token, expiry, &state.profile.certificate) {
            (Some(source @ Source::File(_)), Some(expiry), _) => format!(
                "the token on disk expired at {expiry} ({source}); whatever renews it, for a pod the kubelet, has not \
                 done so"
            ),
            (Some(source), Some(expiry), _) => {
                format!("the token in {source} expired at {expiry}; issue a new one")
            }
            (Some(source), None, _) => {
                format!("the token in {source} is not accepted; it may be revoked, or another cluster's")
            }
            (None, _, Some((chain, _))) => {
                format!(
                    "the certificate in {chain} is not accepted; it may have expired, or be another cluster's"
                )
            }
            _ if state.profile.plugin.is_some() => "what the exec plugin gives is not accepted".to_owned(),
            _ => "the server wants credentials; name a kubeconfig that has some".to_owned(),
        }
    }
}

impl State {
    /// Takes over as much of a newly read kubeconfig as can be, and says if that is not all.
    fn adopt(&mut self, new: Profile) -> Result<(), String> {
        let old = &mut self.profile;
        let mut new = new.waiving_verification(old.is_verification_waived);
        if !new.resembles(old) {
            // Whatever else has changed, a server is not believed blindly once the file says otherwise.
            if old.skips_verification && !new.skips_verification && new.server.is_some() {
                (old.skips_verification, old.authority, old.server_name) =
                    (false, new.authority, new.server_name);
            }
            return Err(
                "the kubeconfig names another server or kind of identity, which takes a restart".into()
            );
        }
        let named_proxy = std::mem::replace(&mut new.proxy_url, old.proxy_url.take());
        *old = new;
        match named_proxy == old.proxy_url {
            true => Ok(()),
            false => Err("the kubeconfig has another proxy-url, which takes a restart".into()),
        }
    }
}

impl Keys {
    /// Reads each part, keeping the old value of those that cannot be used, and returns why.
    fn refresh(&mut self, profile: &Profile) -> Vec<String> {
        let mut problems = Vec::new();
        problems.extend(self.refresh_trust(profile).err());
        match profile.server_name.as_ref().map(|name| name.clone().try_into().map_err(|_| name)).transpose() {
            Ok(name) => self.server_name = name,
            Err(name) => problems.push(format!("tls-server-name {name:?} is no host name; correct it")),
        }
        match profile.certificate.as_ref().map(|(chain, key)| tls::read_certificate(chain, key)).transpose() {
            Ok(certificate) => self.certificate = certificate,
            Err(problem) => problems.push(problem),
        }
        match profile.token.as_ref().map(Token::read).transpose() {
            Ok(token) => self.token = token.or_else(|| Token::basic(profile.basic.as_ref()?)),
            Err(problem) => {
                match profile.spare_token.as_ref().filter(|_| self.token.is_none()).map(Token::read) {
                    Some(Ok(spare)) => self.token = Some(spare),
                    _ => problems.push(problem),
                }
            }
        }
        self.impersonation.clone_from(&profile.impersonation);
        problems
    }

    fn refresh_trust(&mut self, profile: &Profile) -> Result<(), String> {
        // Believing anyone is never kept as the last good value.
        if matches!(*self.trust, Trust::Anyone) {
            self.trust = Trust::nobody().into();
        }
        self.trust = Arc::new(match (&profile.authority, &*self.trust) {
            (Some(source), trust) => trust.reread(source)?,
            (None, _) if profile.skips_verification => Trust::Anyone,
            (None, Trust::Machine(_)) => return Ok(()),
            (None, _) => Trust::machine()?,
        });
        Ok(())
    }

    /// Whether a server that was verified with `other` would pass with these.
    pub fn trusts_all_of(&self, other: &Self) -> bool {
        self.server_name == other.server_name && self.trust.includes(&other.trust)
    }

    /// Whether a connection made with `other` is as good as one made with these.
    pub fn has_same_certificate(&self, other: &Self) -> bool {
        self.certificate.as_ref().map(|it| &it.cert) == other.certificate.as_ref().map(|it| &it.cert)
    }
}
