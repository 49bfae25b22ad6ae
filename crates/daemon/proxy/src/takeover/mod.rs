//! Keeps our rules in the shared tables, takes over from kube-proxy, and lives beside one that still runs.
//!
//! While kube-proxy runs, its rules are right and are left alone. Once it has stopped they go stale, so ours take
//! their place, always after our own tables are complete.

pub mod ipvs;
mod rival;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use netfilter::Family;
use netfilter::nft::Connection;
use proxy_config::Mode;

use crate::engine::Input;
use crate::events::Recorder;
use crate::health::Health;
use crate::metrics::Metrics;
use crate::web::Port;
use host::shared::Settings;
use worker::Worker;

enum Signal {
    /// Our tables are complete, and the shared rules should follow from these settings.
    Settings(Settings),
    Change,
    Port(Port, bool),
    Edit(Edit),
}

/// Someone else's change to a shared table in nftables.
pub struct Edit {
    /// Who made it. `None` if events were lost, and anyone may have.
    pub process: Option<String>,
    /// Whether it changed chains in which kube-proxy translates.
    pub looks_like_kube_proxy: bool,
    /// Whether it changed our own tables too, whose repair is then the one that is counted.
    pub touches_our_tables: bool,
}

impl Edit {
    pub const UNKNOWN: Self = Self { process: None, looks_like_kube_proxy: false, touches_our_tables: false };
}

/// What our own tables must take into account.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conditions {
    pub has_ipvs_leftovers: bool,
    /// The mode that the shared rules are for. `None` while they cannot be written.
    pub shared_mode: Option<Mode>,
}

/// What the takeover thread works with.
pub struct Parts {
    pub connection: Connection,
    pub families: Vec<Family>,
    pub settings: Settings,
    pub engine: mpsc::Sender<Input>,
    pub events: Recorder,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
}

/// Tells the takeover thread what happens.
#[derive(Clone)]
pub struct Takeover {
    signals: mpsc::Sender<Signal>,
    has_rival: Arc<AtomicBool>,
}

impl Takeover {
    /// Writes the shared rules if it can already, since our tables depend on them.
    pub fn start(parts: Parts) -> std::io::Result<(Self, Conditions)> {
        let (signals, inbox) = mpsc::channel();
        let takeover = Self { signals, has_rival: Arc::default() };
        let mut worker = Worker::new(parts, Arc::clone(&takeover.has_rival));
        let conditions = worker.prepare();
        crate::spawn_thread("takeover", move || worker.run(&inbox))?;
        Ok((takeover, conditions))
    }

    /// The first call also says that our tables are complete.
    pub fn note_settings(&self, settings: Settings) {
        let _ = self.signals.send(Signal::Settings(settings));
    }

    /// We changed a route, so a rival that runs will too.
    pub fn note_change(&self) {
        if self.has_rival.load(Ordering::Relaxed) {
            let _ = self.signals.send(Signal::Change);
        }
    }

    /// Whether one of kube-proxy's ports is taken is the best sign of whether it runs.
    pub fn note_port(&self, port: Port, is_taken: bool) {
        let _ = self.signals.send(Signal::Port(port, is_taken));
    }

    pub fn note_edit(&self, edit: Edit) {
        let _ = self.signals.send(Signal::Edit(edit));
    }
}
