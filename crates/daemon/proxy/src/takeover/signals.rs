//! The messages that other threads send to the takeover thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use host::shared::Settings;

use crate::web::Port;

pub enum Signal {
    /// The settings for the shared rules. The first of these also says that nodegate's own tables are complete.
    Settings(Settings),
    /// The engine changed a route, so a running kube-proxy should soon change its rules too.
    RouteChanged,
    /// Whether another process listens on one of the status ports, which is the best sign of a running kube-proxy.
    PortTaken(Port, bool),
    Edit(Edit),
}

/// Another process's change to a shared table in nftables.
pub struct Edit {
    /// The process that made the change. `None` if events were lost.
    pub process: Option<String>,
    /// Whether the change was to chains that hold kube-proxy's NAT rules.
    pub looks_like_kube_proxy: bool,
    /// Whether nodegate's own tables changed too. The engine then counts the repair, so it must not be counted
    /// twice.
    pub touches_our_tables: bool,
}

impl Edit {
    pub const UNKNOWN: Self = Self { process: None, looks_like_kube_proxy: false, touches_our_tables: false };
}

/// A handle for sending to the takeover thread.
#[derive(Clone)]
pub struct Takeover {
    pub(super) signals: mpsc::Sender<Signal>,
    pub(super) has_rival: Arc<AtomicBool>,
}

impl Takeover {
    pub fn send(&self, signal: Signal) {
        // The thread runs until the process exits.
        let _ = self.signals.send(signal);
    }

    /// Sends [`Signal::RouteChanged`], but only while a rival runs, so that the thread is not woken for every
    /// change.
    pub fn note_change(&self) {
        if self.has_rival.load(Ordering::Relaxed) {
            self.send(Signal::RouteChanged);
        }
    }
}
