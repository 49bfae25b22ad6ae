//! Names the addresses that would go dark without kube-proxy's IPVS mode.

use std::collections::BTreeMap;
use std::net::IpAddr;

use host::report::{Fact, IpvsReliance};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use model::Query;

use super::state::Rollout;

impl Rollout<'_> {
    pub(super) fn ipvs_problem(&self, reliance: &Fact<IpvsReliance>) -> Option<String> {
        match reliance.get() {
            Err(cause) => Some(format!("what relies on kube-proxy's IPVS mode cannot be read: {cause}")),
            Ok(IpvsReliance { arp, arp_count: count @ 1.., .. }) => Some(self.describe_arp(arp, *count)),
            Ok(IpvsReliance { unrouted, .. }) => unrouted.map(|address| {
                format!(
                    "only kube-proxy's IPVS mode gives the node a route to Services such as {address}, so its own \
                     programs would lose them. Give it a default route, or one for the Services' addresses, in a way \
                     that survives a reboot"
                )
            }),
        }
    }

    fn describe_arp(&self, addresses: &[IpAddr], count: usize) -> String {
        let more = match count.saturating_sub(addresses.len()) {
            0 => String::new(),
            more => format!(
                " and {more} more in the node's networks, which `ip address show kube-ipvs0` lists there"
            ),
        };
        let name = |address: &IpAddr| match self
            .external_addresses
            .get_or_init(|| self.read_external_addresses())
            .get(address)
        {
            Some(service) => format!("{address} (Service {service})"),
            None => address.to_string(),
        };
        format!(
            "kube-proxy's IPVS mode answers ARP for {}{more}, and after a reboot nodegate would not. Announce each address \
             another way, as with MetalLB or kube-vip. Then give kube-proxy `ipvs.strictARP: true`, restart it, check \
             that the Services still answer, and run this again",
            Vec::from_iter(addresses.iter().map(name)).join(", ")
        )
    }

    /// A failure is ignored, since this only adds names to a message.
    fn read_external_addresses(&self) -> BTreeMap<IpAddr, String> {
        let mut names = BTreeMap::new();
        let _ = self.source().for_each(&Query::all(), |service: Service| {
            let name = format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any());
            let balancers = service.status.and_then(|it| it.load_balancer?.ingress).into_iter().flatten();
            let external = service.spec.and_then(|it| it.external_ips).into_iter().flatten();
            let addresses = external.chain(balancers.filter_map(|it| it.ip)).flat_map(|it| it.parse());
            names.extend(addresses.map(|address: IpAddr| (address, name.clone())));
        });
        names
    }
}
