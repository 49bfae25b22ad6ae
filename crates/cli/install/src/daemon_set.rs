//! A live DaemonSet: its pods, which of them are current, and letting it go after it was held.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use manifests::Component;
use ops::json::{condition, items, strings, text};
use ops::placement::node_of;
use ops::{Api, label_selector, segment, with_query};
use serde_json::{Value, json};

use crate::{Error, Result, gate, objects};

const REVISION_LABEL: &str = "controller-revision-hash";

/// Sleeps between two looks at something that began at `start`. What is quick is seen quickly, and what is slow
/// costs the API server little.
pub fn pause(start: Instant) {
    std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(40), Duration::from_secs(1)));
}

/// What matters of a daemon's pod.
#[derive(Clone, Debug)]
pub struct Pod {
    pub reference: Value,
    pub node: String,
    pub image: String,
    pub revision: String,
    pub is_ready: bool,
    pub is_leaving: bool,
    pub status: Value,
}

impl Pod {
    fn new(mut pod: Value) -> Self {
        Self {
            reference: objects::reference_to(&pod),
            node: node_of(&pod).to_owned(),
            image: text(&pod["spec"]["containers"][0]["image"]).to_owned(),
            revision: text(&pod["metadata"]["labels"][REVISION_LABEL]).to_owned(),
            is_ready: condition(&pod, "Ready")["status"] == "True",
            is_leaving: !pod["metadata"]["deletionTimestamp"].is_null(),
            status: pod["status"].take(),
        }
    }
}

/// The pods of a DaemonSet, on one node or on all. They outlast it for a while, so it need not exist.
pub fn pods(api: &Api, daemon_set: &Value, node: Option<&str>) -> Result<Vec<Pod>> {
    let fields = node.map(|node| format!("spec.nodeName={node}")).unwrap_or_default();
    let mut pods = Vec::new();
    each_owned(api, daemon_set, ("v1", "Pod"), &fields, |pod| pods.push(Pod::new(pod)))?;
    Ok(pods)
}

fn each_owned(
    api: &Api,
    owner: &Value,
    (api_version, kind): (&str, &str),
    fields: &str,
    mut take: impl FnMut(Value),
) -> Result<()> {
    let labels = label_selector(strings(&owner["spec"]["selector"]["matchLabels"]));
    let collection =
        objects::collection(&objects::reference(api_version, kind, objects::namespace(owner), ""));
    let path = with_query(&collection, &[("labelSelector", &labels), ("fieldSelector", fields)]);
    let is_owner = |it: &Value| it["kind"] == "DaemonSet" && it["name"] == objects::name(owner);
    Ok(api.list_each(&path, |object| {
        if items(&object["metadata"]["ownerReferences"]).iter().any(is_owner) {
            take(object);
        }
    })?)
}

/// A DaemonSet's history.
#[derive(Default)]
pub struct Revisions {
    /// The hash that new pods get.
    latest: String,
    /// The hashes whose pods are the same as new ones. The controller leaves a gate out of the pods that it makes.
    current: BTreeSet<String>,
    gated: Vec<Value>,
}

impl Revisions {
    pub fn read(api: &Api, daemon_set: &Value, component: Component) -> Result<Self> {
        let (mut by_age, mut gated) = (BTreeMap::new(), Vec::new());
        each_owned(api, daemon_set, ("apps/v1", "ControllerRevision"), "", |mut revision| {
            let mut data = objects::authored(revision["data"].take());
            if gate::open(&mut data, component) {
                gated.push(objects::reference_to(&revision));
            }
            let hash = text(&revision["metadata"]["labels"][REVISION_LABEL]).to_owned();
            by_age.insert((revision["revision"].as_i64(), hash), data);
        })?;
        let Some(((_, latest), template)) = by_age.last_key_value() else { return Ok(Self::default()) };
        let current = by_age.iter().filter(|(_, data)| *data == template).map(|((_, hash), _)| hash.clone());
        Ok(Self { latest: latest.clone(), current: current.collect(), gated })
    }

