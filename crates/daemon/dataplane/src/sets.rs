//! The sets and maps of nodegate's tables, and their keys. These and the chains make up table format 1.

use std::net::{IpAddr, SocketAddr};

use netfilter::Family;
use netfilter::nft::{Field, Key, Set, SetKind, Side, Table};
use routing::traffic::Outcome;
use routing::{Frontend, FrontendAddress, Protocol};

use crate::traffic_sets::{self, TrafficSets};

/// The comment on each table. A table with a different comment is rebuilt.
pub const FORMAT: &str = "nodegate format 1";

/// nodegate's table of one family.
pub const fn table(family: Family) -> Table {
    Table::new(family, "nodegate")
}

const DESTINATION: Field = Field::Address(Side::Destination);
const SLOT: Field = Field::Numgen(1);

/// The sets for one kind of [`FrontendAddress`]. Each key starts with the frontend.
pub struct FrontendSets {
    /// What the names of its chains start with.
    pub name: &'static str,
    /// The frontends that have an endpoint somewhere.
    pub served: Set,
    /// The frontends that have no endpoint on any node.
    pub refused: Set,
    /// The served frontends that masquerade every source.
    pub external: Set,
    /// The served frontends that have `externalTrafficPolicy: Local`.
    pub external_local: Set,
    /// For each limit in `pick::TIERS`, the frontends with more endpoints than that.
    pub larger_than: [Set; 4],
    /// A map from frontend and number to the endpoints that ejections leave. It exists only while there are any.
    pub(crate) remaining: Set,
    /// The endpoints for all connections that `local` does not cover.
    pub any: Pool,
    /// The endpoints on this node, for connections from outside the cluster to an `external_local` frontend.
    pub local: Pool,
    /// The sets that count and trace connections.
    pub(crate) traffic: &'static TrafficSets,
}

/// The maps from which an endpoint is chosen.
pub struct Pool {
    /// Maps from frontend and slot to endpoint. A frontend's slots run from zero without a gap.
    ///
    /// The time that `nft` takes to list a map grows with the square of its size, so the largest pool is sharded by the last bits of
    /// the frontend's address. The number of shards must be a power of two. Each shard has its own rules, and the
    /// rules of more than eight would not fit in the largest transaction that a user namespace can send.
    pub shards: &'static [Set],
    /// A verdict map from frontend to its own chain, for session affinity or `round-robin`.
    pub chains: Set,
    /// The frontends whose policy leaves them no endpoint here. No verdict depends on it, only the counts do.
    pub(crate) empty: Set,
    /// The frontends that use `source-hash`. Like the next field, it exists only while that is in use.
    pub(crate) hashed: Set,
    /// Maps from frontend and position to endpoint, for `source-hash`. They are sharded in the same way.
    pub(crate) position_shards: &'static [Set],
    /// A verdict map from frontend to the chain that avoids its ejected endpoints, while there are any.
    pub(crate) ejections: Set,
    /// The chain that chooses among them.
    pub(crate) pick_chain: &'static str,
}

impl Pool {
    /// The shard that holds the endpoints of the frontends on `address`.
    pub fn endpoints(&self, address: FrontendAddress) -> &'static Set {
        shard(self.shards, address)
    }

    /// The shard that holds their positions.
    pub(crate) fn positions(&self, address: FrontendAddress) -> &'static Set {
        shard(self.position_shards, address)
    }
}

