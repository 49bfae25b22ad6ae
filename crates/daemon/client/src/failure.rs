//! Why a request to an API server failed.

use std::error::Error;
use std::time::Duration;

/// A longer `Retry-After` is shortened to this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_MESSAGE_LEN: usize = 500;

/// Why a request failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The server could not be reached, or the connection broke.
    #[error("{0}")]
    Transport(String),
    /// The TLS handshake failed, for example because the server's certificate was refused.
    #[error("{0}")]
    Handshake(String),
    /// The exec plugin gave no credentials.
    #[error("{0}")]
    Credentials(String),
    /// The response could not be decoded.
    #[error("the answer is not what an API server sends: {0}")]
    Malformed(String),
    /// The server responded with an error status.
    #[error("the server answered {code}: {message}")]
    Refused {
        /// The HTTP status.
        code: u16,
        /// The server's explanation.
        message: String,
        /// The delay in the server's `Retry-After`.
        retry_after: Option<Duration>,
        /// The reasons in the Status's `details.causes`, such as `ResourceVersionTooLarge`.
        causes: Vec<String>,
    },
}

impl Failure {
    /// A transport failure whose message is that of `error` and its sources.
    pub(crate) fn transport(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let error: Box<dyn Error> = error.into();
        let causes = std::iter::successors(Some(&*error), |&error| error.source());
        let mut messages: Vec<_> = causes.map(ToString::to_string).collect();
        messages.dedup();
        Self::Transport(messages.join(": "))
    }

    pub(crate) fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }

    /// The HTTP status, if the server answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused { code, .. } = self { Some(*code) } else { None }
    }

    /// Whether the server's Status lists a cause with this reason.
    pub fn has_cause(&self, reason: &str) -> bool {
        matches!(self, Self::Refused { causes, .. } if causes.iter().any(|it| it == reason))
    }

    /// The delay in the server's `Retry-After`, or zero.
    pub fn retry_after(&self) -> Duration {
        if let Self::Refused { retry_after: Some(delay), .. } = self { *delay } else { Duration::ZERO }
    }
}

impl From<api::Status> for Failure {
    fn from(status: api::Status) -> Self {
        let seconds = u64::try_from(status.details.retry_after_seconds).ok().filter(|seconds| *seconds > 0);
        Self::Refused {
            code: u16::try_from(status.code).unwrap_or(500),
            message: status.message.chars().take(MAX_MESSAGE_LEN).collect(),
            retry_after: seconds.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER)),
            causes: status.details.causes.into_iter().map(|cause| cause.reason).collect(),
        }
    }
}

/// Gives `work` a timeout, which is reported as a transport failure.
pub(crate) async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let result = tokio::time::timeout(timeout, work).await;
    result.unwrap_or_else(|_| Err(Failure::Transport(format!("no answer within {timeout:?}"))))
}
