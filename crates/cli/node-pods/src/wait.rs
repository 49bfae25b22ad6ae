//! Waits for a short-lived pod to run or to end.

use std::sync::Once;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use model::{Api, ObjectRef, status};
use terminal::{Page, Style};

use crate::failure::{self, Failure};

/// Why a short-lived pod did not do its work.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PodError {
    /// The node is full, or short of memory or disk. The text says which.
    #[error("the node has no room for another pod ({0})")]
    NoRoom(String),
    /// The pod could not start, crashed or took too long.
    #[error("its pod {0}")]
    Failed(Failure),
    /// A request failed.
    #[error(transparent)]
    Api(#[from] model::Error),
}

/// Polls one pod.
pub struct Waiter<'a> {
    api: &'a Api,
    pod: &'a ObjectRef,
    timeout: Duration,
    start: Instant,
}

impl<'a> Waiter<'a> {
    /// `timeout` counts from now.
    pub fn new(api: &'a Api, pod: &'a ObjectRef, timeout: Duration) -> Self {
        Self { api, pod, timeout, start: Instant::now() }
    }

    /// Polls once, after a pause. Returns the termination message of `container`, once that has succeeded.
    pub fn poll_success(&self, container: &str) -> Result<Option<String>, PodError> {
        self.poll("finish", |status| success(status, container))
    }

    /// Polls once, after a pause. Returns what `outcome` makes of the pod's status. `act` is for the timeout's message.
    pub(crate) fn poll<T>(
        &self,
        act: &str,
        outcome: impl Fn(&PodStatus) -> Option<T>,
    ) -> Result<Option<T>, PodError> {
        poll_delay(self.start);
        let pod = self
            .api
            .get::<Pod>(self.pod)?
            .ok_or_else(|| PodError::Failed(Failure::new("was deleted", "")))?;
        let status = pod.status.unwrap_or_default();
        if let Some(done) = outcome(&status) {
            return Ok(Some(done));
        } else if let Some(reason) = failure::lack_of_room(&status) {
            return Err(PodError::NoRoom(reason.to_owned()));
        } else if let Some(failure) = failure::permanent(&status, None) {
            return Err(PodError::Failed(failure));
        } else if self.start.elapsed() > self.timeout {
            return Err(PodError::Failed(failure::timed_out(self.api, self.pod, &status, act, self.timeout)));
        }
        failure::pull_error(&status).inspect(|message| tell_of_pull_error(message, self.timeout));
        Ok(None)
    }
}

/// A misspelt image would otherwise mean minutes of silence. Many nodes may fail alike, so this is said once.
fn tell_of_pull_error(message: &str, timeout: Duration) {
    static TOLD: Once = Once::new();
    let text =
        format!("a node cannot pull the image, and tries again for up to {timeout:?} (--timeout): {message}");
    TOLD.call_once(|| Page::of(|page| page.labelled(2, Style::Warning, "waiting:", text)).eprint());
}

/// Sleeps between two polls of something that began at `start`. The interval grows with the wait, so that a quick
/// change is seen quickly and a slow one costs the API server little.
pub fn poll_delay(start: Instant) {
    std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(40), Duration::from_secs(1)));
}

/// The termination message of this container, once it has succeeded. A webhook may have added other containers.
fn success(status: &PodStatus, container: &str) -> Option<String> {
    let end = status::last_termination(
        status.container_statuses.as_ref()?.iter().find(|it| it.name == container)?,
    )?;
    (end.exit_code == 0).then(|| end.message.clone().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_helpers_own_container_counts_as_its_success() {
        let ended = |name| json!({"name": name, "state": {"terminated": {"exitCode": 0, "message": name}}});
        let status = |own| {
            let status = json!({"initContainerStatuses": [ended("init")], "containerStatuses": [ended("sidecar"), own]});
            serde_json::from_value(status).unwrap()
        };
        assert_eq!(success(&status(json!({"name": "check"})), "check"), None);
        assert_eq!(success(&status(ended("check")), "check").as_deref(), Some("check"));
    }
}
