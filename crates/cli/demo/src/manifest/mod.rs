//! Finds the Services and EndpointSlices among whatever a file holds.

mod check;
mod service;

use std::collections::BTreeMap;

use api::SERVICE_LABEL;
use ops::files::Object;
use ops::terminal::counted;
use routing::ServiceName;
use serde::de::DeserializeOwned;
use yaml::Node;

pub use service::{Service, TargetPort};

/// It bounds the work done before the limits on what is built can be checked.
const MAX_OBJECTS: usize = 1000;

/// The objects of a file, checked as an API server would check them.
#[derive(Default)]
pub struct Manifest {
    pub services: Vec<Service>,
    pub slices: Vec<api::EndpointSlice>,
    /// The names of the pods behind the slices' addresses, as written.
    pub pod_names: BTreeMap<String, String>,
    /// The zone of each node that an endpoint is on.
    pub zones: BTreeMap<String, String>,
    /// What was left out or assumed.
    pub notes: Vec<String>,
    /// The Pods and workloads' pod templates, where named ports are defined.
    templates: Vec<Node>,
    skipped: BTreeMap<String, usize>,
}

impl Manifest {
    pub fn new(objects: &[Object]) -> Result<Self, String> {
        let mut manifest = Self::default();
        objects.iter().try_for_each(|object| manifest.add(object))?;
        let skipped: Vec<_> =
            manifest.skipped.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let skipped = skipped.join(", ");
        if manifest.services.is_empty() {
            let only = if skipped.is_empty() { String::new() } else { format!(", only {skipped}") };
            return Err(format!(
                "holds no Service{only}; add one, or use the output of `kubectl get services,endpointslices \
                 -o yaml`"
            ));
        }
        if !skipped.is_empty() {
            manifest.notes.insert(0, format!("Skipped, as a proxy does not read them: {skipped}."));
        }
        for service in &mut manifest.services {
            service.resolve_port_names(&manifest.templates);
        }
        Ok(manifest)
    }

    fn add(&mut self, object: &Object) -> Result<(), String> {
        let (kind, node) = (object.kind(), &object.node);
        // Knative, for one, has a kind of the same name.
        let group = text(node, &["apiVersion"]).and_then(|it| it.split_once('/')).map(|(group, _)| group);
        match (kind, group) {
            ("Service", None) => self.add_service(node)?,
            ("EndpointSlice", _) => self.add_slice(node)?,
            _ => {
                self.templates.push(at(node, &["spec", "template"]).unwrap_or(node).clone());
                let label = group.filter(|_| kind == "Service").map(|group| format!("Service of {group}"));
                *self.skipped.entry(label.unwrap_or_else(|| kind.to_owned())).or_default() += 1;
            }
        }
        if self.services.len() + self.slices.len() > MAX_OBJECTS {
            return Err(crate::plan::over_limit(&counted(MAX_OBJECTS, "Services and EndpointSlice")));
        }
        Ok(())
    }

    fn add_service(&mut self, node: &Node) -> Result<(), String> {
        let service = Service::read(node)?;
        let name = service.name();
        check::service(&service)
            .map_err(|problem| format!("line {}: Service {name}: {problem}", node.line()))?;
        self.notes.extend(check::ignored_fields(node));
        if let Some(earlier) = self.services.iter().position(|known| known.name() == name) {
            self.services.remove(earlier);
            self.notes.push(format!("Service {name} comes again on line {}; that one is used.", node.line()));
        }
        self.services.push(service);
        Ok(())
    }

    fn add_slice(&mut self, node: &Node) -> Result<(), String> {
        let mut slice: api::EndpointSlice = read(node)?;
        default_namespace(&mut slice.metadata);
        check::slice(&slice).map_err(|problem| format!("line {}: EndpointSlice: {problem}", node.line()))?;
        if slice.metadata.name.is_empty() {
            // As for generateName.
            slice.metadata.name = format!("#{}", self.slices.len());
        }
        for (written, endpoint) in items(node, &["endpoints"]).iter().zip(&slice.endpoints) {
            let pod = text(written, &["targetRef", "name"]).map(str::to_owned);
            self.pod_names.extend(endpoint.addresses.first().cloned().zip(pod));
            self.zones.extend(text(written, &["zone"]).map(|it| (endpoint.node_name.clone(), it.to_owned())));
        }
        self.slices.push(slice);
        Ok(())
    }
}

/// The Service that a slice belongs to.
pub fn owner(slice: &api::EndpointSlice) -> Option<ServiceName> {
    Some(ServiceName::new(&slice.metadata.namespace, slice.metadata.labels.get(SERVICE_LABEL)?))
}

fn default_namespace(metadata: &mut api::ObjectMeta) {
    if metadata.namespace.is_empty() {
        metadata.namespace = "default".to_owned();
    }
}

fn read<T: DeserializeOwned>(node: &Node) -> Result<T, String> {
    // serde names the Rust type.
    node.deserialize().map_err(|error| error.to_string().replace("i32", "a whole number without quotes"))
}

fn at<'a>(node: &'a Node, path: &[&str]) -> Option<&'a Node> {
    path.iter().try_fold(node, |node, key| node.get(key))
}

fn text<'a>(node: &'a Node, path: &[&str]) -> Option<&'a str> {
    at(node, path)?.as_str()
}

fn items<'a>(node: &'a Node, path: &[&str]) -> &'a [Node] {
    at(node, path).map_or(&[], Node::items)
}
