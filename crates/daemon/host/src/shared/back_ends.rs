//! Chooses the iptables back ends (nft, legacy or both) in which nodegate keeps rules.

use netfilter::iptables::{BackEnd, TableId, TableName, legacy};
use netfilter::nft::Connection;
use netfilter::{Error, Family};

use super::names;

/// The chosen back ends. nodegate writes only where other programs already have rules, because CNIs and
/// kube-proxy's image choose their own back end by where they find rules. A back end stays chosen, so that a flush
/// does not change the choice.
#[derive(Default)]
pub struct BackEnds {
    /// The first is the one that kube-proxy would use.
    chosen: Vec<BackEnd>,
    /// Whether other programs had rules in either back end. If not, Services work without nodegate's rules there.
    pub are_in_use: bool,
}

impl BackEnds {
    /// Whether `back_end` is chosen.
    pub fn contains(&self, back_end: BackEnd) -> bool {
        self.chosen.contains(&back_end)
    }

    /// Whether `back_end` is the one that kube-proxy would use.
    pub(super) fn is_primary(&self, back_end: BackEnd) -> bool {
        self.chosen.first() == Some(&back_end)
    }

    /// Adds any back end that has come into use, or a default if none is chosen yet. Returns whether it added one.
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
            // No back end has rules, not even the kubelet's hint. Default to nft, and add legacy if its tables
            // exist, which they do only after some program has asked for them.
            new.push(BackEnd::Nft);
            new.extend((!legacy::table_infos(families[0])?.is_empty()).then_some(BackEnd::Legacy));
        }
        self.chosen.extend(&new);
        Ok(!new.is_empty())
    }
}

/// Whether kube-proxy would use the legacy back end. An existing `KUBE-FORWARD` decides, and otherwise the
/// kubelet's hint, as in kube-proxy's image.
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
