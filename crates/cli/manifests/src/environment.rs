//! The variables of a daemon's container.

use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, ObjectFieldSelector};
use kubeconfig::ServerUrl;
use model::daemon::{HOST_VARIABLE, PORT_VARIABLE};
use model::{Component, Lossless};

use crate::{Settings, Style};

/// An entry for [`Settings::env`] whose value reaches the daemon as it is, whatever dollar signs it holds.
pub fn literal_variable(name: &str, value: &str) -> Lossless<EnvVar> {
    EnvVar { name: name.to_owned(), value: Some(value.replace('$', "$$")), value_from: None }.into()
}

/// nodegate's own variables, and then the given ones. A repeated name keeps its first position and its last value.
pub(crate) fn of(settings: &Settings, first_server: Option<&ServerUrl>) -> Vec<Lossless<EnvVar>> {
    let mut all = vec![from_field("NODE_NAME", "spec.nodeName"), from_field("HOST_IP", "status.hostIP")];
    if settings.component == Component::Iam {
        // On the host's network, the pod's addresses are the node's. Old clusters lack status.hostIPs.
        all.push(from_field("HOST_IPS", "status.podIPs"));
    }
    if let Some(server) = first_server.filter(|_| settings.style == Style::InCluster) {
        all.push(literal_variable(HOST_VARIABLE, server.host()));
        all.push(literal_variable(PORT_VARIABLE, &server.port().to_string()));
    }
    // Server-side apply refuses a name that comes twice.
    for given in &settings.env {
        match all.iter_mut().find(|variable| variable.name == given.name) {
            Some(earlier) => earlier.clone_from(given),
            None => all.push(given.clone()),
        }
    }
    all
}

fn from_field(name: &str, path: &str) -> Lossless<EnvVar> {
    let field_ref = Some(ObjectFieldSelector { field_path: path.to_owned(), api_version: None });
    let value_from = Some(EnvVarSource { field_ref, ..EnvVarSource::default() });
    EnvVar { name: name.to_owned(), value: None, value_from }.into()
}
