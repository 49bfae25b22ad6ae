//! A model of nftables that is stricter than the kernel: it also refuses steps that change nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use dataplane::Kernel;
use netfilter::nft::{Chain, Element, Key, Operation, Transaction, Value};
use netfilter::{Errno, Error, Family};

#[derive(Default)]
pub struct Model {
    elements: BTreeMap<(Family, &'static str, Key), Element>,
    chains: BTreeMap<(Family, String), Chain>,
    sets: BTreeSet<(Family, &'static str)>,
    /// Transactions whose text holds this are refused.
    pub poison: Option<&'static str>,
    /// The number of steps in each transaction so far.
    pub commits: Vec<usize>,
}

/// The contents of a model, apart from which endpoint is in which slot.
#[derive(Debug, PartialEq)]
pub struct Contents<'a> {
    slots: Vec<&'a (Family, &'static str, Key)>,
    targets: BTreeMap<(Family, &'static str, Vec<u32>), BTreeMap<SocketAddr, usize>>,
    others: Vec<&'a Element>,
    chains: Vec<&'a Chain>,
    sets: &'a BTreeSet<(Family, &'static str)>,
}

impl Model {
    pub fn contents(&self) -> Contents<'_> {
        let (mut targets, mut others) = (BTreeMap::<_, BTreeMap<_, _>>::new(), Vec::new());
        for ((family, set, key), element) in &self.elements {
            // The positions of `source-hash` must not depend on history.
            let (Value::AddrPort(target), false) = (&element.value, set.contains("positions")) else {
                others.push(element);
                continue;
            };
            let mut fields = key.read();
            let mut frontend: Vec<_> = std::iter::from_fn(|| fields.number()).collect();
            frontend.pop();
            *targets.entry((*family, *set, frontend)).or_default().entry(*target).or_default() += 1;
        }
        Contents {
            slots: self.elements.keys().collect(),
            targets,
            others,
            sets: &self.sets,
            chains: self.chains.values().collect(),
        }
    }

    /// The Services that are served, by the comments on their frontends.
    pub fn served(&self) -> BTreeSet<&str> {
        self.elements
            .iter()
            .filter(|((_, set, _), _)| set.ends_with("-served"))
            .filter_map(|(_, it)| it.comment())
            .collect()
    }

    fn step(&mut self, family: Family, step: &Operation) {
        let is_sound = match step {
            Operation::AddTable(_) => true,
            Operation::AddSet(set) => self.sets.insert((family, set.name)),
            Operation::DeleteSet(name) => {
                let is_it = |it: &(Family, &str)| *it == (family, name.trim_end());
                self.sets.extract_if(.., is_it).count() == 1
                    && !self.elements.keys().any(|it| is_it(&(it.0, it.1)))
            }
            Operation::AddElement(set, element) => {
                self.sets.contains(&(family, set.name))
                    && self.elements.insert((family, set.name, element.key), element.clone()).is_none()
            }
            Operation::DeleteElement(set, key) => self.elements.remove(&(family, set.name, *key)).is_some(),
            Operation::WriteChain(chain) => {
                let old = self.chains.insert((family, chain.name.clone()), chain.clone());
                old.is_none_or(|old| old.hook == chain.hook && old != *chain)
            }
            Operation::DeleteBaseChain(name) | Operation::DeleteChain(name) => {
                self.chains.remove(&(family, name.clone())).is_some()
            }
            _ => false,
        };
        assert!(is_sound, "{step:?}");
    }
}

impl Kernel for Model {
    fn commit(&mut self, transaction: &Transaction) -> Result<(), Error> {
        if self.poison.is_some_and(|poison| transaction.to_string().contains(poison)) {
            return Err(Error { action: "commit".to_owned(), errno: Errno::NOMEM });
        }
        for (table, steps) in transaction.steps() {
            steps.into_iter().for_each(|step| self.step(table.family, step));
        }
        for ((family, ..), element) in &self.elements {
            if let Value::Jump(chain) = &element.value {
                assert!(self.chains.contains_key(&(*family, chain.clone())), "nothing is at {chain}");
            }
        }
        self.commits.push(transaction.len());
        Ok(())
    }

    fn has_table(&mut self, _: Family) -> bool {
        true
    }
}
