//! Shares one allocation among equal lists. Most Services have the same few lists of ports.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

pub(crate) struct Interner<T>(HashSet<Arc<[T]>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: Eq + Hash> Interner<T> {
    /// Replaces `list` with an equal one that is already in use, if there is one.
    pub fn share(&mut self, list: &mut Arc<[T]>) {
        if let Some(known) = self.0.get(list) {
            return list.clone_from(known);
        }
        // Forget unused lists only before growing, and leave room, so that the work for each call stays constant.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|known| Arc::strong_count(known) > 1);
            self.0.reserve(self.0.len());
        }
        self.0.insert(Arc::clone(list));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_in_use_is_shared_and_unused_ones_do_not_pile_up() {
        let mut interner = Interner::default();
        let mut shared = |number: u32| {
            let mut list = Arc::from([number]);
            interner.share(&mut list);
            list
        };
        let kept = shared(0);
        (1..10_000).for_each(|number| drop(shared(number)));
        assert!(Arc::ptr_eq(&kept, &shared(0)));
        assert!(interner.0.len() < 16, "{}", interner.0.len());
    }
}
