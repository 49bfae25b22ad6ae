//! What was replaced, and how far the change has come. One ConfigMap for each daemon.

use manifests::Component;
use ops::Api;
use ops::json::text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::gate::Side;
use crate::{Error, Result, kubeadm, objects};

const FORMAT: u32 = 1;
const KEY: &str = "record.json";
/// The API server's limit on a ConfigMap.
const LARGEST: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// That of our own objects.
    pub namespace: String,
    /// The spec of our pods, whose image also runs errands on nodes.
    pub pod: Value,
    pub replaced: Option<Backup>,
    /// What was done to keep kubeadm from bringing it back.
    pub kubeadm: Option<kubeadm::Change>,
    /// References to our objects, of this release or of one that is being left.
    pub created: Vec<Value>,
    /// The `nodeSelector` and `tolerations` of the nodes that are to be ours, while the rest are not.
    pub stage: Option<Value>,
    /// Present while both DaemonSets are gated: who serves a node without a label.
    pub incumbent: Option<Side>,
    /// Present while a run is unfinished: what to go back to if it fails.
    pub fallback: Option<Goal>,
}

impl Record {
    pub fn note_goal(&mut self, goal: &Goal) {
        for reference in goal.objects().iter().map(objects::reference_to) {
            if !self.created.contains(&reference) {
                self.created.push(reference);
            }
        }
        if let Some(daemon_set) = goal.daemon_set() {
            self.pod = daemon_set["spec"]["template"]["spec"].clone();
        }
        self.stage = goal.stage().cloned();
    }
}

/// The predecessor, as its author wrote it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub daemon_set: Value,
    /// Its ConfigMaps, its ServiceAccount, and the roles bound to that. Never a Secret.
    pub companions: Vec<Value>,
}

impl Backup {
    /// Its objects in the order to create them, without owners: one that is gone would have them collected.
    pub fn objects(&self) -> impl Iterator<Item = Value> {
        self.companions.iter().chain([&self.daemon_set]).cloned().map(|mut object| {
            objects::remove(&mut object, &["metadata", "ownerReferences"]);
            object
        })
    }

    pub fn companion(&self, reference: &Value) -> Option<&Value> {
        self.companions.iter().find(|it| objects::path(it) == objects::path(reference))
    }
}

/// A state to bring the cluster to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "side")]
pub enum Goal {
    Nodegate {
        /// In the order to apply them, the DaemonSet last.
        objects: Vec<Value>,
        stage: Option<Value>,
    },
    Predecessor,
}

impl Goal {
    pub fn daemon_set(&self) -> Option<&Value> {
        self.objects().last()
    }

    pub fn objects(&self) -> &[Value] {
        if let Self::Nodegate { objects, .. } = self { objects } else { &[] }
    }

    pub fn includes(&self, reference: &Value) -> bool {
        self.objects().iter().any(|it| objects::path(it) == objects::path(reference))
    }

    pub fn stage(&self) -> Option<&Value> {
        if let Self::Nodegate { stage, .. } = self { stage.as_ref() } else { None }
    }
}

/// The ConfigMap, as last read or written. Writing fails once another run has written it.
#[derive(Clone, Debug)]
pub struct Store {
    component: Component,
    /// Empty while there is no such ConfigMap.
    resource_version: String,
    /// Makes this run's first write a change, and tells its own writes from another's.
    run: String,
}

impl Store {
    pub fn load(api: &Api, component: Component) -> Result<(Self, Option<Record>)> {
        let mut store =
            Self { component, resource_version: String::new(), run: format!("{:08x}", fastrand::u32(..)) };
        let Some(map) = api.get(&objects::path(&store.reference()))? else { return Ok((store, None)) };
        text(&map["metadata"]["resourceVersion"]).clone_into(&mut store.resource_version);
        let record = read(text(&map["data"][KEY]));
        let record = record.map_err(|cause| Error::Stopped(format!("{} {cause}", objects::title(&map))))?;
        Ok((store, Some(record)))
    }

