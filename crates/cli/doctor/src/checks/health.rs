//! `stale-node`: what nodegate's own pods say of themselves, through `pods/proxy`.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use ops::daemons::Program;
use ops::json::{condition, items, strings, text};
use ops::placement::node_of;
use ops::terminal::counted;
use ops::{Api, label_selector, segment, with_query};
use serde_json::Value;

use super::boot;
use crate::inventory::Kind;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::{Report, Scene};

const ID: Id = Id::StaleNode;
/// A firewall between the control plane and the nodes makes every request hang, so they share one limit.
const TIME_FOR_200_PROBES: Duration = Duration::from_secs(3);
/// For how long a pod that is not ready may just be starting.
const START: SignedDuration = SignedDuration::from_secs(120);

pub struct Pod {
    name: String,
    pub node: String,
    /// Of an IAM agent's: see [`boot::read`].
    pub open_at_boot: Option<Option<String>>,
    has_address: bool,
    /// Why its node says that it is not ready, and whether for longer than a start takes.
    unready: Option<(String, bool)>,
}

/// The pods of one of our daemons. Any other daemon counts as having none.
pub fn list(scene: &Scene<'_>, subject: &Subject<'_>) -> Result<Vec<Pod>, String> {
    if !subject.daemon.program.is_nodegate() {
        return Ok(Vec::new());
    }
    let api = scene.inventory.api.as_ref().ok_or("only a running daemon can tell")?;
    pods(scene, api, subject).map_err(|error| error.to_string())
}

/// Returns the nodes on which the daemon sees a rival.
pub fn check(
    scene: &Scene<'_>,
    subject: &Subject<'_>,
    pods: Result<Vec<Pod>, String>,
    report: &mut Report,
) -> Vec<String> {
    let (label, mut rivals) = (&subject.label, Vec::new());
    let Some((mut pods, api)) = report.need(&[ID], label, pods).zip(scene.inventory.api.as_ref()) else {
        return rivals;
    };
    // Suspects first, and then other nodes each time, so that repeated runs come to cover a large cluster.
    let shuffle = std::hash::RandomState::new();
    pods.sort_by_cached_key(|it| {
        (!it.has_address, it.unready.is_none(), std::hash::BuildHasher::hash_one(&shuffle, &it.name))
    });
    let chosen = pods.iter().take_while(|pod| pod.has_address).take(scene.options.max_probes.into());
    let (namespace, port) = (subject.daemon.namespace(), port(subject));
    let path =
        |pod: &Pod, port| format!("{}/{}:{port}/proxy/state", Kind::POD.path(namespace), segment(&pod.name));
    let mut answers =
        probe(api, chosen.filter_map(|pod| Some(path(pod, port.as_ref().ok()?))).collect()).into_iter();

    let (mut faults, mut gaps) = (BTreeMap::<_, Vec<&Pod>>::new(), BTreeMap::<_, usize>::new());
    for pod in &pods {
        let answer = answers.next().unwrap_or_else(|| match &port {
            _ if !pod.has_address => Err("they have not started".to_owned()),
            Err(reason) => Err(reason.clone()),
            Ok(_) => Err("that is past --max-probes, though their readiness was read".to_owned()),
        });
        let fault = match (&answer, &pod.unready) {
            (Ok(state), _) => fault(state, scene.options.max_data_age, pod),
            (Err(_), Some((reason, true))) => Some(format!("its pod is not ready ({reason})")),
            (Err(reason), _) => {
                *gaps.entry(reason.replace(&pod.name, "NAME")).or_default() += 1;
                None
            }
        };
        fault.into_iter().for_each(|fault| faults.entry(fault).or_default().push(pod));
        rivals.extend(answer.is_ok_and(|state| state["rivalProxy"] == true).then(|| pod.node.clone()));
    }
    for (reason, count) in gaps {
        report.skip(
            &[ID],
            label,
            format!("{count} of {} gave no state: {reason}", counted(pods.len(), "pod")),
        );
    }
    for (fault, mut pods) in faults {
        pods.sort_by_key(|pod| &pod.node);
        let consequence = match subject.daemon.program {
            Program::NodegateProxy => {
                "Connections from there may go to pods that are gone, and miss new ones."
            }
            _ => "Pods there may be refused their credentials.",
        };
        let logs = scene.mender.on("logs --tail=50", "pod", namespace, &pods[0].name);
        let finding =
            label.finding(ID, Severity::Critical, format!("On {}, {fault}.", counted(pods.len(), "node")));
        let mend = Mend::new("Its log names the cause and the mend.", [logs]);
        report.add(finding.affecting("Nodes", pods.iter().map(|pod| &pod.node)).so(consequence, mend));
    }
    rivals.sort();
    rivals
}

fn fault(state: &Value, max_age: Duration, pod: &Pod) -> Option<String> {
    let pending = Vec::from_iter(items(&state["pending"]).iter().map(text)).join("; ");
    let is_starting = matches!(pod.unready, Some((_, false)));
    if state["dataAgeSeconds"].as_f64().is_some_and(|age| age > max_age.as_secs_f64()) {
        Some(format!("it has been out of touch with the API for over {max_age:?}"))
    } else if state["servicesSetAside"].as_u64().is_some_and(|count| count > 0) {
        Some("the kernel refuses the rules of some Services".to_owned())
    } else {
        (!pending.is_empty() && !is_starting).then(|| format!("it is not ready, pending: {pending}"))
    }
}

