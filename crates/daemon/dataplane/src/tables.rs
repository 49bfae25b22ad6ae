//! [`Dataplane`]: the record of what nodegate's tables hold, and the transactions that keep them up to date.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use netfilter::nft::{Connection, Key, Operation, Transaction};
use netfilter::{Error, Family};
use routing::{Frontend, ServiceName, Update};

use crate::affinity::EndpointId;
use crate::batcher::{Batcher, Kernel, MAX_SIZE, Written};
use crate::chain_steps::chain_steps;
use crate::ejection;
use crate::entries::Entries;
use crate::frontend_chain::{self, Kind};
use crate::layout::Layout;
use crate::read::TableSnapshot;
use crate::reconcile::{Reconciler, is_usable};
use crate::record::Record;
use crate::sets::{self, RESOURCE_VERSIONS};
use crate::support::Support;
use crate::versions::{VersionRecord, Versioned, Versions};

/// The first this many Services of a sync are written at once even if they are new and have chains of
/// their own. The `kubernetes` and DNS Services come first, and so never wait for the other Services' chains.
const UNSTAGED_SERVICES: usize = 16;

/// What to do when the kernel refuses a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRefusal {
    /// Return the error. The likely cause is that another process changed the table meanwhile.
    Fail,
    /// Retry each Service alone, skip ("set aside") those that the kernel refuses, and write the rest.
    SetAside,
}

/// Whether an update's own chains were already written by an earlier transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Chains {
    Unwritten,
    Written,
}

/// The routes and layout that were last written to the kernel. After a failed change this record may be wrong, so
/// drop it and make a new one with [`Self::reconcile`].
pub struct Dataplane {
    pub(crate) families: Vec<Family>,
    pub(crate) layout: Layout,
    pub(crate) support: Support,
    pub(crate) versions: VersionRecord,
    pub(crate) installed: Record,
    /// The Services whose rules the kernel refused.
    set_aside: HashSet<ServiceName>,
    /// Endpoints that left a Service with session affinity. Their clients' affinity entries must be deleted.
    released: HashSet<EndpointId>,
    /// The UDP frontends that were found in the kernel and no longer exist.
    pub(crate) removed_udp: Vec<Frontend>,
    /// The frontends that have left a Service since [`Self::take_retired`], each with that Service.
    retired: Vec<(Frontend, ServiceName)>,
    /// The families whose table the reconciliation had to create.
    new_tables: Vec<Family>,
    /// Whether a frontend was added since [`Self::take_has_new_frontends`].
    has_new_frontends: bool,
    /// The duration of the longest transaction in [`Self::set_layout`]. The next [`Self::apply`] reports it.
    layout_time: Duration,
}

