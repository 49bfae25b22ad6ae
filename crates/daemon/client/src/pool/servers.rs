//! The API servers that a node knows of: the seeds, their resolved addresses, and the discovered servers.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::watch;

use super::ranking::{Candidate, Discovered, RankingInput};
use super::state_file::StateFile;
use crate::identity::{Origin, Seed};
use crate::transport::Target;
use crate::{Client, Event, Query, local_addresses};

/// How long to wait for DNS when other addresses are known. The look-up continues in the background.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(300);
/// The same, while no address is known.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a state file that could not be written is tried again.
const SAVE_RETRY: Duration = Duration::from_secs(5);

pub struct ServerList {
    client: Client,
    seeds: Vec<(Seed, watch::Sender<Resolution>)>,
    pub discovered: watch::Receiver<Discovered>,
    /// The sender for `discovered`, until the discovery task takes it.
    publisher: Option<watch::Sender<Discovered>>,
}

/// The state of the DNS look-up of one seed's name.
#[derive(Default)]
struct Resolution {
    /// The result of the last successful look-up.
    addresses: Vec<SocketAddr>,
    error: Option<std::io::Error>,
    is_pending: bool,
}

impl ServerList {
    pub fn open(client: &Client) -> Self {
        let resolution = |seed: &Seed| Resolution {
            addresses: seed.url.address().into_iter().collect(),
            ..Resolution::default()
        };
        let seeds = client.0.identity.seeds.iter();
        let seeds = seeds.map(|seed| (seed.clone(), watch::Sender::new(resolution(seed)))).collect();
        let (publisher, discovered) = watch::channel(Discovered::default());
        let mut servers = Self { client: client.clone(), seeds, discovered, publisher: Some(publisher) };
        if client.0.options.discovers && !servers.may_discover() {
            tracing::info!(
                "No API servers are discovered, since no certificate authority of the cluster's own is given"
            );
        }
        servers.start_discovery();
        servers.publish_addresses();
        servers
    }

    /// Discovery needs the cluster's CA. Without it, nothing proves that a discovered address is an API server.
    fn may_discover(&self) -> bool {
        self.client.0.options.discovers && !self.client.0.identity.credentials.fingerprints().is_empty()
    }

    /// Starts discovery, unless it is running or not allowed. This is called repeatedly, because a kubeconfig may
    /// gain its CA later.
    pub fn start_discovery(&mut self) {
        let is_allowed = self.may_discover();
        let Some(discovered) = self.publisher.take_if(|_| is_allowed) else { return };
        let file = StateFile::in_directory(&self.client.0.options.state_dir);
        match file.load(&self.client.0.identity.credentials.fingerprints()) {
            Ok(remembered) => drop(discovered.send_replace(remembered)),
            Err(cause) => tracing::warn!("Starting with no remembered API servers: {cause}"),
        }
        self.discovered.mark_unchanged();
        self.publish_addresses();
        let (found, to_save) = watch::channel(None);
        tokio::spawn(discover(self.client.clone(), discovered, found));
        tokio::spawn(keep_saved(self.client.clone(), file, to_save));
    }

    /// Resolves the seeds' names again.
    pub async fn resolve(&self) {
        for (seed, resolution) in self.seeds.iter().filter(|(seed, _)| self.needs_lookup(seed)) {
            if resolution.send_if_modified(|resolution| !std::mem::replace(&mut resolution.is_pending, true))
            {
                tokio::spawn(look_up(seed.clone(), resolution.clone()));
            }
        }
        let has_addresses = !self.seed_targets().is_empty() || !self.discovered.borrow().servers.is_empty();
        let finished = async {
            for (_, resolution) in &self.seeds {
                drop(resolution.subscribe().wait_for(|resolution| !resolution.is_pending).await);
            }
        };
        let timeout = if has_addresses { LOOKUP_TIMEOUT } else { FIRST_LOOKUP_TIMEOUT };
        let _ = tokio::time::timeout(timeout, finished).await;
        self.publish_addresses();
    }

