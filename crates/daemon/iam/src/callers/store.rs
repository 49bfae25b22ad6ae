//! The watch cache: this node's pods and their sandboxes, and the roles that each namespace allows.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use client::Event;
use iam_config::{AllowedRoles, AnnotationKeys, NamespaceAnnotations, PERMITTED_KEY};

use super::bindings::Bindings;
use super::rollout_state::RolloutState;
use crate::pod::Pod;
use crate::sandbox::Sandboxes;

/// A namespace's name and its allowed roles.
pub type Namespace = (String, Arc<AllowedRoles>);

pub fn namespace_from_api(namespace: &api::Namespace, keys: &AnnotationKeys) -> Namespace {
    let annotation = |key: &str| namespace.metadata.annotations.get(key).cloned();
    let annotations = NamespaceAnnotations {
        allowed_roles: annotation(&keys.allowed_roles),
        permitted: annotation(PERMITTED_KEY),
    };
    (namespace.metadata.name.clone(), Arc::new(annotations.into()))
}

#[derive(Default)]
pub struct Store {
    /// By namespace and name.
    pods: HashMap<(String, String), Arc<Pod>>,
    by_address: HashMap<IpAddr, Vec<Arc<Pod>>>,
    pub namespaces: HashMap<String, Arc<AllowedRoles>>,
    pub bindings: Bindings,
    pub rollout: RolloutState,
    /// Whether the first list has arrived. Until then the store is empty, or holds what the state file did.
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

    /// Fills in pods and namespaces from the state file, unless they have been listed already.
    pub fn restore(&mut self, pods: Vec<Pod>, namespaces: BTreeMap<String, NamespaceAnnotations>) {
        if !self.has_listed_pods {
            pods.into_iter().for_each(|pod| self.add(Arc::new(pod)));
        }
        if !self.has_listed_namespaces {
            self.namespaces.extend(namespaces.into_iter().map(|(name, it)| (name, Arc::new(it.into()))));
        }
    }

    /// The pods whose status shows this address.
    pub fn pods_at(&self, address: IpAddr) -> &[Arc<Pod>] {
        self.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    /// Returns whether the store changed. Most updates of a pod's status touch no field that is stored.
    pub fn apply_to_pods(&mut self, event: Event<Arc<Pod>>, sandboxes: &mut Sandboxes) -> bool {
        let has_changed = match event {
            Event::Listed(pods, _) => {
                (self.pods, self.by_address, self.has_listed_pods) = (HashMap::new(), HashMap::new(), true);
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
        };
        if has_changed {
            self.bindings.update(&Vec::from_iter(self.pods.values()), sandboxes);
        }
        has_changed
    }

    pub fn apply_to_namespaces(&mut self, event: Event<Namespace>) {
        match event {
            Event::Listed(all, _) => {
                (self.namespaces, self.has_listed_namespaces) = (HashMap::from_iter(all), true)
            }
            Event::Changed(_, Some((name, allowed))) => drop(self.namespaces.insert(name, allowed)),
            Event::Changed(metadata, None) => drop(self.namespaces.remove(&metadata.name)),
            Event::Unavailable => {}
        }
    }

    fn add(&mut self, pod: Arc<Pod>) {
        for address in &pod.addresses {
            self.by_address.entry(*address).or_default().push(Arc::clone(&pod));
        }
        self.pods.insert((pod.namespace.clone(), pod.name.clone()), pod);
    }

    fn remove(&mut self, key: &(String, String)) -> Option<Arc<Pod>> {
        let pod = self.pods.remove(key)?;
        for address in &pod.addresses {
            let mut others = self.by_address.remove(address).unwrap_or_default();
            others.retain(|other| !Arc::ptr_eq(other, &pod));
            self.by_address.extend((!others.is_empty()).then_some((*address, others)));
        }
        Some(pod)
    }
}
