//! Which pod a request comes from.
//!
//! A caller is the one pod whose status shows its address, and whose sandbox has that address now. The kernel answers
//! the second part, so no request causes one to the API, and an outage of the API takes no running pod's role.

mod bindings;
mod saved;
mod store;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use bindings::{Bindings, Sighting};
use client::{Client, Query};
use iam_config::{AllowedRoles, CallerSettings, NamespaceWatch};
use parking_lot::Mutex;
pub use saved::{Saved, SavedFile};
pub use store::{Pod, Store};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use crate::metrics::Metrics;
use crate::redirect::{Keeper, Pins};
use crate::sandbox::{Listings, Sandbox, Sandboxes};

/// For how long requests wait for the first lists, before what was saved stands in. SDKs give up after 500 ms or more.
const FIRST_LIST_WAIT: Duration = Duration::from_millis(300);
/// A routine renewal of a watch takes less.
const RENEWAL: Duration = Duration::from_secs(1);

/// Why a caller is not served. The first two are in kube2iam's words, slip included, since clients match them.
#[derive(Debug, thiserror::Error)]
pub enum Unidentified {
    /// The cause is for the log alone.
    #[error("pod with specificed IP \"{0}\" not found")]
    Unknown(IpAddr, String),
    #[error("{} pods ([{}]) with the ip {} indexed", .1.len(), .1.join(" "), .0)]
    Ambiguous(IpAddr, Vec<String>),
    #[error("cannot confirm the pod at {0}")]
    Unconfirmed(IpAddr, String),
}

/// The pod behind a request.
pub struct Caller {
    pub pod: Arc<Pod>,
    /// What its namespace allows, if that is followed.
    pub allowed_roles: Option<Arc<AllowedRoles>>,
    /// Whether only a pin keeps its neighbours from its address.
    pub is_pinned: bool,
}

pub struct Callers {
    client: Client,
    store: watch::Sender<Store>,
    sandboxes: Mutex<Sandboxes>,
    keeper: Arc<Keeper>,
    settings: CallerSettings,
    metrics: Arc<Metrics>,
}

