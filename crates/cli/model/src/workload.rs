//! One type for every kind of object that runs pods.

use files::Place;
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetStatus, DaemonSetUpdateStrategy, Deployment, ReplicaSet, StatefulSet,
};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus, PodTemplateSpec, ReplicationController};
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use yaml::FieldError;
use yaml::tree::Node;

use crate::{ObjectRef, Query, StringMap, Typed, status};

/// The kinds that run pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "each variant is the Kubernetes kind of its name")]
pub enum WorkloadKind {
    DaemonSet,
    Pod,
    Deployment,
    StatefulSet,
    CronJob,
    Job,
    ReplicaSet,
    ReplicationController,
}

impl WorkloadKind {
    /// The kinds that people create themselves. A cluster's ReplicaSets only repeat its Deployments.
    pub const COMMON: [Self; 6] =
        [Self::DaemonSet, Self::Pod, Self::Deployment, Self::StatefulSet, Self::CronJob, Self::Job];

    /// A query for the workloads of this kind in `namespace`, or in all if that is empty.
    pub fn within(self, namespace: &str) -> Query<Workload> {
        let of = match self {
            Self::DaemonSet => ObjectRef::of::<DaemonSet>,
            Self::Pod => ObjectRef::of::<Pod>,
            Self::Deployment => ObjectRef::of::<Deployment>,
            Self::StatefulSet => ObjectRef::of::<StatefulSet>,
            Self::CronJob => ObjectRef::of::<CronJob>,
            Self::Job => ObjectRef::of::<Job>,
            Self::ReplicaSet => ObjectRef::of::<ReplicaSet>,
            Self::ReplicationController => ObjectRef::of::<ReplicationController>,
        };
        Query::new(of(namespace, ""))
    }
}

/// A Pod, or an object of any API version that makes pods from a template.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// Its kind and name, with the API version as it was written.
    pub reference: ObjectRef,
    /// The object's own metadata.
    pub metadata: ObjectMeta,
    /// The labels of its pods.
    pub pod_labels: StringMap,
    /// The annotations of its pods.
    pub pod_annotations: StringMap,
    /// The spec of its pods.
    pub pod_spec: PodSpec,
    /// Labels that all its pods have. Other pods may have them too, as `matchExpressions` is left out.
    pub match_labels: StringMap,
    /// A Pod's status. It is empty for other kinds, and in a manifest.
    pub status: PodStatus,
    /// A DaemonSet's status. It is empty for other kinds, and in a manifest.
    pub daemon_set_status: DaemonSetStatus,
    /// Whether its update strategy is `OnDelete`, so that a new template restarts no pod.
    pub is_updated_on_delete: bool,
    /// Whether it is a Pod or a Job that has ended.
    pub has_finished: bool,
    /// Where it is in the files. The reader of the files may set it.
    pub place: Option<Place>,
}

/// An object with a spec `S` and a status `T`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Manifest<S: Default, T: Default> {
    api_version: String,
    kind: String,
    metadata: ObjectMeta,
    spec: S,
    status: T,
}

/// The union of the fields that we read from the spec of each kind but Pod.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ControllerSpec {
    selector: Option<Selector>,
    template: Option<PodTemplateSpec>,
    update_strategy: Option<DaemonSetUpdateStrategy>,
    job_template: Option<Box<Manifest<Self, JobStatus>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Option<StringMap>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JobStatus {
    completion_time: Option<IgnoredAny>,
}

impl Typed for Workload {
    fn from_tree(tree: &Node) -> Result<Self, FieldError> {
        let kind = tree.get("kind").and_then(Node::as_str);
        if kind == Some("Pod") {
            let Manifest { api_version, kind, metadata, spec, status } = tree.deserialize()?;
            let template = PodTemplateSpec { metadata: Some(metadata.clone()), spec: Some(spec) };
            let pod = Self::new(&api_version, &kind, metadata, template);
            return Ok(Self { has_finished: status::has_finished(&status), status, ..pod });
        }
        let daemon_set: Manifest<IgnoredAny, DaemonSetStatus> =
            if kind == Some("DaemonSet") { tree.deserialize()? } else { Manifest::default() };
        let Manifest { api_version, kind, metadata, spec, status }: Manifest<ControllerSpec, JobStatus> =
            tree.deserialize()?;
        let template = spec.job_template.map_or(spec.template, |job| job.spec.template);
        let controller = Self::new(&api_version, &kind, metadata, template.unwrap_or_default());
        Ok(Self {
            // Before apps/v1, the selector was optional and followed the template.
            match_labels: spec
                .selector
                .map_or(controller.match_labels, |it| it.match_labels.unwrap_or_default()),
            has_finished: status.completion_time.is_some(),
            daemon_set_status: daemon_set.status,
            is_updated_on_delete: spec
                .update_strategy
                .and_then(|it| it.type_)
                .is_some_and(|it| it == "OnDelete"),
            ..controller
        })
    }
}

