//! Says what is wrong with a pod, from its status and its log.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};
use model::status::{containers, last_termination, waiting};
use model::{Api, ObjectRef};

use crate::error::Failure;

/// The kubelet's reasons for a waiting container that more waiting will not fix.
const PERMANENT_REASONS: [&str; 6] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];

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
    api.log(pod, Failure::LOG_LINES as i64).unwrap_or_default()
}

fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}
