//! The entry point of the `netlink` fuzz target. It is not part of a normal build.

use netlink::wire::{self, Message};

use crate::iptables::legacy::TableInfo;
use crate::iptables::legacy::blob::{self, Blob};
use crate::nft::{self, ListedChain, ListedRule, StoredElements};
use crate::{Family, conntrack, forward, redirect, route};

/// Runs every decoder of kernel data over `datagram`. None may panic.
pub fn read_arbitrary(datagram: &[u8]) {
    for family in Family::ALL {
        let mut blob = Blob { family, info: TableInfo::default(), bytes: datagram.into() };
        blob.info.hooks = 1 << nft::HookPoint::Forward as u32;
        if let Some(chains) = blob.parse() {
            let rules = chains.values().flat_map(|chain| &chain.rules);
            rules.for_each(|entry| drop(redirect::legacy::decode(family, entry)));
            drop(forward::legacy::decode(family, &chains));
            drop(Blob::assemble(&blob, &chains, &blob::listing(&chains)));
        }
    }
    wire::messages(datagram).for_each(|message| read_message(&message));
}

fn read_message(message: &Message<'_>) {
    let attributes = message.attributes();
    let _ = (message.error(), conntrack::Flow::decode(Family::Ipv6, attributes));
    let _ = (route::Link::decode(message), route::Address::decode(message), route::Rule::decode(message));
    let _ = (ListedChain::decode(attributes), ListedRule::decode(attributes));
    let _ = (nft::set::SetSpec::decode(attributes), nft::element::read_comment(attributes.0));
    let _ = (forward::nft::decode(attributes), redirect::nft::decode(Family::Ipv4, attributes));
    nft::monitor::Pending::default().note(message, &["t".to_owned()]);
    let mut stored = StoredElements::default();
    nft::element::decode_list(attributes).for_each(|element| stored.push(&element));
    stored.sort();
    stored.remaining().for_each(drop);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes every prefix of `bytes`, and `bytes` with each byte changed in turn.
    fn read_damaged(bytes: &[u8]) {
        for index in 0..bytes.len() {
            read_arbitrary(&bytes[..index]);
            for value in [0, 0x7f, 0xff] {
                let mut damaged = bytes.to_vec();
                damaged[index] = value;
                read_arbitrary(&damaged);
            }
        }
    }

    #[test]
    fn damaged_nftables_messages_cause_no_panic() {
        read_damaged(&nft::tests::encode(&nft::tests::sample()));
    }

    #[test]
    fn a_damaged_legacy_table_causes_no_panic() {
        read_damaged(&blob::tests::sample(Family::Ipv4).bytes);
    }
}
