//! The health of a connection's server, which all users of the connection share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;

/// Each string is the reason, for the log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Good,
    /// The reply to an HTTP/2 ping is overdue.
    Unresponsive,
    /// The server fails its readiness probe, and is used only because no server passes.
    Unready(String),
    /// The server responds, but a watch on it keeps failing or has stalled.
    Failing(String),
    Closed(String),
}

/// One connection's [`Health`]. Clones share it.
#[derive(Clone, Default)]
pub struct SharedHealth {
    health: watch::Sender<Health>,
    /// Set whenever data arrives. That shows the server to be alive while a ping's reply waits behind a long list.
    has_activity: Arc<AtomicBool>,
}

impl SharedHealth {
    pub fn get(&self) -> Health {
        self.health.borrow().clone()
    }

    /// `Closed` is final. `Unready` and `Failing` can only become `Closed`, so a ping's reply does not clear them.
    pub fn set(&self, new: Health) {
        self.health.send_if_modified(|current| match (&*current, &new) {
            (Health::Good | Health::Unresponsive, _)
            | (Health::Unready(_) | Health::Failing(_), Health::Closed(_)) => {
                std::mem::replace(current, new) != *current
            }
            _ => false,
        });
    }

    /// Waits until `condition` holds, and returns the health.
    pub async fn wait_for(&self, condition: impl FnMut(&Health) -> bool) -> Health {
        // The wait cannot fail, because `self` holds a sender.
        self.health.subscribe().wait_for(condition).await.map(|health| health.clone()).unwrap_or_default()
    }

    /// Waits until the connection is closed, and returns why.
    pub async fn closed(&self) -> String {
        match self.wait_for(|health| matches!(health, Health::Closed(_))).await {
            Health::Closed(reason) => reason,
            _ => String::new(),
        }
    }

    pub fn record_activity(&self) {
        self.has_activity.store(true, Ordering::Relaxed);
    }

    /// Whether any data has arrived since the last call.
    pub fn take_activity(&self) -> bool {
        self.has_activity.swap(false, Ordering::Relaxed)
    }
}