fn shard(shards: &'static [Set], address: FrontendAddress) -> &'static Set {
    let last_byte = match address {
        FrontendAddress::Address(IpAddr::V4(address)) => address.octets()[3],
        FrontendAddress::Address(IpAddr::V6(address)) => address.octets()[15],
        FrontendAddress::NodePort { .. } => 0,
    };
    &shards[usize::from(last_byte) % shards.len()]
}

macro_rules! frontend_sets {
    ($name:literal, $traffic:expr, [$($shard:literal),*], $($field:expr),*) => {{
        const KEY: &[Field] = &[$($field),*];
        const SLOT_KEY: &[Field] = &[$($field,)* SLOT];
        const fn plain(name: &'static str) -> Set {
            Set { name, key: KEY, kind: SetKind::Plain }
        }
        const fn slots(name: &'static str) -> Set {
            Set { name, key: SLOT_KEY, kind: SetKind::AddrPortMap }
        }
        const fn verdicts(name: &'static str) -> Set {
            Set { name, key: KEY, kind: SetKind::VerdictMap }
        }
        const ANY: &[Set] = &[$(slots(concat!($name, "-endpoints", $shard))),*];
        const LOCAL: &[Set] = &[slots(concat!($name, "-local-endpoints"))];
        const ANY_POSITIONS: &[Set] = &[$(slots(concat!($name, "-source-hash-positions", $shard))),*];
        const LOCAL_POSITIONS: &[Set] = &[slots(concat!($name, "-local-source-hash-positions"))];
        FrontendSets {
            name: $name,
            traffic: $traffic,
            served: plain(concat!($name, "-served")),
            refused: plain(concat!($name, "-refused")),
            external: plain(concat!($name, "-external")),
            external_local: plain(concat!($name, "-external-local")),
            larger_than: [
                plain(concat!($name, "-over-8")),
                plain(concat!($name, "-over-32")),
                plain(concat!($name, "-over-128")),
                plain(concat!($name, "-over-512")),
            ],
            remaining: slots(concat!($name, "-remaining-endpoints")),
            any: Pool {
                shards: ANY,
                chains: verdicts(concat!($name, "-affinity")),
                empty: plain(concat!($name, "-empty")),
                hashed: plain(concat!($name, "-source-hash")),
                position_shards: ANY_POSITIONS,
                ejections: verdicts(concat!($name, "-ejections")),
                pick_chain: concat!($name, "-pick"),
            },
            local: Pool {
                shards: LOCAL,
                chains: verdicts(concat!($name, "-local-affinity")),
                empty: plain(concat!($name, "-local-empty")),
                hashed: plain(concat!($name, "-local-source-hash")),
                position_shards: LOCAL_POSITIONS,
                ejections: verdicts(concat!($name, "-local-ejections")),
                pick_chain: concat!($name, "-pick-local"),
            },
        }
    }};
}

/// The sets for frontends with an IP address: ClusterIPs, externalIPs and load balancer addresses.
pub static ADDRESS: FrontendSets = frontend_sets!(
    "address",
    &traffic_sets::ADDRESS,
    ["-0", "-1", "-2", "-3", "-4", "-5", "-6", "-7"],
    DESTINATION,
    Field::L4proto,
    Field::Dport
);
/// The sets for NodePorts.
pub(crate) static NODE_PORT: FrontendSets =
    frontend_sets!("nodeport", &traffic_sets::NODE_PORT, [""], Field::L4proto, Field::Dport);

/// The addresses whose undefined ports are refused.
pub static CLUSTER_IPS: Set = Set { name: "cluster-ips", key: &[DESTINATION], kind: SetKind::Plain };

/// The frontends that have `loadBalancerSourceRanges`.
pub(crate) static RESTRICTED: Set =
    Set { name: "address-guarded", key: &[DESTINATION, Field::L4proto, Field::Dport], kind: SetKind::Plain };

/// The source ranges of the [`RESTRICTED`] frontends, each as its first and last address. This is a hash set that
/// is looked up once for each prefix length, because changing an interval set takes time in proportion to its size.
pub(crate) static ALLOWED_SOURCES: Set = Set {
    name: "address-allowed-sources",
    key: &[
        DESTINATION,
        Field::L4proto,
        Field::Dport,
        Field::SourceNetworkStart(0),
        Field::SourceNetworkEnd(0),
    ],
    kind: SetKind::Plain,
};

macro_rules! client_sets {
    ($($number:literal)*) => {[$(Set {
        name: concat!("affinity-clients-", $number),
        key: &[Field::Address(Side::Source), Field::Constant(0), Field::Constant(0)],
        kind: SetKind::Dynamic,
    }),*]};
}

/// The session affinity entries. A key is a client's address and the two halves of an
/// [`EndpointId`](crate::EndpointId). There are several sets because the time to list one grows with the square of
/// its size, and so that one busy endpoint cannot use up all the room.
pub static CLIENTS: [Set; 16] = client_sets!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// Every byte value paired with itself. nftables cannot compare two packet fields, but looking them up in this set
/// has the same effect.
pub(crate) static SAME_BYTE: Set =
    Set { name: "same-byte", key: &[Field::HeaderByte(0), Field::HeaderByte(0)], kind: SetKind::Plain };

/// The addresses and ports of recent TCP segments that conntrack found invalid.
pub(crate) static INVALID_SEGMENTS: Set = Set {
    name: "invalid-segments",
    key: &[Field::Address(Side::Source), DESTINATION, Field::Sport, Field::Dport],
    kind: SetKind::Dynamic,
};

/// The protocol twice: keys here are padded, and `nft` expects that only of a concatenation.
const PROTOCOL: &[Field] = &[Field::L4proto; 2];

/// It has an element for a few seconds after a sign that some connection to a Service is unanswered.
pub static RETRANSMISSIONS: Set = Set { name: "retransmissions", key: PROTOCOL, kind: SetKind::Dynamic };

/// Counts the TCP connections that an endpoint refused, by the address and port of the frontend and of the endpoint.
pub static REFUSALS: Set = Set {
    name: "refusals",
    key: &[Field::OriginalDaddr, Field::OriginalDport, Field::Address(Side::Source), Field::Sport],
    kind: SetKind::Dynamic,
};

/// Ejections apply only while this has its one element, which expires unless the proxy renews it.
pub(crate) static EJECTION_LEASE: Set = Set { name: "ejection-lease", key: PROTOCOL, kind: SetKind::Dynamic };

/// The high and low halves of the two [`Versions`](crate::Versions), as one element. No rule uses it.
pub(crate) static RESOURCE_VERSIONS: Set =
    Set { name: "resource-versions", key: &[Field::Constant(0); 4], kind: SetKind::Plain };

impl FrontendSets {
    /// Those of these sets that every table has. `shards` selects which shards of each pool to include.
    pub(crate) fn all(&'static self, shards: impl Fn(&Pool) -> &'static [Set]) -> Vec<&'static Set> {
        let flags = [&self.served, &self.refused, &self.external, &self.external_local];
        let pools =
            [&self.any, &self.local].map(|pool| shards(pool).iter().chain([&pool.chains, &pool.empty]));
        flags.into_iter().chain(&self.larger_than).chain(pools.into_iter().flatten()).collect()
    }

    /// The fields by which a packet's frontend is looked up.
    pub fn frontend(&self) -> Vec<Field> {
        self.served.key.to_vec()
    }

    /// The chain that counts, traces and then ends the connections with this outcome.
    pub(crate) fn failure_chain(&self, outcome: Outcome) -> String {
        format!("{}-{}", self.name, outcome.label().replace('_', "-"))
    }
}

