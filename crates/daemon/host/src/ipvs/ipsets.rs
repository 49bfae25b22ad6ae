//! kube-proxy's ipsets. They also tell its virtual servers from those of kube-vip, keepalived and the like.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use netfilter::Error;
use netfilter::ipset::{self, Entry};

const CLUSTER_IPS: &str = "CLUSTER-IP";
const NODE_PORTS: &str = "NODE-PORT";
/// The addresses at which `KUBE-IPVS-FILTER` rejects connections to the node's own ports.
const GUARDED: &str = "IPVS-IPS";
const FRONTENDS: [&str; 4] = [CLUSTER_IPS, "EXTERNAL-IP", "LOAD-BALANCER", NODE_PORTS];
const OTHERS: [&str; 3] = [GUARDED, "LOOP-BACK", "HEALTH-CHECK-NODE-PORT"];

/// nftables lets go of a set only some time after its rule was deleted.
const RELEASE_PAUSE: Duration = Duration::from_millis(100);
const ATTEMPTS: usize = 20;

/// A prefix alone would not do, since kube-router's network policies have sets named `KUBE-` too.
fn is_of(name: &str, kinds: &[&str]) -> bool {
    let kind = name.strip_prefix("KUBE-6-").or(name.strip_prefix("KUBE-"));
    kind.is_some_and(|kind| kinds.iter().any(|it| kind.starts_with(it)))
}

fn names() -> Result<Vec<String>, Error> {
    Ok(ipset::names()?.into_iter().filter(|name| is_of(name, &FRONTENDS) || is_of(name, &OTHERS)).collect())
}

/// The entries of each set.
#[derive(PartialEq, Eq)]
pub struct Sets(BTreeMap<String, HashSet<Entry>>);

impl Sets {
    pub fn read() -> Result<Self, Error> {
        let read = |name: String| ipset::entries(&name).map(|entries| (name, HashSet::from_iter(entries)));
        names()?.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    pub fn are_absent(&self) -> bool {
        self.0.is_empty()
    }

    fn holding<'a>(&'a self, kinds: &'a [&str], entry: Entry) -> impl Iterator<Item = &'a String> {
        self.0.iter().filter(move |(name, set)| is_of(name, kinds) && set.contains(&entry)).map(|it| it.0)
    }

    /// Whether kube-proxy served `frontend`. NodePorts are listed without an address, and count only at the node's own.
    pub fn has_frontend(&self, frontend: SocketAddr, is_own_address: bool) -> bool {
        let has =
            |kinds, address| self.holding(kinds, Entry { address, port: Some(frontend.port()) }).count() > 0;
        has(&FRONTENDS, Some(frontend.ip())) || is_own_address && has(&[NODE_PORTS], None)
    }

    pub fn cluster_ips(&self) -> HashSet<IpAddr> {
        let sets = self.0.iter().filter(|(name, _)| is_of(name, &[CLUSTER_IPS]));
        sets.flat_map(|(_, set)| set).filter_map(|it| it.address).collect()
    }

    /// Opens the node's own ports at `address`, as kube-proxy does when a floating address arrives on the node.
    pub fn stop_guarding(&self, address: IpAddr) -> Result<(), Error> {
        let mut sets = self.holding(&[GUARDED], Entry { address: Some(address), port: None });
        sets.try_for_each(|name| ipset::delete_address(name, address))
    }
}

/// Destroys the sets, except any that another program's rules use.
pub fn destroy() -> Result<(), Error> {
    for _ in 0..ATTEMPTS {
        names()?.iter().try_for_each(|name| ipset::destroy_if_unused(name))?;
        if names()?.is_empty() {
            return Ok(());
        }
        std::thread::sleep(RELEASE_PAUSE);
    }
    tracing::info!("These ipsets of kube-proxy stay, since a rule uses them: {}", names()?.join(", "));
    Ok(())
}
