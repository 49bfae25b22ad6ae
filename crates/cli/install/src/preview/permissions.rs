//! Checks, before anything is changed, that the operator has every permission that the rollout needs.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use model::{Api, ObjectRef};

use crate::error::{Error, Result};
use crate::plan::Plan;

pub fn check_permissions(api: &Api, plans: &[Plan], checks_traffic: bool) -> Result<()> {
    let mut needs = BTreeSet::new();
    let mut need = |verbs: &[&'static str], object: &ObjectRef| {
        let resource = object.resource();
        let scope = [resource.group, resource.plural, object.namespace().to_owned()];
        needs.extend(verbs.iter().map(|verb| (scope.clone(), *verb)));
    };
    need(&["patch"], &ObjectRef::of::<Node>("", ""));
    for plan in plans {
        need(&["create", "update", "delete"], &plan.store.reference);
        plan.namespace_annotations().for_each(|it| need(&["update"], &it.namespace));
        need(&["list", "create", "patch", "delete"], &ObjectRef::of::<ConfigMap>(&plan.record.namespace, ""));
        // Any command may have to roll back, so each needs to create and to delete.
        plan.record.created.iter().for_each(|object| need(&["create", "patch", "delete"], object));
        for namespace in plan
            .predecessor()
            .map(|it| it.reference().namespace())
            .into_iter()
            .chain([&*plan.record.namespace])
        {
            need(&["create", "update", "delete"], &ObjectRef::of::<DaemonSet>(namespace, ""));
            need(&["list", "delete"], &ObjectRef::of::<ControllerRevision>(namespace, ""));
            need(&["create", "patch", "delete"], &ObjectRef::of::<Pod>(namespace, ""));
        }
    }
    for plan in plans.iter().filter(|plan| checks_traffic && !plan.is_sweep && !plan.is_abandoning) {
        let namespace = &plan.record.namespace;
        need(&["create", "patch", "delete"], &ObjectRef::of::<Job>(namespace, ""));
        need(&["create", "delete"], &ObjectRef::of::<Service>(namespace, ""));
        need(&["create", "update", "delete"], &ObjectRef::of::<EndpointSlice>(namespace, ""));
    }
    let exec = |plan: &Plan| ([String::new(), "pods/exec".to_owned(), plan.record.namespace.clone()], "get");
    needs.extend(
        plans.iter().filter(|plan| checks_traffic && !plan.is_sweep && !plan.is_abandoning).map(exec),
    );
    let denials = model::parallel(&Vec::from_iter(needs), |([group, resource, namespace], verb)| {
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(ResourceAttributes {
            group: Some(group.clone()),
            resource: resource.split('/').next().map(str::to_owned),
            subresource: resource.split('/').nth(1).map(str::to_owned),
            namespace: Some(namespace.clone()),
            verb: Some((*verb).to_owned()),
            ..ResourceAttributes::default()
        });
        let is_allowed = api.create(&ObjectRef::to(&review), &review)?.status.is_some_and(|it| it.allowed);
        let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        Ok((!is_allowed).then(|| format!("{verb} {resource}{place}")))
    });
    let denials: Vec<_> = denials.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    if denials.is_empty() {
        return Ok(());
    }
    Err(Error::stopped(format_args!(
        "you may not {}, so nothing was changed; use a cluster administrator's kubeconfig",
        denials.join(", ")
    )))
}
