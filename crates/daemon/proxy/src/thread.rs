//! Starts the proxy's threads.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Starts a named thread that runs until the process exits.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)
}

/// Waits for a message until `deadline`, and returns all that are queued. `None` once every sender is gone.
pub fn receive_all<T>(inbox: &Receiver<T>, deadline: Option<Instant>) -> Option<impl Iterator<Item = T>> {
    let timeout = deadline.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
    match inbox.recv_timeout(timeout) {
        Err(RecvTimeoutError::Disconnected) => None,
        first => Some(first.into_iter().chain(inbox.try_iter())),
    }
}
