//! What every daemon shares: its lifetime, a bounded HTTP server for its status ports, Events and common metrics.

pub mod events;
mod fetch;
#[cfg(target_env = "gnu")]
mod heap;
pub mod metrics;
mod process;
mod proxy_protocol;
pub mod server;

pub use fetch::fetch;
pub use heap::trim_heap;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM and SIGINT.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Waits for either.
    pub async fn received(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Calls `start` on a runtime of one thread, and runs the tasks that it spawns until SIGTERM or SIGINT.
pub fn run_until_stopped<E: From<std::io::Error>>(start: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    run_to_end(async |mut stop| {
        start()?;
        stop.received().await;
        Ok(())
    })
}

/// Runs `main` on a runtime of one thread, for a daemon that has work to finish when it is told to stop.
pub fn run_to_end<E: From<std::io::Error>>(
    main: impl AsyncFnOnce(StopSignals) -> Result<(), E>,
) -> Result<(), E> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    #[cfg(target_env = "gnu")]
    {
        heap::share_between_threads();
        runtime.spawn(heap::keep_trimming());
    }
    let outcome = runtime.block_on(async {
        main(StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?])).await
    });
    // A look-up of a name may never return.
    runtime.shutdown_background();
    outcome
}
