//! The cleaner's thread, which does the deleting.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use netfilter::Family;
use netfilter::conntrack::{self, Flow, Scope};
use netfilter::nft::{Connection, Operation, Set, Transaction};
use routing::Frontend;

use super::queue::{Backlog, Cleaner, Outcome};
use crate::metrics::Metrics;
use dataplane::EndpointId;
use dataplane::sets::{self, CLIENTS};

const RETRY_DELAY: Duration = Duration::from_secs(5);
const CLIENTS_PER_TRANSACTION: usize = 1000;

struct Worker {
    shared: Arc<Cleaner>,
    connection: Connection,
    families: Vec<Family>,
    metrics: Arc<Metrics>,
}

/// Starts the cleaner's thread.
pub fn start(
    connection: Connection,
    families: Vec<Family>,
    metrics: Arc<Metrics>,
) -> std::io::Result<Arc<Cleaner>> {
    let cleaner = Arc::default();
    let mut worker = Worker { shared: Arc::clone(&cleaner), connection, families, metrics };
    crate::thread::spawn("cleaner", move || worker.run())?;
    Ok(cleaner)
}

impl Worker {
    fn run(&mut self) {
        let mut last_error = String::new();
        loop {
            let work = self.shared.take();
            let (start, families) = (Instant::now(), self.families.clone());
            let flows = families.iter().try_for_each(|family| self.delete_stale_flows(*family, &work));
            let clients = families.iter().try_for_each(|family| self.delete_affinity_entries(*family, &work));
            self.shared
                .finish(work, Outcome { flows_deleted: flows.is_ok(), clients_deleted: clients.is_ok() });
            // Sleep as long as the work took, so that constant churn cannot use a whole core.
            let Err(error) = flows.and(clients) else {
                std::thread::sleep(start.elapsed().min(RETRY_DELAY));
                continue;
            };
            if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                tracing::warn!(
                    "Clients may stay on endpoints that are gone, will try again: {error}. For UDP the kernel needs \
                     CONFIG_NF_CT_NETLINK (module nf_conntrack_netlink)"
                );
            }
            std::thread::sleep(RETRY_DELAY);
        }
    }

    fn delete_stale_flows(&self, family: Family, work: &Backlog) -> Result<(), netfilter::Error> {
        let in_family = work.frontends.iter().filter(|frontend| sets::family(**frontend) == family);
        let ports: HashSet<u16> = in_family
            .filter_map(|it| if let Frontend::Port(.., port) = it { Some(*port) } else { None })
            .collect();
        let Some(port) = ports.iter().next().copied() else { return Ok(()) };
        let start = Instant::now();
        let own: HashSet<IpAddr> = client::local_addresses().into_iter().collect();
        let has_node_ports = |address: IpAddr| {
            (address.is_loopback() || own.contains(&address))
                && work.layout.as_ref().is_some_and(|layout| layout.answers_node_ports_on(address))
        };
        let is_stale = |flow: &Flow| {
            let Some([address, node_port]) = sets::candidates(flow.protocol, flow.destination) else {
                return false;
            };
            let candidates =
                [address].into_iter().chain(has_node_ports(flow.destination.ip()).then_some(node_port));
            if !candidates.clone().any(|frontend| work.frontends.contains(&frontend)) {
                return false;
            }
            let serving = self.shared.serving.lock();
            match candidates.into_iter().find_map(|frontend| serving.get(&frontend)) {
                Some(endpoints) => endpoints.binary_search(&flow.server).is_err(),
                // The frontend is gone, so delete only the flows that were translated. Others belong to whoever has
                // the address.
                None => flow.server != flow.destination,
            }
        };
        let scope = Scope::Udp(family, (ports.len() == 1).then_some(port));
        let deleted = conntrack::delete_flows(scope, is_stale)?;
        tracing::debug!(deleted, "Removed stale UDP flows");
        self.metrics.note_conntrack_cleanup(family, deleted, start.elapsed());
        Ok(())
    }

    /// Deletes the affinity entries of endpoints that are gone. Otherwise a client would go back to its old
    /// endpoint if that returned.
    fn delete_affinity_entries(&mut self, family: Family, work: &Backlog) -> Result<(), netfilter::Error> {
        let is_gone = |id: EndpointId| {
            work.released.contains(&id) || work.checks_all_clients && self.shared.is_unknown(id)
        };
        let table = sets::table(family);
        let may_hold_some =
            |set: &&Set| work.checks_all_clients || work.released.iter().any(|id| id.clients() == *set);
        for set in CLIENTS.iter().filter(may_hold_some) {
            let mut gone = HashSet::new();
            self.connection.elements(&table, set, |client| {
                gone.extend(
                    EndpointId::in_key(family, &client.key).is_some_and(is_gone).then_some(client.key),
                );
            })?;
            let mut steps = gone.into_iter().map(|key| Operation::DestroyElement(set, key)).peekable();
            while steps.peek().is_some() {
                self.connection
                    .commit(&Transaction::on(&table, steps.by_ref().take(CLIENTS_PER_TRANSACTION)))?;
            }
        }
        Ok(())
    }
}
