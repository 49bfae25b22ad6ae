//! The request, the result and the errors of AssumeRole.

use std::collections::HashSet;
use std::time::Duration;

use iam_config::RoleRequest;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::pod::PodRef;

/// Credentials this close to expiry are not served, because they would expire before the pod could use them.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// The most by which the advertised expiry precedes the real one.
const MAX_MARGIN: SignedDuration = SignedDuration::from_mins(15);
/// SDKs refresh constantly when less than this is left, so the margin shrinks to leave at least this much.
const MIN_ADVERTISED: SignedDuration = SignedDuration::from_mins(20);

/// The key of the cache: requests share credentials only if they are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// What STS is asked.
    pub role: RoleRequest,
    /// The pod, if a server is asked. That decides the session by its own flags, so the agent cannot know which pods
    /// may share one.
    pub pod: Option<PodRef>,
}

/// Whether anyone is waiting for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Urgency {
    /// It fetches ahead, or refreshes.
    Background,
    /// A pod has asked, and nothing is cached.
    Awaited,
}

/// Temporary credentials. The type does not implement `Debug`, so that they cannot reach a log.
pub struct Credentials {
    /// The access key's ID, the secret and the session token, each as a JSON string.
    keys: [String; 3],
    pub expiration: Timestamp,
    fetched_at: Timestamp,
    /// The expiry, less [`EXPIRY_MARGIN`], on the monotonic clock.
    usable_until: Instant,
    /// The UIDs of the pods that have received these credentials.
    recipients: Mutex<HashSet<String>>,
}

impl Credentials {
    pub fn new(keys: [&str; 3], expiration: Timestamp) -> Self {
        let fetched_at = Timestamp::now();
        let lifetime = Duration::try_from(expiration.duration_since(fetched_at)).unwrap_or_default();
        Self {
            keys: keys.map(|key| serde_json::Value::from(key).to_string()),
            expiration,
            fetched_at,
            usable_until: Instant::now() + lifetime.saturating_sub(EXPIRY_MARGIN),
            recipients: Mutex::default(),
        }
    }

    /// The response body for a pod, byte for byte in kube2iam's format.
    pub fn document(&self, now: Timestamp) -> String {
        let ([id, secret, token], updated, end) =
            (&self.keys, self.fetched_at, self.advertised_expiration(now));
        format!(
            "{{\"AccessKeyId\":{id},\"Code\":\"Success\",\"Expiration\":\"{end:.0}\",\"LastUpdated\":\"{updated:.0}\",\
             \"SecretAccessKey\":{secret},\"Token\":{token},\"Type\":\"AWS-HMAC\"}}\n"
        )
    }

    /// The response body of the container-credentials protocol. `arn` is the role's.
    pub fn container_document(&self, arn: &str, now: Timestamp) -> String {
        let ([id, secret, token], end) = (&self.keys, self.advertised_expiration(now));
        let account = serde_json::Value::from(arn.split(':').nth(4));
        format!(
            "{{\"AccessKeyId\":{id},\"SecretAccessKey\":{secret},\"Token\":{token},\"AccountId\":{account},\
             \"Expiration\":\"{end:.0}\"}}\n"
        )
    }

    /// What a server sends to an agent. It has the real expiry.
    pub fn to_wire(&self) -> String {
        let ([id, secret, token], end) = (&self.keys, self.expiration.as_second());
        format!(
            "{{\"accessKeyId\":{id},\"secretAccessKey\":{secret},\"sessionToken\":{token},\"expiration\":{end}}}"
        )
    }

    /// The reverse of [`to_wire`](Self::to_wire). There is no error, since a parser's could quote a key.
    pub fn from_wire(body: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Wire {
            access_key_id: String,
            secret_access_key: String,
            session_token: String,
            expiration: i64,
        }
        let wire: Wire = serde_json::from_slice(body).ok()?;
        let keys = [&*wire.access_key_id, &wire.secret_access_key, &wire.session_token];
        Some(Self::new(keys, Timestamp::from_second(wire.expiration).ok()?))
    }

