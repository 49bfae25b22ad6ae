//! The set elements and chains of one frontend, and the operations that turn one such state into another.

use std::net::SocketAddr;

use netfilter::nft::{Chain, Element, Key, ListedChain, Operation, Set, Snapshot, Value};
use routing::{Action, Exposure, Forward, Frontend, Route, Schedule};

use super::all_sets;
use super::chain_steps::chain_steps;
use super::frontend_chain::Kind;
use super::pick::TIERS;
use super::sets::{self, ALLOWED_SOURCES, CLUSTER_IPS, FrontendSets, RESTRICTED};
use super::{affinity, ejection, round_robin, slots, source_hash};

/// A frontend's elements and chains.
#[derive(Default)]
pub struct Entries {
    elements: Vec<(&'static Set, Element)>,
    chains: Vec<Chain>,
}

impl Entries {
    /// The entries that implement `route`. Endpoints get slots in the order in which the route lists them.
    pub fn of(frontend: Frontend, route: Option<&Route>) -> Self {
        let mut entries = Self::default();
        let Some(route) = route else { return entries };
        let key = sets::key(frontend);
        let named = Element::new(key, Value::None).with_comment(route.service.text());
        let Frontend::Port(address, ..) = frontend else {
            return Self::of_cluster_ip(frontend);
        };
        let sets = sets::for_address(address);
        if let Some(ranges) = &route.allowed_sources {
            entries.add(&RESTRICTED, key, Value::None);
            for range in ranges {
                entries.add(
                    &ALLOWED_SOURCES,
                    key.address(range.network()).address(range.broadcast()),
                    Value::None,
                );
            }
        }
        let Action::Forward(forward) = &route.action else {
            entries.elements.push((&sets.refused, named));
            return entries;
        };
        entries.elements.push((&sets.served, named));
        let policy = match &forward.exposure {
            Exposure::Internal => None,
            Exposure::External => Some(&sets.external),
            Exposure::ExternalLocal(_) => Some(&sets.external_local),
        };
        let tiers =
            sets.larger_than.iter().zip(TIERS).filter(|(_, tier)| forward.largest_selection() > *tier);
        for set in tiers.map(|(set, _)| set).chain(policy) {
            entries.add(set, key, Value::None);
        }
        entries.add_pool(frontend, route, false);
        entries.add_pool(frontend, route, true);
        entries
    }

    /// Adds the endpoints of one pool. Their slots are always there. Session affinity or a scheduler chooses first.
    fn add_pool(&mut self, frontend: Frontend, route: &Route, is_local: bool) {
        let (Frontend::Port(address, protocol, port), Some(forward)) = (frontend, route.forward()) else {
            return;
        };
        let (key, sets) = (sets::key(frontend), sets::for_address(address));
        let (pool, targets) = (if is_local { &sets.local } else { &sets.any }, forward.targets(is_local));
        self.add_endpoints(pool.endpoints(address), key, (0..).zip(targets.iter().copied()));
        if targets.is_empty() && (!is_local || matches!(forward.exposure, Exposure::ExternalLocal(_))) {
            self.add(&pool.empty, key, Value::None);
        }
        let name =
            Kind::needed(forward, targets.len()).map(|it| it.chain_name(address, protocol, port, is_local));
        if let Some(name) = &name {
            self.add(&pool.chains, key, Value::Jump(name.clone()));
        }
        match (name, &forward.affinity, forward.schedule) {
            (Some(name), Some(wanted), schedule) => {
                let rules = affinity::rules(&route.service, (wanted, schedule), protocol, targets);
                self.chains.push(Chain { name, hook: None, rules });
            }
            (Some(name), None, Schedule::RoundRobin { first }) => {
                let turns = (round_robin::offset(is_local)..).zip(round_robin::in_turn(targets, first));
                self.add_endpoints(round_robin::map(frontend), key, turns);
                self.chains.push(round_robin::chain(name, frontend, is_local, targets));
            }
            (_, None, Schedule::SourceHash) if targets.len() > 1 => {
                self.add(&pool.hashed, key, Value::None);
                self.add_endpoints(pool.positions(address), key, source_hash::positions(targets).into_iter());
            }
            _ => {}
        }
        let (rules, remaining) = ejection::rules(sets, &route.service, forward, is_local);
        if !rules.is_empty() {
            let name = Kind::Ejection.chain_name(address, protocol, port, is_local);
            self.add(&pool.ejections, key, Value::Jump(name.clone()));
            self.add_endpoints(&sets.remaining, key, remaining.into_iter());
            self.chains.push(Chain { name, hook: None, rules });
        }
    }

