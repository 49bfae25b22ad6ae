//! The thread that tells the engine and the takeover thread about other processes' changes to nftables.

use std::collections::HashMap;
use std::time::Duration;

use dataplane::{Suspects, sets};
use host::shared;
use netfilter::nft::{Change, Monitor, Mute, PortId, Table, Touched};
use netfilter::{Error, Family};

use crate::input::{Input, Inputs};
use crate::takeover::{Edit, Signal, Takeover};

/// Subscribes to the changes that are not made through `own` connections.
pub fn open(own: &[PortId]) -> Result<Monitor, Error> {
    Monitor::open(own, &[&sets::table(Family::Ipv4).name, shared::KUBE_PROXY_TABLE])
}

/// Starts the monitor's thread, and returns the handle that suspends it.
pub fn start(monitor: Monitor, engine: Inputs, takeover: Takeover) -> std::io::Result<Mute> {
    // The flush that makes a load fail has removed the shared rules too.
    let for_mute = takeover.clone();
    let mute = monitor.mute(move || for_mute.send(Signal::Edit(Edit::UNKNOWN)));
    crate::thread::spawn("monitor", move || relay_kernel_events(monitor, &engine, &takeover))?;
    Ok(mute)
}

fn relay_kernel_events(mut monitor: Monitor, engine: &Inputs, takeover: &Takeover) {
    loop {
        match monitor.wait() {
            Ok(Change::Committed { tables, chains, details, process, .. }) => {
                let ours = tables.iter().find(|table| is_ours(table));
                if shared::may_affect_shared_rules(&tables, &chains) {
                    takeover.send(Signal::Edit(Edit {
                        process: Some(process.clone()),
                        looks_like_kube_proxy: shared::looks_like_kube_proxy(&tables, &chains),
                        touches_our_tables: ours.is_some(),
                    }));
                }
                match (
                    ours.map(|table| format!("{process} changed the table {table}")),
                    details.map(suspects),
                ) {
                    (_, Some(suspects)) if suspects.is_empty() => {}
                    (Some(cause), Some(suspects)) => engine.send(Input::Edited(cause, suspects)),
                    (Some(cause), None) => engine.send(Input::EventsLost(cause)),
                    (None, _) => {}
                }
            }
            Ok(Change::Overflow(cause)) => {
                takeover.send(Signal::Edit(Edit::UNKNOWN));
                engine.send(Input::EventsLost(cause.to_owned()));
            }
            Err(error) => {
                std::thread::sleep(Duration::from_secs(1));
                takeover.send(Signal::Edit(Edit::UNKNOWN));
                engine.send(Input::EventsLost(error.to_string()));
            }
        }
    }
}

fn is_ours(table: &Table) -> bool {
    *table == sets::table(table.family)
}

fn suspects(details: HashMap<Table, Touched>) -> Suspects {
    let mut suspects = Suspects::default();
    for (table, touched) in details.into_iter().filter(|(table, _)| is_ours(table)) {
        suspects.merge(Suspects::of(table.family, touched));
    }
    suspects
}
