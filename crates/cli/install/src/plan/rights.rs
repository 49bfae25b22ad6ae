//! Makes sure, before anything is changed, that the operator may see it through.

use std::collections::BTreeSet;

use ops::Api;
use ops::json::text;
use serde_json::{Value, json};

use super::Plan;
use crate::{Error, Result, objects};

pub fn check_rights(api: &Api, plans: &[Plan]) -> Result<()> {
    let mut needs = BTreeSet::new();
    let mut need = |verbs: &[&'static str], object: &Value| {
        let group = text(&object["apiVersion"]).rsplit_once('/').map_or("", |(group, _)| group);
        let place = [group.to_owned(), objects::resource(object), objects::namespace(object).to_owned()];
        needs.extend(verbs.iter().map(|verb| (place.clone(), *verb)));
    };
    need(&["patch"], &objects::reference("v1", "Node", "", ""));
    for plan in plans {
        need(&["create", "update", "delete"], &plan.store.reference());
        plan.grants.iter().for_each(|grant| need(&["update"], &grant.namespace));
        // A rollback undoes what an install does, and the reverse.
        for object in &plan.record.created {
            need(&["create", "patch", "delete"], object);
        }
        for namespace in
            plan.predecessor().map(objects::namespace).into_iter().chain([&*plan.record.namespace])
        {
            need(&["create", "update", "delete"], &objects::reference("apps/v1", "DaemonSet", namespace, ""));
            need(&["list", "delete"], &objects::reference("apps/v1", "ControllerRevision", namespace, ""));
            need(&["create", "patch", "delete"], &objects::reference("v1", "Pod", namespace, ""));
        }
    }
    let needs = Vec::from_iter(needs);
    let denials = ops::parallel(&needs, |([group, resource, namespace], verb)| {
        let attributes = json!({"group": group, "resource": resource, "namespace": namespace, "verb": verb});
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        });
        let answer = api.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review)?;
        let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        Ok((answer["status"]["allowed"] != true).then(|| format!("{verb} {resource}{place}")))
    });
    let denials: Vec<_> = denials.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    if denials.is_empty() {
        return Ok(());
    }
    Err(Error::Stopped(format!(
        "you may not {}, so nothing was changed; use a cluster administrator's kubeconfig",
        denials.join(", ")
    )))
}