impl Workload {
    fn new(api_version: &str, kind: &str, metadata: ObjectMeta, template: PodTemplateSpec) -> Self {
        let [namespace, name] =
            [&metadata.namespace, &metadata.name].map(|it| it.as_deref().unwrap_or_default());
        let ObjectMeta { labels, annotations, .. } = template.metadata.unwrap_or_default();
        Self {
            reference: ObjectRef::new(api_version, kind, namespace, name),
            metadata,
            match_labels: labels.clone().unwrap_or_default(),
            pod_labels: labels.unwrap_or_default(),
            pod_annotations: annotations.unwrap_or_default(),
            pod_spec: template.spec.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        self.reference.name()
    }

    /// The object's namespace. It is empty in a manifest that names none.
    pub fn namespace(&self) -> &str {
        self.reference.namespace()
    }

    /// Whether the object is a Pod.
    pub fn is_pod(&self) -> bool {
        self.reference.is::<Pod>()
    }

    /// Whether the object is the API's mirror of a static pod.
    pub fn is_static_pod(&self) -> bool {
        self.is_pod() && self.pod_annotations.contains_key(iam_config::MIRROR_KEY)
    }

    /// Whether the object is being deleted.
    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether its pods use the node's network.
    pub fn is_on_host_network(&self) -> bool {
        self.pod_spec.host_network == Some(true)
    }

    /// Whether `owner` is among its owners, by kind and name.
    pub fn is_owned_by(&self, owner: &ObjectRef) -> bool {
        self.metadata
            .owner_references
            .iter()
            .flatten()
            .any(|it| it.kind == owner.kind && it.name == owner.name())
    }

    /// The ServiceAccount of its pods.
    pub fn service_account(&self) -> &str {
        let names = self.pod_spec.service_account_name.iter().chain(&self.pod_spec.service_account);
        names.map(String::as_str).find(|name| !name.is_empty()).unwrap_or("default")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(yaml: &str) -> Workload {
        Workload::from_json(yaml::documents(yaml.as_bytes(), "input").unwrap().remove(0)).unwrap()
    }

    #[test]
    fn a_cron_jobs_pods_are_found_through_its_job_template() {
        let job = read(
            "{apiVersion: batch/v1beta1, kind: CronJob, spec: {jobTemplate: {spec: {template: {
                metadata: {annotations: {role: backup}}, spec: {hostNetwork: true}}}}}}",
        );
        assert_eq!(job.pod_annotations["role"], "backup");
        assert!(job.is_on_host_network() && !job.is_pod());
        assert_eq!(job.reference.api_version, "batch/v1beta1");
    }

    #[test]
    fn a_pod_is_its_own_template() {
        let pod = read(
            "{kind: Pod, metadata: {labels: {a: b}}, spec: {serviceAccount: old}, status: {phase: Failed}}",
        );
        assert_eq!(
            (pod.pod_labels["a"].as_str(), pod.service_account(), pod.has_finished),
            ("b", "old", true)
        );
    }

    #[test]
    fn a_completed_job_has_finished() {
        let status =
            "{completionTime: '2026-01-01T00:00:00Z', conditions: [{type: Complete, status: 'True'}]}";
        assert!(read(&format!("{{kind: Job, status: {status}}}")).has_finished);
    }

    #[test]
    fn a_selector_of_expressions_does_not_follow_the_template() {
        let set = read(
            "{kind: DaemonSet, spec: {selector: {matchExpressions: []}, template: {metadata: {labels: {a: b}}}}}",
        );
        assert!(set.match_labels.is_empty());
    }

    #[test]
    fn without_a_selector_the_templates_labels_select_the_pods() {
        let old = read("{kind: DaemonSet, spec: {template: {metadata: {labels: {a: b}}}}}");
        assert_eq!(old.match_labels["a"], "b");
    }
}
