//! Binds each address in a pod's status to the sandbox that had it when that status was first seen.
//!
//! A status can outlive its sandbox by seconds or, across a reboot, by minutes. Meanwhile the address may be given
//! to another pod's sandbox, which must not be mistaken for the first pod.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::pod::Pod;
use crate::sandbox::{Candidate, DumpCache, Sandbox, Sandboxes};

/// Times in a pod's status are rounded down to whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
/// The kubelet has certainly reported the pod of a sandbox that is this old. So if only one running pod shows the
/// address and its status seems older than the sandbox, the node's clock was stepped, and the sandbox is that pod's.
const SETTLED_AGE: Duration = Duration::from_secs(600);

/// The result of looking for the sandbox at a pod's address. The variants' names are in the state file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SandboxMatch {
    /// The pod's own sandbox.
    Own(Sandbox),
    /// No sandbox has the address, or several do.
    Nothing,
    /// A sandbox that got the address after the pod's status was written.
    Newer,
    /// The pod's sandbox was found before the node last rebooted, and so is gone.
    EarlierBoot,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Binding {
    #[serde(rename = "sighting")]
    sandbox: SandboxMatch,
    /// [`Pod::started_at`] at the time of the look-up, which is repeated only after a later start.
    started_at: Option<i64>,
}

/// The sandbox of each pod, by pod UID and address.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bindings(BTreeMap<String, BTreeMap<IpAddr, Binding>>);

impl Bindings {
    pub fn sandbox(&self, pod: &Pod, address: IpAddr) -> Option<&SandboxMatch> {
        Some(&self.0.get(&pod.uid)?.get(&address)?.sandbox)
    }

    /// Each address with its sandbox, which may be gone by now.
    pub fn sandboxes(&self) -> impl Iterator<Item = (IpAddr, &Sandbox)> {
        self.0.values().flatten().filter_map(|(address, binding)| match &binding.sandbox {
            SandboxMatch::Own(sandbox) => Some((*address, sandbox)),
            _ => None,
        })
    }

    pub fn mark_rebooted(&mut self) {
        for binding in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            binding.sandbox = SandboxMatch::EarlierBoot;
        }
    }

    /// Drops the bindings of pods and addresses that are gone, and looks up the sandboxes of new or restarted pods.
    pub fn update(&mut self, pods: &[&Arc<Pod>], sandboxes: &mut Sandboxes) {
        let uids: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        let mut dumps = DumpCache::default();
        for pod in pods {
            if let Some(own) = self.0.get_mut(&pod.uid) {
                own.retain(|address, _| pod.addresses.contains(address));
            }
            for &address in &pod.addresses {
                let known = self.0.get(&pod.uid).and_then(|own| own.get(&address));
                if known.is_some_and(|known| known.started_at >= pod.started_at) {
                    continue;
                }
                let is_shared = pods.iter().any(|it| it.uid != pod.uid && it.addresses.contains(&address));
                let is_sole_claimant = pod.is_running && !pod.is_terminating && !is_shared;
                let found = match sandboxes.candidates(address, &mut dumps) {
                    Ok(candidates) => self.choose(pod, address, candidates, is_sole_claimant),
                    Err(error) => {
                        let hint = error.privilege_hint();
                        tracing::warn!("Cannot find the sandbox of the pod {pod}: {error}{hint}");
                        continue;
                    }
                };
                // If the look-up finds no sandbox of the pod's own, the pod keeps the one that it had.
                let sandbox = match (found, known.map(|known| &known.sandbox)) {
                    (found @ SandboxMatch::Own(_), _) => found,
                    (_, Some(earlier @ SandboxMatch::Own(_))) => earlier.clone(),
                    (found, _) => found,
                };
                let binding = Binding { sandbox, started_at: pod.started_at };
                self.0.entry(pod.uid.clone()).or_default().insert(address, binding);
            }
        }
    }

    /// Picks the pod's own sandbox from those that have its address.
    fn choose(
        &self,
        pod: &Pod,
        address: IpAddr,
        mut candidates: Vec<Candidate>,
        is_sole_claimant: bool,
    ) -> SandboxMatch {
        let other_owners = |sandbox: &Sandbox| {
            let has_it = |own: &BTreeMap<_, Binding>| {
                own.values().any(|it| matches!(&it.sandbox, SandboxMatch::Own(it) if it == sandbox))
            };
            let owners = self.0.iter().filter(|(uid, own)| **uid != pod.uid && has_it(own));
            Vec::from_iter(owners.map(|(_, own)| own))
        };
        // Ignore the sandbox of a pod whose status shows other addresses: it has added this address by itself.
        candidates.retain(|it| other_owners(&it.sandbox).iter().all(|own| own.contains_key(&address)));
        // The sandbox of the address's previous pod may not have been deleted yet.
        if candidates.len() > 1 {
            candidates.retain(|candidate| other_owners(&candidate.sandbox).is_empty());
        }
        let is_too_new = |age| {
            is_newer(age, pod.started_at, Timestamp::now()) && !(is_sole_claimant && age >= SETTLED_AGE)
        };
        match <[Candidate; 1]>::try_from(candidates) {
            Ok([Candidate { age: Some(age), .. }]) if is_too_new(age) => SandboxMatch::Newer,
            Ok([candidate]) => SandboxMatch::Own(candidate.sandbox),
            Err(_) => SandboxMatch::Nothing,
        }
    }
}

/// Whether an address of this age was assigned after the pod last started anything.
fn is_newer(age: Duration, started_at: Option<i64>, now: Timestamp) -> bool {
    let assigned_at = now.as_duration().as_secs_f64() - age.as_secs_f64();
    started_at.is_some_and(|start| assigned_at > start as f64 + ROUNDING.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_came_after_the_last_start_is_newer() {
        let newer =
            |age, start| is_newer(Duration::from_millis(age), start, Timestamp::from_second(10_000).unwrap());
        assert!(newer(5000, Some(9993)) && newer(599_000, Some(1)));
        assert!(!newer(5500, Some(9994)), "the start was rounded down");
        assert!(!newer(5000, None));
    }
}
