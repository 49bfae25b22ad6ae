//! The watch cache: pods, and the roles that namespaces allow and ServiceAccounts name. An agent's has its node's pods
//! with their sandboxes. A server's has every pod.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use client::Event;
use iam_config::{
    AllowedRoles, AnnotationKeys, CallerSettings, NamespaceAnnotations, NamespaceWatch, PERMITTED_KEY,
};

use super::accounts::Accounts;
use super::bindings::Bindings;
use super::rollout_state::RolloutState;
use crate::pod::{Pod, PodRef};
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
    pub accounts: Accounts,
    pub bindings: Bindings,
    pub rollout: RolloutState,
    /// Whether the first list has arrived. Until then the store is empty, or holds what the state file did.
    pub has_listed_pods: bool,
    pub has_listed_namespaces: bool,
    /// A denial counts too.
    pub has_listed_accounts: bool,
    needs_namespaces: bool,
}

impl Store {
    pub fn new(settings: &CallerSettings) -> Self {
        Self {
            accounts: if settings.watches_accounts { Accounts::Pending } else { Accounts::Unread },
            has_listed_accounts: !settings.watches_accounts,
            needs_namespaces: settings.namespaces == NamespaceWatch::Required,
            ..Self::default()
        }
    }

    /// Whether the first lists have arrived.
    pub fn is_synced(&self) -> bool {
        self.has_listed_pods
            && self.has_listed_accounts
            && (self.has_listed_namespaces || !self.needs_namespaces)
    }

    /// Whether the pod's role depends on a namespace that has not been seen.
    pub fn lacks_namespace_of(&self, pod: &Pod) -> bool {
        self.needs_namespaces && !self.namespaces.contains_key(&pod.namespace)
    }

    pub fn pod(&self, PodRef { namespace, name, uid }: &PodRef) -> Option<&Arc<Pod>> {
        self.pods.get(&(namespace.clone(), name.clone())).filter(|pod| pod.uid == *uid)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values()
    }

    pub fn allowed_roles(&self, pod: &Pod) -> Option<&AllowedRoles> {
        self.namespaces.get(&pod.namespace).map(Arc::as_ref)
    }

    /// Fills in objects from the state file, unless their kind has been listed already.
    pub fn restore(
        &mut self,
        pods: Vec<Pod>,
        namespaces: BTreeMap<String, NamespaceAnnotations>,
        accounts: Accounts,
    ) {
        if !self.has_listed_accounts {
            self.accounts = accounts;
        }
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
    pub fn apply_to_pods(&mut self, event: Event<Arc<Pod>>) -> bool {
        match event {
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
            Event::Unavailable { .. } => false,
        }
    }

    pub fn update_bindings(&mut self, sandboxes: &mut Sandboxes) {
        self.bindings.update(&Vec::from_iter(self.pods.values()), sandboxes);
    }

    pub fn apply_to_namespaces(&mut self, event: Event<Namespace>) {
        match event {
            Event::Listed(all, _) => {
                (self.namespaces, self.has_listed_namespaces) = (HashMap::from_iter(all), true)
            }
            Event::Changed(_, Some((name, allowed))) => drop(self.namespaces.insert(name, allowed)),
            Event::Changed(metadata, None) => drop(self.namespaces.remove(&metadata.name)),
            Event::Unavailable { .. } => {}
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