    /// A message for each seed whose name cannot be resolved.
    pub fn lookup_errors(&self) -> Vec<String> {
        let describe = |(seed, resolution): &(Seed, watch::Sender<Resolution>)| {
            let resolution = resolution.borrow();
            let pending = resolution.is_pending.then(|| "the resolver does not answer".to_owned());
            let cause = resolution.error.as_ref().map(ToString::to_string).or(pending)?;
            Some(format!("{}: cannot resolve the name: {cause}", seed.url))
        };
        self.seeds.iter().filter_map(describe).collect()
    }

    /// Every address at which a server may be reached, best first.
    pub fn candidates(&self) -> Vec<Candidate> {
        let options = &self.client.0.options;
        let (local_addresses, discovers) = (local_addresses(), self.may_discover());
        let input = RankingInput {
            node_name: &options.node_name,
            seeds: &self.seed_targets(),
            discovered: &self.discovered.borrow(),
            local_addresses: &local_addresses,
            may_guess: discovers,
        };
        let mut candidates = input.rank();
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
            && self.discovered.borrow().servers.is_empty()
    }

    /// Updates [`Client::server_addresses`].
    pub fn publish_addresses(&self) {
        let mut addresses: BTreeSet<_> =
            self.seed_targets().iter().filter_map(|(target, _)| target.address).collect();
        addresses.extend(&self.discovered.borrow().servers);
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
            let target = |address| (Target { address, ..Target::seed(seed.url.clone()) }, seed.origin);
            targets.extend(addresses.into_iter().map(target));
        }
        targets
    }
}

async fn look_up(seed: Seed, resolution: watch::Sender<Resolution>) {
    let answer = tokio::net::lookup_host((seed.url.host(), seed.url.port())).await;
    resolution.send_modify(|resolution| {
        resolution.is_pending = false;
        match answer {
            Ok(addresses) => (resolution.addresses, resolution.error) = (addresses.collect(), None),
            Err(error) => resolution.error = Some(error),
        }
    });
}

/// Watches the EndpointSlice `default/kubernetes`, in which the API servers list themselves.
async fn discover(
    client: Client,
    discovered: watch::Sender<Discovered>,
    found: watch::Sender<Option<Discovered>>,
) {
    let optional_for = Some("discovering other API servers");
    let query = Query { namespace: Some("default".into()), optional_for, ..Query::named("kubernetes") };
    let report = |event| {
        let addresses: Vec<SocketAddr> = match event {
            Event::Listed(slices, _) => <[Vec<_>]>::concat(&slices),
            Event::Changed(_, addresses) => addresses.unwrap_or_default(),
            Event::Unavailable { .. } => Vec::new(),
        };
        // The last server to stop empties the list. Keep the old list, because the servers will probably return
        // there.
        if addresses.is_empty() {
            return;
        }
        let new = discovered.borrow().updated(addresses);
        if discovered.send_if_modified(|known| std::mem::replace(known, new.clone()) != new) {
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

/// Writes the state file when the discovered servers change, or the CA certificates that are stored with them.
async fn keep_saved(client: Client, file: StateFile, mut found: watch::Receiver<Option<Discovered>>) {
    let (mut connections, mut last_problem) = (client.0.current.subscribe(), None::<String>);
    loop {
        tokio::select! {
            Ok(()) = found.changed() => {}
            Ok(()) = connections.changed() => {}
            () = tokio::time::sleep(SAVE_RETRY), if last_problem.is_some() => {}
            else => return,
        }
        let Some(discovered) = found.borrow().clone() else { continue };
        let (file, authorities) = (file.clone(), client.0.identity.credentials.fingerprints());
        let problem = tokio::task::spawn_blocking(move || {
            let is_saved_for =
                |ca| file.load(std::slice::from_ref(ca)).is_ok_and(|saved| saved == discovered);
            let is_saved = authorities.iter().all(is_saved_for);
            if is_saved {
                None
            } else {
                file.save(authorities, discovered).err().map(|error| error.to_string())
            }
        });
        let problem = problem.await.ok().flatten();
        if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
            tracing::warn!(
                "The API servers will be forgotten at the next start, unless a later try succeeds: {problem}"
            );
        }
        last_problem = problem;
    }
}