    pub fn is_current(&self, pod: &Pod) -> bool {
        self.current.contains(&pod.revision)
    }
}

/// Completes an apply, which removes only what nobody else has written. Opening a gate counts as writing.
pub fn copy_placement(wanted: &Value, live: &mut Value) {
    for field in ["affinity", "nodeSelector"] {
        match &wanted["spec"]["template"]["spec"][field] {
            Value::Null => objects::remove(live, &["spec", "template", "spec", field]),
            value => live["spec"]["template"]["spec"][field] = value.clone(),
        }
    }
}

/// Waits until the controller has acted on the DaemonSet as it now is.
pub fn await_controller(api: &Api, daemon_set: &Value, limit: Duration) -> Result<()> {
    if await_status(api, daemon_set, limit, |_| true)? {
        return Ok(());
    }
    Err(Error::Stopped(format!(
        "nothing has acted on {} within {limit:?}; check that kube-controller-manager runs, and run this again",
        objects::title(daemon_set)
    )))
}

fn await_status(
    api: &Api,
    daemon_set: &Value,
    limit: Duration,
    is_good: impl Fn(&Value) -> bool,
) -> Result<bool> {
    let start = Instant::now();
    while let Some(live) = api.get(&objects::path(daemon_set))? {
        if live["status"]["observedGeneration"] == live["metadata"]["generation"] && is_good(&live["status"])
        {
            break;
        } else if start.elapsed() > limit {
            return Ok(false);
        }
        pause(start);
    }
    Ok(true)
}

/// Opens the gate, and gives the DaemonSet the update strategy of `authored` again, without restarting any pod
/// that is current.
pub fn release(api: &Api, authored: &Value, component: Component, limit: Duration) -> Result<()> {
    let opened = objects::edit(api, authored, |live| {
        gate::open(live, component);
    })?;
    if opened.is_none() {
        return Ok(());
    }
    await_controller(api, authored, limit)?;
    let revisions = Revisions::read(api, authored, component)?;
    let mut current = pods(api, authored, None)?;
    current.retain(|pod| revisions.is_current(pod) && !pod.is_leaving);
    let patch = json!({"metadata": {"labels": {REVISION_LABEL: revisions.latest}}});
    let relabel = |pod: &Pod| match pod.revision == revisions.latest {
        true => Ok(None),
        false => api.merge(&objects::path(&pod.reference), &patch),
    };
    ops::parallel(&current, relabel).into_iter().collect::<Result<Vec<_>, _>>()?;
    // If the controller has not seen the labels by then, the worst that follows is a rolling restart.
    await_status(api, authored, limit.min(Duration::from_secs(30)), |status| {
        let count = |field: &str| status[field].as_u64().unwrap_or(0);
        count("updatedNumberScheduled") >= count("currentNumberScheduled").min(current.len() as u64)
    })?;
    // `kubectl rollout undo` to a gated revision would remove the daemon from every node.
    for revision in &revisions.gated {
        api.delete(&objects::path(revision))?;
    }
    let strategy = &authored["spec"]["updateStrategy"];
    objects::edit(api, authored, |live| live["spec"]["updateStrategy"] = strategy.clone()).map(drop)
}

/// The latest warning about a DaemonSet, such as why its pods are refused.
pub fn last_complaint(api: &Api, daemon_set: &Value) -> Option<String> {
    let events = format!("/api/v1/namespaces/{}/events", segment(objects::namespace(daemon_set)));
    let fields = format!("involvedObject.name={},type=Warning", objects::name(daemon_set));
    let events = api.list(&with_query(&events, &[("fieldSelector", &fields)])).ok()?;
    let latest = events.iter().max_by_key(|event| text(&event["lastTimestamp"]))?;
    Some(text(&latest["message"]).to_owned())
}
