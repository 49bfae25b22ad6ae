//! Puts the rules, the lock and the pins back whenever something changes them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::{self, Change, Connection, Interface};
use netfilter::route::{self, Routing, Topic};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Pins, Redirect, install, lock, pins, rules};
use crate::Error;
use crate::health::{Condition, Health};
use crate::metrics::Metrics;

/// Bounds the work when something else keeps undoing ours.
const REPAIR_SPACING: Duration = Duration::from_millis(20);
const RETRY_SPACING: Duration = Duration::from_secs(1);

pub struct Keeper {
    redirect: Redirect,
    nftables: Mutex<Nftables>,
    links: Notify,
    health: Arc<Health>,
    metrics: Arc<Metrics>,
}

struct Nftables {
    connection: Connection,
    pins: Pins,
    /// The kernel's count of others' changes when the pins were last found right.
    pinned_at: Option<u32>,
}

impl Keeper {
    /// Installs everything, and starts the two threads that wait for the kernel's news.
    pub fn start(redirect: Redirect, health: Arc<Health>, metrics: Arc<Metrics>) -> Result<Arc<Self>, Error> {
        let (mut connection, mut routing) = (Connection::open()?, Routing::open()?);
        // Listening first leaves no moment in which a flush would go unheard.
        let tables = nft::Monitor::open(&[connection.author()])?;
        let routes = route::Monitor::open(&[Topic::Links, Topic::Rules])?;
        install(&mut connection, &mut routing, &redirect)?;
        let nftables = Mutex::new(Nftables { connection, pins: Pins::new(), pinned_at: None });
        let keeper = Arc::new(Self { redirect, nftables, links: Notify::new(), health, metrics });
        // Those of a run that crashed may name ports that are gone.
        keeper.set_pins(Pins::new());
        let (for_tables, for_lock) = (Arc::clone(&keeper), Arc::clone(&keeper));
        std::thread::Builder::new()
            .name("redirect".to_owned())
            .spawn(move || for_tables.keep_tables(tables))?;
        std::thread::Builder::new()
            .name("lock".to_owned())
            .spawn(move || for_lock.keep_lock(routes, routing))?;
        Ok(keeper)
    }

    /// Waits until links may have changed.
    pub async fn links_changed(&self) {
        self.links.notified().await;
    }

    /// Replaces the pins. A failure shows in [`Self::confirm_pin`].
    pub fn set_pins(&self, pins: Pins) {
        let mut nftables = self.nftables.lock();
        if self.redirect.verifies_source && nftables.pins != pins {
            (nftables.pins, nftables.pinned_at) = (pins, None);
        }
        if nftables.pinned_at.is_none() {
            drop(nftables.write_pins(&self.redirect));
        }
    }

    /// Makes sure that the kernel ties `address` to `port` right now. `false` if sources are not to be verified.
    pub fn confirm_pin(&self, address: IpAddr, port: &str) -> Result<bool, String> {
        if !self.redirect.verifies_source {
            return Ok(false);
        }
        let mut nftables = self.nftables.lock();
        if nftables.pins.get(&address).is_none_or(|pinned| pinned != port)
            || Interface::new(port, false).is_none()
        {
            return Err(format!("its address is not pinned to the bridge port {port:?}"));
        }
        nftables.write_pins(&self.redirect).map(|()| true).map_err(|error| {
            format!(
                "its address cannot be pinned to its bridge port ({error}); use a kernel with \
                 CONFIG_NF_TABLES_BRIDGE, or drop NET_RAW from all pods and pass --verify-source=false"
            )
        })
    }

    /// Other programs' rules that redirect requests to the daemon.
    pub fn foreign_redirections(&self) -> Result<Vec<netfilter::redirect::Redirection>, netfilter::Error> {
        let (connection, mut found) = (&mut self.nftables.lock().connection, Vec::new());
        for family in Family::ALL.into_iter().filter(|family| super::kernel_has(*family)) {
            found.extend(netfilter::redirect::find(connection, family, rules::TABLE_NAME)?);
        }
        found.retain(|it| {
            it.port == self.redirect.port && self.redirect.metadata.iter().any(|to| to.ip() == it.destination)
        });
        Ok(found)
    }

    fn keep_tables(&self, mut monitor: nft::Monitor) -> ! {
        loop {
            let cause = next_disturbance(&mut monitor);
            self.repair(Condition::Redirect, "the redirect", &cause, || {
                let mut nftables = self.nftables.lock();
                // The pins go first, so that no request is let in ahead of them.
                drop(nftables.write_pins(&self.redirect));
                rules::reconcile(&mut nftables.connection, &self.redirect)
            });
        }
    }

    fn keep_lock(&self, mut monitor: route::Monitor, mut routing: Routing) -> ! {
        loop {
            if monitor.wait().is_err() {
                std::thread::sleep(RETRY_SPACING);
            }
            self.links.notify_one();
            let reconcile = || lock::reconcile(&mut routing, &self.redirect);
            self.repair(Condition::Lock, "the routing rules", "something removed one", reconcile);
        }
    }

    /// Tries until it works. `reconcile` returns whether it changed anything.
    fn repair(
        &self,
        condition: Condition,
        what: &str,
        cause: &str,
        mut reconcile: impl FnMut() -> Result<bool, netfilter::Error>,
    ) {
        let was_needed = loop {
            match reconcile() {
                Ok(was_needed) => break was_needed,
                Err(error) => {
                    self.health.report(
                        condition,
                        Some(format!("{what} cannot be repaired: {}", Error::from(error))),
                    );
                    std::thread::sleep(RETRY_SPACING);
                }
            }
        };
        self.health.set(condition, None);
        if was_needed {
            self.metrics.repairs.inc();
            tracing::warn!("Repaired {what} after {cause}");
            std::thread::sleep(REPAIR_SPACING);
        }
    }
}

impl Nftables {
    /// It costs one request while nobody else has changed nftables.
    fn write_pins(&mut self, redirect: &Redirect) -> Result<(), netfilter::Error> {
        let generation = Some(self.connection.foreign_generation()?);
        if self.pinned_at != generation {
            for family in Family::ALL {
                pins::wanted(redirect, &self.pins, family).reconcile(&mut self.connection)?;
            }
            self.pinned_at = generation;
        }
        Ok(())
    }
}

fn next_disturbance(monitor: &mut nft::Monitor) -> String {
    loop {
        match monitor.wait() {
            Ok(Change::Committed { tables, bridge_tables, process, .. }) => {
                let is_touched =
                    |it| tables.contains(&rules::table(it)) || bridge_tables.contains(&*pins::table(it).name);
                if Family::ALL.into_iter().any(is_touched) {
                    return format!("{process} changed it");
                }
            }
            Ok(Change::Overflow) => return "more changes to nftables than could be followed".to_owned(),
            Err(error) => {
                std::thread::sleep(RETRY_SPACING);
                return format!("a time without news ({error})");
            }
        }
    }
}
