//! This node's pods by address, their sandboxes, and the namespaces' allowed roles.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use client::Event;
use serde::{Deserialize, Serialize};

use super::Bindings;
use crate::sandbox::Sandboxes;
use crate::transition::Transition;
use iam_config::{AllowedRoles, AnnotationKeys, NamespaceAnnotations, PERMITTED_KEY};

/// What is kept of a pod that has not finished.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// None until it has started, and never any on the host's network.
    pub addresses: Vec<IpAddr>,
    pub role: Option<String>,
    pub external_id: Option<String>,
    pub is_on_host_network: bool,
    pub is_terminating: bool,
    /// Whether a container runs.
    pub is_running: bool,
    /// When its sandbox or a container last started, in seconds since 1970 by the node's clock.
    pub started_at: Option<i64>,
}

impl Pod {
    /// Nothing for a finished pod, whose status still shows an address that may be another's by now.
    pub fn reduce(pod: &api::Pod, keys: &AnnotationKeys) -> Option<Arc<Self>> {
        let api::Pod { metadata, spec, status } = pod;
        if ["Succeeded", "Failed"].contains(&status.phase.as_str()) {
            return None;
        }
        let containers = || status.container_statuses.iter().chain(&status.init_container_statuses);
        let states = containers().flat_map(|it| [&it.state, &it.last_state]);
        let has_sandbox =
            |it: &&api::PodCondition| it.r#type == "PodReadyToStartContainers" && it.status == "True";
        let starts = (states.flat_map(|it| [it.running.started_at, it.terminated.started_at]))
            .chain(status.conditions.iter().filter(has_sandbox).map(|it| it.last_transition_time));
        let started_at = starts.flatten().map(|time| time.seconds).filter(|seconds| *seconds > 0).max();
        // Until a container has started, no process needs a role, and no time tells whose the sandbox is.
        let has_own_address = !spec.host_network && (started_at.is_some() || containers().next().is_none());
        let listed = status.pod_ips.iter().map(|it| &it.ip).chain([&status.pod_ip]);
        let mut addresses: Vec<_> =
            listed.filter(|_| has_own_address).filter_map(|text| api::parse_address(text)).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Some(Arc::new(Self {
            namespace: metadata.namespace.clone(),
            name: metadata.name.clone(),
            uid: metadata.uid.clone(),
            addresses,
            role: metadata.annotations.get(&keys.role).cloned(),
            external_id: metadata.annotations.get(&keys.external_id).filter(|id| !id.is_empty()).cloned(),
            is_on_host_network: spec.host_network,
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_running: containers().any(|it| it.state.running.started_at.is_some()),
            started_at,
        }))
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A namespace's name and its allowed roles.
pub type Namespace = (String, Arc<AllowedRoles>);

pub fn reduce_namespace(namespace: &api::Namespace, keys: &AnnotationKeys) -> Namespace {
    let annotation = |key: &str| namespace.metadata.annotations.get(key).cloned();
    let annotations = NamespaceAnnotations {
        allowed_roles: annotation(&keys.allowed_roles),
        permitted: annotation(PERMITTED_KEY),
    };
    (namespace.metadata.name.clone(), Arc::new(annotations.into()))
}

#[derive(Default)]
pub struct Store {
    pods: HashMap<(String, String), Arc<Pod>>,
    holders: HashMap<IpAddr, Vec<Arc<Pod>>>,
    pub namespaces: HashMap<String, Arc<AllowedRoles>>,
    pub bindings: Bindings,
    pub transition: Transition,
    /// Whether the API has listed them. Until then they are missing, or as an earlier run saved them.
    pub has_listed_pods: bool,
    pub has_listed_namespaces: bool,
}

impl Store {
    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values()
    }

    pub fn allowed_roles(&self, pod: &Pod) -> Option<&AllowedRoles> {
        self.namespaces.get(&pod.namespace).map(Arc::as_ref)
    }

    pub fn update_bindings(&mut self, sandboxes: &mut Sandboxes) {
        self.bindings.update(&Vec::from_iter(self.pods.values()), sandboxes);
    }

    /// Fills in whatever the API has yet to list.
    pub fn restore(&mut self, pods: Vec<Pod>, namespaces: BTreeMap<String, NamespaceAnnotations>) {
        if !self.has_listed_pods {
            pods.into_iter().for_each(|pod| self.add(Arc::new(pod)));
        }
        if !self.has_listed_namespaces {
            self.namespaces.extend(namespaces.into_iter().map(|(name, it)| (name, Arc::new(it.into()))));
        }
    }

    /// The pods whose status shows this address.
    pub fn holders(&self, address: IpAddr) -> &[Arc<Pod>] {
        self.holders.get(&address).map_or(&[], Vec::as_slice)
    }

    /// Returns whether anything that is kept has changed. Most updates of a pod's status change nothing.
    pub fn apply_to_pods(&mut self, event: Event<Arc<Pod>>) -> bool {
        match event {
            Event::Listed(pods) => {
                (self.pods, self.holders, self.has_listed_pods) = (HashMap::new(), HashMap::new(), true);
                pods.into_iter().for_each(|pod| self.add(pod));
                true
            }
            Event::Changed(metadata, new) => {
                let old = self.remove(&(metadata.namespace, metadata.name));
                let has_changed = old != new;
                new.into_iter().for_each(|pod| self.add(pod));
                has_changed
            }
            Event::Unavailable => false,
        }
    }

    pub fn apply_to_namespaces(&mut self, event: Event<Namespace>) {
        match event {
            Event::Listed(all) => {
                (self.namespaces, self.has_listed_namespaces) = (all.into_iter().collect(), true)
            }
            Event::Changed(_, Some((name, allowed))) => drop(self.namespaces.insert(name, allowed)),
            Event::Changed(metadata, None) => drop(self.namespaces.remove(&metadata.name)),
            Event::Unavailable => {}
        }
    }

    fn add(&mut self, pod: Arc<Pod>) {
        for address in &pod.addresses {
            self.holders.entry(*address).or_default().push(Arc::clone(&pod));
        }
        self.pods.insert((pod.namespace.clone(), pod.name.clone()), pod);
    }

    fn remove(&mut self, key: &(String, String)) -> Option<Arc<Pod>> {
        let pod = self.pods.remove(key)?;
        for address in &pod.addresses {
            let mut others = self.holders.remove(address).unwrap_or_default();
            others.retain(|holder| !Arc::ptr_eq(holder, &pod));
            self.holders.extend((!others.is_empty()).then_some((*address, others)));
        }
        Some(pod)
    }
}
