//! Objects from files as a [`Cluster`].

use std::collections::{BTreeMap, BTreeSet};

use ops::Execution;
use ops::files::Object;
use ops::json::{items, text};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Cluster, Kind, Query, drop_nulls, typed};
use crate::Error;

/// Manifests, or what `kubectl get` printed. A workload stands for one of its pods.
pub struct Files {
    objects: Vec<(Kind, Value)>,
    namespace: String,
}

impl Files {
    /// Checks the objects that routes depend on. Those without a namespace get `namespace`.
    pub fn checked(objects: Vec<Object>, namespace: &str) -> Result<Self, Error> {
        for object in &objects {
            match kind(&object.value) {
                Some(Kind::Service) => check::<api::Service>(object)
                    .and_then(|()| check_choices(object))
                    .and_then(|()| check_ports(object)),
                Some(Kind::EndpointSlice) => check::<api::EndpointSlice>(object),
                Some(Kind::ServiceCidr) => check::<api::ServiceCidr>(object),
                Some(Kind::Node) => check::<api::Node>(object),
                _ => Ok(()),
            }?;
        }
        Ok(Self::new(objects.into_iter().map(|object| object.value), namespace))
    }

    /// Takes objects that are known to be valid. Of two with one name, the later counts.
    pub fn new(values: impl IntoIterator<Item = Value>, namespace: &str) -> Self {
        let mut by_name = BTreeMap::new();
        for (index, mut value) in values.into_iter().enumerate().filter(|(_, value)| value.is_object()) {
            drop_nulls(&mut value);
            if !value["metadata"].is_object() {
                value["metadata"] = json!({});
            }
            // An object may have only a generateName.
            for (field, default) in [("namespace", namespace), ("name", &format!("#{index}"))] {
                if text(&value["metadata"][field]).is_empty() {
                    value["metadata"][field] = default.into();
                }
            }
            let metadata = &value["metadata"];
            let name =
                [&value["kind"], &metadata["namespace"], &metadata["name"]].map(|it| text(it).to_owned());
            by_name.insert((name, kind(&value).is_some()), value);
        }
        // In a namespace whose running pods the files hold, a template would only repeat them.
        let pods = by_name.values().filter(|it| it["kind"] == "Pod" && it["status"]["phase"].is_string());
        let dumped: BTreeSet<_> = pods.map(|pod| text(&pod["metadata"]["namespace"]).to_owned()).collect();
        let mut objects = Vec::new();
        for value in by_name.into_values() {
            let is_dumped = dumped.contains(text(&value["metadata"]["namespace"]));
            objects.extend(template(&value).filter(|_| !is_dumped).map(|pod| (Kind::Pod, pod)));
            objects.extend(match text(&value["kind"]) {
                "KubeProxyConfiguration" => Some((Kind::ConfigMap, value)),
                _ => kind(&value).map(|kind| (kind, value)),
            });
        }
        Self { objects, namespace: namespace.to_owned() }
    }
}

fn kind(object: &Value) -> Option<Kind> {
    Some(match text(&object["kind"]) {
        // Knative, for one, has a kind of the same name.
        "Service" if !text(&object["apiVersion"]).contains('/') => Kind::Service,
        "EndpointSlice" => Kind::EndpointSlice,
        "ServiceCIDR" => Kind::ServiceCidr,
        "Node" if !text(&object["apiVersion"]).contains('/') => Kind::Node,
        "Pod" => Kind::Pod,
        "DaemonSet" => Kind::DaemonSet,
        "ConfigMap" => Kind::ConfigMap,
        _ => return None,
    })
}

fn check<T: DeserializeOwned>(object: &Object) -> Result<(), Error> {
    if typed::<T>(&object.value).is_some() {
        return Ok(());
    }
    // This way is slower, but gives the line.
    let problem = object.node.deserialize::<T>().err().map(|error| error.to_string()).unwrap_or_default();
    Err(Error(format!("{}: {}", object.file, problem.replace("i32", "a whole number without quotes"))))
}

/// An API server would refuse any other word, and routing would silently take it for the default.
fn check_choices(service: &Object) -> Result<(), Error> {
    let spec = &service.value["spec"];
    let of_spec: [(_, _, &[&str]); 4] = [
        (spec, "type", &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]),
        (spec, "internalTrafficPolicy", &["Cluster", "Local"]),
        (spec, "externalTrafficPolicy", &["Cluster", "Local"]),
        (spec, "sessionAffinity", &["None", "ClientIP"]),
    ];
    let of_ports = items(&spec["ports"]).iter().map(|port| (port, "protocol", &["TCP", "UDP", "SCTP"][..]));
    for (section, field, choices) in of_spec.into_iter().chain(of_ports) {
        let word = text(&section[field]);
        if !word.is_empty() && !choices.contains(&word) {
            let (place, choices) = (service.place(), choices.join(", "));
            return Err(Error(format!("{place}: the Service's {field} is {word:?}; use one of {choices}")));
        }
    }
    Ok(())
}

/// An API server would refuse these too. Zero asks it to choose, except for `port` itself.
fn check_ports(service: &Object) -> Result<(), Error> {
    for port in items(&service.value["spec"]["ports"]) {
        for (field, least) in [("port", 1), ("targetPort", 0), ("nodePort", 0)] {
            if let Some(number) = port[field].as_i64().filter(|it| !(least..=65535).contains(it)) {
                let place = service.place();
                return Err(Error(format!(
                    "{place}: the Service's {field} is {number}; use a port from 1 to 65535"
                )));
            }
        }
    }
    Ok(())
}

/// A workload's pod template, under the workload's kind and name.
fn template(workload: &Value) -> Option<Value> {
    let template = &workload["spec"]["template"];
    template["spec"]["containers"].is_array().then(|| {
        let metadata = &workload["metadata"];
        let labels = &template["metadata"]["labels"];
        json!({
            "kind": workload["kind"],
            "metadata": {"name": metadata["name"], "namespace": metadata["namespace"], "labels": labels},
            "spec": template["spec"],
        })
    })
}

impl Cluster for Files {
    fn each(&self, query: &Query<'_>, take: &mut dyn FnMut(Value)) -> Result<(), String> {
        let is = |wanted: Option<&str>, field: &Value| wanted.is_none_or(|wanted| field == wanted);
        for (_, object) in self.objects.iter().filter(|(kind, _)| *kind == query.kind) {
            let metadata = &object["metadata"];
            if is(query.namespace, &metadata["namespace"])
                && is(query.name, &metadata["name"])
                && is(query.node, &object["spec"]["nodeName"])
                && query.labels.iter().all(|(key, value)| metadata["labels"][key] == *value)
            {
                take(object.clone());
            }
        }
        Ok(())
    }

    fn exec(&self, _: &str, _: &str, _: &str, _: &[&str]) -> Result<Execution, String> {
        Err("files have no pods to ask".to_owned())
    }

    fn namespace(&self) -> &str {
        &self.namespace
    }

    fn is_live(&self) -> bool {
        false
    }
}
