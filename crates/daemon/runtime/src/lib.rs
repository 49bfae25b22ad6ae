//! What every daemon shares: the tokio runtime and its signals, a small HTTP server and client, Events, common
//! metrics, and the lock on a node's rules.

pub mod events;
mod fetch;
mod heap;
pub mod metrics;
pub mod ownership;
mod process;
mod proxy_protocol;
pub mod server;

pub use fetch::{fetch, send_request};
pub use heap::trim_heap;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM and SIGINT.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Waits for either signal.
    pub async fn received(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Calls `start` on a single-threaded runtime, and runs the tasks that it spawns until SIGTERM or SIGINT.
pub fn run_until_stopped<E: From<std::io::Error>>(start: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    run_to_end(async |mut stop| {
        start()?;
        stop.received().await;
        Ok(())
    })
}

/// Runs `main` on a single-threaded runtime, for a daemon that has work to finish when it is told to stop.
pub fn run_to_end<E: From<std::io::Error>>(
    main: impl AsyncFnOnce(StopSignals) -> Result<(), E>,
) -> Result<(), E> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    heap::use_one_arena();
    logging::write_in_background()?;
    runtime.spawn(heap::trim_periodically());
    let outcome = runtime.block_on(async {
        main(StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?])).await
    });
    // Do not wait for blocking tasks: a DNS look-up may never return.
    runtime.shutdown_background();
    outcome
}
