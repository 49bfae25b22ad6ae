//! Many slow requests at once.

use std::sync::atomic::{AtomicUsize, Ordering};

/// The default number of requests at once. It is low enough that API Priority and Fairness does not reject them.
const WIDTH: usize = 16;

/// Calls `work` for each item, on several threads, and returns the results in the items' order.
pub fn parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    parallel_up_to(WIDTH, items, work)
}

/// Like [`parallel`], with at most `width` calls at once.
pub fn parallel_up_to<T: Sync, R: Send>(width: usize, items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (next, results) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..width.max(1).min(items.len()) {
            scope.spawn(|| {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for (index, item) in indices.map_while(|index| Some((index, items.get(index)?))) {
                    let result = work(item);
                    results.lock().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
