//! Pods that were listed once, and are then looked up for many Services.

use std::collections::HashMap;

use model::StringMap;

use crate::pods::Pod;

/// Without labels a look-up only serves to suggest a near miss, so it returns at most this many pods.
const MAX_UNSELECTED: usize = 500;

pub struct PodIndex<'a> {
    /// The pods that have a label, or any with `None`: in each namespace, and in all with the empty one.
    pods: HashMap<Key<'a>, Vec<&'a Pod>>,
}

type Key<'a> = (&'a str, Option<(&'a String, &'a String)>);

impl<'a> PodIndex<'a> {
    pub fn new(all: &'a [Pod]) -> Self {
        let mut pods = HashMap::<_, Vec<_>>::new();
        for pod in all {
            for label in pod.labels.iter().map(Some).chain([None]) {
                for namespace in [pod.namespace.as_str(), ""] {
                    pods.entry((namespace, label)).or_default().push(pod);
                }
            }
        }
        Self { pods }
    }

    /// The pods that have all these labels. An empty `namespace` stands for all.
    pub fn list(&self, namespace: &str, labels: &StringMap) -> Vec<Pod> {
        let index: &HashMap<Key<'_>, _> = &self.pods;
        let with = |label| index.get(&(namespace, label)).map_or(&[][..], Vec::as_slice);
        let Some(fewest) = labels.iter().map(|label| with(Some(label))).min_by_key(|pods| pods.len()) else {
            return with(None).iter().take(MAX_UNSELECTED).copied().cloned().collect();
        };
        let has_all = |pod: &&Pod| labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value));
        fewest.iter().copied().filter(has_all).cloned().collect()
    }
}
