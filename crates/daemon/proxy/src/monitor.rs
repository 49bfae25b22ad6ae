//! The thread that tells the engine and the takeover thread about other processes' changes to nftables.

use std::sync::mpsc;
use std::time::Duration;

use dataplane::sets;
use host::shared;
use netfilter::nft::{Change, Monitor};

use crate::input::Input;
use crate::takeover::{Edit, Signal, Takeover};

/// Starts the monitor's thread.
pub fn start(monitor: Monitor, engine: mpsc::Sender<Input>, takeover: Takeover) -> std::io::Result<()> {
    crate::thread::spawn("monitor", move || relay_kernel_events(monitor, &engine, &takeover))
}

fn relay_kernel_events(mut monitor: Monitor, engine: &mpsc::Sender<Input>, takeover: &Takeover) {
    loop {
        let drift = match monitor.wait() {
            Ok(Change::Committed { tables, chains, process, .. }) => {
                let ours = tables.iter().find(|table| **table == sets::table(table.family));
                if shared::may_affect_shared_rules(&tables, &chains) {
                    takeover.send(Signal::Edit(Edit {
                        process: Some(process.clone()),
                        looks_like_kube_proxy: shared::looks_like_kube_proxy(&tables, &chains),
                        touches_our_tables: ours.is_some(),
                    }));
                }
                ours.map(|table| format!("{process} changed the table {table}"))
            }
            Ok(Change::Overflow) => {
                takeover.send(Signal::Edit(Edit::UNKNOWN));
                Some("nftables changed faster than its events could be read".to_owned())
            }
            Err(error) => {
                std::thread::sleep(Duration::from_secs(1));
                Some(error.to_string())
            }
        };
        if drift.is_some_and(|cause| engine.send(Input::Drift(cause)).is_err()) {
            return;
        }
    }
}
