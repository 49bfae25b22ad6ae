//! The proxy's own router and data plane, fed from the plan instead of an API server.

use std::collections::BTreeMap;

use anyhow::Result;
use dataplane::{Dataplane, Kernel, Layout, OnRefusal, PodTraffic, counters};
use host::features::Features;
use netfilter::Family;
use netfilter::nft::{Connection, Interface, Transaction};
use routing::traffic::Counts;
use routing::{Frontend, NodeContext, Notice, Route, Router, Service, ServiceName, Slice, Update};

use crate::network::{Network, POD_LINK_PREFIX};
use crate::plan::Plan;

/// Commits to the real kernel, and keeps a copy of the transactions for printing.
struct Recorder {
    connection: Connection,
    committed: Transaction,
}

impl Kernel for Recorder {
    fn commit(&mut self, transaction: &Transaction) -> Result<(), netfilter::Error> {
        self.connection.commit(transaction)?;
        self.committed.append(transaction.clone());
        Ok(())
    }

    fn has_table(&mut self, family: Family) -> bool {
        Kernel::has_table(&mut self.connection, family)
    }
}

pub struct Node {
    pub router: Router,
    dataplane: Dataplane,
    kernel: Recorder,
    pub features: Features,
    pub routes: BTreeMap<Frontend, Route>,
    pub notices: BTreeMap<ServiceName, Vec<Notice>>,
}

impl Node {
    /// Returns the node, and the rules that it has before any Service.
    pub fn start(plan: &Plan, network: &Network) -> Result<(Self, Transaction)> {
        let mut connection = network.node.run(Connection::open)??;
        let mut features = Features::probe(|trial| connection.check(trial))?;
        features.families.retain(|family| network.families.contains(family));
        let mut layout = Layout {
            can_reject: features.can_reject,
            counts_connections: features.can_count,
            ..Layout::default()
        };
        layout.pods = Interface::new(POD_LINK_PREFIX, true).map_or(layout.pods, PodTraffic::Interface);

        let found =
            dataplane::read_tables(&mut connection, &features.families, dataplane::Coverage::Everything)?;
        let mut kernel = Recorder { connection, committed: Transaction::default() };
        let (dataplane, _) =
            Dataplane::reconcile(&mut kernel, found, layout, None, [].into_iter(), OnRefusal::Fail)?;
        let fixed = std::mem::take(&mut kernel.committed);

        let mut router = Router::default();
        let (zone, node_addresses) = (plan.zone.clone(), plan.node.into());
        router.set_node_context(NodeContext {
            zone,
            node_addresses,
            cannot_hash: !features.can_hash,
            ..NodeContext::default()
        });
        let (routes, notices) = Default::default();
        Ok((Self { router, dataplane, kernel, features, routes, notices }, fixed))
    }

    /// The connections that the kernel has counted for each Service.
    pub fn counts(&mut self) -> Result<BTreeMap<ServiceName, Counts>> {
        let mut sums = BTreeMap::<_, Counts>::new();
        for (frontend, counts) in counters::list(&mut self.kernel.connection, &self.features.families)?.counts
        {
            if let Some(service) = self.dataplane.service(frontend) {
                *sums.entry(service.clone()).or_default() += counts;
            }
        }
        Ok(sums)
    }

    /// Installs the routes of the plan's Services, and returns the changes that were committed.
    pub fn sync(&mut self, plan: &Plan) -> Result<Transaction> {
        let slices = plan.services.iter().flat_map(|service| &service.slices);
        self.router
            .replace_services(plan.services.iter().filter_map(|it| Service::new(&it.object)).collect());
        self.router.replace_slices(slices.filter_map(|it| Slice::new(&it.object, &plan.node_name)).collect());
        let record = |update: &Update| {
            self.notices.insert(update.service.clone(), update.notices.clone());
            for (frontend, route) in &update.routes {
                self.routes.remove(frontend);
                self.routes.extend(route.clone().map(|route| (*frontend, route)));
            }
        };
        self.dataplane.apply(&mut self.kernel, self.router.updates().inspect(record))?;
        Ok(std::mem::take(&mut self.kernel.committed))
    }
}
