//! The scheduler `source-hash`: consistent hashing in which an endpoint takes a few map elements.
//!
//! A frontend has several tables, each a quarter of the size of the one before. An endpoint has one position in each
//! table, which follows from its address. A fixed series of rules hashes the client's address to positions, in the largest
//! table first, and translates at the first position that is filled.
//!
//! A client is equally likely to hit any position of a table, so the endpoints get equal shares. Its series of positions
//! never changes, so it moves only when one of them is filled or emptied. Maglev's table has the same merits, but needs
//! a hundred elements for each endpoint that the Service may ever have.
//!
//! All nodes must agree, whichever release they run. A change to any number here moves clients, and a test pins them.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;

use netfilter::nft::{Chain, Field, Rule, Set, Statement};

use crate::hash::{draw, stable_hash};
use crate::pick;
use crate::sets::pools;

/// The tables' sizes. A table's positions start at its size, so all fit in one map.
const SIZES: [u32; 8] = [32_768, 8192, 2048, 512, 128, 32, 8, 2];
/// How often a client is looked up in each table. A table that has too few positions for all endpoints is unfair, so
/// nearly all clients must hit the one before it.
const PROBES: u32 = 8;
/// The modulus of [`chance`], large enough that rounding does not show.
const CHANCE_MODULUS: u32 = 1 << 30;

/// Every position is below this.
pub const POSITIONS: u32 = 2 * SIZES[0];

/// The last field of the key of each look-up, in order, for positions that are stored with this offset.
pub fn look_ups(offset: u32) -> impl Iterator<Item = Field> {
    probes().map(move |(size, seed)| Field::SourceHash { modulus: size, seed, offset: offset + size })
}

/// The size of the table and the seed of each look-up, in order. The last table is always full.
fn probes() -> impl Iterator<Item = (u32, NonZeroU32)> {
    let count = |size| if size == SIZES[SIZES.len() - 1] { 1 } else { PROBES };
    let sizes = SIZES.into_iter().flat_map(move |size| (0..count(size)).map(move |_| size));
    sizes.zip((0..).map(|number| seed(draw(0, number))))
}

/// Without a seed the kernel would choose a random one for each rule.
fn seed(bits: u64) -> NonZeroU32 {
    NonZeroU32::MIN | bits as u32
}

/// The port is left out, so that a client reaches the same pod on every port of a Service.
fn identity(endpoint: SocketAddr) -> u64 {
    match endpoint.ip() {
        IpAddr::V4(address) => stable_hash(address.octets()),
        IpAddr::V6(address) => stable_hash(address.octets()),
    }
}

/// The filled positions of all tables. The order of `targets` does not matter.
pub fn positions(targets: &[SocketAddr]) -> Vec<(u32, SocketAddr)> {
    let mut positions = Vec::new();
    for size in SIZES {
        // Each table ranks the endpoints differently, so that no endpoint is left out of all the small ones.
        let rank = |target: &SocketAddr| (draw(identity(*target), size.into()), *target);
        let mut ranked = Vec::from_iter(targets.iter().map(rank));
        ranked.sort_unstable();
        let mut is_taken = vec![0u64; (size as usize).div_ceil(64)];
        let mut take = |position: &u32| {
            let (word, bit) = (&mut is_taken[*position as usize / 64], 1 << (position % 64));
            std::mem::replace(word, *word | bit) & bit == 0
        };
        for (rank, target) in ranked.into_iter().take(size as usize) {
            let mut choices = (0..).map(|attempt| (draw(rank, attempt) % u64::from(size)) as u32);
            positions.extend(choices.find(&mut take).map(|position| (size + position, target)));
        }
    }
    positions
}

/// A condition that one client in `remaining` meets, for a chain that tries each endpoint with its own rule.
pub fn chance(endpoint: SocketAddr, remaining: u32) -> Statement {
    let seed = seed(draw(identity(endpoint), 0));
    Statement::Below(
        Field::SourceHash { modulus: CHANCE_MODULUS, seed, offset: 0 },
        CHANCE_MODULUS / remaining,
    )
}

/// The sets that only this scheduler uses.
pub fn sets() -> impl Iterator<Item = &'static Set> {
    pools().flat_map(|(_, pool)| [&pool.hashed].into_iter().chain(pool.position_shards))
}

const CHAIN_SUFFIX: &str = "-source-hash";

/// Whether this is one of the chains that [`add_chains`] adds.
pub fn owns_chain(name: &str) -> bool {
    name.contains(CHAIN_SUFFIX)
}

