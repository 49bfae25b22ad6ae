//! kube-proxy's ipsets. They also tell its virtual servers from those of kube-vip, keepalived and the like.

use std::collections::HashSet;
use std::time::Duration;

use netfilter::Error;
use netfilter::ipset::{self, PortEntry};
use netfilter::ipvs::VirtualServer;

/// How the names start, after `KUBE-` or `KUBE-6-`. kube-router's network policies have sets named `KUBE-` too.
const OF_FRONTENDS: [&str; 4] = ["CLUSTER-IP", "EXTERNAL-IP", "LOAD-BALANCER", "NODE-PORT"];
const OTHERS: [&str; 3] = ["LOOP-BACK", "HEALTH-CHECK-NODE-PORT", "IPVS-IPS"];

/// nftables lets go of a set only some time after its rule was deleted.
const RELEASE_PAUSE: Duration = Duration::from_millis(100);
const ATTEMPTS: usize = 20;

fn names(kinds: &[&str]) -> Result<Vec<String>, Error> {
    let mut names = ipset::names()?;
    names.retain(|name| {
        let kind = name.strip_prefix("KUBE-6-").or(name.strip_prefix("KUBE-"));
        kind.is_some_and(|kind| kinds.iter().any(|it| kind.starts_with(it)))
    });
    Ok(names)
}

/// The addresses and ports that kube-proxy served when it stopped.
pub struct Frontends(HashSet<PortEntry>);

impl Frontends {
    pub fn read() -> Result<Self, Error> {
        let sets = names(&OF_FRONTENDS)?.into_iter().map(|name| ipset::port_entries(&name));
        Ok(Self(sets.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect()))
    }

    pub fn contains(&self, VirtualServer { address, .. }: VirtualServer) -> bool {
        [Some(address.ip()), None].into_iter().any(|ip| self.0.contains(&(ip, address.port())))
    }
}

/// Destroys the sets, except any that another program's rules use.
pub fn destroy() -> Result<(), Error> {
    let kinds = [&OF_FRONTENDS[..], &OTHERS].concat();
    for _ in 0..ATTEMPTS {
        names(&kinds)?.iter().try_for_each(|name| ipset::destroy_if_unused(name))?;
        if names(&kinds)?.is_empty() {
            return Ok(());
        }
        std::thread::sleep(RELEASE_PAUSE);
    }
    tracing::info!("These ipsets of kube-proxy stay, since a rule uses them: {}", names(&kinds)?.join(", "));
    Ok(())
}
