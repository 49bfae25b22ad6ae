//! The tables' sets and maps, and their keys. Together with the chains these are format 1.

use std::net::IpAddr;

use netfilter::Family;
use netfilter::nft::{Field, Key, Set, SetKind, Side, Table};
use routing::{Frontend, FrontendAddress, Protocol};

/// The comment on each table. A table with another is rebuilt.
pub const FORMAT: &str = "nodegate format 1";

/// Our table of one family.
pub const fn table(family: Family) -> Table {
    Table::new(family, "nodegate")
}

const DESTINATION: Field = Field::Address(Side::Destination);
const SLOT: Field = Field::Random(1);

/// The sets for one kind of [`FrontendAddress`]. Each key starts with the frontend.
pub struct FrontendSets {
    /// What the names of its chains start with.
    pub name: &'static str,
    /// The frontends that have an endpoint somewhere.
    pub served: Set,
    /// Those that have none.
    pub refused: Set,
    /// Those served that masquerade every source.
    pub external: Set,
    /// Those served that have `externalTrafficPolicy: Local`.
    pub external_local: Set,
    /// Those with more endpoints than each of [`super::ladder::TIERS`].
    pub larger_than: [Set; 2],
    /// Where connections go.
    pub any: Pool,
    /// Where an `external_local` frontend's connections from outside go.
    pub local: Pool,
}

/// Endpoints to choose from.
pub struct Pool {
    /// From frontend and slot to endpoint. A frontend's slots run from zero without a gap.
    ///
    /// Listing a map takes the square of its size, so the largest pool is spread over several, by the last bits of
    /// the frontend's address. Their number is a power of two. Each has its own rules, and with more than eight those
    /// would outgrow the one transaction that a user namespace can send.
    pub shards: &'static [Set],
    /// From frontend to its affinity chain.
    pub affinity: Set,
}

impl Pool {
    /// The map that holds the endpoints of this entrance's frontends.
    pub fn endpoints(&self, entrance: FrontendAddress) -> &'static Set {
        let last_byte = match entrance {
            FrontendAddress::Address(IpAddr::V4(address)) => address.octets()[3],
            FrontendAddress::Address(IpAddr::V6(address)) => address.octets()[15],
            FrontendAddress::NodePort { .. } => 0,
        };
        &self.shards[usize::from(last_byte) % self.shards.len()]
    }
}

macro_rules! frontend_sets {
    ($name:literal, [$($shard:literal),*], $($field:expr),*) => {{
        const KEY: &[Field] = &[$($field),*];
        const SLOT_KEY: &[Field] = &[$($field,)* SLOT];
        const fn plain(name: &'static str) -> Set {
            Set { name, key: KEY, kind: SetKind::Plain }
        }
        const fn slots(name: &'static str) -> Set {
            Set { name, key: SLOT_KEY, kind: SetKind::Targets }
        }
        const fn pool(shards: &'static [Set], affinity: &'static str) -> Pool {
            Pool { shards, affinity: Set { name: affinity, key: KEY, kind: SetKind::Chains } }
        }
        const ANY: &[Set] = &[$(slots(concat!($name, "-endpoints", $shard))),*];
        const LOCAL: &[Set] = &[slots(concat!($name, "-local-endpoints"))];
        FrontendSets {
            name: $name,
            served: plain(concat!($name, "-served")),
            refused: plain(concat!($name, "-refused")),
            external: plain(concat!($name, "-external")),
            external_local: plain(concat!($name, "-external-local")),
            larger_than: [plain(concat!($name, "-over-8")), plain(concat!($name, "-over-128"))],
            any: pool(ANY, concat!($name, "-affinity")),
            local: pool(LOCAL, concat!($name, "-local-affinity")),
        }
    }};
}

pub static ADDRESS: FrontendSets = frontend_sets!(
    "address",
    ["-0", "-1", "-2", "-3", "-4", "-5", "-6", "-7"],
    DESTINATION,
    Field::Protocol,
    Field::Port
);
pub static NODE_PORT: FrontendSets = frontend_sets!("nodeport", [""], Field::Protocol, Field::Port);

/// The addresses whose undefined ports are refused.
pub static CLUSTER_IPS: Set = Set { name: "cluster-ips", key: &[DESTINATION], kind: SetKind::Plain };

/// The frontends that have source ranges.
pub static GUARDED: Set =
    Set { name: "address-guarded", key: &[DESTINATION, Field::Protocol, Field::Port], kind: SetKind::Plain };

