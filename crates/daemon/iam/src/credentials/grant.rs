//! What is asked of STS, and what comes back.

use std::collections::HashSet;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Keys this close to their end would fail in the pod's hands.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// By how much keys outlive their advertised expiry, if they live long enough.
const WIDEST_MARGIN: SignedDuration = SignedDuration::from_mins(15);
/// With less than this left, SDKs ask again and again. It comes before the margin.
const LEAST_ADVERTISED: SignedDuration = SignedDuration::from_mins(20);

/// Every input of AssumeRole that can differ between pods, and so the key of the cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Assumption {
    pub arn: String,
    pub external_id: Option<String>,
    pub session_name: String,
}

/// Temporary credentials. No `Debug`, so that they cannot slip into a log.
pub struct Grant {
    /// The access key's ID, the secret and the session token, each as a JSON string.
    keys: [String; 3],
    pub expiration: Timestamp,
    fetched_at: Timestamp,
    /// The same by a clock that cannot be set back.
    usable_until: Instant,
    /// The UIDs of the pods that have had it.
    recipients: Mutex<HashSet<String>>,
}

impl Grant {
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

    /// The answer to a pod.
    pub fn document(&self, now: Timestamp) -> String {
        let ([id, secret, token], updated, end) =
            (&self.keys, self.fetched_at, self.advertised_expiration(now));
        format!(
            "{{\"AccessKeyId\":{id},\"Code\":\"Success\",\"Expiration\":\"{end:.0}\",\"LastUpdated\":\"{updated:.0}\",\
             \"SecretAccessKey\":{secret},\"Token\":{token},\"Type\":\"AWS-HMAC\"}}\n"
        )
    }

    /// Earlier than the real one, since some SDKs refresh only at expiry, and others go on past it.
    fn advertised_expiration(&self, now: Timestamp) -> Timestamp {
        let left_at_refresh = self.expiration.duration_since(self.fetched_at) * 7 / 10;
        let margin = (left_at_refresh - LEAST_ADVERTISED).clamp(SignedDuration::ZERO, WIDEST_MARGIN);
        // While STS is down the margin shrinks, so that the time which is named never lies in the past.
        let margin = margin.min(self.expiration.duration_since(now) / 2).max(SignedDuration::ZERO);
        self.expiration.checked_sub(margin).unwrap_or(self.expiration)
    }

    pub fn time_left(&self) -> Duration {
        self.usable_until.saturating_duration_since(Instant::now())
    }

    /// By both clocks, since the steady one stands still while an instance hibernates.
    pub fn is_usable(&self) -> bool {
        !self.time_left().is_zero() && Timestamp::now() < self.expiration
    }

    /// Notes that a pod has it, and says whether that is news.
    pub fn note_recipient(&self, uid: &str) -> bool {
        let mut recipients = self.recipients.lock();
        !recipients.contains(uid) && recipients.insert(uid.to_owned())
    }
}

/// Why there are no credentials.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// AWS's code, or `UnknownError`.
    pub code: String,
    /// The cause and the mend, fit for the pod's owner to read.
    pub explanation: String,
    pub kind: RefusalKind,
}

/// What a refusal says about keys that are already at hand, and about trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// The node may not assume the role, or no longer may. Its keys are dropped.
    Denied,
    /// STS does not take the request in this form or this region, which says nothing against its keys.
    Rejected,
    /// STS failed, is throttling, or does not accept the node's own credentials.
    Unavailable,
}

impl RefusalKind {
    /// By AWS's error code. One that is not known counts as passing.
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

impl Refusal {
    pub fn unavailable(explanation: &str) -> Self {
        Self {
            code: "UnknownError".to_owned(),
            explanation: explanation.to_owned(),
            kind: RefusalKind::Unavailable,
        }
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
            let grant = Grant::new(["a", "b\"", "c"], start + SignedDuration::from_mins(life));
            let now = start + SignedDuration::from_mins(passed);
            let document: serde_json::Value = serde_json::from_str(&grant.document(now)).unwrap();
            let end: Timestamp = document["Expiration"].as_str().unwrap().parse().unwrap();
            assert_eq!(
                (end.duration_since(now).as_secs_f64() / 60.0).round(),
                f64::from(expected),
                "{life} {passed}"
            );
        }
    }
}
