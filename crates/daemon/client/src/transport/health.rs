//! How a connection's server is doing, as seen by all who use the connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Good,
    /// A ping is overdue.
    Silent,
    /// It is not ready, and was taken for want of any that is.
    Unready(String),
    /// It answers, but a watch cannot get what it needs from it.
    Useless(String),
    Closed(String),
}

/// One connection's health. Copies share it.
#[derive(Clone, Default)]
pub struct Vitals {
    health: watch::Sender<Health>,
    /// Set by each piece of an answer, because a ping's answer may queue behind a long list.
    heard: Arc<AtomicBool>,
}

impl Vitals {
    pub fn get(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Closed is final, and a server that was found wanting is not excused by answering a ping.
    pub fn set(&self, new: Health) {
        self.health.send_if_modified(|current| {
            let changes = match current {
                Health::Closed(_) => false,
                Health::Unready(_) | Health::Useless(_) => matches!(new, Health::Closed(_)),
                _ => *current != new,
            };
            if changes {
                *current = new;
            }
            changes
        });
    }

    pub async fn when(&self, is_awaited: impl FnMut(&Health) -> bool) -> Health {
        // This cannot fail while we hold a sender.
        self.health
            .subscribe()
            .wait_for(is_awaited)
            .await
            .map_or(Health::Closed(String::new()), |it| it.clone())
    }

    pub async fn closed(&self) -> String {
        match self.when(|health| matches!(health, Health::Closed(_))).await {
            Health::Closed(reason) => reason,
            _ => String::new(),
        }
    }

    pub fn note_heard(&self) {
        self.heard.store(true, Ordering::Relaxed);
    }

    /// Whether anything was heard since the last call.
    pub fn take_heard(&self) -> bool {
        self.heard.swap(false, Ordering::Relaxed)
    }
}
