//! Ranks the API servers for one node. Nothing here does I/O.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::identity::Origin;
use crate::transport::Target;

/// More than any real cluster has. The limit keeps an oversized EndpointSlice from making a node try endless
/// addresses.
const MAX_SERVERS: usize = 32;
const MAX_GUESSES: usize = 16;
const DEFAULT_PORT: u16 = 6443;
const LOOPBACK_V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const LOOPBACK_V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

/// The API servers that discovery has found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Discovered {
    /// The servers that the cluster lists now.
    pub servers: BTreeSet<SocketAddr>,
    /// The servers that it listed earlier, most recent first. A server that is down drops out of the list, and must
    /// not then be mistaken for a load balancer.
    #[serde(default)]
    pub former: Vec<SocketAddr>,
}

impl Discovered {
    /// The state after the cluster lists `servers`. Servers that are no longer listed become former ones.
    pub fn updated(&self, servers: impl IntoIterator<Item = SocketAddr>) -> Self {
        let servers: BTreeSet<_> = servers.into_iter().take(MAX_SERVERS).collect();
        let former = self.all().filter(|address| !servers.contains(address)).take(MAX_SERVERS).collect();
        Self { servers, former }
    }

    fn all(&self) -> impl Iterator<Item = SocketAddr> {
        self.servers.iter().chain(&self.former).copied()
    }

    fn knows(&self, target: &Target) -> bool {
        self.all().any(|address| Some(address) == target.address)
    }
}

/// How a server relates to this node, in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// An API server on this machine.
    Local,
    /// A load balancer or relay that the operator put in front of the servers.
    Balancer,
    /// Any other API server.
    Remote,
    /// A former server, or the `kubernetes` ClusterIP when real addresses are given.
    LastResort,
    /// An address of this machine where a server might listen.
    Guess,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub target: Target,
    /// Lower is better. The hash orders the servers of one role differently on each node.
    pub rank: (Role, u64),
}

/// Everything that the ranking depends on.
pub struct RankingInput<'a> {
    pub node_name: &'a str,
    /// One entry for each address of each seed.
    pub seeds: &'a [(Target, Origin)],
    pub discovered: &'a Discovered,
    pub local_addresses: &'a [IpAddr],
    /// Whether local addresses may be tried. That needs discovery to be allowed, so that a server found there is
    /// verified.
    pub may_guess: bool,
}

