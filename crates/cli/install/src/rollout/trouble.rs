//! Says what is wrong with a pod, while it is still there to ask.

use std::time::Duration;

use ops::Api;
use ops::json::{items, text};
use serde_json::Value;

use crate::objects;

/// The kubelet's reasons for waiting that time does not mend.
const HOPELESS: [&str; 6] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];
/// Comes before the lines that are quoted from a log.
pub const SAYING: &str = ", saying:\n";
const QUOTED_LINES: usize = 5;

/// How often the pod's containers have been started again.
pub fn restarts(status: &Value) -> u64 {
    containers(status).filter_map(|it| it["restartCount"].as_u64()).sum()
}

/// Why waiting is of no use, if it is not. A daemon may crash until it has had more than `pardoned` restarts.
pub fn of(status: &Value, pardoned: Option<u64>) -> Option<String> {
    let in_container = |container: &Value| {
        let waiting = &container["state"]["waiting"];
        if HOPELESS.contains(&text(&waiting["reason"])) {
            return Some(format!(
                "cannot start ({}): {}",
                text(&waiting["reason"]),
                text(&waiting["message"])
            ));
        }
        let ending =
            ["state", "lastState"].iter().map(|it| &container[it]["terminated"]).find(|it| it.is_object())?;
        // An init container that has done its work counts as ready.
        let is_down = container["state"]["running"].is_null() && container["ready"] != true;
        (is_down && pardoned.is_none_or(|count| restarts(status) > count))
            .then(|| format!("exited with {}{}", ending["exitCode"], last_words(text(&ending["message"]))))
    };
    containers(status).find_map(in_container).or_else(|| {
        let reason = || format!("has failed ({}): {}", text(&status["reason"]), text(&status["message"]));
        (status["phase"] == "Failed" && pardoned.is_none()).then(reason)
    })
}

/// What a pod that has not managed to `act` within `limit` says for itself.
pub fn of_slowness(api: &Api, pod: &Value, status: &Value, act: &str, limit: Duration) -> String {
    let said = match containers(status).find(|it| it["state"]["waiting"].is_object()) {
        Some(container) => {
            let (waiting, ending) = (&container["state"]["waiting"], &container["lastState"]["terminated"]);
            // A back-off can outlast the limit, and does not say why the container ended.
            format!(
                "{}\n{} {}",
                text(&ending["message"]),
                text(&waiting["reason"]),
                text(&waiting["message"])
            )
        }
        None => log_tail(api, pod),
    };
    format!("did not {act} within {limit:?} (--timeout){}", last_words(&said))
}

/// What a pod that was ready says for itself.
pub fn of_relapse(api: &Api, pod: &Value, status: &Value) -> String {
    let endings =
        containers(status).flat_map(|it| [&it["state"]["terminated"], &it["lastState"]["terminated"]]);
    let said = endings
        .filter_map(|it| it["message"].as_str())
        .next()
        .map_or_else(|| log_tail(api, pod), str::to_owned);
    format!("did not stay ready{}", last_words(&said))
}

fn log_tail(api: &Api, pod: &Value) -> String {
    api.text(&format!("{}/log?tailLines={QUOTED_LINES}", objects::path(pod))).unwrap_or_default()
}

fn containers(status: &Value) -> impl Iterator<Item = &Value> {
    items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]))
}

fn last_words(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
    if last.is_empty() { String::new() } else { format!("{SAYING}{}", last.join("\n")) }
}