impl Callers {
    /// Starts following the pods of `node`, from where an earlier run left off.
    pub fn start(
        client: Client,
        node: &str,
        settings: CallerSettings,
        (saved, file): (Saved, SavedFile),
        keeper: Arc<Keeper>,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>, netfilter::Error> {
        let mut store = Store::default();
        (store.bindings, store.transition) = (saved.bindings, saved.transition);
        let (store, sandboxes) = (watch::Sender::new(store), Mutex::new(Sandboxes::open()?));
        let callers = Arc::new(Self { client, store, sandboxes, keeper, settings, metrics });
        callers.start_watches(node);
        tokio::spawn(Arc::clone(&callers).follow_links());
        tokio::spawn(Arc::clone(&callers).keep_saving(node.to_owned(), file));
        // The age of what was saved is not known, so it cannot be held to a limit.
        if callers.settings.max_staleness.is_none() {
            let callers = Arc::clone(&callers);
            tokio::spawn(async move {
                sleep(FIRST_LIST_WAIT).await;
                callers.store.send_modify(|store| store.restore(saved.pods, saved.namespaces));
                callers.update_pins();
            });
        }
        Ok(callers)
    }

    fn start_watches(self: &Arc<Self>, node: &str) {
        let (keys, callers) = (self.settings.keys.clone(), Arc::clone(self));
        let note = move |event| {
            let apply = |store: &mut Store| {
                store.apply_to_pods(event) && {
                    store.update_bindings(&mut callers.sandboxes.lock());
                    true
                }
            };
            if callers.store.send_if_modified(apply) {
                callers.update_pins();
            }
        };
        let pods = Query::with_field("spec.nodeName", node);
        tokio::spawn(self.client.clone().watch(pods, move |pod| Pod::reduce(pod, &keys), note));
        if self.settings.namespaces != NamespaceWatch::Off {
            let (keys, store) = (self.settings.keys.clone(), self.store.clone());
            let optional_for = (self.settings.namespaces == NamespaceWatch::Optional)
                .then_some("namespaces in /debug/store");
            tokio::spawn(self.client.clone().watch(
                Query { optional_for, ..Query::default() },
                move |namespace| Some(store::reduce_namespace(namespace, &keys)),
                move |event| store.send_modify(|store| store.apply_to_namespaces(event)),
            ));
        }
    }

    /// The pin of a port that is gone would shut out the address's next sandbox.
    async fn follow_links(self: Arc<Self>) {
        loop {
            self.keeper.links_changed().await;
            self.update_pins();
        }
    }

    fn update_pins(&self) {
        let (store, mut sandboxes) = (self.store.borrow(), self.sandboxes.lock());
        let mut bridged: Vec<_> =
            store.bindings.sandboxes().filter(|(_, sandbox)| sandbox.is_bridged).collect();
        bridged.retain(|(address, sandbox)| sandboxes.holds(sandbox, *address).unwrap_or(true));
        // Of two with one address, the newer counts.
        bridged.sort_by_key(|(_, sandbox)| sandbox.created);
        self.keeper
            .set_pins(Pins::from_iter(bridged.into_iter().map(|(address, it)| (address, it.port.clone()))));
    }

    async fn keep_saving(self: Arc<Self>, node: String, file: SavedFile) {
        let (mut changes, mut last, mut has_warned) = (self.changes(), Vec::new(), false);
        self.synced().await;
        loop {
            let content = file.encode(&node, &changes.borrow_and_update()).unwrap_or_default();
            if content != last {
                let (file, copy) = (file.clone(), content.clone());
                match tokio::task::spawn_blocking(move || file.write(&copy)).await {
                    Ok(Err(cause)) if !std::mem::replace(&mut has_warned, true) => {
                        tracing::warn!(
                            "Pods and their sandboxes will not be remembered over a restart: {cause}"
                        );
                    }
                    Ok(Ok(())) => last = content,
                    _ => {}
                }
            }
            drop(changes.changed().await);
        }
    }

    pub fn changes(&self) -> watch::Receiver<Store> {
        self.store.subscribe()
    }

    /// Changes the store. `change` returns whether it did.
    pub fn edit(&self, change: impl FnOnce(&mut Store) -> bool) {
        self.store.send_if_modified(change);
    }

    /// Waits for the first lists.
    pub async fn synced(&self) {
        drop(self.changes().wait_for(|store| self.is_whole(store)).await);
    }

    /// Whether some pod is thought to have the address. It is no proof.
    pub fn has_seen(&self, address: IpAddr) -> bool {
        !self.store.borrow().holders(address).is_empty()
    }

    /// The one pod of this node that has the address. It waits a while for the watch to bring one.
    pub async fn identify(&self, address: IpAddr) -> Result<Caller, Unidentified> {
        let (deadline, mut changes) = (Instant::now() + self.settings.wait, self.changes());
        let is_shared = changes.borrow().holders(address).len() > 1;
        self.metrics.duplicates.inc_by(is_shared.into());
        let mut outcome = self.look_up(&changes.borrow_and_update(), address);
        self.metrics.unknown_callers.inc_by((outcome.is_err() && !is_shared).into());
        while outcome.is_err() && Instant::now() < deadline {
            drop(timeout_at(deadline, changes.changed()).await);
            outcome = self.look_up(&changes.borrow_and_update(), address);
        }
        self.metrics.duplicates_resolved.inc_by((is_shared && outcome.is_ok()).into());
        outcome
    }

    fn look_up(&self, store: &Store, address: IpAddr) -> Result<Caller, Unidentified> {
        let unconfirmed = |cause: &str| Unidentified::Unconfirmed(address, cause.to_owned());
        let is_older_than = |limit: Duration| self.client.statistics().data_age > limit.max(RENEWAL);
        if self.settings.max_staleness.is_some_and(is_older_than) {
            return Err(unconfirmed("the API has been out of reach for longer than --max-staleness"));
        }
        let mut owners = self.owners(store, address).map_err(|error| unconfirmed(&error.to_string()))?;
        let Some((pod, sandbox)) = owners.pop() else {
            return Err(match store.holders(address) {
                _ if !self.is_whole(store) || is_older_than(RENEWAL) => {
                    unconfirmed("its sandbox is new, and no API server can be asked whose it is")
                }
                [] => Unidentified::Unknown(address, "only this node's pods are served".to_owned()),
                [pod, ..] => Unidentified::Unknown(
                    address,
                    format!("the status of {pod} shows it, but not for this sandbox"),
                ),
            });
        };
        if !owners.is_empty() {
            let mut names: Vec<_> =
                owners.iter().map(|(pod, _)| pod).chain([&pod]).map(|it| it.name.clone()).collect();
            names.sort_unstable();
            return Err(Unidentified::Ambiguous(address, names));
        }
        let allowed_roles = store.namespaces.get(&pod.namespace).cloned();
        if allowed_roles.is_none() && self.settings.namespaces == NamespaceWatch::Required {
            return Err(unconfirmed("its namespace has not been listed yet"));
        }
        let is_pinned = match sandbox.filter(|it| it.is_bridged) {
            Some(sandbox) => {
                self.keeper.confirm_pin(address, &sandbox.port).map_err(|cause| unconfirmed(&cause))?
            }
            None => false,
        };
        Ok(Caller { pod: Arc::clone(pod), allowed_roles, is_pinned })
    }

    /// The pods whose sandbox has the address now.
    fn owners<'a>(&self, store: &'a Store, address: IpAddr) -> Result<Vec<Owner<'a>>, netfilter::Error> {
        let (mut sandboxes, mut owners) = (self.sandboxes.lock(), Vec::new());
        for pod in store.holders(address) {
            match store.bindings.sighting(pod, address) {
                Some(Sighting::Own(sandbox)) if sandboxes.holds(sandbox, address)? => {
                    owners.push((pod, Some(sandbox)))
                }
                Some(Sighting::Nothing)
                    if self.settings.trusted_namespaces.contains(&pod.namespace)
                        && sandboxes.holders(address, &mut Listings::default())?.is_empty() =>
                {
                    owners.push((pod, None))
                }
                _ => {}
            }
        }
        // The sandbox of the address's last pod may linger.
        let created = |(_, sandbox): &Owner<'_>| sandbox.and_then(|it| it.created);
        let newest = owners.iter().map(created).max();
        owners.retain(|owner| Some(created(owner)) == newest);
        Ok(owners)
    }

    fn is_whole(&self, store: &Store) -> bool {
        store.has_listed_pods
            && (store.has_listed_namespaces || self.settings.namespaces != NamespaceWatch::Required)
    }
}

type Owner<'a> = (&'a Arc<Pod>, Option<&'a Sandbox>);