impl RankingInput<'_> {
    /// Every address at which a server may be reached, best first.
    pub fn rank(&self) -> Vec<Candidate> {
        let mut roles: Vec<_> =
            self.seeds.iter().map(|(target, origin)| (target.clone(), self.role(target, *origin))).collect();
        for address in &self.discovered.servers {
            let target = Target::discovered(*address);
            if self.is_local(&target) {
                // A local server may advertise the node's address but listen only on loopback.
                let loopback = if address.is_ipv4() { LOOPBACK_V4 } else { LOOPBACK_V6 };
                roles.push((target, Role::Local));
                roles.push((Target::discovered((loopback, address.port()).into()), Role::Local));
            } else {
                roles.push((target, Role::Remote));
            }
        }
        let with_role = |role| move |address| (Target::discovered(address), role);
        roles.extend(self.discovered.former.iter().copied().map(with_role(Role::LastResort)));
        roles.extend(self.guesses().into_iter().take(MAX_GUESSES).map(with_role(Role::Guess)));
        let candidate = |(target, role)| Candidate { rank: (role, self.hash(&target, role)), target };
        let mut candidates: Vec<_> = roles.into_iter().map(candidate).collect();
        candidates.sort_by_key(|candidate| candidate.rank);
        candidates
    }

    fn role(&self, target: &Target, origin: Origin) -> Role {
        let listed = || self.seeds.iter().filter(|(_, origin)| *origin == Origin::Listed);
        // `--api-server` is assumed to name API servers, until discovery shows that it names none of them.
        let flag_lists_servers =
            self.discovered.servers.is_empty() || listed().any(|(target, _)| self.discovered.knows(target));
        match origin {
            _ if self.discovered.knows(target) || origin == Origin::Listed && flag_lists_servers => {
                if self.is_local(target) { Role::Local } else { Role::Remote }
            }
            Origin::InCluster if listed().next().is_some() => Role::LastResort,
            _ => Role::Balancer,
        }
    }

    fn is_local(&self, target: &Target) -> bool {
        let ip = target.address.map(|address| address.ip());
        ip.is_some_and(|ip| ip.is_loopback() || self.local_addresses.contains(&ip))
    }

    /// Until API servers are discovered, each of this machine's addresses is tried, on the configured ports and 6443. A
    /// control-plane node's server may listen on the node's IP while the kubeconfig names loopback, or the reverse.
    fn guesses(&self) -> Vec<SocketAddr> {
        let named = self.seeds.iter().filter(|(_, origin)| *origin != Origin::InCluster);
        let ports: BTreeSet<_> = named.flat_map(|(target, _)| [target.url.port(), DEFAULT_PORT]).collect();
        let on_ports =
            |address: &IpAddr| ports.iter().map(|port| SocketAddr::new(*address, *port)).collect::<Vec<_>>();
        let addresses =
            self.local_addresses.iter().filter(|_| self.may_guess && self.discovered.servers.is_empty());
        addresses.flat_map(on_ports).collect()
    }

    /// Rendezvous hashing: nodes spread evenly, and when a server fails only its own nodes move.
    fn hash(&self, target: &Target, role: Role) -> u64 {
        if role == Role::Local {
            return 0;
        }
        let server = target.address.map_or_else(|| target.url.authority(), |address| address.to_string());
        let digest = digest(&SHA256, format!("{} {server}", self.node_name).as_bytes());
        digest.as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const SERVERS: [&str; 3] = ["203.0.113.1:6443", "203.0.113.2:6443", "203.0.113.3:6443"];
    const BALANCER: &str = "203.0.113.100:443";

    fn discovered(servers: &[&str]) -> Discovered {
        Discovered::default().updated(servers.iter().map(|address| address.parse().unwrap()))
    }

    fn ranked(
        node_name: &str,
        seeds: &[(&str, Origin)],
        discovered: &Discovered,
        own_address: &str,
    ) -> Vec<(String, Role)> {
        let seed = |address: &str| Target { is_seed: true, ..Target::discovered(address.parse().unwrap()) };
        let seeds: Vec<_> = seeds.iter().map(|(address, origin)| (seed(address), *origin)).collect();
        let local_addresses = &[own_address.parse().unwrap()];
        let input = RankingInput { node_name, seeds: &seeds, discovered, local_addresses, may_guess: true };
        input.rank().iter().map(|candidate| (candidate.target.url.authority(), candidate.rank.0)).collect()
    }

    #[test]
    fn a_control_plane_node_prefers_its_own_server_on_either_address() {
        let order = ranked("b", &[(BALANCER, Origin::Configured)], &discovered(&SERVERS), "203.0.113.2");
        let best: Vec<_> = order.iter().take(3).map(|(address, _)| address.as_str()).collect();
        assert_eq!(best, [SERVERS[1], "127.0.0.1:6443", BALANCER]);
    }

    #[test]
    fn a_worker_stays_on_a_balancer_however_it_was_named() {
        for origin in [Origin::Configured, Origin::Listed, Origin::InCluster] {
            let order = ranked("w", &[(BALANCER, origin)], &discovered(&SERVERS), "203.0.113.50");
            assert_eq!((&order[0], order.len()), (&(BALANCER.to_owned(), Role::Balancer), 4));
        }
    }

    #[test]
    fn a_configured_server_that_dropped_out_is_no_balancer() {
        let discovered = discovered(&SERVERS).updated(discovered(&SERVERS[1..]).servers);
        let order = ranked("w", &[(SERVERS[0], Origin::Configured)], &discovered, "203.0.113.50");
        assert!(order.contains(&(SERVERS[0].to_owned(), Role::Remote)), "{order:?}");
    }

    #[test]
    fn the_cluster_ip_comes_after_real_addresses() {
        let seeds = [("198.51.100.1:443", Origin::InCluster), (SERVERS[0], Origin::Listed)];
        let roles: Vec<_> =
            ranked("w", &seeds, &Discovered::default(), "203.0.113.50").iter().map(|it| it.1).collect();
        assert_eq!(roles, [Role::Remote, Role::LastResort, Role::Guess]);
    }

    #[test]
    fn workers_spread_evenly_and_so_do_those_of_a_failed_server() {
        let mut choices = BTreeMap::<_, u32>::new();
        for node in 0..3000 {
            let mut order = ranked(
                &format!("w{node}"),
                &[(SERVERS[0], Origin::Configured)],
                &discovered(&SERVERS),
                "203.0.113.50",
            );
            order.dedup();
            *choices.entry((order[0].0.clone(), order[1].0.clone())).or_default() += 1;
        }
        assert!(
            choices.len() == 6 && choices.values().all(|count| (430..570).contains(count)),
            "{choices:?}"
        );
    }
}
