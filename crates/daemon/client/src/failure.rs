//! Why a request to an API server failed.

use std::time::Duration;

use crate::wire::protobuf;

/// No server is believed that asks for a longer pause than this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_MESSAGE_LEN: usize = 500;

/// Why a request failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The server could not be reached, or the connection broke.
    #[error("{0}")]
    Transport(String),
    /// Something answered, but no TLS session with an API server came of it.
    #[error("{0}")]
    Handshake(String),
    /// There were no credentials to send.
    #[error("{0}")]
    Credentials(String),
    /// The server's answer could not be read.
    #[error("the answer is not what an API server sends: {0}")]
    Malformed(String),
    /// The server said no.
    #[error("the server answered {code}: {message}")]
    Refused {
        /// The HTTP status.
        code: u16,
        /// The server's explanation.
        message: String,
        /// How long it asked us to wait.
        retry_after: Option<Duration>,
        /// Whether it was asked for a revision that it has not reached.
        is_behind: bool,
    },
}

impl Failure {
    pub(crate) fn transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let mut texts: Vec<_> = causes.map(ToString::to_string).collect();
        texts.dedup();
        Self::Transport(texts.join(": "))
    }

    /// Reads an error's body, which is a Status from an API server and anything from a balancer.
    pub(crate) fn from_answer(code: u16, retry_after: Option<&http::HeaderValue>, body: &[u8]) -> Self {
        let mut status =
            protobuf::decode::<api::Status>(body).ok().or_else(|| serde_json::from_slice(body).ok());
        let status = status.get_or_insert_with(|| {
            let text = String::from_utf8_lossy(body);
            // A failed readiness check lists all its parts, and marks those that failed.
            let failed: Vec<_> = text.lines().filter(|line| line.starts_with("[-]")).collect();
            let message = if failed.is_empty() { text.trim().to_owned() } else { failed.join(", ") };
            api::Status { message, ..api::Status::default() }
        });
        status.code = code.into();
        if let Some(seconds) = retry_after.and_then(|value| value.to_str().ok()?.trim().parse().ok()) {
            status.details.retry_after_seconds = seconds;
        }
        Self::from(&*status)
    }

    /// The HTTP status, if the server answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused { code, .. } = self { Some(*code) } else { None }
    }

    /// How long the server asked us to wait; zero if it did not.
    pub fn retry_after(&self) -> Duration {
        if let Self::Refused { retry_after: Some(pause), .. } = self { *pause } else { Duration::ZERO }
    }
}

impl From<&api::Status> for Failure {
    fn from(status: &api::Status) -> Self {
        let seconds = u64::try_from(status.details.retry_after_seconds).ok().filter(|seconds| *seconds > 0);
        Self::Refused {
            code: u16::try_from(status.code).unwrap_or(500),
            message: status.message.chars().take(MAX_MESSAGE_LEN).collect(),
            retry_after: seconds.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER)),
            is_behind: status.details.causes.iter().any(|cause| cause.reason == "ResourceVersionTooLarge"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_read_from_json_or_plain_text() {
        let json = Failure::from_answer(403, None, br#"{"kind":"Status","message":"no","code":403}"#);
        assert_eq!(json.to_string(), "the server answered 403: no");
        let check = Failure::from_answer(500, None, b"[+]ping ok\n[-]etcd failed\n[+]log ok\n");
        assert_eq!(check.to_string(), "the server answered 500: [-]etcd failed");
    }

    #[test]
    fn a_pause_is_honoured_up_to_a_limit() {
        let pause =
            |text| Failure::from_answer(429, Some(&http::HeaderValue::from_static(text)), b"").retry_after();
        assert_eq!(pause("7"), Duration::from_secs(7));
        assert_eq!(pause("99999999"), MAX_RETRY_AFTER);
        assert_eq!([pause("-1"), pause("soon")], [Duration::ZERO; 2]);
    }
}