    fn add_endpoints(&mut self, map: &'static Set, key: Key, all: impl Iterator<Item = (u32, SocketAddr)>) {
        let element = |(number, target)| (map, Element::new(key.number(number), Value::AddrPort(target)));
        self.elements.extend(all.map(element));
    }

    /// The entries of a [`Frontend::OtherPorts`], which are the same for every route.
    pub fn of_cluster_ip(frontend: Frontend) -> Self {
        Self {
            elements: vec![(&CLUSTER_IPS, Element::new(sets::key(frontend), Value::None))],
            chains: Vec::new(),
        }
    }

    /// Removes a frontend's elements from `snapshot` and returns them.
    pub fn taken_from(snapshot: &mut Snapshot, frontend: Frontend) -> Self {
        let (mut entries, prefix) = (Self::default(), sets::key(frontend));
        for set in all_sets::of_frontend(frontend) {
            entries
                .elements
                .extend(snapshot.elements(set).take(&prefix).into_iter().map(|element| (set, element)));
        }
        entries
    }

    /// Removes the chains of `wanted` from `snapshot`, and adds to `self` those that the kernel already has right,
    /// so that they are not written again.
    pub fn adopt_chains(&mut self, frontend: Frontend, wanted: &Self, snapshot: &mut Snapshot) {
        let is_right = |listed: ListedChain, chain| listed.equals(sets::family(frontend), chain);
        let right = wanted
            .chains
            .iter()
            .filter(|chain| snapshot.chains.remove(&chain.name).is_some_and(|it| is_right(it, chain)));
        self.chains.extend(right.cloned());
    }

    /// The Service that owns the frontend.
    pub fn service(&self) -> Option<&str> {
        self.elements.iter().find_map(|(_, element)| element.comment())
    }

    pub fn into_chains(self) -> impl Iterator<Item = Chain> {
        self.chains.into_iter()
    }

    pub fn into_elements_of(self, set: &'static Set) -> impl Iterator<Item = Element> {
        self.elements.into_iter().filter(move |(own, _)| own.name == set.name).map(|(_, element)| element)
    }

    fn add(&mut self, set: &'static Set, key: Key, value: Value) {
        self.elements.push((set, Element::new(key, value)));
    }

    /// Reorders the endpoints of `route` so that they keep the slots that they have in `self`.
    pub fn keep_slots(&self, frontend: Frontend, route: &mut Route) {
        let (Frontend::Port(address, ..), Action::Forward(forward)) = (frontend, &mut route.action) else {
            return;
        };
        if self.elements.is_empty() {
            return;
        }
        let (FrontendSets { any, local, .. }, Forward { endpoints, exposure, .. }) =
            (sets::for_address(address), &mut **forward);
        slots::keep_slots(&mut endpoints.targets, self.slots(any.endpoints(address)));
        if let Exposure::ExternalLocal(selection) = exposure {
            slots::keep_slots(&mut selection.targets, self.slots(local.endpoints(address)));
        }
    }

    fn slots(&self, map: &'static Set) -> impl Iterator<Item = (usize, SocketAddr)> {
        self.elements.iter().filter(|(set, _)| set.name == map.name).filter_map(|(_, element)| {
            let Value::AddrPort(target) = element.value else { return None };
            Some((element.key.last_number()? as usize, target))
        })
    }

    /// The steps that turn these entries into `wanted`.
    pub fn steps_to(mut self, mut wanted: Self, steps: &mut Vec<Operation>) {
        self.drop_shared_elements(&mut wanted);
        let place = |(set, element): &(&'static Set, Element)| (set.name, element.key);
        self.elements.sort_unstable_by_key(place);
        let mut is_kept = vec![false; self.elements.len()];
        for entry in wanted.elements {
            match self.elements.binary_search_by_key(&place(&entry), place) {
                Ok(index) if self.elements[index].1 == entry.1 => is_kept[index] = true,
                _ => steps.push(Operation::AddElement(entry.0, entry.1)),
            }
        }
        let dropped = self.elements.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept);
        steps.extend(dropped.map(|((set, element), _)| Operation::DeleteElement(set, element.key)));
        steps.extend(chain_steps(&self.chains, wanted.chains));
    }

    /// Drops the elements that `self` and `other` have at the same index. Endpoints keep their slots, so few
    /// elements are left to sort, however large the Service is.
    fn drop_shared_elements(&mut self, other: &mut Self) {
        let pairs = self.elements.iter().zip(&other.elements);
        let is_shared: Vec<_> =
            pairs.map(|(one, other)| std::ptr::eq(one.0, other.0) && one.1 == other.1).collect();
        for elements in [&mut self.elements, &mut other.elements] {
            let mut is_shared = is_shared.iter();
            elements.retain(|_| is_shared.next() != Some(&true));
        }
    }
}