/// The sets that every table has, in the order in which stale elements are deleted: the sets that admit a packet come before those that
/// the packet needs next. The kernel searches for a set in this order, so the one that every change writes is first.
pub(crate) fn required() -> Vec<&'static Set> {
    [
        &[&RESOURCE_VERSIONS, &CLUSTER_IPS][..],
        &ADDRESS.all(|pool| pool.shards),
        &NODE_PORT.all(|pool| pool.shards),
        &[&RESTRICTED, &ALLOWED_SOURCES, &SAME_BYTE, &INVALID_SEGMENTS],
        &CLIENTS.each_ref(),
        &[&RETRANSMISSIONS, &REFUSALS],
        &Vec::from_iter(traffic_sets::all()),
    ]
    .concat()
}

/// Every pool, with the sets of its kind of frontend.
pub(crate) fn pools() -> impl Iterator<Item = (&'static FrontendSets, &'static Pool)> {
    [&ADDRESS, &NODE_PORT].into_iter().flat_map(|sets| [(sets, &sets.any), (sets, &sets.local)])
}

/// The sets for frontends on this kind of address.
pub(crate) fn for_address(address: FrontendAddress) -> &'static FrontendSets {
    if matches!(address, FrontendAddress::Address(_)) { &ADDRESS } else { &NODE_PORT }
}

