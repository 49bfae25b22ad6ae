//! Says what is wrong with a pod, from its status and its log.

use std::fmt::{self, Display};
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};
use model::status::{containers, last_termination, waiting};
use model::{Api, ObjectRef};

const LOG_LINES: usize = 5;
/// The kubelet's reasons for a waiting container that more waiting will not fix. A failed pull is not among them,
/// since a registry may be down or limit its rate for a while.
const PERMANENT_REASONS: [&str; 5] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "InvalidImageName",
    "RunContainerError",
];

/// What went wrong with a pod, and the end of its log.
#[derive(Clone, Debug)]
pub struct Failure {
    /// One line. It is a predicate, such as "exited with 1", until [`Self::of`] gives it a subject.
    pub summary: String,
    log: Vec<String>,
}

impl Failure {
    /// Keeps the last few lines of `log`.
    pub fn new(summary: impl Display, log: &str) -> Self {
        let mut log: Vec<_> =
            log.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();
        Self { summary: summary.to_string(), log: log.split_off(log.len().saturating_sub(LOG_LINES)) }
    }

    /// Makes `pod` the subject of the summary.
    pub fn of(self, node: &str, pod: impl Display) -> Self {
        Self { summary: format!("{node}: {pod} {}", self.summary), ..self }
    }

    /// The last line of the log.
    pub fn last_line(&self) -> Option<&str> {
        self.log.last().map(String::as_str)
    }

    /// Whether the image's nodegate is older than the subcommand that it was given. Only clap's message shows that.
    pub fn is_unknown_command(&self) -> bool {
        self.log.iter().any(|line| line.contains("unrecognized subcommand"))
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let saying = if self.log.is_empty() { "" } else { ", saying:\n" };
        write!(f, "{}{saying}{}", self.summary, self.log.join("\n"))
    }
}

/// The kubelet's message, while it cannot pull one of the pod's images.
pub fn pull_error(status: &PodStatus) -> Option<&str> {
    let mut waits = containers(status).filter_map(waiting);
    waits
        .find(|it| ["ErrImagePull", "ImagePullBackOff"].contains(&text(&it.reason)))
        .map(|it| text(&it.message))
}

/// Why the kubelet turned the pod away, if its node is full or short of memory or disk.
pub fn lack_of_room(status: &PodStatus) -> Option<&str> {
    let reason = text(&status.reason);
    (reason.starts_with("OutOf") || reason == "Evicted").then_some(reason)
}

/// How often the pod's containers have been restarted.
pub fn restarts(status: &PodStatus) -> i32 {
    containers(status).map(|it| it.restart_count).sum()
}

/// Why the pod is not worth waiting for, if so. With `allowed_restarts`, an exit counts only after that many restarts.
pub fn permanent(status: &PodStatus, allowed_restarts: Option<i32>) -> Option<Failure> {
    let of_container = |container: &ContainerStatus| {
        if let Some(it) = waiting(container).filter(|it| PERMANENT_REASONS.contains(&text(&it.reason))) {
            return Some(Failure::new(
                format_args!("cannot start ({}): {}", text(&it.reason), text(&it.message)),
                "",
            ));
        }
        let end = last_termination(container)?;
        // An init container that has succeeded counts as ready.
        let is_down = container.state.as_ref().is_none_or(|it| it.running.is_none()) && !container.ready;
        (is_down && allowed_restarts.is_none_or(|count| restarts(status) > count))
            .then(|| Failure::new(format_args!("exited with {}", end.exit_code), text(&end.message)))
    };
    containers(status).find_map(of_container).or_else(|| {
        (text(&status.phase) == "Failed" && allowed_restarts.is_none()).then(|| {
            Failure::new(format_args!("has failed ({}): {}", text(&status.reason), text(&status.message)), "")
        })
    })
}

/// The failure of a pod that did not `act` within `timeout`.
pub fn timed_out(api: &Api, pod: &ObjectRef, status: &PodStatus, act: &str, timeout: Duration) -> Failure {
    let log = match containers(status).find_map(|container| Some((container, waiting(container)?))) {
        // A container in back-off has no log, and its waiting reason does not say why it last ended.
        Some((container, it)) => {
            let last_words = last_termination(container).map_or("", |end| text(&end.message));
            format!("{last_words}\n{} {}", text(&it.reason), text(&it.message))
        }
        None => log_tail(api, pod),
    };
    Failure::new(format_args!("did not {act} within {timeout:?} (--timeout)"), &log)
}

/// The failure of a pod that was ready, and no longer is or has restarted.
pub fn not_stable(api: &Api, pod: &ObjectRef, status: &PodStatus) -> Failure {
    let message = containers(status).find_map(|container| last_termination(container)?.message.clone());
    Failure::new("did not stay ready", &message.unwrap_or_else(|| log_tail(api, pod)))
}

fn log_tail(api: &Api, pod: &ObjectRef) -> String {
    api.log(pod, LOG_LINES as i64).unwrap_or_default()
}

fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}
