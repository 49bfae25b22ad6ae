//! Keeps the store up to date, and identifies callers with it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use client::{Client, Query};
use iam_config::CallerSettings;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::bindings::SandboxMatch;
use super::rollout_state::RolloutState;
use super::state_file::{SavedState, StateFile};
use super::store::Store;
use super::watches::{check_staleness, is_older_than, start_store};
use crate::metrics::Metrics;
use crate::pod::Pod;
use crate::redirect::Reconciler;
use crate::sandbox::{DumpCache, Sandbox, Sandboxes};

/// How soon a state file that could not be written is tried again.
const SAVE_RETRY: Duration = Duration::from_secs(5);

/// How long to wait for the first lists before serving from the state file. The most impatient SDKs wait 500 ms.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_millis(300);

/// Why the caller is not known. The `String`s hold details for the log, which the caller does not see.
///
/// The first two messages are kube2iam's, including the misspelling, because clients match them.
#[derive(Debug, thiserror::Error)]
pub enum IdentifyError {
    /// No pod of this node has the address.
    #[error("pod with specificed IP \"{0}\" not found")]
    Unknown(IpAddr, String),
    /// The pods with these names all claim the address's sandbox.
    #[error("{} pods ([{}]) with the ip {} indexed", .1.len(), .1.join(" "), .0)]
    Ambiguous(IpAddr, Vec<String>),
    /// Information from the API server or the kernel is missing, so a retry may succeed.
    #[error("cannot confirm the pod at {0}")]
    Unconfirmed(IpAddr, String),
}

/// The pod that sent a request.
pub struct Caller {
    pub pod: Arc<Pod>,
    /// Whether the pod is on a Linux bridge, where only a pin stops its neighbours from spoofing its address.
    pub is_pinned: bool,
}

/// A pod, with its sandbox. A pod in a trusted namespace may have no sandbox that shows its address.
type Owner<'a> = (&'a Arc<Pod>, Option<&'a Sandbox>);

pub struct Callers {
    client: Client,
    store: watch::Sender<Store>,
    sandboxes: Mutex<Sandboxes>,
    reconciler: Arc<Reconciler>,
    settings: CallerSettings,
    metrics: Arc<Metrics>,
}

impl Callers {
    /// Starts watching the pods of `node`, beginning with the state that an earlier run saved.
    pub fn start(
        client: &Client,
        node: &str,
        settings: &CallerSettings,
        (saved, file): (SavedState, StateFile),
        reconciler: &Arc<Reconciler>,
        metrics: &Arc<Metrics>,
    ) -> Result<Arc<Self>, netfilter::Error> {
        let store = start_store(client, settings);
        store.send_modify(|store| (store.bindings, store.rollout) = (saved.bindings, saved.rollout));
        let callers = Arc::new(Self {
            client: client.clone(),
            store,
            sandboxes: Mutex::new(Sandboxes::open()?),
            reconciler: Arc::clone(reconciler),
            settings: settings.clone(),
            metrics: Arc::clone(metrics),
        });
        callers.watch_pods(node);
        tokio::spawn(Arc::clone(&callers).follow_links());
        tokio::spawn(Arc::clone(&callers).save_on_change(node.to_owned(), file));
        // The age of the saved pods is unknown, so with `--max-staleness` they are never served.
        if settings.max_staleness.is_none() {
            let callers = Arc::clone(&callers);
            tokio::spawn(async move {
                sleep(FIRST_LIST_TIMEOUT).await;
                callers
                    .store
                    .send_modify(|store| store.restore(saved.pods, saved.namespaces, saved.accounts));
                callers.update_pins();
            });
        }
        Ok(callers)
    }

    fn watch_pods(self: &Arc<Self>, node: &str) {
        let (keys, callers) = (self.settings.keys.clone(), Arc::clone(self));
        let on_event = move |event| {
            let apply = |store: &mut Store| {
                store
                    .apply_to_pods(event)
                    .then(|| store.update_bindings(&mut callers.sandboxes.lock()))
                    .is_some()
            };
            if callers.store.send_if_modified(apply) {
                callers.update_pins();
            }
        };
        let pods = Query::with_field("spec.nodeName", node);
        tokio::spawn(self.client.clone().watch(pods, move |pod| Pod::from_api(pod, &keys), on_event));
    }

    /// Updates the pins when links change, because a pin to a deleted port would block the address's next sandbox.
    async fn follow_links(self: Arc<Self>) {
        loop {
            self.reconciler.links_changed().await;
            self.update_pins();
        }
    }

    fn update_pins(&self) {
        let (store, mut sandboxes) = (self.store(), self.sandboxes.lock());
        let mut bridged = Vec::from_iter(store.bindings.sandboxes().filter(|(_, it)| it.is_bridged));
        bridged.retain(|(address, sandbox)| sandboxes.still_has(sandbox, *address).unwrap_or(true));
        // If two sandboxes have one address, the newer comes last and so gets the pin.
        bridged.sort_by_key(|(_, sandbox)| sandbox.created);
        self.reconciler.set_pins(bridged.into_iter().map(|(ip, it)| (ip, it.port.clone())).collect());
    }

