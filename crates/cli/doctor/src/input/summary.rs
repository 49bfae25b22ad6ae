//! The little that checks need to know of every workload. A dump may hold 50,000, so no whole object is kept.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use model::daemon::Program;
use model::roles::{RoleRules, RoleUse};
use model::{ObjectRef, StringMap, Workload};
use serde_json::json;

use crate::finding::Target;

/// kubectl's copy of the whole object.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Words that suggest calls to AWS. A manifest cannot show them for certain.
const AWS_HINTS: &str = "aws s3:// route53 cluster-autoscaler external-dns autosave node-drainer cloudwatch";

pub struct WorkloadSummary {
    pub reference: ObjectRef,
    pub target: Target,
    /// The node daemon that it runs, or [`Program::Other`].
    pub program: Program,
    pub service_account: String,
    /// The object's own annotations. Those of a Pod are in `pod_annotations` alone.
    pub annotations: StringMap,
    pub pod_annotations: StringMap,
    pub is_on_host_network: bool,
    pub is_static_pod: bool,
    /// Whether its pods have a token for the container-credentials protocol.
    pub has_pod_token: bool,
    /// Whether an image, an argument or a variable hints at AWS.
    pub may_use_aws: bool,
}

impl WorkloadSummary {
    pub fn new(workload: &Workload, program: Program) -> Self {
        let is_small = |(key, _): &(String, String)| key != LAST_APPLIED;
        let small = |annotations: &StringMap| annotations.clone().into_iter().filter(is_small).collect();
        let annotations = workload.metadata.annotations.as_ref().filter(|_| !workload.is_pod());
        Self {
            reference: workload.reference.clone(),
            target: Target::new(&workload.reference, workload.place.as_ref()),
            program,
            service_account: workload.service_account().to_owned(),
            annotations: annotations.map(small).unwrap_or_default(),
            pod_annotations: small(&workload.pod_annotations),
            is_on_host_network: workload.is_on_host_network(),
            is_static_pod: workload.is_static_pod(),
            has_pod_token: model::iam::has_pod_token(workload),
            may_use_aws: workload.pod_spec.containers.iter().any(may_use_aws),
        }
    }

    /// `NAMESPACE/KIND/NAME`.
    pub fn path(&self) -> String {
        let (namespace, kind) = (self.reference.namespace(), self.reference.kind.to_lowercase());
        format!("{namespace}/{kind}/{}", self.reference.name()).trim_start_matches('/').to_owned()
    }

    pub fn role_use(&self, rules: &RoleRules) -> Option<RoleUse> {
        // These are the only fields that `RoleUse::of` reads.
        let pod_spec = PodSpec { host_network: Some(self.is_on_host_network), ..PodSpec::default() };
        let (reference, pod_annotations) = (self.reference.clone(), self.pod_annotations.clone());
        RoleUse::of(&Workload { reference, pod_annotations, pod_spec, ..Workload::default() }, rules)
    }
}

fn may_use_aws(container: &Container) -> bool {
    // The registry's name says only where the image is stored.
    let image = container.image.as_deref().and_then(|image| image.rsplit('/').next());
    let text = json!((image, &container.command, &container.args, &container.env)).to_string().to_lowercase();
    AWS_HINTS.split(' ').any(|hint| text.contains(hint))
}

/// An empty namespace matches any, since a manifest that names none can be applied anywhere.
pub fn is_same_namespace(one: &str, other: &str) -> bool {
    one == other || one.is_empty() || other.is_empty()
}
