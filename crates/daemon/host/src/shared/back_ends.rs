//! Chooses the back ends of iptables in which we keep rules.

use netfilter::iptables::{BackEnd, TableId, TableName, legacy};
use netfilter::nft::Connection;
use netfilter::{Error, Family};

use super::names;

/// We write wherever others have, and nowhere else: CNIs and kube-proxy's image choose their back end by where
/// they find rules. A back end stays chosen, so that a flush does not change the choice.
#[derive(Default)]
pub struct BackEnds {
    /// The first is the one that kube-proxy would use.
    chosen: Vec<BackEnd>,
    /// Whether there were rules in either, so that ours matter to someone.
    pub are_in_use: bool,
}

impl BackEnds {
    pub fn contains(&self, back_end: BackEnd) -> bool {
        self.chosen.contains(&back_end)
    }

    pub fn is_kube_proxys(&self, back_end: BackEnd) -> bool {
        self.chosen.first() == Some(&back_end)
    }

    /// Returns whether it chose a further one.
    pub fn update(&mut self, connection: &mut Connection, families: &[Family]) -> Result<bool, Error> {
        let mut new = Vec::new();
        for back_end in BackEnd::ALL.into_iter().filter(|back_end| !self.contains(*back_end)) {
            let tables = families
                .iter()
                .flat_map(|&family| TableName::ALL.map(|name| TableId { back_end, family, name }));
            for table in tables {
                if !new.contains(&back_end) && table.is_in_use(connection)? {
                    new.push(back_end);
                }
            }
        }
        self.are_in_use |= !new.is_empty();
        if new.len() > 1 && prefers_legacy(connection, families[0])? {
            new.reverse();
        }
        if new.is_empty() && self.chosen.is_empty() {
            // On a node the kubelet has left a hint. Elsewhere, legacy tables exist only once someone has asked.
            new.push(BackEnd::Nft);
            new.extend((!legacy::summaries(families[0])?.is_empty()).then_some(BackEnd::Legacy));
        }
        self.chosen.extend(&new);
        Ok(!new.is_empty())
    }
}

/// Goes by where a proxy has been, and else by the kubelet's hint, as kube-proxy's image does.
fn prefers_legacy(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let signs: [(_, &[_]); 2] =
        [(TableName::Filter, &[names::FORWARD]), (TableName::Mangle, &names::KUBELET_HINTS)];
    for (name, chains) in signs {
        for back_end in BackEnd::ALL {
            let found = TableId { back_end, family, name }.read(connection)?;
            if chains.iter().any(|chain| found.contains_key(*chain)) {
                return Ok(back_end == BackEnd::Legacy);
            }
        }
    }
    Ok(false)
}