impl Dataplane {
    /// Makes the tables hold `layout`, the routes of `updates` and nothing else. Rules and elements that are
    /// already correct are left alone, so traffic is not interrupted and session affinity is kept.
    pub fn reconcile(
        kernel: &mut impl Kernel,
        mut found: Vec<TableSnapshot>,
        layout: Layout,
        versions: Option<Versions>,
        updates: impl Iterator<Item = Update>,
        on_refusal: OnRefusal,
    ) -> Result<(Self, Written), Error> {
        let mut chains = found.iter().flat_map(|(_, snapshot)| snapshot).flat_map(|it| it.chains.keys());
        let may_stage = on_refusal == OnRefusal::Fail && !chains.any(|name| Kind::of_chain(name).is_some());
        // Keep what is there until all routes are known.
        let snapshots = found.iter().flat_map(|(_, snapshot)| snapshot);
        let support = snapshots.map(Support::found_in).fold(Support::default(), Support::union);
        let first = found.first_mut().and_then(|(_, snapshot)| snapshot.as_mut()).filter(|it| is_usable(it));
        let stored =
            first.map(|it| it.elements(&RESOURCE_VERSIONS).take(&Key::default())).unwrap_or_default();
        let mut record = VersionRecord {
            family: found.first().map(|(family, _)| *family),
            stored: stored.into_iter().map(|element| element.key).collect(),
            wanted: versions.map(Versions::key),
        };
        let mut kernel = Versioned(kernel, &mut record);
        let mut batcher = Batcher::new(&mut kernel, on_refusal == OnRefusal::SetAside);
        let begin = |(family, snapshot)| Reconciler::begin(&mut batcher, family, snapshot, &layout, support);
        let mut reconcilers = found.into_iter().map(begin).collect::<Result<Vec<_>, _>>()?;
        let mut dataplane = Self {
            families: reconcilers.iter().map(|reconciler| reconciler.family).collect(),
            layout,
            support,
            versions: VersionRecord::default(),
            installed: Record::default(),
            set_aside: HashSet::new(),
            released: HashSet::new(),
            removed_udp: Vec::new(),
            retired: Vec::new(),
            new_tables: reconcilers.iter().filter(|it| it.snapshot.is_none()).map(|it| it.family).collect(),
            has_new_frontends: false,
            layout_time: Duration::ZERO,
        };
        dataplane.update_all(&mut batcher, updates, &mut reconcilers, may_stage)?;
        for reconciler in reconcilers {
            reconciler.finish(
                &mut batcher,
                dataplane.support,
                &mut dataplane.removed_udp,
                &mut dataplane.retired,
            )?;
        }
        // A Service that is set aside keeps its old rules, which may need more than its route does.
        if on_refusal == OnRefusal::Fail {
            dataplane.set_support(&mut batcher, dataplane.installed.support())?;
        }
        let written = batcher.finish()?;
        dataplane.versions = record;
        dataplane.set_aside.extend(written.refused.iter().map(|(service, _)| service.clone()));
        Ok((dataplane, written))
    }

    /// Says from which objects the next updates are built.
    pub fn set_versions(&mut self, versions: Option<Versions>) {
        self.versions.wanted = versions.map(Versions::key);
    }

    /// Stores the versions that were set, unless a change has already done so.
    pub fn store_versions(&mut self, kernel: &mut impl Kernel) -> Result<(), Error> {
        Versioned(kernel, &mut self.versions).commit(&Transaction::default())
    }

    /// Applies changes of routes. Those of a Service that was set aside wait for the next reconciliation.
    pub fn apply(
        &mut self,
        kernel: &mut impl Kernel,
        updates: impl Iterator<Item = Update>,
    ) -> Result<Written, Error> {
        let mut record = std::mem::take(&mut self.versions);
        let mut kernel = Versioned(kernel, &mut record);
        let mut batcher = Batcher::new(&mut kernel, false);
        self.update_all(&mut batcher, updates, &mut [], true)?;
        if self.set_aside.is_empty() {
            self.set_support(&mut batcher, self.installed.support())?;
        }
        let written = batcher.finish()?;
        self.versions = record;
        Ok(Written { longest: written.longest.max(std::mem::take(&mut self.layout_time)), ..written })
    }

    /// Rewrites the fixed chains that differ in `layout`.
    pub fn set_layout(&mut self, kernel: &mut impl Kernel, layout: &Layout) -> Result<(), Error> {
        if self.layout == *layout {
            return Ok(());
        }
        let mut batcher = Batcher::new(kernel, false);
        for family in &self.families {
            // Delete old chains in a second transaction, so that a packet that is between two hooks meets either
            // the old chain or its replacement.
            let [old, new] = [&self.layout, layout].map(|it| self.support.chains(it, *family));
            let steps = chain_steps(&old, new);
            let (deletions, others): (Vec<_>, Vec<_>) =
                steps.into_iter().partition(|step| matches!(step, Operation::DeleteChain(_)));
            batcher.commit(*family, others)?;
            batcher.commit(*family, deletions)?;
        }
        self.layout_time = self.layout_time.max(batcher.finish()?.longest);
        self.layout = layout.clone();
        Ok(())
    }

