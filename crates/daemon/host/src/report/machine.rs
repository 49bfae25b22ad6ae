//! Reads the facts from `/proc` and from netfilter.

use std::io::ErrorKind;

use netfilter::iptables::BackEnd;
use netfilter::nft::{Connection, Table};
use netfilter::{Errno, Error, Family};

use super::{Conntrack, FamilyReport, NodeReport, Support, Tables, VERSION, firewall};
use crate::features;
use crate::shared::{KUBE_PROXY_TABLE, Store};

/// Those of the bridge plugin and flannel, kubenet, kube-router and Weave.
const POD_BRIDGES: [&str; 4] = ["cni0", "cbr0", "kube-bridge", "weave"];

pub fn survey() -> NodeReport {
    // First, since trying the expressions loads the module that has conntrack's sysctls.
    let [ipv4, ipv6] = Family::ALL.map(family);
    let has_interface = |name: &str| {
        let devices = read("/proc/thread-self/net/dev")?.ok_or("/proc/thread-self/net/dev is missing")?;
        Ok::<_, String>(devices.lines().any(|line| line.trim_start().starts_with(&format!("{name}:"))))
    };
    let bridges = POD_BRIDGES.iter().map(|name| Ok(has_interface(name)?.then(|| name.to_string())));
    NodeReport {
        version: VERSION,
        kernel: super::shortened(&rustix::system::uname().release().to_string_lossy()),
        conntrack: conntrack().into(),
        pod_bridge: bridges.filter_map(Result::<_, String>::transpose).next().transpose().into(),
        ipvs: has_interface("kube-ipvs0").into(),
        ipv4,
        ipv6,
    }
}

fn family(family: Family) -> FamilyReport {
    let forward = Connection::open().and_then(|mut it| firewall::in_nftables(&mut it, family));
    let [forward_iptables_nft, forward_nftables] =
        [0, 1].map(|index| forward.as_ref().map(|chains| chains[index].clone()).into());
    let has_legacy =
        |mut connection| Store::Iptables(BackEnd::Legacy).has_kube_proxy(&mut connection, family);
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
    let gap = match Connection::open() {
        Ok(mut connection) => features::first_gap(family, |trial| connection.check(trial))?,
        Err(error) if error.errno == Errno::PROTONOSUPPORT => {
            Some("CONFIG_NETFILTER_NETLINK (module nfnetlink)")
        }
        Err(error) => return Err(error),
    };
    let lacks = gap.filter(|option| *option != features::REJECT).map(str::to_owned);
    Ok(Support { lacks, can_reject: gap.is_none() })
}

fn tables(family: Family) -> Result<Tables, Error> {
    let mut connection = Connection::open()?;
    let kube_proxy_nftables = Store::Nftables.has_kube_proxy(&mut connection, family)?;
    Ok(Tables {
        kube_proxy_nftables,
        nodegate_nftables_mode: !kube_proxy_nftables
            && connection.has_table(&Table::new(family, KUBE_PROXY_TABLE))?,
        kube_proxy_iptables: Store::Iptables(BackEnd::Nft).has_kube_proxy(&mut connection, family)?,
        nodegate_proxy: connection.has_table(&dataplane::sets::table(family))?,
        nodegate_iam: connection.has_table(&Table::new(family, "nodegate-iam"))?,
    })
}

fn in_use(family: Family) -> Result<bool, String> {
    let listing = read(family.choose("/proc/thread-self/net/route", "/proc/thread-self/net/if_inet6"))?;
    let is_global = |address: &str| address.split_whitespace().nth(3) == Some("00");
    Ok(listing.is_some_and(|it| family.choose(it.lines().count() > 1, it.lines().any(is_global))))
}

fn conntrack() -> Result<Conntrack, String> {
    let number = |name: &str| {
        let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
        read(&path)?.and_then(|text| text.trim().parse().ok()).ok_or(format!("there is no number in {path}"))
    };
    Ok(Conntrack { count: number("count")?, max: number("max")? })
}

/// A sysctl that does not exist is off, provided that the others can be seen.
fn is_on(name: &str) -> Result<bool, String> {
    match read(&format!("/proc/sys/net/{name}"))? {
        Some(value) => Ok(value.trim() != "0"),
        None if std::path::Path::new("/proc/sys/net/ipv4").exists() => Ok(false),
        None => Err("/proc/sys/net is hidden".to_owned()),
    }
}

fn read(path: &str) -> Result<Option<String>, String> {
    match std::fs::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound && std::path::Path::new("/proc/self").exists() => {
            Ok(None)
        }
        Err(error) => Err(format!("cannot read {path}: {error}")),
    }
}
