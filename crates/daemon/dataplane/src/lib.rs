//! Turns routes into nftables transactions that hold only what changed.
//!
//! This is the whole seam between routing and the kernel: [`Dataplane::reconcile`] to start or to repair,
//! [`Dataplane::apply`] for each change, and [`Dataplane::set_layout`] when the node's settings change.

mod affinity;
mod batcher;
mod entries;
pub mod installed;
pub mod intent;
mod ladder;
pub mod layout;
mod reconcile;
pub mod sets;
mod slots;
mod unblock;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use netfilter::nft::{Connection, Operation, Set, Snapshot, Transaction};
use netfilter::{Error, Family};
use routing::{Action, Frontend, Route, ServiceName, Update};

pub use affinity::EndpointId;
use batcher::{Batcher, MAX_WEIGHT};
pub use batcher::{Kernel, Written};
use entries::Entries;
pub use layout::{Layout, PodTraffic, Sharing};
use reconcile::NodeReport;
pub use unblock::unblock;

/// This many Services are loaded at once even if they have affinity, so the essential ones never wait.
const PROMPT_SERVICES: usize = 16;

/// What one family's table holds, if it exists.
pub type Found = (Family, Option<Snapshot>);

/// Reads our tables of these families.
pub fn read_tables(connection: &mut Connection, families: &[Family]) -> Result<Vec<Found>, Error> {
    let sets = sets::all();
    families.iter().map(|family| Ok((*family, connection.snapshot(&sets::table(*family), &sets)?))).collect()
}

/// Where a table has only the copy of a set, as after `nft` has restored it, makes the set from that. The rules can
/// then move to it with no connection and no client's affinity lost. Returns the tables as they now are.
pub fn adopt_copies(connection: &mut Connection, mut found: Vec<Found>) -> Result<Vec<Found>, Error> {
    for (family, snapshot) in &mut found {
        let (table, sets) = (sets::table(*family), sets::all());
        let is_copied = |set: &&&Set| snapshot.as_ref().is_some_and(|it| it.has_only_a_copy_of(set));
        let copied: Vec<_> = sets.iter().filter(is_copied).collect();
        for set in &copied {
            // Reconciliation makes the set too, only not without a gap.
            if let Err(error) = connection.fill_from_copy(&table, set) {
                tracing::warn!("The set {} of {table} starts empty: {error}", set.name);
            }
        }
        if !copied.is_empty() {
            *snapshot = connection.snapshot(&table, &sets)?;
        }
    }
    Ok(found)
}

/// What is to be done when the kernel refuses a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRefusal {
    /// Fail: most likely someone changed the table meanwhile.
    Fail,
    /// Find the Services at fault, set them aside and go on with the rest.
    SetAside,
}

/// Whether the chains that an update needs were written ahead of it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Chains {
    Unwritten,
    Written,
}

/// What the kernel holds, as far as we know. After any error, make a new one with [`Self::reconcile`].
pub struct Dataplane {
    families: Vec<Family>,
    layout: Layout,
    /// With endpoints in the order of their slots.
    installed: HashMap<Frontend, Route>,
    /// The [`Frontend::OtherPorts`], which are up to half of all frontends and have the same route.
    cluster_ips: HashSet<IpAddr>,
    set_aside: HashSet<ServiceName>,
    /// The endpoints that clients may no longer keep to.
    released: HashSet<EndpointId>,
    /// The UDP frontends that were found in the kernel and no longer exist.
    vanished: Vec<Frontend>,
    /// The longest transaction of a new layout, which the next [`Self::apply`] reports with its own.
    layout_time: Duration,
}

impl Dataplane {
    /// Makes the tables hold `layout`, the routes of `updates` and nothing else. What is right already is left
    /// alone, so traffic goes on and clients keep their endpoints.
    pub fn reconcile(
        kernel: &mut impl Kernel,
        found: Vec<Found>,
        layout: Layout,
        updates: impl Iterator<Item = Update>,
        on_refusal: OnRefusal,
    ) -> Result<(Self, Written), Error> {
        let mut batcher = Batcher::new(kernel, on_refusal == OnRefusal::SetAside);
        let begin = |(family, snapshot)| NodeReport::begin(&mut batcher, family, snapshot, &layout);
        let mut surveys = found.into_iter().map(begin).collect::<Result<Vec<_>, _>>()?;
        let mut dataplane = Self {
            families: surveys.iter().map(|survey| survey.family).collect(),
            layout,
            installed: HashMap::new(),
            cluster_ips: HashSet::new(),
            set_aside: HashSet::new(),
            released: HashSet::new(),
            vanished: Vec::new(),
            layout_time: Duration::ZERO,
        };
        // A transaction with a new rule makes the kernel check every chain that something leads to. So a load
        // from nothing writes the affinity chains first and leads to them last, or it would take quadratic time.
        let may_stage = on_refusal == OnRefusal::Fail && surveys.iter().all(|it| it.snapshot.is_none());
        let mut staged = Vec::new();
        for (number, update) in updates.enumerate() {
            if may_stage && number >= PROMPT_SERVICES && has_affinity(&update) {
                dataplane.write_chains(&mut batcher, &update)?;
                staged.push(update);
            } else {
                dataplane.update(&mut batcher, update, &mut surveys, Chains::Unwritten)?;
            }
        }
        for update in staged {
            dataplane.update(&mut batcher, update, &mut surveys, Chains::Written)?;
        }
        for survey in surveys {
            survey.finish(&mut batcher, &mut dataplane.vanished)?;
        }
        let written = batcher.finish()?;
        dataplane.set_aside.extend(written.refused.iter().map(|(service, _)| service.clone()));
        Ok((dataplane, written))
    }

