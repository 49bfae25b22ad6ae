//! The rules that note failed handshakes, so that the proxy reads conntrack only while connections go unanswered.

use std::time::Duration;

use netfilter::Protocol;
use netfilter::nft::Side::Destination;
use netfilter::nft::Statement::{
    self, CountIn, Ct, CtProtocol, CtStatus, FibTypeLocal, IiftypeNotLoopback, L4proto, Lookup, TcpFlags,
    UpdateSet,
};
use netfilter::nft::{Chain, CtState, Rule};

use super::build::{chain, goto, jump};
use crate::sets::{ADDRESS, NODE_PORT, REFUSALS, RETRANSMISSIONS};

const RETRANSMITTED_CHAIN: &str = "retransmitted";
const REPLIED_CHAIN: &str = "first-reply";
/// How long a note lasts. The proxy reads the sets about once a second.
const NOTE_TIMEOUT: Duration = Duration::from_secs(3);
const COUNT_TIMEOUT: Duration = Duration::from_secs(10);

/// The rule for a chain that sees only `ct state new`.
pub fn check_retransmission() -> Rule {
    [Ct(CtState::Confirmed), jump(RETRANSMITTED_CHAIN)].into()
}

/// The same on the input hook. A packet from the node itself was confirmed on its way out.
pub fn check_arriving_retransmission() -> Rule {
    [Ct(CtState::Confirmed), IiftypeNotLoopback, jump(RETRANSMITTED_CHAIN)].into()
}

/// The rule for a chain that sees neither new nor assured connections.
pub fn check_reply() -> Rule {
    [Ct(CtState::Dnat), goto(REPLIED_CHAIN)].into()
}

fn note() -> Statement {
    UpdateSet(RETRANSMISSIONS.key.into(), &RETRANSMISSIONS, NOTE_TIMEOUT)
}

/// An untranslated packet to a served frontend belongs to a connection that began before the Service did. UDP is left
/// out, since many flows never get an answer.
pub fn retransmitted() -> Chain {
    let destinations = [
        vec![Ct(CtState::Dnat)],
        vec![Lookup(ADDRESS.frontend(), &ADDRESS.served)],
        vec![Lookup(NODE_PORT.frontend(), &NODE_PORT.served), FibTypeLocal(Destination)],
    ];
    let rules = [Protocol::Tcp, Protocol::Sctp].into_iter().flat_map(|protocol| {
        destinations
            .clone()
            .map(|conditions| Rule([vec![L4proto(protocol)], conditions, vec![note()]].concat()))
    });
    chain(RETRANSMITTED_CHAIN, rules.collect())
}

/// Conntrack deletes an entry as soon as a reset answers its SYN, so only a rule can count refusals. After an ICMP
/// error the entry stays, but the client does not retransmit.
pub fn first_reply() -> Chain {
    let (seen_reply, dying, reset) = (0x2, 0x200, 0x04);
    let refusal = [
        CtStatus { value: seen_reply | dying, mask: seen_reply | dying },
        L4proto(Protocol::Tcp),
        TcpFlags { value: reset, mask: reset },
        CountIn(REFUSALS.key.into(), &REFUSALS, COUNT_TIMEOUT),
    ];
    let error =
        [Ct(CtState::Related), CtStatus { value: 0, mask: seen_reply }, CtProtocol(Protocol::Tcp), note()];
    chain(REPLIED_CHAIN, vec![refusal.into(), error.into()])
}