    /// Adds or removes optional sets and chains, after all that is queued.
    fn set_support(&mut self, batcher: &mut Batcher<'_, impl Kernel>, wanted: Support) -> Result<(), Error> {
        for family in self.families.iter().filter(|_| wanted != self.support) {
            batcher.commit(*family, self.support.steps_to(wanted, &self.layout, *family))?;
        }
        self.support = wanted;
        Ok(())
    }

    /// Queues all updates.
    ///
    /// A transaction that adds a rule makes the kernel validate every reachable chain. To avoid quadratic time, new
    /// Services with chains of their own are staged: the chains are written while they are unreachable, and the map
    /// elements that jump to them are added last.
    fn update_all(
        &mut self,
        batcher: &mut Batcher<'_, impl Kernel>,
        updates: impl Iterator<Item = Update>,
        reconcilers: &mut [Reconciler],
        may_stage: bool,
    ) -> Result<(), Error> {
        let mut staged = Vec::new();
        for (number, mut update) in updates.enumerate() {
            if self.set_aside.contains(&update.service) {
                // A frontend that passes to it must still stop leading to the last owner's endpoints.
                let was_anothers =
                    |it: &Frontend| self.installed.route(*it).is_some_and(|it| it.service != update.service);
                let inherited = update.routes.iter().map(|(frontend, _)| *frontend).filter(was_anothers);
                update.routes = inherited.map(|frontend| (frontend, None)).collect();
            }
            let routes = || update.routes.iter().flat_map(|(_, route)| route);
            let support = routes().map(Support::needed_by).fold(self.support, Support::union);
            if support != self.support {
                batcher.flush()?;
                if let Err(error) = self.set_support(batcher, support) {
                    batcher.set_aside(update.service, error)?;
                    continue;
                }
            }
            if may_stage
                && number >= UNSTAGED_SERVICES
                && routes().any(frontend_chain::is_needed)
                && !update.routes.iter().any(|(frontend, _)| self.installed.contains(*frontend))
            {
                self.write_chains(batcher, &update)?;
                staged.push(update);
            } else {
                self.update(batcher, update, reconcilers, Chains::Unwritten)?;
            }
        }
        staged.into_iter().try_for_each(|update| self.update(batcher, update, reconcilers, Chains::Written))
    }

    /// Writes the chains of a Service, without the elements that jump to them.
    fn write_chains(&self, batcher: &mut Batcher<'_, impl Kernel>, update: &Update) -> Result<(), Error> {
        for (frontend, route) in &update.routes {
            let family = sets::family(*frontend);
            if self.families.contains(&family) {
                let steps = Entries::of(*frontend, route.as_ref()).into_chains().map(Operation::WriteChain);
                batcher.push(Some(&update.service), Transaction::on(&sets::table(family), steps))?;
            }
        }
        Ok(())
    }

