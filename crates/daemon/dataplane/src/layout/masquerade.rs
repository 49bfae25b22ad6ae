//! The chains that masquerade (SNAT).

use netfilter::Family;
use netfilter::nft::Side::{Destination, Source};
use netfilter::nft::Statement::{
    self, Ct, Lookup, Masquerade, MetaMarkAny, MetaMarkClear, OiftypeNotLoopback,
};
use netfilter::nft::{Chain, ChainKind, CtState, Field, HookPoint, Rule};

use super::build::base_chain;
use super::{Claim, Layout, Sharing, priority};
use crate::sets::SAME_BYTE;

/// Matches a hairpin connection: DNAT has sent a pod to itself. Without masquerading, its replies would bypass the
/// node.
pub fn is_hairpin(family: Family) -> impl Iterator<Item = Statement> {
    // Compare source and destination byte by byte. The last byte comes first, as it differs most often.
    let is_own_source = (0..family.address_len() as u8).rev().map(move |byte| {
        let bytes = [Source, Destination].map(|side| Field::HeaderByte(side.header_offset(family) + byte));
        Lookup(bytes.into(), &SAME_BYTE)
    });
    [Ct(CtState::Dnat), OiftypeNotLoopback].into_iter().chain(is_own_source)
}

impl Layout {
    pub(super) fn masquerading(&self, family: Family) -> Vec<Chain> {
        let unmark = [MetaMarkAny(self.masquerade_mark), MetaMarkClear(self.masquerade_mark)];
        let rules = vec![
            Rule([&unmark[..], &[Masquerade]].concat()),
            Rule(is_hairpin(family).chain([Masquerade]).collect()),
        ];
        // In iptables mode KUBE-POSTROUTING masquerades first, and this chain matters only after iptables was
        // flushed.
        let (name, priority) = match self.sharing {
            Sharing::Nftables => ("early-postrouting", priority::BEFORE_SOURCE_NAT),
            Sharing::Nothing | Sharing::Iptables { .. } => ("nat-postrouting", priority::AFTER_SOURCE_NAT),
        };
        let (point, last) = (HookPoint::Postrouting, priority::AFTER_SOURCE_NAT + 1);
        let unclaim =
            self.keeps_claims().then(|| [Ct(CtState::New), Claim::Confirmed.test(), Claim::CLEAR].into());
        vec![
            base_chain(name, ChainKind::Nat, point, priority, rules),
            // If a CNI's rule masqueraded first, the mark is still set, and a tunnel's outer packet would inherit it.
            base_chain(
                "unmark",
                ChainKind::Filter,
                point,
                last,
                unclaim.into_iter().chain([unmark.into()]).collect(),
            ),
        ]
    }
}