    async fn save_on_change(self: Arc<Self>, node: String, file: StateFile) {
        let (mut changes, mut last, mut has_warned) = (self.changes(), Vec::new(), false);
        self.synced().await;
        loop {
            let content = file.encode(&node, &changes.borrow_and_update()).unwrap_or_default();
            let mut is_saved = content == last;
            if !is_saved {
                let writer = file.clone();
                match tokio::task::spawn_blocking(move || writer.write(&content).map(|()| content)).await {
                    Ok(Ok(written)) => (last, is_saved) = (written, true),
                    Ok(Err(error)) if !std::mem::replace(&mut has_warned, true) => tracing::warn!(
                        "Pods and their sandboxes will not be remembered over a restart: cannot write {}: {error}; \
                         mount a writable host folder there, or set --state-dir",
                        file.path.display()
                    ),
                    _ => {}
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep(SAVE_RETRY), if !is_saved => {}
            }
        }
    }

    /// A read lock on the store. Do not hold it across an `await`.
    pub fn store(&self) -> watch::Ref<'_, Store> {
        self.store.borrow()
    }

    pub fn changes(&self) -> watch::Receiver<Store> {
        self.store.subscribe()
    }

    /// `update` must return whether it changed anything.
    pub fn update_rollout(&self, update: impl FnOnce(&mut RolloutState) -> bool) {
        self.store.send_if_modified(|store| update(&mut store.rollout));
    }

    /// Waits for the first lists.
    pub async fn synced(&self) {
        drop(self.changes().wait_for(Store::is_synced).await);
    }

    /// Finds the one pod of this node that has the address. If there is none, it waits a while for the watch.
    pub async fn identify(&self, address: IpAddr) -> Result<Caller, IdentifyError> {
        let (deadline, mut changes) = (Instant::now() + self.settings.wait, self.changes());
        let is_shared = changes.borrow().pods_at(address).len() > 1;
        self.metrics.duplicates.inc_by(is_shared.into());
        let mut result = self.look_up(&changes.borrow_and_update(), address);
        self.metrics.unknown_callers.inc_by((result.is_err() && !is_shared).into());
        while result.is_err() && Instant::now() < deadline {
            drop(timeout_at(deadline, changes.changed()).await);
            result = self.look_up(&changes.borrow_and_update(), address);
        }
        self.metrics.duplicates_resolved.inc_by((is_shared && result.is_ok()).into());
        result
    }

    fn look_up(&self, store: &Store, address: IpAddr) -> Result<Caller, IdentifyError> {
        let unconfirmed = |cause: &str| IdentifyError::Unconfirmed(address, cause.to_owned());
        let unknown = |cause: &str| IdentifyError::Unknown(address, cause.to_owned());
        check_staleness(&self.client, &self.settings).map_err(unconfirmed)?;
        let owners = self.owners(store, address).map_err(|error| unconfirmed(&error.to_string()))?;
        let (pod, sandbox) = match (&owners[..], store.pods_at(address)) {
            ([owner], _) => *owner,
            ([], _) if !store.is_synced() || is_older_than(&self.client, Duration::ZERO) => {
                return Err(unconfirmed("its sandbox is new, and no API server can be asked whose it is"));
            }
            ([], []) => return Err(unknown("only this node's pods are served")),
            ([], [pod, ..]) => {
                return Err(unknown(&format!("the status of {pod} shows it, but not for this sandbox")));
            }
            (several, _) => {
                let mut names = Vec::from_iter(several.iter().map(|(pod, _)| pod.name.clone()));
                names.sort_unstable();
                return Err(IdentifyError::Ambiguous(address, names));
            }
        };
        if store.lacks_namespace_of(pod) {
            return Err(unconfirmed("its namespace has not been listed yet"));
        }
        let pin = sandbox.map_or(Ok(false), |sandbox| self.reconciler.confirm_pin(address, sandbox));
        let is_pinned = pin.map_err(|error| unconfirmed(&error.to_string()))?;
        Ok(Caller { pod: Arc::clone(pod), is_pinned })
    }

    /// The pods whose sandbox has the address now.
    fn owners<'a>(&self, store: &'a Store, address: IpAddr) -> Result<Vec<Owner<'a>>, netfilter::Error> {
        let (mut sandboxes, mut owners) = (self.sandboxes.lock(), Vec::new());
        for pod in store.pods_at(address) {
            let sandbox = match store.bindings.sandbox(pod, address) {
                Some(SandboxMatch::Own(sandbox)) if sandboxes.still_has(sandbox, address)? => Some(sandbox),
                Some(SandboxMatch::Nothing)
                    if self.settings.trusted_namespaces.contains(&pod.namespace)
                        && sandboxes.candidates(address, &mut DumpCache::default())?.is_empty() =>
                {
                    None
                }
                _ => continue,
            };
            owners.push((pod, sandbox));
        }
        // Keep only the newest sandbox: that of the address's previous pod may not have been deleted yet.
        let created = |(_, sandbox): &Owner<'_>| sandbox.and_then(|it| it.created);
        let newest = owners.iter().map(created).max();
        owners.retain(|owner| Some(created(owner)) == newest);
        Ok(owners)
    }
}