/// The family of the table that holds `frontend`.
pub fn family(frontend: Frontend) -> Family {
    if frontend.is_ipv6() { Family::Ipv6 } else { Family::Ipv4 }
}

/// Converts a Service's protocol to netfilter's type.
pub(crate) fn wire_protocol(protocol: Protocol) -> netfilter::Protocol {
    match protocol {
        Protocol::Tcp => netfilter::Protocol::Tcp,
        Protocol::Udp => netfilter::Protocol::Udp,
        Protocol::Sctp => netfilter::Protocol::Sctp,
    }
}

/// The inverse of [`wire_protocol`].
fn service_protocol(protocol: netfilter::Protocol) -> Option<Protocol> {
    Protocol::ALL.into_iter().find(|it| wire_protocol(*it) == protocol)
}

/// The frontends that a packet to `destination` can meet, in order: that very address, and the NodePort of that number.
pub fn candidates(protocol: netfilter::Protocol, destination: SocketAddr) -> Option<[Frontend; 2]> {
    let (protocol, is_ipv6) = (service_protocol(protocol)?, destination.is_ipv6());
    let addresses = [FrontendAddress::Address(destination.ip()), FrontendAddress::NodePort { is_ipv6 }];
    Some(addresses.map(|address| Frontend::Port(address, protocol, destination.port())))
}

/// What all of a frontend's keys start with.
pub(crate) fn key(frontend: Frontend) -> Key {
    let at = |address: IpAddr| Key::default().address(address);
    match frontend {
        Frontend::Port(FrontendAddress::Address(address), protocol, port) => {
            at(address).protocol(wire_protocol(protocol)).port(port)
        }
        Frontend::Port(FrontendAddress::NodePort { .. }, protocol, port) => {
            Key::default().protocol(wire_protocol(protocol)).port(port)
        }
        Frontend::OtherPorts(address) => at(address),
    }
}

/// The frontend to which an element belongs, if its set holds those of frontends.
pub(crate) fn frontend_of(family: Family, set: &Set, key: &Key) -> Option<Frontend> {
    let mut fields = key.read();
    let address = match set.key {
        [DESTINATION] => return Some(Frontend::OtherPorts(fields.address(family)?)),
        [DESTINATION, ..] => FrontendAddress::Address(fields.address(family)?),
        [Field::L4proto, ..] => FrontendAddress::NodePort { is_ipv6: family == Family::Ipv6 },
        _ => return None,
    };
    Some(Frontend::Port(address, service_protocol(fields.protocol()?)?, fields.port()?))
}

/// The UDP frontend that a key of a `served` set stands for.
pub(crate) fn udp_frontend(family: Family, set: &Set, key: &Key) -> Option<Frontend> {
    let is_served = *set == ADDRESS.served || *set == NODE_PORT.served;
    frontend_of(family, set, key).filter(|it| is_served && matches!(it, Frontend::Port(_, Protocol::Udp, _)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_udp_frontend_is_read_back_from_its_key() {
        for address in [
            FrontendAddress::Address("2001:db8::1".parse().unwrap()),
            FrontendAddress::NodePort { is_ipv6: true },
        ] {
            let [udp, tcp] = [Protocol::Udp, Protocol::Tcp].map(|it| Frontend::Port(address, it, 53));
            let read = |frontend| udp_frontend(Family::Ipv6, &for_address(address).served, &key(frontend));
            assert_eq!([read(udp), read(tcp)], [Some(udp), None]);
        }
    }

    #[test]
    fn the_last_three_bits_of_an_address_choose_its_shard() {
        let address = FrontendAddress::Address([198, 19, 0, 13].into());
        assert_eq!(ADDRESS.any.endpoints(address).name, "address-endpoints-5");
    }
}