    /// The expiry that pods are told. It is earlier than the real one, because some SDKs refresh only at expiry, and
    /// others keep using credentials after it.
    fn advertised_expiration(&self, now: Timestamp) -> Timestamp {
        let left_at_refresh = self.expiration.duration_since(self.fetched_at) * 7 / 10;
        let margin = (left_at_refresh - MIN_ADVERTISED).clamp(SignedDuration::ZERO, MAX_MARGIN);
        // While STS is down the margin shrinks, so that the advertised time never lies in the past.
        let margin = margin.min(self.expiration.duration_since(now) / 2).max(SignedDuration::ZERO);
        self.expiration.checked_sub(margin).unwrap_or(self.expiration)
    }

    pub fn time_left(&self) -> Duration {
        self.usable_until.saturating_duration_since(Instant::now())
    }

    /// Checks the wall clock too, because the monotonic clock stops while an instance hibernates.
    pub fn is_usable(&self) -> bool {
        !self.time_left().is_zero() && Timestamp::now() < self.expiration
    }

    /// Records that a pod received these credentials, and returns whether it was the first time.
    pub fn add_recipient(&self, uid: &str) -> bool {
        let mut recipients = self.recipients.lock();
        !recipients.contains(uid) && recipients.insert(uid.to_owned())
    }
}

pub type StsResult<T> = Result<T, StsError>;

/// Why there are no credentials. A server sends it to the agent as it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StsError {
    /// AWS's code, or `UnknownError`.
    pub code: String,
    /// The cause and the fix. Pods see this text, so it must hold no secret.
    pub explanation: String,
    pub kind: StsErrorKind,
}

/// What an error means for cached credentials and for retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StsErrorKind {
    /// The node may not assume the role, or no longer may. Cached credentials are dropped.
    Denied,
    /// STS rejects the request in this form or this region. Cached credentials are still served.
    Rejected,
    /// STS failed, is throttling, or does not accept the node's own credentials. The call is retried.
    Unavailable,
    /// The server has too many calls waiting. The call is retried, and at once if a pod asks.
    Busy,
}

impl StsErrorKind {
    /// Classifies AWS's error code. An unknown code counts as transient.
    pub fn of(code: &str) -> Self {
        match code.strip_suffix("Exception").unwrap_or(code) {
            "AccessDenied" => Self::Denied,
            "ValidationError"
            | "InvalidParameterValue"
            | "MalformedPolicyDocument"
            | "PackedPolicyTooLarge"
            | "RegionDisabled" => Self::Rejected,
            _ => Self::Unavailable,
        }
    }
}

impl StsError {
    pub fn unavailable(explanation: &str) -> Self {
        Self::new(StsErrorKind::Unavailable, "UnknownError", explanation)
    }

    pub fn new(kind: StsErrorKind, code: &str, explanation: &str) -> Self {
        Self { code: code.into(), explanation: explanation.into(), kind }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_outlive_what_is_advertised_as_far_as_their_life_allows() {
        // The minutes of life, the minutes that have passed, and the advertised minutes that remain.
        for (life, passed, expected) in
            [(60, 0, 45), (60, 18, 27), (60, 30, 15), (60, 58, 1), (30, 9, 20), (15, 4, 11)]
        {
            let start = Timestamp::now();
            let credentials = Credentials::new(["a", "b\"", "c"], start + SignedDuration::from_mins(life));
            let now = start + SignedDuration::from_mins(passed);
            let document: serde_json::Value = serde_json::from_str(&credentials.document(now)).unwrap();
            let end: Timestamp = document["Expiration"].as_str().unwrap().parse().unwrap();
            assert_eq!(
                (end.duration_since(now).as_secs_f64() / 60.0).round(),
                f64::from(expected),
                "{life} {passed}"
            );
        }
    }
}