fn port(subject: &Subject<'_>) -> Result<String, String> {
    if subject.daemon.program == Program::NodegateIam {
        let port = subject.daemon.flag("app-port").unwrap_or("8181").parse::<u16>();
        return port.map(|port| port.to_string()).map_err(|_| "only the pod knows its --app-port".to_owned());
    }
    // Where the file is hidden, the default is worth a try.
    match subject.settings.loaded.iter().flatten().map(|it| it.config.health_address()).next() {
        Some(address) if address.ip().is_loopback() => Err("its health port listens on loopback".to_owned()),
        address => Ok(address.map_or(10256, |address| address.port()).to_string()),
    }
}

fn pods(scene: &Scene<'_>, api: &Api, subject: &Subject<'_>) -> Result<Vec<Pod>, ops::ApiError> {
    let (daemon, mut pods) = (&subject.daemon, Vec::new());
    if daemon.is_pod() {
        let nodes = std::collections::HashSet::<_>::from_iter(subject.static_nodes.iter().copied());
        let entries = scene.inventory.entries.iter().map(|entry| &entry.value);
        let is_twin = |it: &&Value| {
            it["kind"] == "Pod"
                && nodes.contains(text(&it["spec"]["nodeName"]))
                && ops::daemons::Daemon::recognise(it).is_some_and(|it| it.program == daemon.program)
        };
        return Ok(entries.filter(is_twin).filter_map(read_pod).collect());
    }
    let spec = &daemon.object["spec"];
    let labels = Some(&spec["selector"]["matchLabels"]).filter(|it| it.is_object());
    let selector = label_selector(strings(labels.unwrap_or(&spec["template"]["metadata"]["labels"])));
    api.list_each(
        &with_query(&Kind::POD.path(daemon.namespace()), &[("labelSelector", &selector)]),
        |pod| {
            let is_foreign = |owner: &Value| owner["uid"] != daemon.object["metadata"]["uid"];
            if !items(&pod["metadata"]["ownerReferences"]).iter().any(is_foreign) {
                pods.extend(read_pod(&pod));
            }
        },
    )?;
    Ok(pods)
}

/// None for one that is going.
fn read_pod(pod: &Value) -> Option<Pod> {
    let (metadata, status) = (&pod["metadata"], &pod["status"]);
    let ready = condition(pod, "Ready");
    let since = ready["lastTransitionTime"].as_str().unwrap_or(text(&metadata["creationTimestamp"]));
    let is_long = since.parse().is_ok_and(|since| Timestamp::now().duration_since(since) > START);
    let mut containers =
        items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    let waiting = containers.find_map(|it| it["state"]["waiting"]["reason"].as_str());
    let is_failing = waiting.is_some_and(|reason| reason.contains("BackOff") || reason.contains("Err"));
    let reason = waiting.unwrap_or(text(&status["phase"])).to_owned();
    metadata["deletionTimestamp"].is_null().then(|| Pod {
        name: text(&metadata["name"]).to_owned(),
        node: node_of(pod).to_owned(),
        open_at_boot: boot::read(pod),
        has_address: status["podIP"].is_string(),
        unready: (ready["status"] != "True").then_some((reason, is_long || is_failing)),
    })
}

/// An answer for each path. Requests that still hang at the limit are left behind.
fn probe(api: &Arc<Api>, paths: Vec<String>) -> Vec<Result<Value, String>> {
    let limit = TIME_FOR_200_PROBES.mul_f64((paths.len() as f64 / 200.0).max(1.0));
    let mut answers = vec![Err(format!("no answer came through pods/proxy within {limit:.0?}")); paths.len()];
    let (deadline, api, (sender, inbox)) = (Instant::now() + limit, Arc::clone(api), mpsc::channel());
    std::thread::spawn(move || {
        ops::parallel(&Vec::from_iter(paths.into_iter().enumerate()), |(index, path)| {
            if Instant::now() < deadline {
                let _ = sender.send((*index, api.text(path)));
            }
        })
    });
    while let Ok((index, answer)) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        answers[index] = match answer.map(|body| serde_json::from_str::<Value>(&body)) {
            Ok(Ok(state)) if state["dataAgeSeconds"].is_number() => Ok(state),
            Err(error) if error.code() == Some(403) => Err("we may not get pods/proxy".to_owned()),
            Err(error) if error.code() != Some(404) => {
                Err("the API server cannot reach their port".to_owned())
            }
            _ => Err("something else holds their port".to_owned()),
        };
    }
    answers
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failing_sync_is_a_fault_but_a_start_is_not() {
        let judge = |state: Value, unready_since: Timestamp| {
            let ready =
                json!({"type": "Ready", "status": "False", "lastTransitionTime": unready_since.to_string()});
            fault(&state, Duration::MAX, &read_pod(&json!({"status": {"conditions": [ready]}})).unwrap())
        };
        let (now, long_ago) = (Timestamp::now(), Timestamp::UNIX_EPOCH);
        assert_eq!(judge(json!({"pending": ["the kernel"]}), now), None);
        assert!(judge(json!({"pending": ["the kernel"]}), long_ago).unwrap().ends_with("the kernel"));
        assert!(judge(json!({"servicesSetAside": 1}), now).unwrap().contains("refuses"));
    }
}
