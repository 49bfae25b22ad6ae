//! All that a node knows about where API servers are: seeds, their addresses, and discovered members.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::watch;

use super::ranking::{Candidate, Members, Outlook};
use super::state_file::StateFile;
use crate::identity::{Origin, Seed};
use crate::transport::Target;
use crate::{Client, Event, Query, local_addresses};

/// How long a look-up may hold up an attempt that has other addresses to try. It goes on meanwhile.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(300);
const FIRST_LOOKUP_PATIENCE: Duration = Duration::from_secs(5);

pub struct Directory {
    client: Client,
    seeds: Vec<(Seed, watch::Sender<Resolution>)>,
    pub members: watch::Receiver<Members>,
    /// Held until discovery starts.
    publisher: Option<watch::Sender<Members>>,
}

#[derive(Default)]
struct Resolution {
    /// The last good answer.
    addresses: Vec<SocketAddr>,
    problem: Option<String>,
    is_pending: bool,
}

impl Directory {
    pub fn open(client: &Client) -> Self {
        let resolution = |seed: &Seed| Resolution {
            addresses: seed.url.address().into_iter().collect(),
            ..Resolution::default()
        };
        let seeds = client.0.identity.seeds.iter();
        let seeds = seeds.map(|seed| (seed.clone(), watch::Sender::new(resolution(seed)))).collect();
        let (publisher, members) = watch::channel(Members::default());
        let mut directory = Self { client: client.clone(), seeds, members, publisher: Some(publisher) };
        if client.0.options.discovers && !directory.may_discover() {
            tracing::info!(
                "No API servers are discovered, since no certificate authority of the cluster's own is given"
            );
        }
        directory.start_discovery();
        directory.publish_addresses();
        directory
    }

    /// Without the cluster's own authority, nothing shows that a discovered address is an API server.
    fn may_discover(&self) -> bool {
        self.client.0.options.discovers && !self.client.0.identity.keyring.fingerprints().is_empty()
    }

    /// Starts it once, as soon as it is allowed: a kubeconfig may gain its authority later.
    pub fn start_discovery(&mut self) {
        let is_allowed = self.may_discover();
        let Some(members) = self.publisher.take_if(|_| is_allowed) else { return };
        let file = StateFile::within(&self.client.0.options.state_dir);
        match file.load(&self.client.0.identity.keyring.fingerprints()) {
            Ok(remembered) => drop(members.send_replace(remembered)),
            Err(cause) => tracing::warn!("Starting with no remembered API servers: {cause}"),
        }
        self.members.mark_unchanged();
        self.publish_addresses();
        let (found, to_save) = watch::channel(None);
        tokio::spawn(discover(self.client.clone(), members, found));
        tokio::spawn(keep_saved(self.client.clone(), file, to_save));
    }

    /// Looks the seeds' names up again.
    pub async fn resolve(&self) {
        for (seed, resolution) in self.seeds.iter().filter(|(seed, _)| self.needs_lookup(seed)) {
            if resolution.send_if_modified(|resolution| !std::mem::replace(&mut resolution.is_pending, true))
            {
                tokio::spawn(look_up(seed.clone(), resolution.clone()));
            }
        }
        let has_addresses = !self.seed_targets().is_empty() || !self.members.borrow().servers.is_empty();
        let finished = async {
            for (_, resolution) in &self.seeds {
                drop(resolution.subscribe().wait_for(|resolution| !resolution.is_pending).await);
            }
        };
        let _ = tokio::time::timeout(
            if has_addresses { LOOKUP_PATIENCE } else { FIRST_LOOKUP_PATIENCE },
            finished,
        )
        .await;
        self.publish_addresses();
    }

    /// What is wrong with the seeds' names.
    pub fn problems(&self) -> Vec<String> {
        let problem = |(seed, resolution): &(Seed, watch::Sender<Resolution>)| {
            let resolution = resolution.borrow();
            let problem = resolution
                .problem
                .as_deref()
                .or(resolution.is_pending.then_some("the resolver does not answer"))?;
            Some(format!("{}: cannot resolve the name: {problem}", seed.url))
        };
        self.seeds.iter().filter_map(problem).collect()
    }

    /// Every way to reach a server, best first.
    pub fn candidates(&self) -> Vec<Candidate> {
        let options = &self.client.0.options;
        let (local_addresses, discovers) = (local_addresses(), self.may_discover());
        let outlook = Outlook {
            node_name: &options.node_name,
            seeds: &self.seed_targets(),
            members: &self.members.borrow(),
            local_addresses: &local_addresses,
            may_guess: discovers,
        };
        let mut candidates = outlook.rank();
        let is_own = |(address, own): (SocketAddr, SocketAddr)| {
            let is_here = address.ip().is_loopback() || local_addresses.contains(&address.ip());
            address == own || own.ip().is_unspecified() && own.port() == address.port() && is_here
        };
        candidates.retain(|candidate| !candidate.target.address.zip(options.own_address).is_some_and(is_own));
        candidates.retain(|candidate| candidate.target.is_seed || discovers);
        candidates
    }