    /// Queues the operations that turn one Service's installed routes into those of `update`.
    fn update(
        &mut self,
        batcher: &mut Batcher<'_, impl Kernel>,
        update: Update,
        reconcilers: &mut [Reconciler],
        chains: Chains,
    ) -> Result<(), Error> {
        let mut part = Transaction::default();
        let (mut old_affinity_ids, mut new_affinity_ids) = (Vec::new(), HashSet::new());
        for (frontend, mut route) in update.routes {
            let family = sets::family(frontend);
            if !self.families.contains(&family) {
                continue;
            }
            let snapshot = reconcilers
                .iter_mut()
                .find(|reconciler| reconciler.family == family)
                .and_then(|it| it.snapshot.as_mut());
            let mut snapshot = snapshot.filter(|_| route.is_some());
            let installed = self.installed.route(frontend);
            self.has_new_frontends |= route.is_some() && !self.installed.contains(frontend);
            let mut old = match &mut snapshot {
                Some(snapshot) => Entries::taken_from(snapshot, frontend),
                None if installed.is_some() => Entries::of(frontend, installed.as_ref()),
                None => self.entries(frontend),
            };
            let former =
                old.service().filter(|name| route.as_ref().is_none_or(|it| it.service.text() != name));
            self.retired.extend(former.and_then(ServiceName::parse).map(|service| (frontend, service)));
            if let Some(route) = &mut route {
                old.keep_slots(frontend, route);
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
            if part.size() + steps.size() > MAX_SIZE {
                batcher.push(Some(&update.service), std::mem::take(&mut part))?;
            }
            part.append(steps);
            // If the frontend belonged to another Service, that Service's endpoints are not released, since its
            // other frontends still use their affinity entries.
            let own = installed.filter(|route| route.service == update.service);
            old_affinity_ids.extend(own.iter().flat_map(EndpointId::all_of));
            new_affinity_ids.extend(route.iter().flat_map(EndpointId::all_of));
            match route {
                Some(route) => self.installed.insert(frontend, route),
                None => self.installed.remove(frontend),
            }
        }
        self.released.extend(old_affinity_ids.into_iter().filter(|id| !new_affinity_ids.contains(id)));
        batcher.push(Some(&update.service), part)
    }

    /// What the kernel should hold for a frontend.
    pub(crate) fn entries(&self, frontend: Frontend) -> Entries {
        match frontend {
            Frontend::OtherPorts(_) if self.installed.contains(frontend) => Entries::of_cluster_ip(frontend),
            _ => Entries::of(frontend, self.installed.route(frontend).as_ref()),
        }
    }

    /// Every endpoint of every installed route with session affinity.
    pub fn affinity_endpoints(&self) -> HashSet<EndpointId> {
        self.installed.with_affinity().flat_map(EndpointId::all_of).collect()
    }

    /// Takes the endpoints that have left a route with session affinity since the last call.
    pub fn take_released(&mut self) -> HashSet<EndpointId> {
        std::mem::take(&mut self.released)
    }

    /// Whether any frontend was added since the last call. After a reconciliation, all count as added.
    pub fn take_has_new_frontends(&mut self) -> bool {
        std::mem::take(&mut self.has_new_frontends)
    }

    /// Takes the frontends that have been removed or given to another Service, each with the Service that had it.
    pub fn take_retired(&mut self) -> Vec<(Frontend, ServiceName)> {
        std::mem::take(&mut self.retired)
    }

    /// The families whose table the reconciliation had to create, so that its counters started at zero.
    pub fn new_tables(&self) -> &[Family] {
        &self.new_tables
    }

    /// The Service that has the frontend.
    pub fn service(&self, frontend: Frontend) -> Option<&ServiceName> {
        self.installed.service(frontend)
    }

    /// Whether the frontend has a route.
    pub fn has_route(&self, frontend: Frontend) -> bool {
        self.installed.contains(frontend)
    }

    /// A frontend's Service and where its new connections can go, sorted. `None` if it has no route.
    pub fn endpoints(&self, frontend: Frontend) -> Option<(ServiceName, Vec<SocketAddr>)> {
        let route = self.installed.route(frontend)?;
        let mut all =
            route.forward().map(|it| [it.targets(false), it.targets(true)].concat()).unwrap_or_default();
        all.sort_unstable();
        Some((route.service, all))
    }

    /// Keeps the ejections in force, if there are any. They end unless this is called every few seconds.
    pub fn renew_ejections(&self, connection: &mut Connection) -> Result<(), Error> {
        if self.support.ejection { ejection::renew_lease(connection, &self.families) } else { Ok(()) }
    }

    /// Takes the UDP frontends that reconciliation found in the kernel and removed.
    pub fn take_removed_udp(&mut self) -> Vec<Frontend> {
        std::mem::take(&mut self.removed_udp)
    }
}
