//! Ties each address in a pod's status to the sandbox that had it when that status was first seen.
//!
//! A status can outlive its sandbox by seconds or, across a reboot, by minutes. Meanwhile the address may be given
//! to another pod's sandbox, which must not pass for the first.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Pod;
use crate::sandbox::{Holder, Listings, Sandbox, Sandboxes};

/// A status gives times in whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
/// By this age the kubelet has long reported a sandbox's pod. If only one running pod claims it, and that status seems
/// older, then the clock was set.
const SETTLED_AGE: Duration = Duration::from_secs(600);

/// What was found at a pod's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Sighting {
    Own(Sandbox),
    /// No sandbox, or several.
    Nothing,
    /// One that got the address after the pod's status was written.
    Newer,
    /// One that the node has since lost, by rebooting.
    EarlierBoot,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Binding {
    sighting: Sighting,
    /// The pod's [`Pod::started_at`] at the time. Only a later one makes it worth looking again.
    started_at: Option<i64>,
}

/// By pod UID and address.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bindings(BTreeMap<String, BTreeMap<IpAddr, Binding>>);

impl Bindings {
    pub fn sighting(&self, pod: &Pod, address: IpAddr) -> Option<&Sighting> {
        Some(&self.0.get(&pod.uid)?.get(&address)?.sighting)
    }

    /// Each address with its sandbox, which may be gone by now.
    pub fn sandboxes(&self) -> impl Iterator<Item = (IpAddr, &Sandbox)> {
        self.0.values().flatten().filter_map(|(address, binding)| match &binding.sighting {
            Sighting::Own(sandbox) => Some((*address, sandbox)),
            _ => None,
        })
    }

    pub fn note_reboot(&mut self) {
        self.0.values_mut().flat_map(BTreeMap::values_mut).for_each(|it| it.sighting = Sighting::EarlierBoot);
    }

    /// Forgets what is not in the status of these pods, and looks for the sandboxes of what is new there.
    pub fn update(&mut self, pods: &[&Arc<Pod>], sandboxes: &mut Sandboxes) {
        let uids: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        let mut listings = Listings::default();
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
                let found = match sandboxes.holders(address, &mut listings) {
                    Ok(holders) => self.judge(pod, address, holders, is_sole_claimant),
                    Err(error) => {
                        tracing::warn!(
                            "Cannot find the sandbox of the pod {pod}: {error}{}",
                            error.privilege_hint()
                        );
                        continue;
                    }
                };
                let sighting = match (found, known.map(|known| &known.sighting)) {
                    (Sighting::Nothing | Sighting::Newer, Some(own @ Sighting::Own(_))) => own.clone(),
                    (found, _) => found,
                };
                let binding = Binding { sighting, started_at: pod.started_at };
                self.0.entry(pod.uid.clone()).or_default().insert(address, binding);
            }
        }
    }

    fn judge(
        &self,
        pod: &Pod,
        address: IpAddr,
        mut holders: Vec<Holder>,
        is_sole_claimant: bool,
    ) -> Sighting {
        let other_owners = |sandbox: &Sandbox| {
            let has_it = |own: &BTreeMap<_, Binding>| {
                own.values().any(|it| matches!(&it.sighting, Sighting::Own(it) if it == sandbox))
            };
            Vec::from_iter(
                self.0.iter().filter(|(uid, own)| **uid != pod.uid && has_it(own)).map(|(_, own)| own),
            )
        };
        // That of a pod with other addresses has only borrowed this one.
        holders.retain(|holder| other_owners(&holder.sandbox).iter().all(|own| own.contains_key(&address)));
        // That of the address's last pod may linger.
        if holders.len() > 1 {
            holders.retain(|holder| other_owners(&holder.sandbox).is_empty());
        }
        let is_anothers = |age| {
            is_newer(age, pod.started_at, Timestamp::now()) && !(is_sole_claimant && age >= SETTLED_AGE)
        };
        match <[Holder; 1]>::try_from(holders) {
            Ok([Holder { age: Some(age), .. }]) if is_anothers(age) => Sighting::Newer,
            Ok([holder]) => Sighting::Own(holder.sandbox),
            Err(_) => Sighting::Nothing,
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
        let judge =
            |age, start| is_newer(Duration::from_millis(age), start, Timestamp::from_second(10_000).unwrap());
        assert!(judge(5000, Some(9993)) && judge(599_000, Some(1)));
        assert!(!judge(5500, Some(9994)), "the start was rounded down");
        assert!(!judge(5000, None));
    }
}
