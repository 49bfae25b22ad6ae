//! Verifies ServiceAccount tokens that are bound to a pod, with the API server's public keys.
//!
//! A TokenReview would fail with the API server, and cost it a request each time. The other half of its check, that
//! the pod still exists, is a look-up in the store.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use client::{Backoff, Client};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::health::{Condition, Readiness};
use crate::pod::PodRef;
use crate::saved;

const KEYS_PATH: &str = "/openid/v1/jwks";
/// A key that the API server has dropped is trusted for this long at most.
const REFRESH_INTERVAL: Duration = Duration::from_mins(10);
/// Anyone can send a token that names an unknown key, so such tokens cause a fetch only this often.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// For how long a token with an unknown key waits for that fetch.
const NEW_KEY_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a token is refused. No message quotes it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is missing, or is not that of a ServiceAccount")]
    Malformed,
    #[error("the token is not bound to a pod; use a projected volume")]
    Unbound,
    #[error("the token is not for the audience {0}")]
    WrongAudience(&'static str),
    #[error("the token has expired, or is not valid yet; check the clocks, and that the kubelet renews it")]
    Expired,
    #[error("the token is not signed by this cluster, or not with RSA, P-256 or P-384")]
    BadSignature,
    #[error("the keys that sign tokens have not been fetched yet")]
    NoKeys,
}

/// What a valid token says.
pub struct Identity {
    pub pod: PodRef,
    pub service_account: String,
}

#[derive(Deserialize)]
struct Claims {
    #[serde(rename = "kubernetes.io")]
    kubernetes: KubernetesClaims,
}

#[derive(Deserialize)]
struct KubernetesClaims {
    namespace: String,
    serviceaccount: Named,
    pod: Option<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
    uid: String,
}

/// Keys are parsed one by one, so that one of an unknown type does not spoil the others.
#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

/// Each key with its ID.
type Keys = Vec<(Option<String>, DecodingKey)>;

pub struct Verifier {
    audience: &'static str,
    keys: watch::Receiver<Keys>,
    unknown_key: Arc<Notify>,
}

impl Verifier {
    /// Starts to follow the keys. With a `file`, they are remembered there.
    pub fn start(
        client: Client,
        audience: &'static str,
        file: Option<PathBuf>,
        readiness: Arc<Readiness>,
    ) -> Self {
        let saved: Vec<Value> = file.as_deref().and_then(saved::load).unwrap_or_default();
        let ((sender, keys), unknown_key) = (watch::channel(parse(&saved)), Arc::new(Notify::new()));
        tokio::spawn(follow(client, (file, saved), sender, Arc::clone(&unknown_key), readiness));
        Self { audience, keys, unknown_key }
    }

    pub async fn verify(&self, token: &[u8]) -> Result<Identity, TokenError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Malformed)?;
        let find = |keys: &Keys| keys.iter().find(|(id, _)| *id == header.kid).map(|(_, key)| key.clone());
        let mut keys = self.keys.clone();
        if find(&keys.borrow()).is_none() {
            self.unknown_key.notify_one();
            drop(timeout(NEW_KEY_TIMEOUT, keys.wait_for(|keys| find(keys).is_some())).await);
        }
        let keys = keys.borrow();
        let key =
            find(&keys).ok_or(if keys.is_empty() { TokenError::NoKeys } else { TokenError::BadSignature })?;
        check(token, &key, self.audience)
    }
}

fn check(token: &[u8], key: &DecodingKey, audience: &'static str) -> Result<Identity, TokenError> {
    // The key decides the kind of algorithm, and never the token. The library's minute of leeway is the API server's too.
    let mut validation = Validation::new_for_family(key.family());
    validation.set_audience(&[audience]);
    validation.set_required_spec_claims(&["aud", "exp"]);
    validation.validate_nbf = true;
    let decoded =
        jsonwebtoken::decode::<Claims>(token, key, &validation).map_err(|error| match error.kind() {
            ErrorKind::InvalidAudience => TokenError::WrongAudience(audience),
            ErrorKind::ExpiredSignature | ErrorKind::ImmatureSignature => TokenError::Expired,
            ErrorKind::Json(_) | ErrorKind::MissingRequiredClaim(_) => TokenError::Malformed,
            _ => TokenError::BadSignature,
        })?;
    let KubernetesClaims { namespace, serviceaccount, pod } = decoded.claims.kubernetes;
    let Named { name, uid } = pod.ok_or(TokenError::Unbound)?;
    Ok(Identity { pod: PodRef { namespace, name, uid }, service_account: serviceaccount.name })
}

fn parse(keys: &[Value]) -> Keys {
    let parse_one = |json| {
        let jwk = Jwk::deserialize(json).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
        Some((jwk.common.key_id, key))
    };
    keys.iter().filter_map(parse_one).collect()
}

async fn follow(
    client: Client,
    (file, mut last): (Option<PathBuf>, Vec<Value>),
    keys: watch::Sender<Keys>,
    unknown_key: Arc<Notify>,
    readiness: Arc<Readiness>,
) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
    loop {
        let problem = match client.get::<KeySet>(KEYS_PATH).await {
            Ok(fetched) if fetched.keys == last => None,
            Ok(fetched) => {
                last = fetched.keys;
                keys.send_replace(parse(&last));
                if let Some(file) = &file {
                    saved::save(file.clone(), &last).await;
                }
                None
            }
            Err(failure) => Some(format!(
                "cannot read {KEYS_PATH}: {failure}; it takes the ClusterRole system:service-account-issuer-discovery, \
                 and an API server whose --service-account-issuer is an https URL"
            )),
        };
        let pause = if problem.is_some() { backoff.next() } else { REFRESH_INTERVAL };
        let problem = match problem {
            _ if !keys.borrow().is_empty() => None,
            None => {
                Some(format!("{KEYS_PATH} has no RSA, P-256 or P-384 key; sign tokens with one of those"))
            }
            problem => problem,
        };
        readiness.report(Condition::SigningKeys, problem);
        sleep(MIN_REFRESH_INTERVAL).await;
        drop(timeout(pause, unknown_key.notified()).await);
    }
}