    pub fn reference(&self) -> Value {
        let name = format!("{}-install", self.component.object_name());
        objects::reference("v1", "ConfigMap", "kube-system", &name)
    }

    pub fn save(&mut self, api: &Api, record: &Record) -> Result<()> {
        let content = json!({"format": FORMAT, "run": self.run, "record": record}).to_string();
        if content.len() > LARGEST {
            return Err(Error::Stopped(
                "the backup would exceed a ConfigMap's 1 MiB; make the old daemon's ConfigMaps smaller"
                    .into(),
            ));
        }
        let mut map = self.reference();
        map["data"] = json!({KEY: content});
        let outcome = if self.resource_version.is_empty() {
            api.create(&objects::collection(&map), &map)
        } else {
            map["metadata"]["resourceVersion"] = self.resource_version.as_str().into();
            api.replace(&objects::path(&map), &map)
        };
        let saved = match outcome {
            // A request that is made again after a broken connection conflicts with itself.
            Err(error) if matches!(error.code(), Some(404 | 409)) => api
                .get(&objects::path(&map))?
                .filter(|live| live["data"] == map["data"])
                .ok_or(Error::Superseded)?,
            outcome => outcome?,
        };
        text(&saved["metadata"]["resourceVersion"]).clone_into(&mut self.resource_version);
        Ok(())
    }

    /// Fails if another run has taken over.
    pub fn check(&self, api: &Api) -> Result<()> {
        let live = api.get(&objects::path(&self.reference()))?.unwrap_or_default();
        let is_ours = text(&live["metadata"]["resourceVersion"]) == self.resource_version;
        if is_ours { Ok(()) } else { Err(Error::Superseded) }
    }

    pub fn delete(&mut self, api: &Api) -> Result<()> {
        self.check(api)?;
        api.delete(&objects::path(&self.reference()))?;
        self.resource_version.clear();
        Ok(())
    }
}

fn read(content: &str) -> Result<Record, String> {
    let damaged = |cause: &dyn std::fmt::Display| {
        format!("is damaged ({cause}); restore it, or delete it and with it the backup of what was replaced")
    };
    let mut whole: Value = serde_json::from_str(content).map_err(|error| damaged(&error))?;
    match whole["format"].as_u64() {
        Some(format) if format == u64::from(FORMAT) => {}
        Some(format) => {
            return Err(format!("has format {format}, not {FORMAT}; use the release that wrote it"));
        }
        None => return Err(damaged(&"it has no format")),
    }
    let record: Record = serde_json::from_value(whole["record"].take()).map_err(|error| damaged(&error))?;
    // What is edited later must have the shape of a DaemonSet.
    let backup = record.replaced.iter().map(|backup| &backup.daemon_set);
    let fallback = record.fallback.iter().filter(|goal| **goal != Goal::Predecessor);
    let is_whole = |it: &Value| {
        it["spec"]["template"]["spec"]["containers"][0].is_object()
            && it["spec"]["updateStrategy"].is_object()
    };
    let mut daemon_sets = backup.chain(fallback.map(|goal| goal.daemon_set().unwrap_or(&Value::Null)));
    if daemon_sets.all(is_whole) { Ok(record) } else { Err(damaged(&"a DaemonSet in it is incomplete")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("record-format-1.json");

    #[test]
    fn format_1_opens_whole() {
        let record = read(FORMAT_1).unwrap();
        assert_eq!(json!(record), serde_json::from_str::<Value>(FORMAT_1).unwrap()["record"]);
        assert_eq!(record.incumbent, Some(Side::Predecessor));
        assert_eq!(objects::name(&record.replaced.unwrap().daemon_set), "kube-proxy");
    }

    #[test]
    fn a_later_or_damaged_record_is_refused() {
        assert!(read(r#"{"format": 2}"#).unwrap_err().contains("use the release that wrote it"));
        for content in ["", "[]", r#"{"format": 1}"#, &FORMAT_1[..200], &FORMAT_1.replace("template", "x")] {
            assert!(read(content).unwrap_err().contains("is damaged"), "{content}");
        }
    }
}