/// Their ranges, as first and last address. A hash is looked up once for each prefix length, because the
/// kernel's sets of intervals take time to change in proportion to their size.
pub static ALLOWED_SOURCES: Set = Set {
    name: "address-allowed-sources",
    key: &[
        DESTINATION,
        Field::Protocol,
        Field::Port,
        Field::SourceNetworkStart(0),
        Field::SourceNetworkEnd(0),
    ],
    kind: SetKind::Plain,
};

macro_rules! client_sets {
    ($($number:literal)*) => {[$(Set {
        name: concat!("affinity-clients-", $number),
        key: &[Field::Address(Side::Source), Field::Constant(0), Field::Constant(0)],
        kind: SetKind::Recent,
    }),*]};
}

/// Each client with the two halves of the id of an endpoint that it keeps to. Endpoints are spread over several
/// sets, since listing one takes the square of its size, and so that one busy endpoint cannot fill them all.
pub static CLIENTS: [Set; 16] = client_sets!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// Each byte paired with itself. nftables cannot compare two fields, but it can look them up in this.
pub static SAME_BYTE: Set =
    Set { name: "same-byte", key: &[Field::HeaderByte(0), Field::HeaderByte(0)], kind: SetKind::Plain };

/// The addresses and ports of recent TCP segments that fit no flow.
pub static INVALID_SEGMENTS: Set = Set {
    name: "invalid-segments",
    key: &[Field::Address(Side::Source), DESTINATION, Field::SourcePort, Field::Port],
    kind: SetKind::Recent,
};

impl FrontendSets {
    /// Its sets, with those of each pool's shards that `shards` picks.
    fn all(&'static self, shards: impl Fn(&Pool) -> &'static [Set]) -> Vec<&'static Set> {
        let flags = [&self.served, &self.refused, &self.external, &self.external_local];
        let pools = [&self.any, &self.local].map(|pool| shards(pool).iter().chain([&pool.affinity]));
        flags.into_iter().chain(&self.larger_than).chain(pools.into_iter().flatten()).collect()
    }

    /// The fields by which a packet's frontend is looked up.
    pub fn frontend(&self) -> Vec<Field> {
        self.served.key.to_vec()
    }
}

/// Every set. Those that let packets in come before those that the packets then need.
pub fn all() -> Vec<&'static Set> {
    [
        &[&CLUSTER_IPS][..],
        &ADDRESS.all(|pool| pool.shards),
        &NODE_PORT.all(|pool| pool.shards),
        &[&GUARDED, &ALLOWED_SOURCES, &SAME_BYTE, &INVALID_SEGMENTS],
        &CLIENTS.each_ref(),
    ]
    .concat()
}

/// The sets in which a frontend can have elements.
pub fn holding(frontend: Frontend) -> Vec<&'static Set> {
    let Frontend::Port(entrance, ..) = frontend else { return vec![&CLUSTER_IPS] };
    let mut sets = for_entrance(entrance).all(|pool| std::slice::from_ref(pool.endpoints(entrance)));
    if matches!(entrance, FrontendAddress::Address(_)) {
        sets.extend([&GUARDED, &ALLOWED_SOURCES]);
    }
    sets
}

pub fn for_entrance(entrance: FrontendAddress) -> &'static FrontendSets {
    if matches!(entrance, FrontendAddress::Address(_)) { &ADDRESS } else { &NODE_PORT }
}

pub fn family(frontend: Frontend) -> Family {
    if frontend.is_ipv6() { Family::Ipv6 } else { Family::Ipv4 }
}

pub fn wire_protocol(protocol: Protocol) -> netfilter::Protocol {
    match protocol {
        Protocol::Tcp => netfilter::Protocol::Tcp,
        Protocol::Udp => netfilter::Protocol::Udp,
        Protocol::Sctp => netfilter::Protocol::Sctp,
    }
}

/// What all of a frontend's keys start with.
pub fn key(frontend: Frontend) -> Key {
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

/// The UDP frontend that a key of a `served` set stands for.
pub fn udp_frontend(family: Family, set: &Set, key: &Key) -> Option<Frontend> {
    let mut fields = key.read();
    let entrance = match set {
        _ if *set == ADDRESS.served => FrontendAddress::Address(fields.address(family)?),
        _ if *set == NODE_PORT.served => FrontendAddress::NodePort { is_ipv6: family == Family::Ipv6 },
        _ => return None,
    };
    (fields.protocol()? == netfilter::Protocol::Udp).then_some(Frontend::Port(
        entrance,
        Protocol::Udp,
        fields.port()?,
    ))
}
