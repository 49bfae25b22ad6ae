//! Reads the facts from `/proc` and from netfilter.

use std::io::ErrorKind;

use netfilter::iptables::BackEnd;
use netfilter::nft::{Connection, Table};
use netfilter::{Errno, Error, Family};

use super::facts::{
    Conntrack, FamilyReport, IpvsReliance, MAX_ADDRESSES, NodeReport, Support, Tables, VERSION, shortened,
};
use super::firewall;
use crate::shared::{KUBE_PROXY_TABLE, RuleLocation};
use crate::{features, ipvs};

/// The bridge names of the CNI bridge plugin and flannel, kubenet, kube-router and Weave.
const POD_BRIDGES: [&str; 4] = ["cni0", "cbr0", "kube-bridge", "weave"];

/// kube-proxy's health and metrics ports, 10256 and 10249, as `/proc/net/tcp` writes them.
const PROXY_PORTS: [&str; 2] = [":2810", ":2809"];
/// The state `LISTEN` in `/proc/net/tcp`.
const LISTEN: &str = "0A";

/// Why a fact could not be read from `/proc`.
#[derive(Debug, thiserror::Error)]
enum ProcError {
    #[error("cannot read {0}: {1}")]
    Unreadable(String, std::io::Error),
    #[error("{0} is missing or hidden")]
    Missing(&'static str),
    #[error("there is no number in {0}")]
    NoNumber(String),
}

impl NodeReport {
    /// Collects the report for the calling thread's network namespace.
    pub fn take() -> Self {
        // This goes first, since probing the expressions loads the module that has conntrack's sysctls.
        let [ipv4, ipv6] = Family::ALL.map(family);
        let has_ipvs = first_interface(&["kube-ipvs0"]).map(|found| found.is_some());
        Self {
            version: VERSION,
            kernel: shortened(&rustix::system::uname().release().to_string_lossy()),
            conntrack: conntrack().into(),
            pod_bridge: first_interface(&POD_BRIDGES).into(),
            ipvs_reliance: matches!(has_ipvs, Ok(true)).then(|| ipvs_reliance().into()),
            ipvs: has_ipvs.into(),
            proxy_listens: Some(["tcp", "tcp6"].into_iter().any(has_proxy_listener)),
            ipv4,
            ipv6,
        }
    }
}

fn ipvs_reliance() -> Result<IpvsReliance, Error> {
    let ipvs::Reliance { on_arp, on_route } = ipvs::Reliance::read()?;
    Ok(IpvsReliance {
        arp_count: on_arp.len(),
        arp: on_arp.into_iter().take(MAX_ADDRESSES).collect(),
        unrouted: on_route.first().copied(),
    })
}

/// The first of `names` that is a network interface here.
fn first_interface(names: &[&str]) -> Result<Option<String>, ProcError> {
    let path = "/proc/thread-self/net/dev";
    let devices = read(path)?.ok_or(ProcError::Missing(path))?;
    let exists =
        |name: &&&str| devices.lines().any(|line| line.trim_start().starts_with(&format!("{name}:")));
    Ok(names.iter().find(exists).map(ToString::to_string))
}

fn has_proxy_listener(socket_table: &str) -> bool {
    let sockets = read(&format!("/proc/thread-self/net/{socket_table}")).ok().flatten();
    sockets.unwrap_or_default().lines().any(|line| {
        let columns = Vec::from_iter(line.split_whitespace());
        matches!(columns[..], [_, local, _, LISTEN, ..] if PROXY_PORTS.iter().any(|port| local.ends_with(port)))
    })
}

fn family(family: Family) -> FamilyReport {
    let forward = Connection::open().and_then(|mut it| firewall::in_nftables(&mut it, family));
    let [forward_iptables_nft, forward_nftables] =
        [0, 1].map(|index| forward.as_ref().map(|chains| chains[index].clone()).into());
    let has_legacy =
        |mut connection| RuleLocation::Iptables(BackEnd::Legacy).has_kube_proxy(&mut connection, family);
    FamilyReport {
        in_use: in_use(family).into(),
        support: support(family).into(),
        forwarding: is_on(family.choose("ipv4/ip_forward", "ipv6/conf/all/forwarding")).into(),
        bridge_netfilter: is_on(&format!("bridge/bridge-nf-call-{family}tables")).into(),
        tables: tables(family).into(),
        kube_proxy_legacy: Connection::open().and_then(has_legacy).into(),
        forward_iptables_nft,
        forward_iptables_legacy: firewall::in_legacy(family).into(),
        forward_nftables,
    }
}

fn support(family: Family) -> Result<Support, Error> {
    let missing = match Connection::open() {
        Ok(mut connection) => features::missing_option(family, |dry_run| connection.check(dry_run))?,
        Err(error) if error.errno == Errno::PROTONOSUPPORT => {
            Some("CONFIG_NETFILTER_NETLINK (module nfnetlink)")
        }
        Err(error) => return Err(error),
    };
    let lacks = missing.filter(|option| *option != features::REJECT).map(str::to_owned);
    let lacks_hash = lacks.is_none() && Connection::open()?.check(&features::hash_dry_run(family)).is_err();
    Ok(Support { lacks, can_reject: missing.is_none(), lacks_hash })
}

fn tables(family: Family) -> Result<Tables, Error> {
    let mut connection = Connection::open()?;
    let kube_proxy_nftables = RuleLocation::Nftables.has_kube_proxy(&mut connection, family)?;
    Ok(Tables {
        kube_proxy_nftables,
        nodegate_nftables_mode: !kube_proxy_nftables
            && connection.has_table(&Table::new(family, KUBE_PROXY_TABLE))?,
        kube_proxy_iptables: RuleLocation::Iptables(BackEnd::Nft).has_kube_proxy(&mut connection, family)?,
        nodegate_proxy: connection.has_table(&dataplane::sets::table(family))?,
        nodegate_iam: connection.has_table(&Table::new(family, "nodegate-iam"))?,
    })
}

fn in_use(family: Family) -> Result<bool, ProcError> {
    let listing = read(family.choose("/proc/thread-self/net/route", "/proc/thread-self/net/if_inet6"))?;
    let is_global = |address: &str| address.split_whitespace().nth(3) == Some("00");
    Ok(listing.is_some_and(|it| family.choose(it.lines().count() > 1, it.lines().any(is_global))))
}

fn conntrack() -> Result<Conntrack, ProcError> {
    let number = |name: &str| {
        let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
        read(&path)?.and_then(|text| text.trim().parse().ok()).ok_or(ProcError::NoNumber(path))
    };
    Ok(Conntrack { count: number("count")?, max: number("max")? })
}

/// Whether a sysctl under `net` is on. One that does not exist counts as off, unless all of `/proc/sys/net` is
/// hidden.
fn is_on(name: &str) -> Result<bool, ProcError> {
    match read(&format!("/proc/sys/net/{name}"))? {
        Some(value) => Ok(value.trim() != "0"),
        None if std::path::Path::new("/proc/sys/net/ipv4").exists() => Ok(false),
        None => Err(ProcError::Missing("/proc/sys/net")),
    }
}

/// Reads a file under `/proc`. `None` if it does not exist although `/proc` is mounted.
fn read(path: &str) -> Result<Option<String>, ProcError> {
    match std::fs::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound && std::path::Path::new("/proc/self").exists() => {
            Ok(None)
        }
        Err(error) => Err(ProcError::Unreadable(path.to_owned(), error)),
    }
}
