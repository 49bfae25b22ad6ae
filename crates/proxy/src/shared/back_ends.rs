//! Chooses the back ends of iptables in which we keep rules.

use std::collections::BTreeSet;

use netfilter::iptables::{BackEnd, TableId, TableName, legacy};
use netfilter::nft::Connection;
use netfilter::{Error, Family};

/// We write wherever others have, and nowhere else: CNIs and kube-proxy's image choose their back end by where
/// they find rules. A back end stays chosen, so that a flush does not change the choice.
#[derive(Default)]
pub struct BackEnds {
    pub chosen: BTreeSet<BackEnd>,
    /// Whether there were rules in either, so that ours matter to someone.
    pub are_in_use: bool,
}

impl BackEnds {
    /// Returns whether it chose a further one.
    pub fn update(&mut self, connection: &mut Connection, families: &[Family]) -> Result<bool, Error> {
        let before = self.chosen.len();
        for back_end in BackEnd::ALL {
            for (family, name) in
                families.iter().flat_map(|family| TableName::ALL.map(|name| (*family, name)))
            {
                if !self.chosen.contains(&back_end)
                    && (TableId { back_end, family, name }).is_in_use(connection)?
                {
                    self.chosen.insert(back_end);
                    self.are_in_use = true;
                }
            }
        }
        if self.chosen.is_empty() {
            // On a node the kubelet has left a hint. Elsewhere, legacy tables exist only once someone has asked.
            self.chosen.insert(BackEnd::Nft);
            for family in families {
                self.chosen.extend((!legacy::summaries(*family)?.is_empty()).then_some(BackEnd::Legacy));
            }
        }
        Ok(self.chosen.len() > before)
    }
}