    /// Applies changes of routes. Those of a Service that was set aside wait for the next reconciliation.
    pub fn apply(
        &mut self,
        kernel: &mut impl Kernel,
        updates: impl Iterator<Item = Update>,
    ) -> Result<Written, Error> {
        let mut batcher = Batcher::new(kernel, false);
        for update in updates {
            if !self.set_aside.contains(&update.service) {
                self.update(&mut batcher, update, &mut [], Chains::Unwritten)?;
            }
        }
        let written = batcher.finish()?;
        Ok(Written { longest: written.longest.max(std::mem::take(&mut self.layout_time)), ..written })
    }

    /// Rewrites the fixed chains that differ in `layout`.
    pub fn set_layout(&mut self, kernel: &mut impl Kernel, layout: &Layout) -> Result<(), Error> {
        if self.layout == *layout {
            return Ok(());
        }
        let mut batcher = Batcher::new(kernel, false);
        for family in &self.families {
            // A packet that is between two hooks must meet a chain or the one that replaces it.
            let steps = entries::chain_steps(&self.layout.chains(*family), layout.chains(*family));
            let (deletions, others): (Vec<_>, Vec<_>) =
                steps.into_iter().partition(|step| matches!(step, Operation::DeleteChain(_)));
            batcher.commit(*family, others)?;
            batcher.commit(*family, deletions)?;
        }
        self.layout_time = self.layout_time.max(batcher.finish()?.longest);
        self.layout = layout.clone();
        Ok(())
    }

    /// Writes the chains of the frontends that a Service owns.
    fn write_chains(&self, batcher: &mut Batcher<'_, impl Kernel>, update: &Update) -> Result<(), Error> {
        for (frontend, route) in &update.routes {
            let (family, route) =
                (sets::family(*frontend), route.as_ref().filter(|it| it.service == update.service));
            if self.families.contains(&family) && !self.installed.contains_key(frontend) {
                let steps = Entries::of(*frontend, route).into_chain_steps();
                batcher.push(Some(&update.service), Transaction::on(&sets::table(family), steps))?;
            }
        }
        Ok(())
    }

    fn update(
        &mut self,
        batcher: &mut Batcher<'_, impl Kernel>,
        update: Update,
        surveys: &mut [NodeReport],
        chains: Chains,
    ) -> Result<(), Error> {
        let mut part = Transaction::default();
        let (mut kept_to_before, mut kept_to_now) = (Vec::new(), HashSet::new());
        for (frontend, mut route) in update.routes {
            let family = sets::family(frontend);
            if !self.families.contains(&family) {
                continue;
            }
            let installed = self.take_installed(frontend, &update.service);
            let snapshot =
                surveys.iter_mut().find(|survey| survey.family == family).and_then(|it| it.snapshot.as_mut());
            // A frontend that two Services claim comes twice, and only the first time from the snapshot.
            let mut snapshot = snapshot.filter(|_| installed.is_none() && route.is_some());
            let mut old = match &mut snapshot {
                Some(snapshot) => Entries::taken_from(snapshot, frontend),
                None => Entries::of(frontend, installed.as_ref()),
            };
            if let Some(route) = &mut route {
                old.keep_slots(frontend, route);
                route.serving = Box::default();
            }
            let new = Entries::of(frontend, route.as_ref());
            if let Some(snapshot) = snapshot {
                old.adopt_chains(frontend, &new, snapshot);
            }
            let mut steps = Vec::new();
            old.steps_to(new, &mut steps);
            if chains == Chains::Written {
                steps.retain(|step| !matches!(step, Operation::WriteChain(_)));
            }
            let steps = Transaction::on(&sets::table(family), steps);
            if part.weight() + steps.weight() > MAX_WEIGHT {
                batcher.push(Some(&update.service), std::mem::take(&mut part))?;
            }
            part.append(steps);
            // A Service that loses a frontend to this one keeps its clients on its other frontends.
            let own = installed.filter(|route| route.service == update.service);
            kept_to_before.extend(own.iter().flat_map(EndpointId::all_of));
            kept_to_now.extend(route.iter().flat_map(EndpointId::all_of));
            match frontend {
                Frontend::OtherPorts(address) => self.cluster_ips.extend(route.map(|_| address)),
                Frontend::Port(..) => self.installed.extend(route.map(|route| (frontend, route))),
            }
        }
        self.released.extend(kept_to_before.into_iter().filter(|id| !kept_to_now.contains(id)));
        batcher.push(Some(&update.service), part)
    }

    fn take_installed(&mut self, frontend: Frontend, service: &ServiceName) -> Option<Route> {
        let Frontend::OtherPorts(address) = frontend else { return self.installed.remove(&frontend) };
        self.cluster_ips.remove(&address).then(|| Route {
            service: service.clone(),
            allowed_sources: None,
            action: Action::Reject,
            serving: Box::default(),
        })
    }

    /// The endpoints that clients can keep to.
    pub fn affinity_endpoints(&self) -> HashSet<EndpointId> {
        self.installed.values().flat_map(EndpointId::all_of).collect()
    }

    /// Takes the endpoints that clients could keep to and no longer can.
    pub fn take_released(&mut self) -> HashSet<EndpointId> {
        std::mem::take(&mut self.released)
    }

    /// Takes the UDP frontends that reconciliation found in the kernel and removed.
    pub fn take_vanished(&mut self) -> Vec<Frontend> {
        std::mem::take(&mut self.vanished)
    }
}

fn has_affinity(update: &Update) -> bool {
    let mut routes = update.routes.iter().filter_map(|(_, route)| route.as_ref());
    routes.any(|route| matches!(&route.action, Action::Forward(forward) if forward.affinity.is_some()))
}

/// FNV-1a, for values that must be the same on every node and in every release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}
