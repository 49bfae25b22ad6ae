//! The scheduler `round-robin`.
//!
//! The only counter that a rule can read is its own, so each frontend has a chain with one rule. That rule counts up to
//! the number of endpoints, and looks the count up in a map. Replacing an endpoint changes only the map. A packet that
//! races with a change may find nothing there, and then returns to the choice at random.
//!
//! The rule cannot use the maps of `pick`. The kernel checks every element of a map against every chain that uses it, so
//! a load takes time in proportion to their product. The endpoints are therefore repeated in many small maps.

use std::net::SocketAddr;
use std::sync::LazyLock;

use netfilter::nft::{Chain, Field, Set, Statement};
use routing::{Frontend, FrontendAddress, MAX_ENDPOINTS};

use crate::sets::{self, ADDRESS, FrontendSets, NODE_PORT};
use crate::stable_hash;

/// Only this many endpoints can have the first turn. Rotating more would rewrite all of a large Service whenever its size
/// changed.
const ROTATED: usize = 32;

static ADDRESS_MAPS: LazyLock<Vec<Set>> = LazyLock::new(|| declare(&ADDRESS, 128));
static NODE_PORT_MAPS: LazyLock<Vec<Set>> = LazyLock::new(|| declare(&NODE_PORT, 16));

fn declare(sets: &FrontendSets, count: usize) -> Vec<Set> {
    let name = |number| &*format!("{}-round-robin-endpoints-{number}", sets.name).leak();
    (0..count).map(|number| Set { name: name(number), ..sets.any.shards[0] }).collect()
}

/// Every map from a frontend and a turn to an endpoint.
pub fn maps() -> impl Iterator<Item = &'static Set> {
    ADDRESS_MAPS.iter().chain(NODE_PORT_MAPS.iter())
}

/// The map that holds the turns of `frontend`.
pub fn map(frontend: Frontend) -> &'static Set {
    let maps: &[Set] = match frontend {
        Frontend::Port(FrontendAddress::NodePort { .. }, ..) => &NODE_PORT_MAPS,
        _ => &ADDRESS_MAPS,
    };
    &maps[(stable_hash(sets::key(frontend).bytes()) % maps.len() as u64) as usize]
}

/// The number of the first turn in the map, which both of a frontend's pools share.
pub fn offset(is_local: bool) -> u32 {
    if is_local { MAX_ENDPOINTS as u32 } else { 0 }
}

/// `targets` in the order of their turns.
pub fn in_turn<T: Copy>(targets: &[T], first: u8) -> Vec<T> {
    let (mut turns, rotated) = (targets.to_vec(), targets.len().min(ROTATED));
    turns[..rotated].rotate_left(usize::from(first).checked_rem(rotated).unwrap_or(0));
    turns
}

/// The chain that gives each of `targets` a connection in turn.
pub fn chain(name: String, frontend: Frontend, is_local: bool, targets: &[SocketAddr]) -> Chain {
    let map = map(frontend);
    let turn = Field::Counter { modulus: targets.len() as u32, offset: offset(is_local) };
    let key = [&map.key[..map.key.len() - 1], &[turn]].concat();
    Chain { name, hook: None, rules: vec![[Statement::DnatMap(key, map)].into()] }
}
