//! What one frontend has in the kernel, and the steps from one such state to another.

use std::net::SocketAddr;

use netfilter::nft::{Chain, Element, Key, ListedChain, Operation, Set, Snapshot, Value};
use routing::{Action, Exposure, Forward, Frontend, Route, Selection};

use super::ladder::TIERS;
use super::sets::{self, ALLOWED_SOURCES, CLUSTER_IPS, FrontendSets, GUARDED};
use super::{affinity, slots};

/// A frontend's elements and chains.
#[derive(Default)]
pub struct Entries {
    elements: Vec<(&'static Set, Element)>,
    chains: Vec<Chain>,
}

impl Entries {
    /// What `route` needs, with endpoints in slots by their order.
    pub fn of(frontend: Frontend, route: Option<&Route>) -> Self {
        let mut entries = Self::default();
        let Some(route) = route else { return entries };
        let key = sets::key(frontend);
        let named = Element::new(key, Value::None).with_comment(route.service.text());
        let Frontend::Port(entrance, protocol, port) = frontend else {
            entries.add(&CLUSTER_IPS, key, Value::None);
            return entries;
        };
        let sets = sets::for_entrance(entrance);
        if let Some(ranges) = &route.allowed_sources {
            entries.add(&GUARDED, key, Value::None);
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
        let (policy, local) = match &forward.exposure {
            Exposure::Internal => (None, None),
            Exposure::External => (Some(&sets.external), None),
            Exposure::ExternalLocal(local) => (Some(&sets.external_local), Some(local)),
        };
        let largest = forward.endpoints.targets.len().max(local.map_or(0, |local| local.targets.len()));
        let tiers = sets.larger_than.iter().zip(TIERS).filter(|(_, tier)| largest > *tier);
        for set in tiers.map(|(set, _)| set).chain(policy) {
            entries.add(set, key, Value::None);
        }
        for (pool, selection, is_local) in
            [(&sets.any, Some(&forward.endpoints), false), (&sets.local, local, true)]
        {
            let Some(Selection { targets, .. }) = selection.filter(|it| !it.targets.is_empty()) else {
                continue;
            };
            entries.elements.reserve(targets.len());
            let endpoints = pool.endpoints(entrance);
            for (slot, target) in (0..).zip(targets) {
                entries.add(endpoints, key.number(slot), Value::Target(*target));
            }
            if let Some(wanted) = &forward.affinity {
                let name = affinity::chain_name(entrance, protocol, port, is_local);
                entries.add(&pool.affinity, key, Value::Jump(name.clone()));
                entries.chains.push(affinity::chain(name, &route.service, wanted, protocol, targets));
            }
        }
        entries
    }

    /// Takes a frontend's elements out of what the kernel holds.
    pub fn taken_from(snapshot: &mut Snapshot, frontend: Frontend) -> Self {
        let (mut entries, prefix) = (Self::default(), sets::key(frontend));
        for set in sets::holding(frontend) {
            entries
                .elements
                .extend(snapshot.elements(set).take(&prefix).into_iter().map(|element| (set, element)));
        }
        entries
    }

    /// Counts those of the kernel's chains that are as `wanted` has them as being here already.
    pub fn adopt_chains(&mut self, frontend: Frontend, wanted: &Self, snapshot: &mut Snapshot) {
        let is_right = |listed: ListedChain, chain| listed.equals(sets::family(frontend), chain);
        let right = wanted
            .chains
            .iter()
            .filter(|chain| snapshot.chains.remove(&chain.name).is_some_and(|it| is_right(it, chain)));
        self.chains.extend(right.cloned());
    }

    /// The steps that write its chains, to which nothing leads until its elements follow.
    pub fn into_chain_steps(self) -> impl Iterator<Item = Operation> {
        self.chains.into_iter().map(Operation::WriteChain)
    }

    fn add(&mut self, set: &'static Set, key: Key, value: Value) {
        self.elements.push((set, Element::new(key, value)));
    }

    /// Reorders the endpoints of `route` to keep the slots that they have here.
    pub fn keep_slots(&self, frontend: Frontend, route: &mut Route) {
        let (Frontend::Port(entrance, ..), Action::Forward(forward)) = (frontend, &mut route.action) else {
            return;
        };
        if self.elements.is_empty() {
            return;
        }
        let (FrontendSets { any, local, .. }, Forward { endpoints, exposure, .. }) =
            (sets::for_entrance(entrance), &mut **forward);
        slots::keep_places(&mut endpoints.targets, self.slots(any.endpoints(entrance)));
        if let Exposure::ExternalLocal(selection) = exposure {
            slots::keep_places(&mut selection.targets, self.slots(local.endpoints(entrance)));
        }
    }

    fn slots(&self, map: &'static Set) -> impl Iterator<Item = (usize, SocketAddr)> {
        self.elements.iter().filter(|(set, _)| set.name == map.name).filter_map(|(_, element)| {
            let Value::Target(target) = element.value else { return None };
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

    /// Drops from both the elements that they have at the same position. Endpoints keep their slots, so this
    /// leaves few to be sorted however large the Service is.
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

/// The steps that turn one list of chains into another.
pub fn chain_steps(old: &[Chain], new: Vec<Chain>) -> Vec<Operation> {
    let gone = old.iter().filter(|old| new.iter().all(|new| new.name != old.name));
    let mut steps: Vec<_> = gone.map(|chain| Operation::DeleteChain(chain.name.clone())).collect();
    for chain in new.into_iter().filter(|chain| !old.contains(chain)) {
        if old.iter().any(|old| old.name == chain.name && old.hook != chain.hook) {
            steps.push(Operation::Unhook(chain.name.clone()));
        }
        steps.push(Operation::WriteChain(chain));
    }
    steps
}
