//! Repairs the nftables rules, the routing rules and the pins whenever another program changes them.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use iam_config::Redirect;
use netfilter::Family;
use netfilter::nft::{self, Change, Connection, Interface};
use netfilter::redirect::Redirection;
use netfilter::route::{self, Routing, Topic};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::pins::{self, Pins};
use super::{commands, kernel, policy_routing, rules};
use crate::Error;
use crate::health::{Condition, Readiness};
use crate::metrics::Metrics;
use crate::sandbox::Sandbox;

/// The pause after a repair. It bounds the CPU time used when another program keeps deleting the rules.
const REPAIR_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Why the source address of a pod on a bridge cannot be trusted.
#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("its address is not pinned to the bridge port {0:?}")]
    Missing(String),
    #[error(
        "its address cannot be pinned to its bridge port ({0}); use a kernel with CONFIG_NF_TABLES_BRIDGE, or drop \
         NET_RAW from all pods and pass --verify-source=false"
    )]
    Kernel(#[from] netfilter::Error),
}

pub struct Reconciler {
    redirect: Redirect,
    nftables: Mutex<Nftables>,
    links: Notify,
    readiness: Arc<Readiness>,
    repairs: prometheus::IntCounter,
}

struct Nftables {
    connection: Connection,
    pins: Pins,
    /// The count of other programs' commits when the installed pins were last verified. `None` if `pins` has changed.
    pinned_at: Option<u32>,
}

impl Reconciler {
    /// Installs the rules, and starts one thread that monitors nftables and one that monitors links and routing rules.
    pub fn start(
        redirect: &Redirect,
        readiness: &Arc<Readiness>,
        metrics: &Metrics,
    ) -> Result<Arc<Self>, Error> {
        let (mut connection, mut routing) = (Connection::open()?, Routing::open()?);
        // Subscribe before installing, so that no flush is missed in between.
        let own = [rules::table(Family::Ipv4), pins::table(Family::Ipv4), pins::table(Family::Ipv6)];
        let tables = nft::Monitor::open(&[connection.author()], &own.each_ref().map(|table| &*table.name))?;
        let routes = route::Monitor::open(&[Topic::Links, Topic::Rules])?;
        commands::install(&mut connection, &mut routing, redirect)?;
        let this = Arc::new(Self {
            redirect: redirect.clone(),
            nftables: Mutex::new(Nftables { connection, pins: Pins::new(), pinned_at: None }),
            links: Notify::new(),
            readiness: Arc::clone(readiness),
            repairs: metrics.repairs.clone(),
        });
        // Remove any pins that a crashed run left, because their ports may be gone.
        this.set_pins(Pins::new());
        let (for_tables, for_routing) = (Arc::clone(&this), Arc::clone(&this));
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        named("nft-monitor").spawn(move || for_tables.monitor_tables(tables))?;
        named("route-monitor").spawn(move || for_routing.monitor_routing(routes, routing))?;
        Ok(this)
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

    /// Verifies that the kernel pins `address` to the sandbox's bridge port right now. Returns `false` if no pin is
    /// needed, because the sandbox is not on a bridge or `--verify-source` is off.
    pub fn confirm_pin(&self, address: IpAddr, sandbox: &Sandbox) -> Result<bool, PinError> {
        if !sandbox.is_bridged || !self.redirect.verifies_source {
            return Ok(false);
        }
        let (mut nftables, port) = (self.nftables.lock(), &sandbox.port);
        // A port whose name nftables cannot match gets no rule.
        if nftables.pins.get(&address) != Some(port) || Interface::new(port, false).is_none() {
            return Err(PinError::Missing(port.clone()));
        }
        nftables.write_pins(&self.redirect)?;
        Ok(true)
    }

    /// Other programs' rules that redirect metadata requests to the agent's port.
    pub fn foreign_redirections(&self) -> Result<Vec<Redirection>, netfilter::Error> {
        let (connection, mut found) = (&mut self.nftables.lock().connection, Vec::new());
        for family in Family::ALL.into_iter().filter(|family| kernel::supports(*family)) {
            found.extend(netfilter::redirect::find(connection, family, rules::TABLE_NAME)?);
        }
        found.retain(|it| {
            it.port == self.redirect.port && self.redirect.metadata.iter().any(|to| to.ip() == it.destination)
        });
        Ok(found)
    }

    fn monitor_tables(&self, mut monitor: nft::Monitor) -> ! {
        loop {
            let cause = next_change(&mut monitor);
            self.repair(Condition::Redirect, "the redirect", &cause, || {
                let mut nftables = self.nftables.lock();
                // Repair the pins first, so that no unverified request is redirected to the agent.
                drop(nftables.write_pins(&self.redirect));
                rules::reconcile(&mut nftables.connection, &self.redirect)
            });
        }
    }

    fn monitor_routing(&self, mut monitor: route::Monitor, mut routing: Routing) -> ! {
        loop {
            if monitor.wait().is_err() {
                thread::sleep(RETRY_INTERVAL);
            }
            self.links.notify_one();
            let reconcile = || policy_routing::reconcile(&mut routing, &self.redirect);
            self.repair(Condition::RoutingRules, "the routing rules", "something removed one", reconcile);
        }
    }

    /// Calls `reconcile`, which returns whether it changed anything, until it succeeds. Meanwhile the agent is unready.
    fn repair(
        &self,
        condition: Condition,
        what: &str,
        cause: &str,
        mut reconcile: impl FnMut() -> Result<bool, netfilter::Error>,
    ) {
        let mut result = reconcile();
        while let Err(error) = result {
            let problem = format!("{what} cannot be repaired: {}", Error::from(error));
            self.readiness.report(condition, Some(problem));
            thread::sleep(RETRY_INTERVAL);
            result = reconcile();
        }
        self.readiness.report(condition, None);
        if matches!(result, Ok(true)) {
            self.repairs.inc();
            tracing::warn!("Repaired {what} after {cause}");
            thread::sleep(REPAIR_INTERVAL);
        }
    }
}

impl Nftables {
    /// Makes sure that the pins are installed. That takes only one netlink request if no other program has committed.
    fn write_pins(&mut self, redirect: &Redirect) -> Result<(), netfilter::Error> {
        let generation = Some(self.connection.foreign_generation()?);
        if self.pinned_at != generation {
            for family in Family::ALL {
                pins::desired(redirect, &self.pins, family).reconcile(&mut self.connection)?;
            }
            self.pinned_at = generation;
        }
        Ok(())
    }
}

/// Waits until the agent's tables may have changed, and returns the cause for the log.
fn next_change(monitor: &mut nft::Monitor) -> String {
    loop {
        match monitor.wait() {
            Ok(Change::Committed { tables, bridge_tables, process, .. }) => {
                let is_touched =
                    |it| tables.contains(&rules::table(it)) || bridge_tables.contains(&*pins::table(it).name);
                if Family::ALL.into_iter().any(is_touched) {
                    return format!("{process} changed it");
                }
            }
            Ok(Change::Overflow(cause)) => return cause.to_owned(),
            Err(error) => {
                thread::sleep(RETRY_INTERVAL);
                return format!("an error in monitoring nftables ({error})");
            }
        }
    }
}
