//! Limits on open connections, past which the oldest is closed.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Empty queues are dropped when there are this many, or twice as many as the last time left.
const MIN_EVICTION_THRESHOLD: usize = 1024;

/// A limit on the connections that have the same key.
pub struct Slots<K> {
    limit: usize,
    state: Mutex<State<K>>,
}

struct State<K> {
    queues: HashMap<K, VecDeque<oneshot::Sender<()>>>,
    queues_after_eviction: usize,
}

impl<K: Eq + Hash> Slots<K> {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: State { queues: HashMap::new(), queues_after_eviction: 0 }.into() }
    }

    /// Takes a slot, which is held until the result is dropped. The result completes if the slot goes to a newer
    /// connection.
    pub fn take(&self, key: K) -> oneshot::Receiver<()> {
        let (State { queues, queues_after_eviction }, (sender, slot)) =
            (&mut *self.state.lock(), oneshot::channel());
        if queues.len() >= MIN_EVICTION_THRESHOLD.max(2 * *queues_after_eviction) {
            queues.retain(|_, queue| !queue.iter().all(oneshot::Sender::is_closed));
            *queues_after_eviction = queues.len();
        }
        let queue = queues.entry(key).or_default();
        queue.retain(|holder| !holder.is_closed());
        if queue.len() >= self.limit {
            queue.pop_front();
        }
        queue.push_back(sender);
        slot
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError::{Closed, Empty};

    use super::*;

    #[test]
    fn only_the_oldest_holder_of_a_full_key_loses_its_slot() {
        let slots = Slots::new(2);
        let (mut other, mut oldest) = (slots.take(0), slots.take(1));
        (1..5000).for_each(|key| drop(slots.take(key)));
        assert_eq!(oldest.try_recv(), Err(Empty));
        let mut newer = [slots.take(1), slots.take(1)];
        assert_eq!([&mut oldest, &mut other].map(|it| it.try_recv()), [Err(Closed), Err(Empty)]);
        assert_eq!(newer[0].try_recv(), Err(Empty));
        assert!(slots.state.lock().queues.len() <= MIN_EVICTION_THRESHOLD);
    }
}