/// Adds the look-ups to the fixed `chains`, ahead of the choice at random. That still catches a packet that races with a
/// change.
pub fn add_chains(chains: &mut Vec<Chain>) {
    for (sets, pool) in pools() {
        let name = format!("{}{CHAIN_SUFFIX}", pool.pick_chain);
        let entry =
            Rule::from([Statement::Lookup(sets.frontend(), &pool.hashed), Statement::Jump(name.clone())]);
        chains
            .iter_mut()
            .filter(|it| it.name == pool.pick_chain)
            .for_each(|it| it.rules.insert(0, entry.clone()));
        chains.extend(pick::by_shard(&name, pool.position_shards, |name, map| {
            let rule =
                |position| Rule::from([Statement::DnatMap([sets.frontend(), vec![position]].concat(), map)]);
            vec![Chain { name: name.to_owned(), hook: None, rules: look_ups(0).map(rule).collect() }]
        }));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// `count` addresses, as one of many clusters might give them to pods.
    fn endpoints(cluster: u64, count: usize) -> Vec<SocketAddr> {
        let first = draw(cluster, 0) as u16;
        let address = |number: u16| first.wrapping_add(number * 3).to_be_bytes();
        (0..count as u16).map(address).map(|[high, low]| ([198, 18, high, low], 8080).into()).collect()
    }

    /// Each endpoint's exact share of the clients, if the kernel's hash is uniform.
    fn shares(targets: &[SocketAddr]) -> HashMap<SocketAddr, f64> {
        let (positions, mut shares, mut left) = (positions(targets), HashMap::new(), 1.0);
        for size in SIZES {
            let table = Vec::from_iter(positions.iter().filter(|it| (size..2 * size).contains(&it.0)));
            let count = probes().filter(|probe| probe.0 == size).count() as i32;
            let hits = left * (1.0 - (1.0 - table.len() as f64 / f64::from(size)).powi(count));
            table.iter().for_each(|it| *shares.entry(it.1).or_default() += hits / table.len() as f64);
            left -= hits;
        }
        assert!(left < 1e-12, "some clients find no endpoint");
        shares
    }

    /// The endpoint of each of many clients, with another hash standing in for the kernel's.
    fn choices(targets: &[SocketAddr]) -> Vec<SocketAddr> {
        let (table, probes) = (HashMap::<_, _>::from_iter(positions(targets)), Vec::from_iter(probes()));
        let position =
            |client, (size, seed): &(u32, NonZeroU32)| size + draw(client, seed.get().into()) as u32 % size;
        let choose = |client| probes.iter().find_map(|probe| table.get(&position(client, probe)).copied());
        (0..400).map(|client| choose(client).unwrap()).collect()
    }

    #[test]
    fn every_endpoint_gets_nearly_an_even_share() {
        for count in (2..=40).chain([127, 129, 200, 513, 2049, 5000, 8193, routing::MAX_ENDPOINTS]) {
            let shares = shares(&endpoints(count as u64, count));
            assert_eq!(shares.len(), count);
            let worst = shares.values().map(|it| (it * count as f64 - 1.0).abs()).fold(0.0, f64::max);
            assert!(worst < if count <= 8192 { 0.06 } else { 0.11 }, "{count} endpoints: {worst}");
        }
    }

    #[test]
    fn the_order_of_the_endpoints_and_their_port_do_not_matter() {
        for count in 2..40 {
            let sorted = endpoints(count as u64, count);
            let mut shuffled = Vec::from_iter(sorted.iter().map(|it| SocketAddr::new(it.ip(), 9090)));
            shuffled.sort_by_key(|it| draw(identity(*it), count as u64));
            let pods = |targets| Vec::from_iter(positions(targets).into_iter().map(|(at, it)| (at, it.ip())));
            assert_eq!(pods(&sorted), pods(&shuffled));
        }
    }

    #[test]
    fn removing_an_endpoint_moves_few_clients_of_the_others() {
        for count in [3, 4, 5, 9, 20, 33, 130] {
            let moved = (0..25).map(|cluster| {
                let targets = endpoints(cluster, count);
                let pairs = choices(&targets).into_iter().zip(choices(&targets[1..]));
                let others = Vec::from_iter(pairs.filter(|(before, _)| *before != targets[0]));
                others.iter().filter(|(before, after)| before != after).count() as f64 / others.len() as f64
            });
            let moved = Vec::from_iter(moved);
            let (mean, worst) = (moved.iter().sum::<f64>() / 25.0, moved.iter().copied().fold(0.0, f64::max));
            assert!(mean < 0.03 && worst < 0.25, "{count} endpoints: {mean} on average, {worst} at worst");
        }
    }

    #[test]
    fn the_positions_and_seeds_never_change_since_nodes_of_different_releases_must_agree() {
        let targets = ["198.18.0.1:80", "198.18.0.2:80", "[2001:db8::1]:80"].map(|it| it.parse().unwrap());
        let all = format!(
            "{:?} {:?} {:?}",
            positions(&targets),
            Vec::from_iter(probes()),
            seed(draw(identity(targets[0]), 0))
        );
        assert_eq!(stable_hash(all), 7_069_996_284_749_597_172);
    }
}
