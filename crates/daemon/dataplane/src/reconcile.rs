//! Brings the parts of a table that belong to no route in line, writing only what differs.

use netfilter::nft::{Chain, Element, Key, Operation, Snapshot, Transaction, Value};
use netfilter::{Error, Family};
use routing::Frontend;

use super::batcher::{Batcher, Kernel};
use super::layout::{Layout, UNALLOCATED_CHAIN};
use super::sets::{self, FORMAT, SAME_BYTE, table};

/// A table being compared with what it should be.
pub struct NodeReport {
    pub family: Family,
    /// What is in the kernel and has not been recognised yet.
    pub snapshot: Option<Snapshot>,
    /// A chain to write once the routes are in.
    postponed: Option<Chain>,
}

impl NodeReport {
    /// Makes the table, its sets and its fixed chains right, in one transaction.
    pub fn begin(
        batcher: &mut Batcher<'_, impl Kernel>,
        family: Family,
        mut snapshot: Option<Snapshot>,
        layout: &Layout,
    ) -> Result<Self, Error> {
        let mut steps = Vec::new();
        let is_alien = |snapshot: &mut Snapshot| {
            snapshot.is_dormant()
                || snapshot.comment().is_some_and(|comment| comment != FORMAT)
                || sets::all().iter().any(|set| snapshot.defines(set) == Some(false))
        };
        if let Some(alien) = snapshot.take_if(is_alien) {
            let comment = alien.comment();
            tracing::warn!(
                comment,
                "Rebuilding table {}: it is switched off, or is not in this format",
                table(family)
            );
            steps.push(Operation::DeleteTable);
        }
        if snapshot.is_none() {
            steps.push(Operation::AddTable(FORMAT));
        }
        let missing =
            sets::all().into_iter().filter(|set| snapshot.as_ref().and_then(|it| it.defines(set)).is_none());
        steps.extend(missing.map(Operation::AddSet));
        for key in (0..=u8::MAX).map(|byte| Key::default().byte(byte).byte(byte)) {
            if snapshot.as_mut().is_none_or(|snapshot| snapshot.elements(&SAME_BYTE).take(&key).is_empty()) {
                steps.push(Operation::AddElement(&SAME_BYTE, Element::new(key, Value::None)));
            }
        }
        let mut postponed = None;
        for mut chain in layout.chains(family) {
            match snapshot.as_mut().and_then(|snapshot| snapshot.chains.remove(&chain.name)) {
                Some(listed) if listed.equals(family, &chain) => continue,
                Some(listed) if !listed.has_hook(chain.hook) => {
                    steps.push(Operation::Unhook(chain.name.clone()))
                }
                _ => {}
            }
            // Until a Service is loaded, the leftovers of IPVS should go on serving it.
            if layout.has_ipvs_leftovers && chain.name == UNALLOCATED_CHAIN && !chain.rules.is_empty() {
                let rules = std::mem::take(&mut chain.rules);
                postponed = Some(Chain { rules, ..chain.clone() });
            }
            steps.push(Operation::WriteChain(chain));
        }
        batcher.commit(family, steps)?;
        Ok(Self { family, snapshot, postponed })
    }

    /// Removes whatever was not recognised, and notes the UDP frontends among it.
    pub fn finish(
        self,
        batcher: &mut Batcher<'_, impl Kernel>,
        removed: &mut Vec<Frontend>,
    ) -> Result<(), Error> {
        batcher.commit(self.family, self.postponed.map(Operation::WriteChain))?;
        let Some(mut snapshot) = self.snapshot else { return Ok(()) };
        let (table, sets) = (table(self.family), sets::all());
        for set in &sets {
            for element in snapshot.elements(set).remaining() {
                removed.extend(sets::udp_frontend(self.family, set, &element.key));
                batcher.push(None, Transaction::on(&table, [Operation::DeleteElement(set, element.key)]))?;
            }
        }
        let strangers = snapshot.set_names().filter(|name| sets.iter().all(|set| set.kernel_name() != *name));
        let mut steps: Vec<_> = strangers.map(|name| Operation::DeleteSet(name.to_owned())).collect();
        // Ours lead nowhere and may be many. A stranger's may lead to each other, and so go together.
        let (ours, others): (Vec<_>, Vec<_>) =
            snapshot.chains.into_keys().partition(|name| name.starts_with("affinity/"));
        steps.extend(others.into_iter().map(Operation::DeleteChain));
        // Ours may use the copy of a set, which can go only after them.
        for name in ours.iter().filter(|_| !steps.is_empty()) {
            batcher.push(None, Transaction::on(&table, [Operation::FlushChain(name.clone())]))?;
        }
        batcher.commit(self.family, steps)?;
        ours.into_iter()
            .try_for_each(|name| batcher.push(None, Transaction::on(&table, [Operation::DeleteChain(name)])))
    }
}
