//! Asks the engine which suspects can be probed, and which other endpoints would show that the node is allowed in.

use std::collections::HashMap;
use std::net::SocketAddr;

use dataplane::sets;
use netfilter::Protocol;

use super::suspects::Endpoint;
use crate::input::Inputs;

/// Enough that some are likely to be alive after a node has died.
const CANDIDATES: usize = 16;

/// For each of `suspects` that is still an endpoint, some others like it, in random order. `None` while the engine has no
/// routes.
///
/// An address that is itself a frontend is left out. A probe would be translated, so any tenant who can claim the address
/// could decide its outcome.
pub fn find(engine: &Inputs, suspects: Vec<Endpoint>) -> Option<HashMap<Endpoint, Vec<SocketAddr>>> {
    let own_addresses = Vec::from_iter(client::local_addresses());
    engine.ask(move |routes| {
        let is_direct = |address: &SocketAddr| {
            let count = 1 + usize::from(own_addresses.contains(&address.ip()));
            let frontends = sets::candidates(Protocol::Tcp, *address).into_iter().flatten();
            !frontends.take(count).any(|frontend| routes.dataplane.has_route(frontend))
        };
        let with_controls = |suspect: Endpoint| {
            let alike =
                routes.router.endpoints_like(&suspect.0, suspect.1).filter(|_| is_direct(&suspect.1))?;
            let mut controls = fastrand::choose_multiple(alike, CANDIDATES);
            controls.retain(is_direct);
            fastrand::shuffle(&mut controls);
            Some((suspect, controls))
        };
        suspects.into_iter().filter_map(with_controls).collect()
    })
}