    pub fn has_only_the_in_cluster_address(&self) -> bool {
        self.seeds.iter().all(|(seed, _)| seed.origin == Origin::InCluster)
            && self.members.borrow().servers.is_empty()
    }

    pub fn publish_addresses(&self) {
        let mut addresses: BTreeSet<_> =
            self.seed_targets().iter().filter_map(|(target, _)| target.address).collect();
        addresses.extend(&self.members.borrow().servers);
        self.client.0.addresses.send_if_modified(|known| std::mem::replace(known, addresses) != *known);
    }

    fn needs_lookup(&self, seed: &Seed) -> bool {
        seed.url.address().is_none() && self.client.0.identity.proxies.for_server(&seed.url).is_none()
    }

    fn seed_targets(&self) -> Vec<(Target, Origin)> {
        let mut targets = Vec::new();
        for (seed, resolution) in &self.seeds {
            let mut addresses: Vec<_> = resolution.borrow().addresses.iter().copied().map(Some).collect();
            if addresses.is_empty() && !self.needs_lookup(seed) {
                addresses.push(None);
            }
            targets.extend(
                addresses
                    .into_iter()
                    .map(|address| (Target { url: seed.url.clone(), address, is_seed: true }, seed.origin)),
            );
        }
        targets
    }
}

async fn look_up(seed: Seed, resolution: watch::Sender<Resolution>) {
    let answer = tokio::net::lookup_host((seed.url.host(), seed.url.port())).await;
    resolution.send_modify(|resolution| {
        resolution.is_pending = false;
        match answer {
            Ok(addresses) => (resolution.addresses, resolution.problem) = (addresses.collect(), None),
            Err(error) => resolution.problem = Some(error.to_string()),
        }
    });
}

/// Follows the EndpointSlice in which the API servers list themselves.
async fn discover(client: Client, members: watch::Sender<Members>, found: watch::Sender<Option<Members>>) {
    let optional_for = Some("discovering other API servers");
    let query = Query { namespace: Some("default"), optional_for, ..Query::named("kubernetes") };
    let report = |event| {
        let addresses: Vec<SocketAddr> = match event {
            Event::Listed(slices) => <[Vec<_>]>::concat(&slices),
            Event::Changed(_, addresses) => addresses.unwrap_or_default(),
            Event::Unavailable => Vec::new(),
        };
        // The last server to stop empties the list, which says nothing about where to look.
        if addresses.is_empty() {
            return;
        }
        let new = members.borrow().updated(addresses);
        if members.send_if_modified(|known| std::mem::replace(known, new.clone()) != new) {
            let servers: Vec<_> = new.servers.iter().map(SocketAddr::to_string).collect();
            tracing::info!("The cluster's API servers are {}", servers.join(", "));
        }
        found.send_replace(Some(new));
    };
    client.watch(query, server_addresses, report).await;
}

fn server_addresses(slice: &api::EndpointSlice) -> Option<Vec<SocketAddr>> {
    let port = slice.ports.iter().find(|port| port.name == "https").or(slice.ports.first())?;
    let port = api::parse_port(port.port)?;
    let addresses =
        slice.endpoints.iter().filter_map(|endpoint| api::parse_address(endpoint.addresses.first()?));
    Some(addresses.map(|address| SocketAddr::new(address, port)).collect())
}

/// Writes the file when the servers change, or the authorities that it is tied to.
async fn keep_saved(client: Client, file: StateFile, mut found: watch::Receiver<Option<Members>>) {
    let (mut connections, mut last_problem) = (client.0.current.subscribe(), None);
    loop {
        tokio::select! {
            Ok(()) = found.changed() => {}
            Ok(()) = connections.changed() => {}
            else => return,
        }
        let Some(members) = found.borrow().clone() else { continue };
        let (file, authorities) = (file.clone(), client.0.identity.keyring.fingerprints());
        let problem = tokio::task::spawn_blocking(move || {
            let is_saved =
                authorities.iter().all(|it| file.load(std::slice::from_ref(it)).as_ref() == Ok(&members));
            if is_saved { None } else { file.save(authorities, members).err() }
        });
        let problem = problem.await.ok().flatten();
        if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
            tracing::warn!("The API servers will be forgotten at the next start: {problem}");
        }
        last_problem = problem;
    }
}
